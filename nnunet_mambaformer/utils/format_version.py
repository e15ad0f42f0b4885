"""The version check that all stored formats share."""

from nnunet_mambaformer.errors import InputError


def check_format_version(version: object, latest_version: int, source: object) -> None:
    """Raise `InputError` unless `version` is an integer from 1 to `latest_version`. `source` names the file."""
    if type(version) is not int or version < 1:
        raise InputError(f"{source} has the invalid format version {version!r}. Restore it from a copy.")
    if version > latest_version:
        raise InputError(
            f"{source} has format version {version}; this release reads up to {latest_version}. "
            "Upgrade nnunet-mambaformer."
        )
