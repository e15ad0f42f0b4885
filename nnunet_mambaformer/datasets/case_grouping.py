"""Assign every indexed path to a case, to the unused files, or to a case that fails with an error."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path

from nnunet_mambaformer.brats.editions import CHANNELS
from nnunet_mambaformer.datasets import case_names
from nnunet_mambaformer.datasets.case_names import COHORT_CASE_NAME, CasePath
from nnunet_mambaformer.datasets.file_group import (
    NAMING_HINT,
    PREDICTION_NAME,
    FileGroup,
    format_duplicate_error,
    require_labels,
    select_images,
    select_labels,
)
from nnunet_mambaformer.datasets.file_index import (
    BIDS_ACQUISITION_ENTITY,
    LABELS,
    MODALITY_TOKEN,
    STRUCTURAL_DIRECTORY,
    TISSUE_MASK,
    UNSPECIFIED_MASK,
    FileIndex,
    IndexedFile,
    get_role,
)

_BIDS_SUBJECT = re.compile(r"sub-[A-Za-z0-9]+")
_LABEL_DIRECTORY = re.compile(r"label|annot|seg|mask|truth|\bgt|manual|ref|derivatives|pred", re.I)
_NON_CASE_DIRECTORY = re.compile(rf"{PREDICTION_NAME.pattern}|log|te?mp|raw|nnunet", re.I)


def group_files(
    index: FileIndex, is_whole_case: Callable[[IndexedFile], bool]
) -> tuple[list[FileGroup], dict[Path, str]]:
    """Return the cases, sorted by name, and the reason for each unused path.

    `is_whole_case` says whether a file without a role, in a directory without images, has all channels of a case.
    """
    grouper = _CaseGrouper(index)
    other_files = grouper.add_images(is_whole_case)
    grouper.assign_names()
    other_files = grouper.add_labels(other_files)
    grouper.add_other_files(other_files)
    grouper.add_dicom_directories()
    grouper.add_paths_without_volumes()
    for group in grouper.groups:
        grouper.unused_paths |= select_images(group, index.root) | select_labels(group, index.root)
    require_labels(grouper.groups)
    groups = [*grouper.groups, *grouper.failed_groups.values()]
    # A name that the paths do not make unique is an error for all its cases, which are then reported as one.
    groups_by_name: dict[str, FileGroup] = {}
    for group in groups:
        if (first := groups_by_name.setdefault(group.name.casefold(), group)) is not group:
            first.errors += group.errors or [format_duplicate_error([first.directory, group.directory])]
    return sorted(groups_by_name.values(), key=lambda group: group.name), dict(sorted(grouper.unused_paths.items()))


class _CaseGrouper:
    """The state of `group_files`, which calls the `add_` methods in order.

    Attributes:
        groups: The cases that have images.
        failed_groups: The cases without a recognized image, by name.
        groups_by_key: `groups` by the key from `create_group`.
        groups_by_name: `groups` by their casefolded unique and short names.
        groups_by_directory: `groups` by their `directory_path`.
        image_parent_paths: The directories that have an image in or below them.
        dicom_parent_paths: The directories that have DICOM for the caller in or below them.
        modality_directories: Directories such as t1/, which identify no case.
        bids_subjects: The subjects that have raw images, such as "sub-01".
        directory_paths: The cache of `get_case_path`.
    """

    def __init__(self, index: FileIndex) -> None:
        self.index = index
        self.groups: list[FileGroup] = []
        self.failed_groups: dict[str, FileGroup] = {}
        self.unused_paths = {path: reason.rstrip(".") for path, reason in index.skipped_paths.items()}
        self.groups_by_key: dict[tuple[object, ...], FileGroup] = {}
        self.groups_by_name: dict[str, list[FileGroup]] = defaultdict(list)
        self.groups_by_directory: dict[CasePath, list[FileGroup]] = defaultdict(list)
        self.image_parent_paths: set[CasePath] = set()
        self.dicom_parent_paths: set[CasePath] = set()
        self.modality_directories = _find_modality_directories(index.files)
        self.bids_subjects: set[str] = set()
        self.directory_paths: dict[Path, CasePath] = {}

    def get_case_path(self, directory: Path, prefix: str = "") -> CasePath:
        """Return the identifying names on the path to `directory`, followed by the file name's `prefix`."""
        if directory not in self.directory_paths:
            path = case_names.get_directory_path(self.index.root, directory, self.modality_directories)
            self.directory_paths[directory] = path
        return case_names.append_prefix(self.directory_paths[directory], prefix)

    def create_group(self, file: IndexedFile) -> tuple[tuple[object, ...], FileGroup]:
        """Return an empty group for the case that the path of `file` describes, and the key that identifies it."""
        case_path = self.get_case_path(file.directory, file.prefix)
        short_name = file.prefix or case_path[-1]
        if short_name == file.directory.name and not file.prefix:
            target_name = file.directory.resolve().name.lstrip(".")
            short_name = short_name if STRUCTURAL_DIRECTORY.fullmatch(target_name) else target_name
        group = FileGroup(case_path, self.get_case_path(file.directory), short_name, file.directory)
        if COHORT_CASE_NAME.fullmatch(short_name):
            return (short_name.casefold(),), group
        # The prefixes of one case may differ in letter case, but directories that do are different cases.
        leaf_name = case_path[-1] if case_path == group.directory_path else case_path[-1].casefold()
        return (group.is_test, *case_path[:-1], leaf_name), group

    def add_images(self, is_whole_case: Callable[[IndexedFile], bool]) -> list[IndexedFile]:
        """Create one group per case with images, and return the remaining files."""
        files = _merge_bids_acquisitions(self.index.files)
        # The prediction for a case named pat_0001 is not a channel of a case named pat.
        prefixes = {(file.prefix or file.directory.name).casefold() for file in files if file.is_image}
        files = [
            replace(file, prefix=file.stem, role=None)
            if isinstance(file.role, int) and file.stem.casefold() in prefixes
            else file
            for file in files
        ]
        raw_prefixes = {file.prefix for file in files if file.is_image and not self.is_derivative(file)}
        self.bids_subjects = {match[0] for prefix in raw_prefixes if (match := _BIDS_SUBJECT.match(prefix))}
        for file in filter(lambda file: file.is_image, files):
            if self.is_derivative(file) and BIDS_ACQUISITION_ENTITY.sub("", file.prefix) in raw_prefixes:
                self.unused_paths[file.path] = "a BIDS derivative. Pass its directory as the source to use it"
            else:
                self.groups_by_key.setdefault(*self.create_group(file)).images.append(file)
        # Neither a file beside a case's images nor a prediction, which is named after its case, is a further case.
        image_directories = {group.directory_path for group in self.groups_by_key.values()}
        prefixes |= {"_".join(group.case_path[-2:]).casefold() for group in self.groups_by_key.values()}
        other_files = []
        for file in filter(lambda file: not file.is_image, files):
            if (
                file.role is None
                and file.description not in (TISSUE_MASK, UNSPECIFIED_MASK)
                and self.get_case_path(file.directory) not in image_directories
                and not case_names.find_names_in_text(file.stem, prefixes)
                and not self.is_bids_supplement(file.path)
                and is_whole_case(file)
            ):
                self.groups_by_key.setdefault(*self.create_group(file)).images.append(file)
            else:
                other_files.append(file)
        self.groups = list(self.groups_by_key.values())
        return other_files

    def is_derivative(self, file: IndexedFile) -> bool:
        return file.prefix.startswith("sub-") and "derivatives" in self.get_case_path(file.directory)[1:]

    def is_bids_supplement(self, path: Path) -> bool:
        """Return whether `path` is in a BIDS dataset's derivatives/ or sourcedata/, and names no unknown subject."""
        names = (*self.get_case_path(path.parent)[1:], path.name)
        if not self.bids_subjects or {"derivatives", "sourcedata"}.isdisjoint(names):
            return False
        return self.bids_subjects.issuperset(_BIDS_SUBJECT.findall("/".join(names)))

    def assign_names(self) -> None:
        short_names, case_paths = [g.short_name for g in self.groups], [g.case_path for g in self.groups]
        for group, (name, patient) in zip(self.groups, case_names.identify_cases(short_names, case_paths), strict=True):
            group.name, group.patient = name, patient
            for key in {name.casefold(), group.short_name.casefold()}:
                self.groups_by_name[key].append(group)
            self.groups_by_directory[group.directory_path].append(group)
            self.image_parent_paths |= {group.directory_path[:end] for end in range(1, len(group.directory_path) + 1)}

    def add_labels(self, files: list[IndexedFile]) -> list[IndexedFile]:
        """Attach each label map to its case, and return the remaining files."""
        other_files, unmatched_labels = [], []
        for file in files:
            if file.role != LABELS:
                other_files.append(file)
                continue
            key, label_group = self.create_group(file)
            if not (group := self.groups_by_key.get(key)):
                candidates = self.groups_by_name.get(label_group.short_name.casefold(), [])
                candidates = [group for group in candidates if self.is_label_directory(file.directory, group)]
                group = candidates[0] if len(candidates) == 1 else None
            if not group:
                unmatched_labels.append(file)
            elif any(map(PREDICTION_NAME.search, set(file.directory.parts) - set(group.directory.parts))):
                self.unused_paths[file.path] = "in a directory of predictions"
            else:
                group.labels.append(file)
        # A case without a label map takes one under another name in its own directory, as BraTS 2020's case 355 needs.
        unlabelled_groups = {group for group in self.groups if not group.labels}
        for file in unmatched_labels:
            group = self.find_directory_owner(self.get_case_path(file.directory), file.stem)
            is_own = group in self.groups_by_name.get(file.prefix.casefold(), [group])  # Not anna/bob_seg.
            if group and is_own and group in unlabelled_groups and not PREDICTION_NAME.search(file.stem):
                group.labels.append(file)
            else:
                other_files.append(file)
        return other_files

    def get_foreign_names(self, directory: Path, group: FileGroup) -> list[str]:
        """Return the names on the path to `directory` that are not on the path of the case."""
        own_names = {name.casefold() for name in (*group.case_path, group.name)}
        return [name for name in self.get_case_path(directory) if name.casefold() not in own_names]

    def is_label_directory(self, directory: Path, group: FileGroup) -> bool:
        """Return whether `directory` is in a tree without images that names no other patient, visit or site."""
        foreign_names, path = self.get_foreign_names(directory, group), self.get_case_path(directory)
        if not foreign_names:
            return True
        return (
            bool(
                case_names.PATIENT_NAME.fullmatch(group.short_name) or _LABEL_DIRECTORY.search("/".join(foreign_names))
            )
            and not case_names.VISIT_NAME.fullmatch(group.short_name)
            and not any(map(case_names.is_identifier, foreign_names))
            and path[: path.index(foreign_names[0]) + 1] not in self.image_parent_paths
        )

    def find_directory_owner(self, directory_path: CasePath, stem: str) -> FileGroup | None:
        """Return the only case in a directory, if the directory is its own and `stem` names no other case."""
        if len(groups := self.groups_by_directory.get(directory_path, [])) != 1:
            return None
        group = groups[0]
        name = group.short_name.casefold()
        is_own = group.case_path == directory_path or directory_path[-1].casefold().startswith(f"{name}_")
        is_named = not stem or get_role(stem) == LABELS or bool(case_names.find_names_in_text(stem, {name}))
        # A name with other digits, such as x002_seg beside x001_t1, is another case's.
        has_other_number = not is_named and re.match(re.sub(r"\d+", r"\\d+", re.escape(name)), stem.casefold())
        is_foreign = has_other_number or case_names.has_foreign_identifier(stem, group.case_path)
        return group if (is_named or is_own) and not is_foreign else None

    def find_owner(self, directory: Path, stem: str, is_recognized: bool) -> FileGroup | None:
        """Return the case that an additional path belongs to.

        Outside the case's tree, a path that is not `is_recognized` may be an image of another scan session, so it
        must be named exactly like the case or like a prediction.
        """
        path = self.get_case_path(directory)
        is_recognized = is_recognized or any(map(PREDICTION_NAME.search, (stem, *path[1:])))
        for name in case_names.find_names_in_text(stem, self.groups_by_name):
            is_generic = len(self.groups_by_name[name]) > 1 or case_names.VISIT_NAME.fullmatch(name)
            for group in self.groups_by_name[name]:
                if is_generic and name == group.short_name.casefold() and path != group.directory_path:
                    continue  # jones/baseline is not part of smith/baseline.
                if COHORT_CASE_NAME.fullmatch(name) or (
                    not case_names.has_foreign_identifier(stem, group.case_path)
                    and (path == group.directory_path or is_recognized or name == stem.casefold())
                    and not any(map(case_names.is_identifier, self.get_foreign_names(directory, group)))
                ):
                    return group
        for end in range(len(path), 0 if is_recognized or len(path) == 1 else 1, -1):
            if owner := self.find_directory_owner(path[:end], stem):
                return owner
            if case_names.is_identifier(path[end - 1]):
                break
        return None

    def add_other_files(self, files: list[IndexedFile]) -> None:
        """Record each file as unused if it belongs to a known case, and otherwise as a failed case."""
        # A series of unknown volumes is a further case, even in a known case's directory or under a longer name.
        unknown_files = [file for file in files if file.role is None and not file.description]
        series_sizes = Counter((file.directory, _get_series_name(file)) for file in unknown_files)
        for file in files:
            name = _get_series_name(file)
            is_series = (
                file.role is None
                and series_sizes[file.directory, name] >= (2 if MODALITY_TOKEN.search(file.stem) else len(CHANNELS))
                and name.casefold() not in self.groups_by_name
                and not PREDICTION_NAME.search(name)
            )
            owner = None if name and is_series else self.find_owner(file.directory, file.stem, bool(file.description))
            if owner and file.role is None:
                owner.other_files.append(file)
            if file.role is None and self.is_bids_supplement(file.path):
                self.unused_paths[file.path] = file.description or "a BIDS derivative or source file"
            elif owner:
                unknown_reason = "not the case's own label map" if file.role else "not named as an image or a label map"
                self.unused_paths[file.path] = file.description or unknown_reason
            elif file.role == LABELS:
                self.add_labels_without_images(file)
            else:
                name = name if name and name.casefold() not in self.groups_by_name else file.stem
                self.add_error(file.directory, name, f"cannot identify {file.path}.")
        for group in self.failed_groups.values():
            group.errors = [f"{' '.join(group.errors)} {NAMING_HINT}"]

    def add_labels_without_images(self, file: IndexedFile) -> None:
        group = self.create_group(file)[1]
        group.name = "/".join(group.case_path)
        for name in ("_".join(group.case_path[-2:]), group.short_name):
            if name.casefold() not in self.groups_by_name and not case_names.VISIT_NAME.fullmatch(name):
                group.name = name
        group = self.failed_groups.setdefault(group.name, group)
        group.labels.append(file)
        group.errors.append(f"{file.path} is a label map without images.")

    def add_dicom_directories(self) -> None:
        """Record accepted DICOM as unused if its case has been converted. The caller reads the rest."""
        for directory in self.index.dicom_files:
            owner, path = self.find_owner(directory, directory.name, is_recognized=True), self.get_case_path(directory)
            if self.is_bids_supplement(directory) or (owner and len(owner.images) >= len(CHANNELS)):
                self.unused_paths[directory] = "DICOM of a case whose volumes are used"
            else:
                self.dicom_parent_paths |= {path[:end] for end in range(1, len(path) + 1)}

    def add_paths_without_volumes(self) -> None:
        """Report DICOM, unsupported formats and empty directories. They are errors unless their case has images."""
        for entry, reason in self.index.unreadable_paths.items():
            directory, stem = (entry, "") if entry.is_dir() else (entry.parent, entry.stem)
            is_listed = self.get_case_path(directory, stem) in self.image_parent_paths
            if (
                is_listed
                or self.is_bids_supplement(entry)
                or self.find_owner(directory, stem or directory.name, is_recognized=True)
            ):
                self.unused_paths[entry] = reason.rstrip(".")
            else:
                self.add_error(directory, stem, f"{entry} is {reason}")
        name_shapes = {re.sub(r"\d+", "0", group.directory_path[-1]) for group in self.groups}
        parent_paths = {group.case_path[:-1] for group in self.groups if group.case_path == group.directory_path}
        known_paths = self.image_parent_paths | self.dicom_parent_paths
        for directory in filterfalse(self.is_bids_supplement, self.index.empty_directories):
            path = self.get_case_path(directory)
            if path in known_paths or self.find_owner(directory, directory.name, is_recognized=True):
                continue
            new_names = [name for end, name in enumerate(path, 1) if path[:end] not in known_paths]
            is_sibling = path[:-1] in parent_paths
            if (
                any(map(case_names.IDENTIFIER_TOKEN.match, new_names))
                or re.sub(r"\d+", "0", path[-1]) in name_shapes
                or (is_sibling and not _NON_CASE_DIRECTORY.search(path[-1]) and self.contains_only_archives(directory))
            ):
                self.add_error(directory, "", f"{directory} contains no volume. Restore its files, or remove it.")
            elif is_sibling:
                self.unused_paths[directory] = "a directory without volumes"

    def contains_only_archives(self, directory: Path) -> bool:
        return all(path in self.index.skipped_paths for path in directory.glob("[!.]*"))

    def add_error(self, directory: Path, prefix: str, message: str) -> None:
        """Add `message` to the failed case for `directory` or, if other cases share the directory, for `prefix`."""
        path = self.get_case_path(directory)
        name = "/".join(path[1:])
        if not name or path in self.groups_by_directory or directory.name.lower().startswith(("labels", "images")):
            name = "/".join([*path[1:], prefix]).strip("/") or directory.name
        self.failed_groups.setdefault(name, FileGroup(path, path, prefix, directory, name)).errors.append(message)


def _find_modality_directories(files: list[IndexedFile]) -> set[Path]:
    """Return the directories that are named after the only modality in them. Otherwise T1/ may be a time point."""
    roles: dict[tuple[str, ...], set[str | int | None]] = defaultdict(set)
    for parts, role in {(file.directory.parts, file.role) for file in files if file.is_image}:
        for end in range(1, len(parts) + 1):
            roles[parts[:end]].add(role)
    return {
        Path(*parts)
        for parts in roles
        if roles[parts] == set(map(get_role, MODALITY_TOKEN.findall(parts[-1])))
        and not case_names.IDENTIFIER_TOKEN.search(parts[-1])
    }


def _get_series_name(file: IndexedFile) -> str:
    """Return the stem without its modality name or, if it has none, without its last word."""
    name, count = MODALITY_TOKEN.subn("", file.stem)
    return re.sub(r"([-_. ])[-_. ]+", r"\1", name if count else re.sub(r"[^-_. ]*$", "", name)).strip("-_. ")


def _merge_bids_acquisitions(files: list[IndexedFile]) -> list[IndexedFile]:
    """Remove entities such as acq- and run- from BIDS prefixes, unless all modalities have the same ones."""
    roles: dict[tuple[Path, str], set[str | int | None]] = defaultdict(set)
    for file in files:
        roles[file.directory, file.prefix].add(file.role)
    return [
        replace(file, prefix=BIDS_ACQUISITION_ENTITY.sub("", file.prefix))
        if isinstance(file.role, str)
        and file.prefix.startswith("sub-")
        and not roles[file.directory, file.prefix] >= set(CHANNELS)
        else file
        for file in files
    ]
