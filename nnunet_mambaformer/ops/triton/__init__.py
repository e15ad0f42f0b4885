"""The backend in Triton, which compiles on first use and needs no CUDA toolkit."""
