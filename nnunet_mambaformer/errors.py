"""The exceptions that the CLI reports as a message instead of a traceback."""

from collections.abc import Iterable


class InputError(Exception):
    """Invalid user input. The message names the case or file, the actual and expected values, and the fix."""


class CaseError(InputError):
    """All validation errors of one case. The message has one line per error."""

    def __init__(self, case_name: str, error_messages: Iterable[str]) -> None:
        self.case_name, self.error_messages = case_name, tuple(error_messages)
        super().__init__(self.case_name, self.error_messages)

    def __str__(self) -> str:
        return "\n".join(f"Case {self.case_name}: {message}" for message in self.error_messages)


class UnsupportedModelError(InputError):
    """A valid nnU-Net model that `export` and `segment` cannot run, so it requires nnUNetv2_predict."""
