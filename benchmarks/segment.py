"""Whole-process time and peak memory of `mambaformer segment` beside `nnUNetv2_predict --disable_tta` with its U-Net.

python benchmarks/segment.py $nnUNet_preprocessed/Dataset019_BraTS2019 $nnUNet_raw/Dataset019_BraTS2019/imagesTr

Both networks are built untrained from the dataset's plans, since their time does not depend on the weights. They are
biased towards background, so that neither writes a label map of noise. An untimed run first fills the kernels' cache.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import get_args

import click
import psutil
import torch
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_mambaformer import export
from nnunet_mambaformer.model.build import build_network
from nnunet_mambaformer.model.settings import BLOCK, resolve_settings
from nnunet_mambaformer.model.sliding_window import Route
from nnunet_mambaformer.resources import get_cpu_count

CONFIGURATION, NNUNET_ROW = "3d_fullres", "nnUNetv2_predict"
DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)


def write_untrained_model(directory: Path, dataset: Path, trainer: str, fold_count: int) -> Path:
    """Write a results directory whose folds have the same weights."""
    plans, dataset_json = (json.loads((dataset / name).read_text()) for name in ("nnUNetPlans.json", "dataset.json"))
    configuration = plans["configurations"][CONFIGURATION]
    if trainer != "nnUNetTrainer":
        configuration[BLOCK] = resolve_settings(configuration).to_block()
    labels = PlansManager(plans).get_label_manager(dataset_json)
    weights = build_network(
        configuration, len(dataset_json["channel_names"]), labels.num_segmentation_heads
    ).state_dict()
    for name, tensor in weights.items():
        if ".seg_layers." in name and name.endswith("bias"):
            tensor[0 if labels.has_regions else 1 :] -= 3
    checkpoint = {
        "network_weights": weights,
        "trainer_name": trainer,
        "init_args": {"configuration": CONFIGURATION},
        "current_epoch": 0,
    }
    for fold in range(fold_count):
        (directory / f"fold_{fold}").mkdir(parents=True)
        torch.save(checkpoint, directory / f"fold_{fold}" / "checkpoint_final.pth")
    (directory / "plans.json").write_text(json.dumps(plans))
    (directory / "dataset.json").write_text(json.dumps(dataset_json))
    return directory


def copy_cases(images: Path, count: int, directory: Path) -> Path:
    names = [path.name.rpartition("_0000")[0] for path in sorted(images.glob("*_0000.*"))[:count]]
    if len(names) < count:
        raise click.UsageError(f"{images} holds {len(names)} cases, fewer than {count}.")
    directory.mkdir()
    for name in names:
        for file in images.glob(f"{name}_00[0-9][0-9].*"):
            shutil.copy(file, directory)
    return directory


def measure_process(program: str, *arguments: object) -> tuple[float, float]:
    """Seconds from start to exit, and the highest sampled sum of its processes' resident memory in GB."""
    command = [str(Path(sys.executable).with_name(program)), *map(str, arguments)]
    start, peak = time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
                members = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in members))
                process.wait(timeout=0.25)  # Listing the children takes CPU time from the measured process.
    if process.returncode:
        raise click.ClickException(f"{' '.join(command)} failed.")
    return time.perf_counter() - start, peak / 1e9


def print_table(title: str, rows: dict[str, tuple[float, float]], case_count: int) -> None:
    print(f"\n{title:26}{'seconds':>9}{'a case':>9}{'peak GB':>9}{'speed-up':>10}")
    for name, (seconds, memory) in rows.items():
        ratio = f"{rows[NNUNET_ROW][0] / seconds:9.1f}x" if NNUNET_ROW in rows else ""
        print(f"{name:26}{seconds:9.1f}{seconds / case_count:9.2f}{memory:9.2f}{ratio}")


@click.command(help=__doc__)
@click.argument("dataset", type=DIRECTORY)
@click.argument("images", type=DIRECTORY)
@click.option("--cases", type=click.IntRange(2), default=10, show_default=True, help="The number of cases.")
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", show_default=True, help="The device.")
@click.option("--folds", type=click.IntRange(1), default=1, show_default=True, help="The size of the ensemble.")
@click.option("--stock/--no-stock", default=True, help="Whether to run nnU-Net: on a CPU, over a minute a case.")
@click.option("--routes/--no-routes", default=True, help="Whether to time the routes that are not the default.")
def main(dataset: Path, images: Path, cases: int, device: str, folds: int, stock: bool, routes: bool) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        one, many = copy_cases(images, 1, root / "one"), copy_cases(images, cases, root / "many")
        model = root / "model.safetensors"
        export(write_untrained_model(root / "mambaformer", dataset, "nnUNetTrainerMambaFormer3D", folds), model)

        def run_segment(source: Path, *options: str) -> tuple[float, float]:
            arguments = source, "-m", model, "-o", tempfile.mkdtemp(dir=root), "--device", device, *options
            return measure_process("mambaformer", "segment", *arguments)

        def run_nnunet(source: Path) -> tuple[float, float]:
            # This variant of nnUNetv2_predict takes the model's path, so it needs no environment variable.
            arguments = "-i", source, "-o", tempfile.mkdtemp(dir=root), "-m", root / "nnunet", "-f", *range(folds)
            options = "-device", device, "--disable_tta", "--disable_progress_bar"
            return measure_process("nnUNetv2_predict_from_modelfolder", *arguments, *options)

        run_segment(one)
        cold_rows = {"segment, median of three": sorted(run_segment(one) for _ in range(3))[1]}
        rows = {"segment": run_segment(many)}
        if routes:
            other_routes = (route for route in get_args(Route) if route != "auto")
            rows |= {f"segment --route {route}": run_segment(many, "--route", route) for route in other_routes}
        if stock:
            write_untrained_model(root / "nnunet", dataset, "nnUNetTrainer", folds)
            cold_rows[NNUNET_ROW], rows[NNUNET_ROW] = run_nnunet(one), run_nnunet(many)

    print(f"Folds: {folds}. Device: {device}. Cores: {get_cpu_count()}.")
    print_table(f"{cases} cases", rows, cases)
    print_table("one case, cold start", cold_rows, 1)


if __name__ == "__main__":
    main()
