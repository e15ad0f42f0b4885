"""The content of report.html."""

import base64
import io
import re
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from nnunet_mambaformer.datasets.case_discovery import find_cases
from nnunet_mambaformer.datasets.phantoms import write_phantom_dataset
from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.evaluation.evaluate import Cohort, Evaluation, PredictionSet, evaluate
from nnunet_mambaformer.evaluation.report.example_cases import render_examples
from nnunet_mambaformer.evaluation.report.html_report import format_difference, format_p_value, write_report
from nnunet_mambaformer.evaluation.statistics import ModelScores
from nnunet_mambaformer.imaging.image_io import read_labels
from nnunet_mambaformer.imaging.overlay import PALETTE
from tests.evaluation.helpers import CASES, create_tumour, read_csv, write_label_maps, write_results_directory


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def get_attribute_values(self, attribute):
        return [attributes[attribute] for _, attributes in self.tags if attribute in attributes]


@pytest.fixture
def download(tmp_path):
    """Four phantoms, one of them low-grade, with predictions that are empty for the third."""
    write_phantom_dataset(tmp_path / "download", case_count=4, size=24)
    for index, case in enumerate(find_cases(tmp_path / "download").cases):
        labels, grid = read_labels(case.labels)
        write_label_maps(tmp_path / "model", {case.name: np.roll(labels, 1) * (index != 2)}, grid.affine)
    return tmp_path / "download"


def test_report_has_every_section_and_no_external_resource(download, tmp_path):
    models = [PredictionSet(tmp_path / "model", facts={"Parameters": "15.0 M"}), PredictionSet(download, "perfect")]
    result = evaluate(download, models, tmp_path)
    page = Page(tmp_path / "report.html")
    sections = {"scores", "comparison", "distributions", "grades", "worst", "overlays", "method"}
    assert sections <= set(page.get_attribute_values("id"))
    assert {link[1:] for link in page.get_attribute_values("href")} <= set(page.get_attribute_values("id"))
    assert all(source.startswith("data:image/") for source in page.get_attribute_values("src"))
    assert (
        page.get_attribute_values("alt")
        == ["T1ce image", "FLAIR image", "Reference labels", "Labels of model", "Labels of perfect"] * 4
    )
    assert str(tmp_path) not in page.text
    for text in ("15.0 M", "High-grade (HGG) 3 cases", "Low-grade (LGG) 1 case", "no difference can be significant"):
        assert text in page.text
    assert f"{result.inputs.cases[2]} Worst" in page.text
    assert f"{result.rows[0].metrics['dice'][:, 0].mean():.3f}" in page.text
    assert {row["grade"] for row in read_csv(tmp_path / "summary.csv")} == {"all", "HGG", "LGG"}
    assert len(read_csv(tmp_path / "comparisons.csv")) == 8


def test_a_class_has_one_colour_under_every_numbering(tmp_path):
    reference = write_label_maps(tmp_path / "reference", {"BraTS19_A_1_1": create_tumour(256, et=4)})
    model = write_label_maps(tmp_path / "model", {"BraTS19_A_1_1": create_tumour(256, ncr=2, ed=1)})
    evaluate(reference, PredictionSet(model, numbering="nnunet"), tmp_path)
    page = Page(tmp_path / "report.html")
    first, second = page.get_attribute_values("src")
    assert first == second
    assert "No images were found" in page.text
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(first.partition(",")[2]))))
    np.testing.assert_allclose(pixels[len(pixels) // 2, len(pixels) // 2], PALETTE[1], atol=4)


def test_corrupt_image_is_a_warning_and_unrelated_images_are_an_error(download, tmp_path):
    case = find_cases(download).cases[0]
    case.images[3].write_bytes(b"")
    assert str(case.images[3]) in evaluate(download, tmp_path / "model", tmp_path).format_summary()
    assert Page(tmp_path / "report.html").get_attribute_values("alt").count("FLAIR image") == 3
    write_phantom_dataset(tmp_path / "others", case_count=1, size=24, edition="2023")
    with pytest.raises(InputError, match="no image of any scored case"):
        evaluate(download, tmp_path / "model", tmp_path, images=tmp_path / "others")


def test_names_are_escaped_in_html_and_csv(tmp_path):
    case, model_name = '=1+1,"<script>alert(1)" {{ 7*7 }} $é$', "@<img src=x onerror=alert(1)>"
    reference = write_label_maps(tmp_path / "<u>reference", {case: create_tumour(et=4)})
    model = PredictionSet(
        write_label_maps(tmp_path / model_name, {case: create_tumour(et=4)}), facts={"<u>": "<script>"}
    )
    cohort = Cohort(excluded_cases={"<u>": "=<script>"}, warnings=["<script>"])
    evaluate(reference, [reference, model], tmp_path, title="<script>", cohort=cohort)
    page = Page(tmp_path / "report.html")
    assert case in page.text
    assert model_name in page.text
    assert not {"script", "u"} & {tag for tag, _ in page.tags}
    assert not page.get_attribute_values("onerror")
    last = read_csv(tmp_path / "cases.csv")[-1]
    assert (last["predictions"], last["case"]) == (f"'{model_name}", f"'{case}")
    assert read_csv(tmp_path / "summary.csv")[-1]["predictions"] == f"'{model_name}"


def test_report_shows_patients_exclusions_leaks_and_warnings(reference, tmp_path):
    folds = {0: dict.fromkeys(CASES[:1], create_tumour()), 1: dict.fromkeys(CASES[1:], create_tumour())}
    results = write_results_directory(tmp_path / "results", folds)
    cohort = Cohort(
        patients=dict(zip(CASES, "aab", strict=True)),
        excluded_cases={"corrupt_case": "Its FLAIR is truncated."},
        splits=[{"train": CASES[1:], "val": CASES[:1]}, {"train": ["other_case"], "val": CASES[1:]}],
        warnings=["Fold 2 failed."],
    )
    result = evaluate(reference, results, tmp_path, cohort=cohort)
    for text in (Page(tmp_path / "report.html").text, result.format_summary()):
        for expected in ("3 cases of 2 patients", "corrupt_case", "Its FLAIR is truncated.", "Fold 2 failed."):
            assert expected in text
        assert re.findall(r"Fold (\d) leaks .* for (\S+)\.", text) == [("0", CASES[0])]
    assert read_csv(tmp_path / "excluded_cases.csv") == [{"case": "corrupt_case", "reason": "Its FLAIR is truncated."}]


def test_every_decimal_number_of_the_report_is_in_a_csv_file(download, tmp_path):
    facts = {"Parameters": 15_012_345, "GFLOPs per patch": 123.456}
    evaluate(download, [PredictionSet(tmp_path / "model", facts=facts), download], tmp_path)
    rows = [row for path in tmp_path.glob("*.csv") for row in read_csv(path)]
    cells = [float(cell) for row in rows for cell in row.values() if re.fullmatch(r"-?[\d.]+(e-\d+)?", cell)]
    html = (tmp_path / "report.html").read_text(encoding="utf-8").replace("−", "-")
    elements = " ".join(re.findall(r"<(?:td|figcaption|title)\b.*?</(?:td|figcaption|title)>", html, re.DOTALL))
    numbers = re.findall(r"-?\d+\.(?:\d+)", re.sub(r"<[^>]*>", " ", elements))
    assert len(numbers) > 200
    assert {"123.5"} < set(numbers) <= {f"{cell:z.{precision}f}" for cell in cells for precision in range(1, 10)}
    assert "15,012,345" in html
    assert 15_012_345 in cells


@pytest.mark.parametrize(
    ("value", "metric", "expected"),
    [
        (-0.0004, "dice", "−0.0004"),
        (0.00004, "dice", "+0.00004"),
        (-0.0123, "dice", "−0.012"),
        (-0.004, "hd95", "−0.004"),
        (0.0, "dice", "0.000"),
        (-1e-17, "dice", "0.000"),
    ],
)
def test_a_difference_keeps_its_sign(value, metric, expected):
    assert format_difference(value, metric) == expected


def test_a_p_value_is_not_rounded_to_the_significance_level():
    actual = [format_p_value(p) for p in (0.0004, 0.0496, 0.05004, 0.05, 1)]
    assert actual == ["p < 0.001", "p = 0.0496", "p = 0.05004", "p = 0.050", "p = 1.000"]


def test_335_cases_of_eight_models_stay_under_20_mb(tmp_path):
    """Noise images compress worst, and the 2023 rules have the most plots."""
    rng = np.random.default_rng(0)
    directory = tmp_path / "case"
    noise = {f"BraTS19_A_0_1_{name}": rng.random((1, 170, 170)) for name in ("t1", "t1ce", "t2", "flair")}
    labels = rng.choice(np.uint8([0] * 50 + [1, 2, 4]), (1, 170, 170))
    write_label_maps(directory, noise | {"BraTS19_A_0_1_seg": labels})
    inputs = evaluate(directory, PredictionSet(directory, numbering="2019"), tmp_path, rules="2023").inputs
    cases = [f"BraTS19_TCIA01_{number:03d}_1" for number in range(335)]
    reference = replace(inputs.reference, files=dict.fromkeys(cases, inputs.reference.files["BraTS19_A_0_1"]))
    models = [replace(reference, name=f"m{index}") for index in range(8)]
    inputs = replace(inputs, cases=cases, patients={case: case for case in cases}, reference=reference, models=models)
    rows = [ModelScores(m.name, {metric: rng.random((335, 3)) for metric in inputs.rules.metrics}) for m in models]
    evaluation = Evaluation(inputs, rows, [])
    examples = render_examples(evaluation, dict.fromkeys(cases, find_cases(directory).cases[0]))
    write_report(tmp_path / "large.html", evaluation, examples, "")
    page = (tmp_path / "large.html").read_bytes()
    assert len(re.findall(rb"<circle cx", page)) == 335 * 8 * 3 * 4
    assert page.count(b"FLAIR image") == 8
    assert len(page) < 20e6


def test_overlays_use_the_images_of_a_manifest(download, tmp_path):
    rows = [",".join(map(str, [case.name, *case.images, case.labels])) for case in find_cases(download).cases]
    (tmp_path / "manifest.csv").write_text("\n".join(["case,t1,t1ce,t2,flair,seg", *rows]))
    evaluate(None, tmp_path / "model", tmp_path, manifest=tmp_path / "manifest.csv")
    assert Page(tmp_path / "report.html").get_attribute_values("alt").count("FLAIR image") == 4
