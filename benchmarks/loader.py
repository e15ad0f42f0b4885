"""CPU time for one augmented batch: the device loader and nnU-Net's, both on one thread.

python benchmarks/loader.py                          # synthetic cases of BraTS size
python benchmarks/loader.py --dataset $nnUNet_preprocessed/Dataset019_BraTS2019 --patch 64 64 64

Batches differ a lot in cost, since a fifth of the samples is rotated, so the table gives each mean's standard error.
nnU-Net's deep-supervision targets are disabled here, because the device loader computes none.
"""

import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import click
import numpy as np
import torch
from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.dataloading.nnunet_dataset import comp_blosc2_params, infer_dataset_class, nnUNetDatasetBlosc2
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_mambaformer.nnunet_compat import IS_NNUNET_2_9, update_sampling_locations
from nnunet_mambaformer.resources import get_memory_limit
from nnunet_mambaformer.training.data.augmentation import Augmentation
from nnunet_mambaformer.training.data.case_cache import CaseCache
from nnunet_mambaformer.training.data.device_loader import DeviceLoader

BATCH_SIZE = 2
FOREGROUND_FRACTION = 0.33


def write_synthetic_cases(directory: Path, patch: tuple[int, ...], label_manager: LabelManager) -> None:
    """Write two heads of noise, each with a tumour of three shells, as nnU-Net's preprocessing would."""
    rng = np.random.default_rng(0)
    shape = (138, 170, 138)
    axes = np.meshgrid(*(np.linspace(-1, 1, size) for size in shape), indexing="ij", sparse=True)
    blocks, chunks = comp_blosc2_params((4, *shape), patch)
    for index in range(2):
        distance = np.sqrt(sum((axis - rng.uniform(-0.3, 0.3)) ** 2 for axis in axes))
        labels = 3 - np.digitize(distance, [0.2, 0.3, 0.45])
        labels = np.where(sum(axis**2 for axis in axes) < 1, labels, -1).astype(np.int8)[None]
        image = (rng.normal(size=(4, *shape)).round(2) * (labels >= 0)).astype(np.float32)
        locations = {label: rng.choice(np.argwhere(labels == label), 10_000) for label in (1, 2, 3)}
        properties = {} if IS_NNUNET_2_9 else {"class_locations": locations}
        nnUNetDatasetBlosc2.save_case(image, labels, properties, str(directory / f"case_{index}"), chunks, blocks)
    update_sampling_locations(directory, label_manager, thread_count=1)


def measure_cpu_seconds(make_batch: Callable[[int], object], batches: int) -> tuple[float, float]:
    """Return the mean CPU time of a batch in all threads, and its standard error."""
    make_batch(0)
    timestamps = [time.process_time()]
    for step in range(batches):
        make_batch(step + 1)
        timestamps.append(time.process_time())
    seconds = np.diff(timestamps)
    return seconds.mean(), seconds.std(ddof=1) / batches**0.5


def compare_loaders(
    directory: Path, labels: LabelManager, masks: list[bool], patch: tuple[int, ...], batches: int
) -> None:
    dataset = infer_dataset_class(str(directory))(str(directory))
    trainer = SimpleNamespace(configuration_manager=SimpleNamespace(patch_size=patch), print_to_log_file=lambda _: None)
    settings = nnUNetTrainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size(trainer)
    rotation, dummy_2d, window, mirror_axes = settings
    regions = labels.foreground_regions if labels.has_regions else None
    transforms = nnUNetTrainer.get_training_transforms(
        patch, rotation, None, mirror_axes, dummy_2d, masks, regions=regions, ignore_label=labels.ignore_label
    )
    for step in transforms.transforms:
        # nnU-Net's blur benchmarks two algorithms on the first use of each kernel size. Exclude that from the timing.
        if isinstance(blur := getattr(step, "transform", None), GaussianBlurTransform):
            for sigma in (0.5, 0.75, 1):
                blur.apply({"image": torch.zeros(1, *patch)}, apply_to_channel=[True], sigmas=[[sigma] * 3])
    nnunet_loader = nnUNetDataLoader(
        dataset, BATCH_SIZE, window, patch, labels, FOREGROUND_FRACTION, transforms=transforms
    )

    def measure_device_loader(cache_bytes: int) -> tuple[float, float]:
        cache = CaseCache(cache_bytes)
        for name in dataset.identifiers:
            cache.open_case(dataset, name)
        loader = DeviceLoader(
            dataset,
            cache,
            patch_size=patch,
            batch_size=BATCH_SIZE,
            label_manager=labels,
            augmentation=Augmentation(*settings, masks),
            oversample_foreground_percent=FOREGROUND_FRACTION,
            device=torch.device("cpu"),
            seed=0,
            fold=0,
            steps_per_epoch=batches,
        )
        result = measure_cpu_seconds(lambda step: loader.load_batch(0, step), batches)
        loader.close()
        return result

    np.random.seed(0)
    torch.manual_seed(0)
    rows = {
        "nnU-Net": measure_cpu_seconds(lambda _: nnunet_loader.generate_train_batch(), batches),
        "device, cached": measure_device_loader(get_memory_limit() // 2),
        "device, streamed": measure_device_loader(0),
    }
    print(f"{len(dataset.identifiers)} cases, patch {' x '.join(map(str, patch))}, {batches} batches of {BATCH_SIZE}")
    print(f"{'loader':18}{'CPU s a batch':>18}{'speed-up':>10}")
    for name, (mean, error) in rows.items():
        print(f"{name:18}{mean:10.3f} ± {error:.3f}{rows['nnU-Net'][0] / mean:9.1f}x")


@click.command(help=__doc__)
@click.option("--dataset", type=click.Path(exists=True, path_type=Path), help="A dataset in nnUNet_preprocessed.")
@click.option("--patch", type=int, nargs=3, default=(128, 160, 112), show_default=True, help="The patch size.")
@click.option("--batches", type=click.IntRange(2), default=100, show_default=True, help="Batches to time.")
def main(dataset: Path | None, patch: tuple[int, ...], batches: int) -> None:
    torch.set_num_threads(1)
    if dataset:
        plans = PlansManager(str(dataset / "nnUNetPlans.json"))
        configuration = plans.get_configuration("3d_fullres")
        labels = plans.get_label_manager(json.loads((dataset / "dataset.json").read_text()))
        compare_loaders(
            dataset / configuration.data_identifier, labels, configuration.use_mask_for_norm, patch, batches
        )
        return
    with tempfile.TemporaryDirectory() as directory:
        labels = LabelManager({"background": 0, "WT": (1, 2, 3), "TC": (2, 3), "ET": 3}, [1, 2, 3])
        write_synthetic_cases(Path(directory), patch, labels)
        compare_loaders(Path(directory), labels, [True] * 4, patch, batches)


if __name__ == "__main__":
    main()
