"""Mean Dice of `mambaformer segment` on each route, beside nnU-Net's predictor with the same model.

python benchmarks/routes.py MODEL $nnUNet_raw/Dataset019_BraTS2019 --fold 0

MODEL is a results directory. The cases are those of the raw dataset that the fold was validated on, or with
--every-case all of its labelled ones. No row is postprocessed. A region that is empty in both masks scores 1.
"""

import tempfile
import time
from pathlib import Path
from typing import get_args

import click
import numpy as np
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

from nnunet_mambaformer import Segmenter
from nnunet_mambaformer.imaging.image_io import read_labels
from nnunet_mambaformer.model.sliding_window import Route
from nnunet_mambaformer.resources import keep_freed_memory

DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)


def compute_dice(first: np.ndarray, second: np.ndarray) -> float:
    total = np.count_nonzero(first) + np.count_nonzero(second)
    return 2 * np.count_nonzero(first & second) / total if total else 1.0


@click.command(help=__doc__)
@click.argument("model", type=DIRECTORY)
@click.argument("dataset", type=DIRECTORY)
@click.option("--fold", default="0", show_default=True, help="The fold to load.")
@click.option("--every-case", is_flag=True, help="For a dataset that the model was not trained on.")
@click.option("--cases", type=click.IntRange(1), help="The maximum number of cases.")
@click.option("--mirror", is_flag=True, help="Add nnU-Net's default, mirroring, as a row: eight times its work.")
@click.option("--routes/--no-routes", default=True, help="Whether to add the routes besides auto and tiles.")
@click.option("--stock/--no-stock", default=True, help="Whether to add nnU-Net's predictor. It is then the baseline.")
@click.option("--device", help="cpu, cuda or cuda:N.  [default: a GPU if there is one]")
def main(
    model: Path,
    dataset: Path,
    fold: str,
    every_case: bool,
    cases: int | None,
    mirror: bool,
    routes: bool,
    stock: bool,
    device: str | None,
) -> None:
    keep_freed_memory()
    segmenters = {
        route: Segmenter(model, fold, device=device, route=route, postprocess=False)
        for route in get_args(Route)
        if routes or route in ("auto", "tiles")
    }
    card = segmenters["tiles"].card
    predictor = nnUNetPredictor(device=segmenters["tiles"].device, allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(model), [fold])
    extension = card.dataset["file_ending"]
    case_directory = dataset / "labelsTr" if every_case else model / f"fold_{fold}" / "validation"
    names = [path.name.removesuffix(extension) for path in sorted(case_directory.glob(f"*{extension}"))][:cases]
    if not names:
        raise click.UsageError(f"Found no case in {case_directory}.")

    def predict_regions(row: str, files: list[str]) -> list[np.ndarray]:
        if row in segmenters:
            labels = segmenters[row].segment(files).labels
            # BraTS results list their three regions first, in the edition's numbering.
            return [np.isin(labels, values) for values in list(card.outputs.values())[: len(card.trained_labels)]]
        predictor.use_mirroring = row.endswith("mirrored")
        with tempfile.TemporaryDirectory() as directory:
            predictor.predict_from_files_sequential([files], [f"{directory}/labels"])
            return read_regions(Path(directory, f"labels{extension}"))

    def read_regions(path: Path) -> list[np.ndarray]:
        labels = read_labels(path)[0]
        return [np.isin(labels, values) for values in card.trained_labels.values()]

    rows = [*segmenters, *["nnU-Net"] * stock, *["nnU-Net, mirrored"] * mirror]
    baseline = "nnU-Net" if stock else "tiles"
    scores, seconds = {row: [] for row in rows}, dict.fromkeys(rows, 0.0)
    for name in names:
        files = [str(dataset / "imagesTr" / f"{name}_{index:04d}{extension}") for index in range(len(card.channels))]
        reference = read_regions(dataset / "labelsTr" / f"{name}{extension}")
        for row in rows:
            start = time.perf_counter()
            predicted = predict_regions(row, files)
            seconds[row] += time.perf_counter() - start
            scores[row].append(list(map(compute_dice, predicted, reference)))

    print(f"\n{len(names)} cases, fold {fold}, patch {' x '.join(map(str, card.configuration['patch_size']))}")
    region_names = "".join(f"{name:>17}" for name in card.trained_labels)
    print(f"{'':18}{region_names}{'mean':>8}{'to ' + baseline:>20}{'s a case':>10}")
    for row, table in scores.items():
        differences = np.subtract(table, scores[baseline]).mean(axis=1)
        gap = f"{differences.mean():+.4f}" + (
            f" ± {differences.std(ddof=1) / len(differences) ** 0.5:.4f}" if len(differences) > 1 else ""
        )
        means = "".join(f"{value:17.4f}" for value in np.mean(table, axis=0))
        print(f"{row:18}{means}{np.mean(table):8.4f}{gap:>20}{seconds[row] / len(names):10.1f}")
    print("± is the standard error of the paired differences.")


if __name__ == "__main__":
    main()
