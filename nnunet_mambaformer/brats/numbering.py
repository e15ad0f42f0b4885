"""Resolve a directory's label numbering and edition from its `dataset.json`, file names, values and shapes.

One file is not enough: 4 has three meanings, 1 and 2 may be swapped, and many low-grade tumours have no ET.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from nnunet_mambaformer.brats.editions import (
    EDITIONS,
    NUMBERINGS,
    STORED_NUMBERING,
    Edition,
    Numbering,
    get_dataset_edition,
    get_dataset_numbering,
)
from nnunet_mambaformer.brats.label_swap_check import SwapEvidence, measure_swap_evidence, partition_by_outer_class
from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.formats.dataset_json import DatasetJson, get_foreground_labels
from nnunet_mambaformer.utils.formatting import format_name_list

# Oldest first. Post-treatment scans, added in 2024, number their time points from 100.
_EDITION_NAME_PATTERNS = {
    "2018": r"brats1[78]_",
    "2019": r"brats19_",
    "2020": r"brats20_",
    "2021": r"brats202[12]_\d{5}",
    "2023": r"brats-(gli-\d+-0|ssa-|goat-)",
    "2023-men": r"brats-men-",
    "2023-met": r"brats-met-",
    "2024": r"brats-gli-\d+-[1-9]",
    "2024-ped": r"brats-ped-",
    "decathlon": r"brats_\d{3}(?!\d)",
}
_DISTINCT_NUMBERING_NAMES = ("2021", "2023", "2024", "2024-ped", "nnunet", "hd-glio", "deepbratumia")
# The smallest share of the label maps that counts as a second numbering, without and with --numbering.
MIN_MIXED_SHARE, _MIN_MIXED_SHARE_IF_EXPLICIT = 0.05, 0.2


@dataclass(frozen=True)
class ResolvedNumbering:
    """A directory's numbering and the evidence for it. `errors` has a message for each file with another value."""

    numbering: Numbering
    reason: str
    is_explicit: bool = False
    from_dataset_json: bool = False
    errors: dict[Path, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"numbering {self.numbering}, from {self.reason}"


def resolve_numbering(
    directory: Path,
    values: Mapping[Path, Collection[int]],
    dataset_json: DatasetJson | None = None,
    *,
    requested: str | None = None,
    option: str = "--numbering",
    edition: Edition | None = None,
    default: Numbering | None = None,
    is_reference: bool = False,
    check_shapes: bool = True,
) -> ResolvedNumbering:
    """Return the numbering from `requested`, else from `dataset_json`, else from the names and values.

    Args:
        directory: The directory of the label maps, for messages.
        values: The non-zero values in each label map.
        dataset_json: The `dataset.json` that describes the label maps.
        requested: The user's choice, a key of `NUMBERINGS`. It is not checked against the shapes.
        option: The option that sets `requested`, for messages.
        edition: The edition that the user has named. It overrides the names and values.
        default: The numbering to use if the values fit it and the names identify no edition.
        is_reference: False for predictions, whose values nnU-Net takes from "regions_class_order".
        check_shapes: Whether to check that oedema surrounds the core.

    Raises:
        InputError: If several numberings fit and give different results, or the shapes contradict the numbering.
    """
    if requested is not None:
        if requested not in NUMBERINGS:
            raise InputError(f"{option} is {requested!r}; expected one of {', '.join(NUMBERINGS)}.")
        result = ResolvedNumbering(NUMBERINGS[requested], option, is_explicit=True)
    elif numbering := get_dataset_numbering(dataset_json, predicted=not is_reference):
        result = ResolvedNumbering(numbering, "dataset.json", from_dataset_json=True)
    elif edition:
        result = ResolvedNumbering(edition.numbering, "--edition")
    elif any(values.values()) and (label_names := get_foreground_labels(dataset_json)):
        raise InputError(
            f"The dataset.json of {directory} has the labels {', '.join(label_names)}; expected the classes or regions "
            f"of BraTS. If they are those under other names, pass the numbering:{_format_choices(values, option)}"
        )
    else:
        result = ResolvedNumbering(_infer_numbering(directory, values, option, default), "the names and the values")
    errors = {
        path: format_unknown_label_error(path, file_values, result.numbering.classes, f"the {result}")
        + f" If all label maps use another numbering, pass {option}."
        for path, file_values in values.items()
        if set(file_values) - {0, *result.numbering.classes}
    }
    if check_shapes and not result.is_explicit:
        valid_values = {path: file_values for path, file_values in values.items() if path not in errors}
        _check_shapes(directory, valid_values, result, option, is_reference)
    return replace(result, errors=errors)


def check_uniform_numbering(
    directory: Path, values: Mapping[Path, Collection[int]], resolved: ResolvedNumbering
) -> None:
    """Raise `InputError` if oedema is 1 in some label maps and 2 in others. Their values cannot show that."""
    if resolved.numbering not in (STORED_NUMBERING, NUMBERINGS["nnunet"]):
        return
    paths = [path for path, file_values in values.items() if {1, 2} <= set(file_values) and path not in resolved.errors]
    first, second = partition_by_outer_class([path for path in paths if "brats-ped-" not in path.name.lower()])
    min_share = _MIN_MIXED_SHARE_IF_EXPLICIT if resolved.is_explicit else MIN_MIXED_SHARE
    if min(len(first), len(second)) >= max(min_share * (len(first) + len(second)), 1):
        raise InputError(
            f"{directory} mixes two label numberings: oedema, which surrounds the tumour core, is 1 in "
            f"{format_name_list(first)}, but 2 in {format_name_list(second)}. Renumber one group, or separate them."
            + ("" if resolved.is_explicit else " If these are a few atypical tumours, pass --numbering.")
        )


def format_unknown_label_error(path: Path, values: Iterable[int], known_values: Collection[int], origin: str) -> str:
    """Return the message for a label map with `values` outside `known_values`, which `origin` defines."""
    unknown, known = (", ".join(map(str, sorted(s))) for s in ({*values} - {0, *known_values}, {0, *known_values}))
    return f"{path} contains the unknown label {unknown}; expected only {known}: {origin}. Correct the file."


def find_edition(
    paths: Iterable[Path], dataset_json: DatasetJson | None = None, numbering: Numbering | None = None
) -> Edition | None:
    """Return the edition that `dataset_json` records, else that of the file names, else the latest with `numbering`.

    Paediatric cases have the same names in 2023 and 2024, so they need `numbering` or a year in the path.
    """
    if recorded_edition := get_dataset_edition(dataset_json):
        return recorded_edition
    paths = list(paths)
    editions = find_editions_in_names(paths)
    latest_editions = (EDITIONS[name] for name in ("2021", "2023", "2024", "2024-ped", "decathlon"))
    numbering_edition = next((edition for edition in latest_editions if edition.numbering == numbering), None)
    if not editions or (editions[-1].name == "2023" and numbering == NUMBERINGS["2024"]):
        return numbering_edition
    if editions[-1].name == "2024-ped":
        is_paediatric_numbering = numbering in (STORED_NUMBERING, NUMBERINGS["2024-ped"])
        return numbering_edition if is_paediatric_numbering else EDITIONS.get(_find_paediatric_edition(paths) or "")
    return editions[-1]


def find_editions_in_names(paths: Iterable[Path]) -> list[Edition]:
    """Return every edition whose case names occur in `paths`, oldest first."""
    # The directory name counts too, because one case of 2020 has its label map under another name.
    names = "\n".join(path.name if "brats" in path.name.lower() else path.parent.name for path in paths).lower()
    return [EDITIONS[name] for name, pattern in _EDITION_NAME_PATTERNS.items() if re.search(pattern, names)]


def are_editions_compatible(editions: Iterable[Edition]) -> bool:
    """Return whether the editions use the same values for NCR and ET."""
    return len({(edition.numbering.ncr, edition.numbering.et) for edition in editions}) <= 1


def check_compatible_editions(directory: Path, paths: Iterable[Path], option: str) -> None:
    """Raise `InputError` if the names belong to editions that number NCR or ET differently."""
    editions = find_editions_in_names(paths)
    if not are_editions_compatible(editions):
        raise InputError(
            f"{directory} mixes cases of the editions {' and '.join(edition.name for edition in editions)}, whose "
            f"numberings differ. Put each edition in its own directory or, if one applies to all cases, pass {option}."
        )


def _infer_numbering(
    directory: Path, values: Mapping[Path, Collection[int]], option: str, default: Numbering | None
) -> Numbering:
    paths, present_values = list(values), _collect_brats_values(values)
    check_compatible_editions(directory, paths, option)
    if editions := find_editions_in_names(paths):
        names = _select_numberings(editions[-1], present_values, paths)
    elif present_values == {1, 2, 3} and all("-seg.nii" in path.name.lower() for path in paths):
        names = ["2023"]
    elif default is not None and present_values <= set(default.classes):
        return default
    elif present_values == {1, 2, 4}:
        names = ["2021"]
    else:
        names = _find_fitting_numberings(present_values)
    # Numberings that agree on every value present give the same result.
    value_maps = [NUMBERINGS[name].map_values(STORED_NUMBERING) for name in names]
    if len({tuple(map(value_map.get, present_values)) for value_map in value_maps}) == 1:
        return NUMBERINGS[names[0]]
    raise InputError(
        f"The label maps in {directory} contain the values {', '.join(map(str, sorted(present_values)))}, and neither "
        f"their names nor a dataset.json defines them. Pass the numbering:{_format_choices(values, option, names)}"
    )


def _select_numberings(edition: Edition, present_values: set[int], paths: list[Path]) -> list[str]:
    """Return the numberings that label maps with the case names of `edition` can have."""
    if edition.name == "2024-ped":
        if name := _find_paediatric_edition(paths):
            return [name]
        return ["2024-ped"] if 4 in present_values else ["2023", "2024-ped"]
    if edition.numbering == NUMBERINGS["2021"] and 3 in present_values and 4 not in present_values:
        return ["2023", "nnunet"]
    if edition.numbering == STORED_NUMBERING and 4 in present_values:
        if 3 not in present_values:  # A preoperative scan has no cavity, so this 4 is enhancing tumour.
            return ["2021"]
        if any(re.search(r"brats[-_ ]?202[45]", str(path), re.IGNORECASE) for path in paths):
            return ["2024"]
    return [edition.name]


def _check_shapes(
    directory: Path, values: Mapping[Path, Collection[int]], result: ResolvedNumbering, option: str, is_reference: bool
) -> None:
    names = [path.name.lower() for path in values]
    if result.numbering == NUMBERINGS["2024-ped"] or any("brats-ped-" in name for name in names):
        return  # Paediatric tumours often have no oedema around the core.
    is_official = is_reference and all("brats" in name and "seg.nii" in name for name in names)
    # Files are usually renumbered in place to their edition's numbering, which leaves a stale dataset.json.
    may_be_stale = any(edition.numbering.ed != result.numbering.ed for edition in find_editions_in_names(values))
    is_well_supported = (
        (result.from_dataset_json and not may_be_stale) or is_official or 4 in _collect_brats_values(values)
    )
    threshold = SwapEvidence.STRONG if is_well_supported else SwapEvidence.WEAK
    if measure_swap_evidence(values, result.numbering) >= threshold:
        hint = "If they were renumbered, correct or remove that file. Or pass" if result.from_dataset_json else "Pass"
        raise InputError(
            f"The label maps in {directory} contradict the {result}: oedema surrounds the tumour core, but their value "
            f"{result.numbering.ed} does not. {hint} the numbering:{_format_choices(values, option)}"
        )


def _collect_brats_values(values: Mapping[Path, Collection[int]]) -> set[int]:
    return {value for file_values in values.values() for value in file_values if 1 <= value <= 4}


def _find_fitting_numberings(present_values: set[int]) -> list[str]:
    return [name for name in _DISTINCT_NUMBERING_NAMES if present_values <= set(NUMBERINGS[name].classes)]


def _format_choices(values: Mapping[Path, Collection[int]], option: str, names: Iterable[str] = ()) -> str:
    names = names or _find_fitting_numberings(_collect_brats_values(values))
    return "".join(f"\n  {option} {name}: {NUMBERINGS[name]}" for name in names)


def _find_paediatric_edition(paths: list[Path]) -> str | None:
    """Read the year in the organisers' directory name, such as BraTS2023-PED-Challenge or BraTS-PEDs2024_Training."""
    pattern = r"brats[-_ ]?(202\d)[-_ ]?ped|brats[-_ ]?peds?[-_ ]?(202\d)(?!\d)"
    years = {"".join(match) for path in paths for match in re.findall(pattern, str(path.absolute().parent).lower())}
    return None if len(years) != 1 else "2023" if years == {"2023"} else "2024-ped"
