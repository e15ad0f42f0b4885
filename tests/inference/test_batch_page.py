import shutil
from html.parser import HTMLParser
from types import SimpleNamespace
from urllib.parse import unquote

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

from nnunet_mambaformer import segment
from nnunet_mambaformer.brats.editions import EDITIONS
from nnunet_mambaformer.inference.case_summary import count_components, select_preview_channels
from tests.inference.helpers import change_spacing, list_images, read_volumes, rewrite_images


class Page(HTMLParser):
    """The elements of a page in document order, each with its attributes and the text that directly follows its tag."""

    def __init__(self, path):
        super().__init__()
        self.elements = []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append({"tag": tag, "text": "", **dict(attributes)})

    def handle_data(self, data):
        if self.elements:
            self.elements[-1]["text"] += data.strip()

    def list_values(self, key, **conditions):
        return [item[key] for item in self.elements if key in item and conditions.items() <= item.items()]

    def list_texts(self, class_name):
        return self.list_values("text", **{"class": class_name})


def count_with_itk(mask, voxel_mm3):
    """Return the number of 26-connected components over 50 mm³, and the number of others."""
    shapes = sitk.LabelShapeStatisticsImageFilter()
    shapes.Execute(sitk.ConnectedComponent(sitk.GetImageFromArray(mask.astype(np.uint8)), True))
    is_lesion = [shapes.GetNumberOfPixels(label) * voxel_mm3 > 50 for label in shapes.GetLabels()]
    return is_lesion.count(True), is_lesion.count(False)


def test_the_page_and_the_table_show_each_result_least_confident_first(segmenter, cases, output):
    rewrite_images(list_images(cases[1]), change_spacing(1, 1, 3.5))
    assert segment(cases[0].parent, segmenter, output, overlay=True).page == output / "index.html"
    page, rows = Page(output / "index.html"), read_volumes(output)
    results = {case.name: segmenter.segment(case) for case in cases}
    names = sorted(results, key=lambda name: results[name].confidence)
    assert page.list_texts("name") == names and page.list_values("src") == [f"previews/{name}.jpg" for name in names]
    assert page.list_values("text", tag="b") == [f"{float(rows[name]['confidence']):.3f}" for name in names]
    assert "thick slices" in page.list_texts("warning")
    for name, result in results.items():
        row = rows[name]
        assert list(row)[:6] == ["WT_ml", "TC_ml", "ET_ml", "NCR_ml", "ED_ml", "quality_checks"]
        assert float(row["confidence"]) == pytest.approx(result.confidence, abs=1e-4)
        assert float(row["fold_agreement"]) == pytest.approx(result.fold_agreement, abs=1e-4)
        counts = count_with_itk(result.labels > 0, np.prod(result.grid.spacing))
        assert (int(row["lesion_count"]), int(row["small_component_count"])) == counts
        assert (row["slice_thickness_mm"], row["missing_sequences"]) == ("3.5" if name == cases[1].name else "1", "")
        assert f"{result.volumes['WT']:.2f} ml" in page.list_values("text", tag="dd")
        preview, overlay = (Image.open(output / path) for path in (f"previews/{name}.jpg", f"{name}_overlay.png"))
        assert np.abs(np.subtract(preview, overlay, dtype=int)).mean() < 3  # Only JPEG's error.
    for link in page.list_values("href") + page.list_values("src"):
        assert link == "data:," or link[1:] in page.list_values("id") or (output / link).is_file()


def test_names_stay_text(segmenter, cases, output):
    name = "=<script>a&amp;b #1 100% \"é' {{ 2 }}?"
    segment(list_images(cases[0]), segmenter, output, name=name)
    segment([cases[0] / "<b>.nii"] * 4, segmenter, output, name="<i>")
    page = Page(output / "index.html")
    assert page.list_texts("name") == [name] and list(read_volumes(output)) == [f"'{name}"]
    assert (output / unquote(page.list_values("src")[0])).is_file() and "#" not in page.list_values("src")[0]
    assert "<i>" in page.list_values("text", tag="th") and "<b>.nii" in page.list_texts("message")[0]
    assert not {"script", "i"} & set(page.list_values("tag"))


def test_later_runs_keep_earlier_cases_and_failures_until_those_are_fixed(segmenter, cases, tmp_path, output):
    other = shutil.move(cases[2], tmp_path / "other" / cases[2].name)
    t2 = list_images(cases[1])[2]
    content = t2.read_bytes()
    t2.write_bytes(content[:999])
    segment(cases[0].parent, segmenter, output)
    segment(other, segmenter, output)
    page = Page(output / "index.html")
    assert sorted(page.list_texts("name")) == [cases[0].name, cases[2].name]
    (message,) = page.list_texts("message")
    assert message.startswith(f"{cases[1].name}/{t2.name} is truncated")
    t2.write_bytes(content)
    segment(cases[1], segmenter, output)
    page = Page(output / "index.html")
    assert len(page.list_texts("name")) == 3 and not page.list_texts("message")
    assert not list(output.glob(".mambaformer/replaced-*"))


def test_a_failed_case_that_leaves_the_input_leaves_the_page(segmenter, cases, output):
    list_images(cases[1])[0].write_bytes(b"")
    assert segment(cases[0].parent, segmenter, output).failed
    shutil.rmtree(cases[1])
    segment(cases[0].parent, segmenter, output)
    assert not Page(output / "index.html").list_texts("message")


def test_a_deleted_preview_is_rendered_again(segmenter, cases, output):
    segment(cases[0], segmenter, output)
    shutil.rmtree(output / "previews")
    segment(cases[1], segmenter, output)
    assert len(Page(output / "index.html").list_values("src")) == 1
    assert segment(cases[0], segmenter, output).segmented
    assert len(Page(output / "index.html").list_values("src")) == 2


@pytest.mark.parametrize("is_edited", [False, True], ids=["foreign", "edited"])
def test_a_users_page_is_never_replaced(segmenter, cases, output, is_edited, monkeypatch):
    segment(cases[0], segmenter, output)
    path = output / "index.html"
    content = path.read_bytes().replace(b"<main>", b"<main>my note") if is_edited else b"my page"
    path.write_bytes(content)
    monkeypatch.setattr(type(segmenter), "fingerprint", "of another model")
    for case in cases[:2]:
        result = segment(case, segmenter, output)
    assert path.read_bytes() == content and len(Page(result.page).list_texts("name")) == 2
    result.page.write_bytes(b"also mine")
    segment(cases[0], segmenter, output)
    assert [path.read_bytes() for path in output.glob(".mambaformer/replaced-*/*.html")] == [b"also mine"]


def test_the_lesion_count_matches_itk_and_excludes_the_resection_cavity():
    rng, card = np.random.default_rng(0), SimpleNamespace(output_numbering=EDITIONS["2024"].numbering)
    for density in (0, 0.01, 0.05, 0.1, 0.2):
        labels = np.pad(rng.integers(1, 5, (9, 10, 11), np.uint8) * (rng.random((9, 10, 11)) < density), 2)
        assert count_components(labels, (5, 2.5, 2), card) == count_with_itk(np.isin(labels, (1, 2, 3)), 25)
    assert count_components(np.array([[[1, 0, 2, 2, 3]]], np.uint8), (5, 2.5, 2), card) == (1, 1)
    assert count_components(np.full((2, 2, 2), 4, np.uint8), (1, 1, 1), card) == (0, 0)


@pytest.mark.parametrize(
    ("channels", "expected"),
    [
        (["T1", "T1ce", "T2", "FLAIR"], ["T1ce", "FLAIR"]),
        (["T1", "T2", "FLAIR"], ["T1", "FLAIR"]),
        (["T2"], ["T2"]),
        (["CT", "PET", "ADC"], ["CT", "PET"]),
    ],
)
def test_the_preview_substitutes_a_similar_sequence_for_a_missing_one(channels, expected):
    assert select_preview_channels(channels) == expected
