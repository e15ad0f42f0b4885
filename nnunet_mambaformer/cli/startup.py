"""Process-wide settings that shorten a cold start of `segment`. The library functions never apply them."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from nnunet_mambaformer.utils.startup import hide_module, prefault_heap

# The activations of one pass over a brain at 1 mm, and the largest share of the job's memory to spend on them.
PREFAULT_BYTES, MAX_PREFAULT_FRACTION = 1_800_000_000, 0.125


@contextmanager
def speed_up_imports() -> Iterator[None]:
    """Configure the process for inference. Import torch and the package's inference modules inside the context."""
    # Garbage collection of the modules' objects, during import and at exit, would nearly double the import time.
    gc.disable()
    from nnunet_mambaformer.resources import get_cpu_count, get_memory_limit, keep_freed_memory, limit_spin_waiting

    limit_spin_waiting()
    keep_freed_memory(single_arena=True)
    if get_cpu_count() > 1:
        prefault_heap(min(PREFAULT_BYTES, int(MAX_PREFAULT_FRACTION * get_memory_limit())))
    with hide_module("pydicom"):  # nibabel would import it, for 0.2 s, to parse a header extension that is not used.
        import nibabel  # noqa: F401
    yield
    gc.freeze()
    gc.enable()
