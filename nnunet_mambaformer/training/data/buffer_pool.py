"""Host and device buffers, and uploads. The loader's device-specific code is here."""

import math
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

# The host may queue this many steps ahead of the GPU. Each one holds a batch in GPU memory.
MAX_QUEUED_STEPS = 3

# All loaders use one stream, since they share the cases that one of them uploads.
_get_side_stream = cache(torch.cuda.Stream)


class BufferPool:
    """Allocates uninitialised tensors for `device`, and uploads them. Thread-safe.

    torch caches freed GPU memory and pinned memory. Pageable memory is returned to the operating system, and the page
    faults on reallocation took a third of a batch's time, so it is pooled here until `clear`.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = _get_side_stream(device) if device.type == "cuda" else None
        self._step_events: deque[torch.cuda.Event] = deque()
        self._free_blocks: defaultdict[int, list[np.ndarray]] = defaultdict(list)

    def allocate_device(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if self._device.type == "cpu":
            return self.allocate_host(shape, dtype)
        return torch.empty(shape, dtype=dtype, device=self._device)

    def allocate_host(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if self._stream is not None:
            return torch.empty(shape, dtype=dtype, pin_memory=True)
        byte_count = math.prod(shape) * dtype.itemsize
        # Powers of two, so that crops of different sizes can share blocks. Untouched pages cost nothing.
        capacity = 1 << (byte_count - 1).bit_length()
        free_blocks = self._free_blocks[capacity]
        try:
            block = free_blocks.pop()
        except IndexError:
            block = torch.empty(capacity, dtype=torch.uint8).numpy()
        # The tensor and all its views keep `array` alive, so the block is reused only after the last one is deleted.
        array = block[:byte_count]
        weakref.finalize(array, free_blocks.append, block)
        return torch.from_numpy(array).view(dtype).view(tuple(shape))

    def upload(self, tensor: Tensor) -> Tensor:
        """Return `tensor` on the device, without waiting for the copy."""
        return tensor.to(self._device, non_blocking=self._stream is not None)

    def run_on_side_stream(self, build_batch: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        """Call `build_batch`. On a GPU its kernels overlap the previous step's, many of which are small."""
        if self._stream is None:
            return build_batch()
        compute_stream = torch.cuda.current_stream(self._device)
        self._step_events.append(compute_stream.record_event(torch.cuda.Event(blocking=True)))
        if len(self._step_events) > MAX_QUEUED_STEPS:
            self._step_events.popleft().synchronize()
        with torch.cuda.stream(self._stream):
            batch = build_batch()
        compute_stream.wait_stream(self._stream)
        for tensor in batch.values():
            tensor.record_stream(compute_stream)  # Otherwise the next batch could reuse its memory during the step.
        return batch

    def clear(self) -> None:
        """Free the pooled blocks."""
        while self._free_blocks:
            self._free_blocks.popitem()[1].clear()
