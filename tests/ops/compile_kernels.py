"""Compile the Triton kernels for a GPU that need not be present: `python compile_kernels.py 90:bfloat16 ...`.

The launchers run on meta tensors, and each launch stops after `triton.compile`. So the kernels get exactly the dtypes
and specializations that the network gives them. Prints each kernel's resource usage as JSON.
"""

import json
import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from nnunet_mambaformer.ops.triton import backend, layers

# The largest shared memory of one block, from the CUDA C++ Programming Guide's table of compute capabilities.
SHARED_MEMORY_BYTES = {75: 64 * 1024, 80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}


def launch_kernels(dtype):
    u, z = torch.empty(2, 35840, 192, dtype=dtype).chunk(2, dim=-1)
    _, B, C = torch.empty(2, 35840, 35, dtype=dtype).split([3, 16, 16], dim=-1)
    scan = (u, u.contiguous(), torch.empty(96, 16), B, C, torch.empty(96), z, torch.empty(96), True)
    out, states = backend.scan_forward(*scan)
    backend.scan_backward(out, *scan, states)
    conv = (u, torch.empty(96, 4), torch.empty(96))
    backend.conv_backward(backend.conv_forward(*conv), *conv)

    for channels, weight_shape in ((32, (16, 32)), (16, (16, 16)), (48, (48, 1))):
        x, weight = torch.empty(2, 128, 160, 112, channels, dtype=dtype), torch.empty(*weight_shape, 3, 3, 3)
        with suppress(NotImplementedError):
            layers.compute_weight_gradient(x, layers.convolve(x, weight), weight)
    output, statistics = layers.normalize(x, x, torch.empty(48), torch.empty(48), 1e-5, 0.01)
    layers.compute_norm_gradients(x, x, output, torch.empty(48), statistics, 0.01, True)
    layers.join_patches(*layers.split_patches(x, (4, 4, 4)), (4, 4, 4))


def compile_kernels(capability, dtype):
    kernels = []
    run = triton.JITFunction.run

    def compile_only(kernel, *arguments, **options):
        kernels.append(run(kernel, *arguments, **options | {"warmup": True}))

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,  # Kernels are cached by device.
        get_current_stream=lambda device: 0,
    )
    properties = SimpleNamespace(major=capability // 10, shared_memory_per_block_optin=SHARED_MEMORY_BYTES[capability])
    triton.runtime.driver.set_active(driver)
    with (
        torch.device("meta"),
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch("torch.cuda.get_device_properties", return_value=properties),
    ):
        launch_kernels(dtype)
    return kernels


def describe_kernel(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {
        "name": kernel.name,
        "registers": int(registers),
        "spilled_bytes": int(stack),
        "shared_bytes": kernel.metadata.shared,
        "shuffles": kernel.asm["ptx"].count("shfl.sync"),
        "atomics": len(re.findall(r"\b(atom|red)\.", kernel.asm["ptx"])),
    }


if __name__ == "__main__":
    report = {}
    for target in sys.argv[1:]:
        capability, dtype = target.split(":")
        report[target] = list(map(describe_kernel, compile_kernels(int(capability), getattr(torch, dtype))))
    print(json.dumps(report, indent=2))
