"""Batches for training and validation, augmented on the training device."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetBaseDataset
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import Tensor
from torch.nn import functional as F

from nnunet_mambaformer.training.data.augmentation import Augmentation, AugmentationParameters
from nnunet_mambaformer.training.data.buffer_pool import BufferPool
from nnunet_mambaformer.training.data.case_cache import CaseCache
from nnunet_mambaformer.training.data.cropping import CropBuffer, read_crop
from nnunet_mambaformer.training.data.patch_schedule import PatchSchedule
from nnunet_mambaformer.training.data.resampling import resample_crop
from nnunet_mambaformer.training.data.sampling import WindowSampler
from nnunet_mambaformer.training.error_handling import translate_case_errors

Sample = tuple[str, CropBuffer, AugmentationParameters]  # The case's name comes first.


class DeviceLoader:
    """nnU-Net's sampling and augmentation for 3D patches.

    Threads prefetch crops on the host, and `load_batch` augments them on the device. Every
    sample has its own generator, so a batch depends only on the seed, fold, rank, epoch, step and `augmentation`.

    Args:
        dataset: The cases to sample from.
        cache: May be shared with other loaders.
        batch_size: Samples for this rank.
        augmentation: None for validation.
        oversample_foreground_percent: The fraction of this rank's samples that is centred on foreground, from 0 to 1.
        probabilistic_oversampling: Use that fraction as each sample's probability, not for the batch's last samples.
        steps_per_epoch: Lets prefetching continue into the next epoch.
        patch_schedule: The patch size of each step. By default it is always `patch_size`.
        thread_count: Number of reader threads.
    """

    def __init__(
        self,
        dataset: nnUNetBaseDataset,
        cache: CaseCache,
        *,
        patch_size: Sequence[int],
        batch_size: int,
        label_manager: LabelManager,
        augmentation: Augmentation | None,
        oversample_foreground_percent: float,
        probabilistic_oversampling: bool = False,
        device: torch.device,
        seed: int,
        fold: int | str,
        rank: int = 0,
        steps_per_epoch: int,
        patch_schedule: PatchSchedule | None = None,
        thread_count: int = 2,
    ) -> None:
        self._dataset = dataset
        self._cache = cache
        self._patch_size = tuple(map(int, patch_size))
        self._batch_size = batch_size
        self._augmentation = augmentation
        self._foreground_fraction = oversample_foreground_percent
        self._probabilistic = probabilistic_oversampling
        self.steps_per_epoch = steps_per_epoch
        self._seed_key = (seed, 0 if fold == "all" else int(fold) + 1, rank, int(augmentation is None))
        self._schedule = patch_schedule or PatchSchedule([self._patch_size], 1)
        window_size = np.array(augmentation.initial_patch_size if augmentation else patch_size)
        self._samplers = {
            size: WindowSampler(size, window_size * size // self._patch_size, label_manager)
            for size in self._schedule.sizes
        }
        self._masked_channels = np.flatnonzero(augmentation.use_mask_for_norm).tolist() if augmentation else []
        self._regions = _get_target_regions(label_manager)
        self._device = device
        self._buffers = BufferPool(device)
        # A step at the planned patch size allocates its memory before the cache takes any.
        cache.is_device_enabled = False
        self._readers = ThreadPoolExecutor(thread_count, thread_name_prefix="loader")
        # One sample per thread, plus one batch to absorb a slow read.
        self._prefetch_count = -(-thread_count // batch_size) + 1
        self._pending: dict[tuple[int, int], list[Future[Sample]]] = {}

    def load_batch(self, epoch: int, step: int) -> dict[str, Tensor]:
        """Return one batch on the device. Steps may be requested in any order; the following ones are prefetched.

        Returns:
            "data", float32 (B, C, D, H, W) in channels-last layout, and "target", either int16 labels
            (B, 1, D, H, W) or one bool map per region, followed by one for the ignore label if there is one.
        """
        samples = [future.result() for future in self._submit_reads(epoch, step)]
        patch_size = self._get_sampler(epoch, step).patch_size.tolist()
        batch = self._buffers.run_on_side_stream(lambda: self._assemble_batch(samples, patch_size))
        if self._augmentation and tuple(patch_size) == self._patch_size:
            self._cache.is_device_enabled = True
        return batch

    def close(self) -> None:
        """Stop the reader threads and free the prefetched crops."""
        self._readers.shutdown(cancel_futures=True)
        self._pending.clear()
        self._buffers.clear()

    def _get_sampler(self, epoch: int, step: int) -> WindowSampler:
        return self._samplers[self._schedule.get_size(epoch * self.steps_per_epoch + step)]

    def _assemble_batch(self, samples: list[Sample], patch_size: list[int]) -> dict[str, Tensor]:
        channels = len(samples[0][1].image)
        data = self._buffers.allocate_device((len(samples), *patch_size, channels), torch.float32).movedim(-1, 1)
        labels = []
        for (name, crop, parameters), out in zip(samples, data, strict=True):
            labels.append(self._augment_sample(crop, parameters, out))
            self._cache.move_to_device(self._dataset, name, self._device)
        return {"data": data, "target": self._build_target(torch.stack(labels).clamp_(min=0))}

    def _submit_reads(self, epoch: int, step: int) -> list[Future[Sample]]:
        """Submit the reads of this batch and the following ones, and return this batch's futures."""
        batch_index = epoch * self.steps_per_epoch + step
        following = (divmod(batch_index + n + 1, self.steps_per_epoch) for n in range(self._prefetch_count))
        required_keys = [(epoch, step), *following]
        for stale_key in self._pending.keys() - required_keys:
            for future in self._pending.pop(stale_key):
                future.cancel()
        for key in required_keys:
            if key not in self._pending:
                self._pending[key] = [self._readers.submit(self._read_sample, *key, i) for i in range(self._batch_size)]
        return self._pending.pop((epoch, step))

    def _read_sample(self, epoch: int, step: int, index: int) -> Sample:
        """Sample the case, position and augmentation of one patch, and read its crop. This runs in a reader thread."""
        rng = np.random.default_rng([*self._seed_key, epoch, step, index])
        name = self._dataset.identifiers[rng.integers(len(self._dataset.identifiers))]
        if self._probabilistic:
            force_foreground = rng.random() < self._foreground_fraction
        else:
            force_foreground = index >= round(self._batch_size * (1 - self._foreground_fraction))
        sampler, augmentation = self._get_sampler(epoch, step), self._augmentation
        with translate_case_errors(name, self._dataset.source_folder):
            case = self._cache.open_case(self._dataset, name)
            parameters = (
                augmentation.sample_parameters(rng, case.image.shape[0]) if augmentation else AugmentationParameters()
            )
            start = sampler.sample_start(rng, case, force_foreground)
            crop = read_crop(
                case, start, sampler.window_size, sampler.patch_size, parameters.matrix, self._buffers, parameters.waves
            )
            return name, crop, parameters

    def _augment_sample(self, crop: CropBuffer, parameters: AugmentationParameters, out: Tensor) -> Tensor:
        """Write the augmented image to `out`, and return its labels."""
        # An uploaded crop is rounded like a cached image, so that a batch does not depend on what is cached.
        image, labels = self._buffers.upload(crop.image).to(self._cache.device_dtype), self._buffers.upload(crop.labels)
        image = (image if crop.image_padding is None else F.pad(image, crop.image_padding)).float().contiguous()
        if crop.warp:
            image, labels = resample_crop(image, labels, crop.warp, out.shape[1:], self._buffers)
        parameters.apply_intensity_transforms(image)
        if self._masked_channels:
            # On a CPU a product is many times faster than masked_fill.
            nonzero_mask = (labels >= 0).to(image.dtype)
            for channel in self._masked_channels:
                image[channel].mul_(nonzero_mask)
        for source, destination in zip(image, out, strict=True):
            destination.copy_(source.flip(parameters.mirror_axes) if parameters.mirror_axes else source)
        return labels.flip(parameters.mirror_axes)

    def _build_target(self, labels: Tensor) -> Tensor:
        if self._regions is None:
            return labels[:, None]
        target = labels.new_zeros((len(labels), len(self._regions), *labels.shape[1:]), dtype=torch.bool)
        for label in set().union(*self._regions):
            mask = labels == label
            for index, region in enumerate(self._regions):
                if label in region:
                    target[:, index].bitwise_or_(mask)
        return target


def _get_target_regions(label_manager: LabelManager) -> list[set[int]] | None:
    """Return the labels of each target channel, or None if the target is a label map."""
    if not label_manager.has_regions:
        return None
    ignored = [label_manager.ignore_label] if label_manager.has_ignore_label else []
    return [set(np.atleast_1d(region).tolist()) for region in (*label_manager.foreground_regions, *ignored)]
