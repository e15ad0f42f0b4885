import numpy as np
import pytest

from nnunet_mambaformer.preparation.dicom.headers import read_series
from nnunet_mambaformer.preparation.dicom.sequences import find_candidates
from tests.preparation.dicom.helpers import write_series

AGENT = {"ContrastBolusAgent": "15ml Gadovist"}


@pytest.mark.parametrize(
    ("description", "times", "attributes", "expected"),
    [
        ("t1_mprage_sag_p2_iso", (2300, 2.3, 900), {"ScanningSequence": ["GR", "IR"]}, "T1"),
        ("t1_mprage_sag_KM", (2300, 2.3, 900), {}, "T1ce"),
        ("Ax T1 FLAIR", (2500, 24, 920), {}, "T1"),
        ("AX T1 FLAIR +C", (2500, 24, 920), {}, "T1ce"),
        ("AX T1 PRE GAD", (600, 9, None), AGENT, "T1"),
        ("T1 non-contrast", (600, 9, None), {}, "T1"),
        ("T1 post-op", (600, 9, None), {"ContrastBolusAgent": "NONE"}, "T1"),
        ("T1 pre-op POST", (600, 9, None), {}, "T1ce"),
        ("BRAIN W/WO T1", (600, 9, None), AGENT, "T1ce"),
        ("T1 +C w/o FS", (600, 9, None), {}, "T1ce"),
        ("sT1W_3D_TFE Gd", (8, 3.7, None), {"ScanningSequence": "GR"}, "T1ce"),
        ("3D BRAVO", (8, 3, 450), AGENT, "T1ce"),
        ("t1ce", (None, None, None), {}, "T1ce"),
        ("", (500, 12, None), {}, "T1"),
        ("", (500, 12, None), AGENT, "T1ce"),
        ("", (4000, 95, 0), AGENT, "T2"),
        ("", (9000, 120, 2500), {}, "FLAIR"),
        ("", (9000, 120, None), {"ScanningSequence": ["SE", "IR"]}, "FLAIR"),
        ("T2W_TSE", (3000, 80, None), {}, "T2"),
        ("T2W_FLAIR", (11000, 125, None), {}, "FLAIR"),
        ("t2_spc_ir_sag", (5000, 390, 1800), {}, "FLAIR"),
        ("t2_tse_dark-fluid", (None, None, None), {}, "FLAIR"),
        ("T1", (4000, 95, None), {}, "T1 T2"),
        ("PD+T2", (3000, 15, None), {}, ""),
        ("t2_fl2d_tra", (800, 20, None), {"ScanningSequence": "GR"}, ""),
        ("Ax T2* GRE", (None, None, None), {}, ""),
        ("", (5000, 70, 170), {}, ""),
        ("", (6000, 90, None), {"ScanningSequence": "EP"}, ""),
        ("DWI b1000", (6000, 90, None), {}, ""),
        ("AAHead_Scout", (3.1, 1.4, None), {}, ""),
        ("T1 +C SUB", (600, 9, None), {}, ""),
        ("t1", (600, 9, None), {"ImageType": ["ORIGINAL", "PRIMARY", "P"]}, ""),
        ("t1", (600, 9, None), {"Modality": "CT"}, ""),
    ],
)
def test_a_series_is_identified_from_its_header(tmp_path, description, times, attributes, expected):
    attributes = attributes | dict(zip(["RepetitionTime", "EchoTime", "InversionTime"], times, strict=True))
    paths = write_series(tmp_path, np.ones((5, 2, 2), np.int16), SeriesDescription=description, **attributes)
    assert [name for name, matches in find_candidates(read_series(paths)[0]).items() if matches] == expected.split()


def test_an_unmarked_t1_after_the_injection_is_not_the_native_one(tmp_path):
    for number, (description, time) in enumerate([("T1 ax", "1000"), ("T1 ax +C", "1020"), ("T1 cor", "1025")]):
        write_series(tmp_path, SeriesNumber=number, SeriesDescription=description, AcquisitionTime=time)
    candidates = find_candidates(read_series(tmp_path.iterdir())[0])
    assert [[series.number for series in candidates[name]] for name in ("T1", "T1ce")] == [[0], [1, 2]]
