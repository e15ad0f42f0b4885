import json

import numpy as np
import pytest
from click.testing import CliRunner

from nnunet_mambaformer.cli import main
from nnunet_mambaformer.datasets.case_discovery import find_cases
from nnunet_mambaformer.datasets.label_discovery import find_references
from nnunet_mambaformer.errors import InputError
from tests.datasets.helpers import find_one, read_voxels, touch_files

ROWS = [
    ["case", "t1", "t1ce", "t2", "flair", "seg", "patient", "grade"],
    ["007", *(f"données/a/{index}.nii" for index in range(5)), "01", "HGG"],
    ["010", *(f"données/b/{index}.nii" for index in range(4)), "", "01", ""],
]
TEXT = "".join(",".join(row) + "\n" for row in ROWS)


@pytest.fixture
def manifest(tmp_path):
    touch_files(tmp_path, *(cell for row in ROWS for cell in row if cell.endswith(".nii")))
    return tmp_path / "cases.csv"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (TEXT, "utf-8"),
        (TEXT.replace(",", ";").replace("\n", "\r\n"), "utf-8-sig"),
        (TEXT.replace(",", "\t").replace("\n", "\r\n"), "utf-16"),
        (TEXT.replace("\n", "\r"), "utf-8"),
        ("sep=;\nMy cohort;;\n;;\n" + TEXT.replace(",", ";").replace("\n", ";;\n;;;\n\n"), "utf-8"),
        (TEXT.replace("case,t1,t1ce,t2,flair,seg,patient", "Case ID, T1 ,T1GD,T2w,FLAIR,Label,Patient_ID"), "utf-8"),
        (TEXT.replace("/", "\\").replace("HGG", "hgg"), "utf-8"),
        ("".join(", ".join(f'"{cell}"' for cell in row) + "\n" for row in ROWS), "utf-8"),
        (TEXT.replace("007", '="007"').replace(",,01", ",NA,1"), "utf-8"),
        ("".join(",".join(row[::-1]) + "\n" for row in (*ROWS[:2], ROWS[0], ROWS[2])), "utf-8"),
    ],
)
def test_spreadsheet_variants_give_the_same_cases(manifest, text, encoding):
    manifest.write_bytes(text.encode(encoding))
    cases = find_cases(None, manifest=manifest).cases
    assert [(case.name, case.patient, case.grade, case.errors) for case in cases] == [
        ("007", "01", "HGG", ()),
        ("010", "01", None, ()),
    ]
    assert [*cases[0].images, cases[0].labels] == [manifest.parent / cell for cell in ROWS[1][1:6]]
    assert cases[1].labels is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "expected a header row"),
        (TEXT.replace("t1ce,", "").encode(), "expected a header row with case, t1, t1ce"),
        (TEXT.replace("seg", "t1gd").encode(), "columns t1ce, t1gd"),
        (TEXT.splitlines()[0].encode(), "no case"),
        (TEXT.replace("010", "007").encode(), "Lines 2 and 3 both list the case 007"),
        (TEXT.replace("b/2", "a/2").encode(), r"Lines 2 and 3 both list .*2\.nii"),
        (TEXT.replace("010", "../x").encode(), "Line 3: case is '../x'"),
        (TEXT.replace("HGG", "3").encode(), "Line 2: grade is '3'"),
        (TEXT.replace("007", "Smith, J").encode(), "Line 2 has 9 cells"),
        (TEXT.encode("cp1252"), "CSV UTF-8"),
    ],
)
def test_invalid_manifests_are_refused_with_the_cause(manifest, content, message):
    manifest.write_bytes(content)
    with pytest.raises(InputError, match=message):
        find_cases(None, manifest=manifest)


def test_a_missing_file_fails_only_its_case_and_unlisted_inputs_are_reported(manifest, tmp_path):
    manifest.write_text(TEXT.replace("b/1", "b/typo").replace("patient", "patinet"), encoding="utf-8")
    listing = find_cases(tmp_path, manifest=manifest)
    assert not listing.cases[0].errors
    assert "typo.nii (T1ce) is missing" in listing.cases[1].errors[0]
    assert set(listing.unused_files) == {tmp_path / "données/b/1.nii", manifest}
    assert "patinet" in listing.unused_files[manifest]


def test_references_need_only_the_seg_column(manifest, tmp_path):
    manifest.write_text("case,seg,patient\nx,données/a/4.nii,p\n", encoding="utf-8")
    label_maps = find_references(None, manifest=manifest)
    assert (label_maps.files, label_maps.patients) == ({"x": tmp_path / "données/a/4.nii"}, {"x": "p"})
    manifest.write_text(TEXT, encoding="utf-8")
    assert find_references(tmp_path, manifest=manifest).unlabelled_cases == ["010"]


@pytest.mark.parametrize("has_source", [True, False])
def test_convert_and_submission_follow_the_manifest(download, tmp_path, has_source):
    rows = ["case,t1,t1ce,t2,flair,seg,patient"]
    for index, directory in enumerate(sorted(download.glob("*/*"))):
        paths = [find_one(directory, f"*_{suffix}.nii.gz") for suffix in ("t1", "t1ce", "t2", "flair", "seg")]
        cells = [str(path.relative_to(download if has_source else tmp_path)) for path in paths]
        rows.append(",".join([f"case{index}", *cells, f"p{index % 3}"]))
    (tmp_path / "cases.csv").write_text("\n".join(rows))
    manifest_arguments, source = ["--manifest", str(tmp_path / "cases.csv")], [str(download)] * has_source
    result = CliRunner().invoke(main, ["convert", *source, *manifest_arguments, "-d", "1", "--raw", f"{tmp_path}/raw"])
    assert "6 training cases of 3 patients" in result.output
    splits = json.loads(find_one(tmp_path / "raw", "splits_final.json").read_text())
    assert sorted(fold["val"] for fold in splits) == [[f"case{index}", f"case{index + 3}"] for index in range(3)]

    arguments = [str(find_one(tmp_path / "raw", "labelsTr")), "-o", str(tmp_path / "output"), *manifest_arguments]
    result = CliRunner().invoke(main, ["submission", *arguments, *(["--images", *source] * has_source)])
    assert result.exit_code == 0, result.output
    expected = read_voxels(find_one(download, "*001_1_seg*"))
    np.testing.assert_array_equal(read_voxels(tmp_path / "output/case0.nii.gz"), expected)
