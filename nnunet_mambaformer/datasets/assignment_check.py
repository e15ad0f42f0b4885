"""Detect a file that is given as one sequence, while its name or its dataset.json says that it is another."""

from pathlib import Path

from nnunet_mambaformer.datasets.case_files import CaseFiles
from nnunet_mambaformer.datasets.file_index import get_role, parse_file_name
from nnunet_mambaformer.formats.dataset_json import find_dataset_json, get_channel_names


def find_assignment_errors(case: CaseFiles) -> list[str]:
    """Return a message for each file that is named after another of the case's channels."""
    roles = [get_role(channel) or channel for channel in case.channels]
    return [
        f"{path} is given as {role}, but its name or its dataset.json identifies it as {stated_role}. Correct the "
        "assignment, or pass --skip-quality-checks."
        for path, role in zip(case.images, roles, strict=True)
        if path and not case.volume_indices and (stated_role := _find_stated_role(path)) in set(roles) - {role}
    ]


def _find_stated_role(path: Path) -> str | None:
    """Return the sequence in the name of `path` or, for a numbered file, in its dataset.json."""
    role = file.role if (file := parse_file_name(path)) else None
    if not isinstance(role, int):
        return role
    names = get_channel_names(find_dataset_json(path.parent))
    return get_role(names[role]) or names[role] if role < len(names) else None
