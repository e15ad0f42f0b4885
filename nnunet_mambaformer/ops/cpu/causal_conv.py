"""The causal convolution's kernels, with its SiLU. An item is one chunk of one sequence."""

from nnunet_mambaformer.ops.cpu.arithmetic import silu, silu_slope
from nnunet_mambaformer.ops.cpu.launch import Kernel
from nnunet_mambaformer.ops.cpu.simd import LANES, Pointer, zeros
from nnunet_mambaformer.ops.interface import CHUNK


@Kernel
def forward(
    worker: int, first: int, last: int, length: int, channels: int, width: int,
    x: Pointer, x_row: int, taps: Pointer, slope: bool, out: Pointer,
) -> None:  # fmt: skip
    """`taps` is (width + 1, channels): the weight of each lag, then the bias. `slope` gives the SiLU's derivative."""
    for item in range(first, last):
        sequence, chunk = divmod(item, -(-length // CHUNK))
        for t in range(chunk * CHUNK, min((chunk + 1) * CHUNK, length)):
            token = sequence * length + t
            for c in range(0, channels, LANES):
                total = taps[width * channels + c]
                for lag in range(min(width, t + 1)):
                    total += taps[lag * channels + c] * x[(token - lag) * x_row + c]
                out[token * channels + c] = silu_slope(total) if slope else silu(total)


@Kernel
def backward(
    worker: int, first: int, last: int, length: int, channels: int, width: int,
    x: Pointer, x_row: int, taps: Pointer, grad: Pointer, dx: Pointer, dtaps: Pointer,
) -> None:  # fmt: skip
    """`grad` is that of the SiLU's input. `dtaps` starts as zeros, one set for each worker."""
    dtaps += worker * (width + 1) * channels
    for item in range(first, last):
        sequence, chunk = divmod(item, -(-length // CHUNK))
        for t in range(chunk * CHUNK, min((chunk + 1) * CHUNK, length)):
            token = sequence * length + t
            for c in range(0, channels, LANES):
                total, value = zeros(), x[token * x_row + c]
                for lag in range(min(width, length - t)):
                    later = grad[(token + lag) * channels + c]
                    total += taps[lag * channels + c] * later
                    dtaps[lag * channels + c] += value * later
                dx[token * channels + c] = total
                dtaps[width * channels + c] += grad[token * channels + c]
