"""Select the cache directory of compiled Numba kernels."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import platformdirs


def compile_cached(compiler: Callable[..., Any], *args: Any, version: str = "", **options: Any) -> Callable[[Any], Any]:
    """Return a Numba decorator that caches in the user's cache directory: `@compile_cached(numba.njit, nogil=True)`.

    Numba's default is the package directory, which may be read-only and which pip would not remove on uninstalling.
    `NUMBA_CACHE_DIR` takes precedence. Numba invalidates a kernel only when its own source file changes, so `version`
    must change with any other source that is compiled into it.
    """
    config: Any = numba.config  # Its attributes are created at run time.

    def decorate(function: Any) -> Any:
        user_directory = config.CACHE_DIR
        root = Path(user_directory) if user_directory else platformdirs.user_cache_path("nnunet-mambaformer")
        config.CACHE_DIR = str(root / version)
        try:
            return compiler(*args, cache=True, **options)(function)
        finally:
            config.CACHE_DIR = user_directory

    return decorate
