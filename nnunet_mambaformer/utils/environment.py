"""Set environment variables temporarily, for libraries that take their configuration only from there."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def override_environment(**variables: str) -> Iterator[None]:
    """Set `variables` for the whole process, and restore or unset each on exit."""
    previous_values = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - previous_values.keys():
            os.environ.pop(name, None)
        os.environ.update(previous_values)
