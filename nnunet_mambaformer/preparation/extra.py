"""Import the packages of the `scanner` extra."""

from importlib import import_module
from types import ModuleType

from nnunet_mambaformer.errors import InputError

INSTALL_HINT = 'Install the scanner extra: run pip install ".[scanner]" in the clone of nnunet-mambaformer.'


def import_extra(module_name: str) -> ModuleType:
    """Import `module_name`, or raise `InputError` with the command that installs it."""
    try:
        return import_module(module_name)
    except ModuleNotFoundError as error:
        raise InputError(f"The module {error.name} is not installed. {INSTALL_HINT}") from error
