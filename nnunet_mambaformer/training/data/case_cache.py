"""Preprocessed cases, cached on the GPU and in host memory while they fit, and read from their files beyond that."""

import math
import threading
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetBaseDataset

from nnunet_mambaformer.nnunet_compat import load_sampling_locations


@dataclass(frozen=True)
class TrainingCase:
    """One preprocessed case. `image` and `labels` are arrays, or open files that read only the requested slice.

    Attributes:
        image: Intensities, (C, D, H, W). A tensor once it is on the training device.
        labels: Labels, (1, D, H, W), with -1 outside the non-zero mask.
        sampling_locations: Voxel coordinates (N, 3) for each label or region that occurs in the case.
    """

    image: Any
    labels: Any
    sampling_locations: dict[int | tuple[int, ...], np.ndarray]

    @property
    def nbytes(self) -> int:
        """The size of the case once it is loaded."""
        volume_bytes = sum(math.prod(volume.shape) * volume.dtype.itemsize for volume in (self.image, self.labels))
        return volume_bytes + sum(voxels.nbytes for voxels in self.sampling_locations.values())


class CaseCache:
    """Caches the first requested cases, up to `max_bytes`. Thread-safe, so loaders can share it.

    There is no eviction: cases are sampled uniformly, so every subset has the same hit rate, and a replacement would
    read a whole case where the patch needs only a part.

    Args:
        max_bytes: The limit on host memory.
        device_dtype: The dtype of the images that `move_to_device` stores.

    Attributes:
        is_device_enabled: While it is false, `move_to_device` does nothing.
    """

    def __init__(self, max_bytes: int, device_dtype: torch.dtype = torch.float32) -> None:
        self.device_dtype = device_dtype
        self.device_bytes = 0
        self.is_device_enabled = True
        self.max_bytes = max_bytes
        self.used_bytes = 0
        self._cases: dict[tuple[str, str], TrainingCase] = {}
        self._reserved_keys: set[tuple[str, str]] = set()
        self._lock = threading.Lock()

    def open_case(self, dataset: nnUNetBaseDataset, name: str) -> TrainingCase:
        """Return the case in memory if it is cached or fits into the cache, and otherwise as open files."""
        key = (dataset.source_folder, name)
        if key in self._cases:
            return self._cases[key]
        image, labels = dataset.load_case(name)[:2]
        if image.shape[1:] != labels.shape[1:]:
            raise ValueError(f"its image has shape {image.shape[1:]}, but its labels have {labels.shape[1:]}")
        case = TrainingCase(image, labels, load_sampling_locations(dataset, name))
        with self._lock:
            if key in self._reserved_keys or self.used_bytes + case.nbytes > self.max_bytes:
                return case
            self._reserved_keys.add(key)
            self.used_bytes += case.nbytes
        # A slice of a memory-mapped .npy file does not own its data, and would keep the file open.
        image, labels = (np.require(np.asarray(volume[:]), requirements="O") for volume in (image, labels))
        self._cases[key] = TrainingCase(image, labels, case.sampling_locations)
        return self._cases[key]

    def move_to_device(self, dataset: nnUNetBaseDataset, name: str, device: torch.device) -> None:
        """Move a cached case's image to `device` if it fits. The labels stay on the host, where they are searched."""
        key = (dataset.source_folder, name)
        case = self._cases.get(key)
        if not self.is_device_enabled or case is None or isinstance(case.image, torch.Tensor):
            return
        byte_count = case.image.size * self.device_dtype.itemsize
        if byte_count <= get_spare_device_bytes(device, self.device_bytes):
            self._cases[key] = replace(case, image=torch.from_numpy(case.image).to(device).to(self.device_dtype))
            self.device_bytes += byte_count
            with self._lock:
                self.used_bytes -= case.image.nbytes


def get_spare_device_bytes(device: torch.device, cached_bytes: int) -> int:
    """Return the room for more cases. They may fill half of a GPU, and must leave a quarter of it free."""
    if device.type != "cuda":
        return 0
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    return min(total_bytes // 2 - cached_bytes, free_bytes - total_bytes // 4)
