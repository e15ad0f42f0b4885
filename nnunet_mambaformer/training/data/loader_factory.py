"""Choose the device loader or nnU-Net's. With either, a batch depends only on its index, so resuming is exact."""

import itertools
import random
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

import numpy as np
import torch
from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.default_n_proc_DA import get_allowed_n_proc_DA
from torch.utils.data import DataLoader, Dataset

from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.model.build import get_patch_multiples
from nnunet_mambaformer.model.settings import Settings
from nnunet_mambaformer.resources import LOADER_START_METHOD, get_cpu_count, get_loader_cpu_count
from nnunet_mambaformer.training.data.augmentation import STRENGTHS, Augmentation
from nnunet_mambaformer.training.data.case_cache import CaseCache
from nnunet_mambaformer.training.data.device_loader import DeviceLoader
from nnunet_mambaformer.training.data.patch_schedule import PatchSchedule, scale_patch_size
from nnunet_mambaformer.utils.environment import override_environment

BatchIterator = Generator[dict[str, Any], None, None]

MAX_READER_THREADS = 6


def seed_generators(*key: int | str) -> None:
    """Seed the global generators of Python, NumPy and torch from `key`, such as (seed, fold, epoch, step)."""
    random.seed(repr(key))
    np.random.seed(random.getrandbits(32))
    torch.manual_seed(random.getrandbits(63))


def get_rank_cpu_count(trainer: nnUNetTrainer) -> int:
    """Return this rank's share of the job's CPUs."""
    cpu_count = get_cpu_count() if trainer.device.type == "cpu" else get_loader_cpu_count()
    return max(cpu_count // trainer.local_world_size, 1)


def needs_nnunet_loader(trainer: nnUNetTrainer) -> bool:
    """Return whether the trainer uses transforms that the device loader does not implement."""
    hooks = ("get_training_transforms", "get_validation_transforms")
    return trainer.is_cascaded or any(
        getattr(type(trainer), hook) is not getattr(nnUNetTrainer, hook) for hook in hooks
    )


def create_loaders(
    trainer: nnUNetTrainer, settings: Settings, start_step: int, cpu_count: int, cache_bytes: int
) -> tuple[BatchIterator, BatchIterator]:
    """Return the training batches from `start_step` of the trainer's current epoch, and the validation batches."""
    step_counts = trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch
    start_indices = trainer.current_epoch * step_counts[0] + start_step, trainer.current_epoch * step_counts[1]
    if needs_nnunet_loader(trainer):
        trainer.print_to_log_file("nnU-Net's loader ignores the settings patch_scales and augmentation.")
        worker_count = min(get_allowed_n_proc_DA(), cpu_count - 1)
        # With 0 processes, nnU-Net wraps its loaders without starting workers.
        with override_environment(nnUNet_n_proc_DA="0"):
            loaders = [augmenter.data_loader for augmenter in nnUNetTrainer.get_dataloaders(trainer)]
        key = settings.seed, trainer.fold, trainer.global_rank
        datasets = _SeededBatches(loaders[0], (*key, "training")), _SeededBatches(loaders[1], (*key, "validation"))
        return (
            _start_workers(datasets[0], start_indices[0], worker_count, trainer.device),
            _start_workers(datasets[1], start_indices[1], worker_count // 2, trainer.device),
        )

    configuration = trainer.configuration_manager
    rotation, dummy_2d, window_size, mirror_axes = trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
    strength = STRENGTHS[settings.augmentation]
    training_augmentation = Augmentation(
        rotation, dummy_2d, window_size, mirror_axes, configuration.use_mask_for_norm, strength
    )
    multiples = get_patch_multiples(settings, configuration.configuration)
    sizes = [scale_patch_size(configuration.patch_size, scale, multiples) for scale in settings.patch_scales]
    patch_schedule = PatchSchedule(sizes, settings.step_count)
    trainer.print_to_log_file(f"Training patch sizes, in stages of equal length: {sizes}")
    # Other normalization schemes may exceed float16's range.
    is_standardized = set(configuration.normalization_schemes) <= {"ZScoreNormalization", "CTNormalization"}
    cache = CaseCache(
        cache_bytes, torch.float16 if is_standardized and trainer.device.type == "cuda" else torch.float32
    )
    training, validation = (
        DeviceLoader(
            dataset,
            cache,
            patch_size=configuration.patch_size,
            batch_size=trainer.batch_size,
            label_manager=trainer.label_manager,
            augmentation=augmentation,
            oversample_foreground_percent=trainer.oversample_foreground_percent,
            probabilistic_oversampling=trainer.probabilistic_oversampling,
            device=trainer.device,
            seed=settings.seed,
            patch_schedule=patch_schedule if augmentation else None,
            fold=trainer.fold,
            rank=trainer.global_rank,
            steps_per_epoch=step_count,
            thread_count=min(max(cpu_count - 1, 1), MAX_READER_THREADS),
        )
        for dataset, augmentation, step_count in zip(
            trainer.get_tr_and_val_datasets(), (training_augmentation, None), step_counts, strict=True
        )
    )
    return _iterate_batches(training, start_indices[0]), _iterate_batches(validation, start_indices[1])


def _iterate_batches(loader: DeviceLoader, start_index: int) -> BatchIterator:
    with closing(loader):
        for index in itertools.count(start_index):
            yield loader.load_batch(*divmod(index, loader.steps_per_epoch))


class _SeededBatches(Dataset):
    """nnU-Net's loader and transforms, seeded per batch. nnU-Net's own workers return batches in arbitrary order."""

    def __init__(self, loader: nnUNetDataLoader, key: tuple[int | str, ...]) -> None:
        self.loader = loader
        self.key = key
        for transform in getattr(loader.transforms, "transforms", ()):
            if isinstance(blur := getattr(transform, "transform", transform), GaussianBlurTransform):
                blur.benchmark = False  # Selecting the algorithm by timing is not deterministic.

    def __getitem__(self, index: int) -> dict[str, Any]:
        seed_generators(*self.key, index)
        batch = self.loader.generate_train_batch()
        return {"data": batch["data"], "target": batch["target"]}


def _start_workers(batches: Dataset, start_index: int, worker_count: int, device: torch.device) -> BatchIterator:
    """Start the workers eagerly: if forked after a training step, they would retain a copy of the step's memory."""
    loader = DataLoader(
        batches,
        batch_size=None,
        sampler=itertools.count(start_index),
        num_workers=worker_count,
        pin_memory=device.type == "cuda",
        multiprocessing_context=LOADER_START_METHOD if worker_count else None,
    )
    return _translate_worker_errors(iter(loader), worker_count)


def _translate_worker_errors(batches: Iterator[dict[str, Any]], worker_count: int) -> BatchIterator:
    try:
        yield from batches
    except RuntimeError as error:
        if "DataLoader worker (pid" not in str(error):  # torch has no exception type for a killed worker.
            raise
        raise InputError(
            "A data loader process was killed, usually because memory ran out. "
            f"Set nnUNet_n_proc_DA below {worker_count}.\n{error}"
        ) from None
