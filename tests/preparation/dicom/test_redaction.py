import pytest

from nnunet_mambaformer.preparation.dicom.redaction import Redactor, mask_path


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("Müller^Erika", "t1 MULLER mueller_erika Mu\u0308ller", "t1 * *_* *"),
        ("Doe^Jane^Q", "jdoe42-Q", "*42-Q"),
        ("Li^Wu", "li_slice WU LIWU-7 WuLi", "*_slice * *-7 *"),
        ("Schwarzenbach^Ute", "SCHWARZ01", "*01"),
        ("Wang^XiaoMing=王^小明", "T1 王小明", "T1 *"),
        ("", "19640802 640802 02.08.1964 8/2/64 2-Aug-1964 020864-1234 20240131", "* * * * * *-1234 20240131"),
    ],
)
def test_names_and_birth_dates_are_masked(name, text, expected):
    assert Redactor((name,), "19640802").redact_text(text) == expected


def test_a_path_keeps_only_initials_generic_words_and_indices():
    path = "/data/Doe_Jane_1964-08-12/王小明 120864/DICOM/SE000005/t1_flair/IM0123.dcm"
    assert mask_path(path) == "/data/D*_J*_*/* */DICOM/SE000005/t1_flair/IM0123.dcm"
