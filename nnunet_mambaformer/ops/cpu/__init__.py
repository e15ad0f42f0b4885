"""Numba kernels for the CPU: the scan's backend, and the layers that PyTorch runs slowly at this network's widths.

All work in float32, channels last, sixteen channels to a vector. `simd` gives Numba that vector, and `launch` runs a
kernel on torch's threads.
"""
