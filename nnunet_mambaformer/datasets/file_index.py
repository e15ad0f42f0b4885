"""Walk a directory and parse the names of its volumes. All known naming conventions are in the tables below."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.imaging.image_io import DICOM_HINT, IMAGE_EXTENSIONS, is_dicom

LABELS = "labels"
TISSUE_MASK = "a brain or tissue mask"
UNSPECIFIED_MASK = "a mask whose name does not say that it marks a tumour"
PROBABILITY_MAP = "a probability or uncertainty map"
MANIFEST_HINT = "Rename the files, or list them in a CSV file and pass --manifest."
MAX_FILE_COUNT = 1_000_000
SEPARATOR = "[-_. ]"

# A volume is named [PREFIX_]NAME[_PROCESSING_STEP...], in any letter case.
_MODALITY_NAMES = {
    "T1ce": r"t1w?[-_]?(?:ce|c|gd|gad|post|contrast)|ct1w?|ce-t1w",  # BraTS, UCSF-PDGM, UPenn-GBM; HD-GLIO, LUMIERE
    "FLAIR": r"(?:t2[-_]?)?flair|t2f|fla?",  # BraTS; BraTS-Toolkit, UTSW
    "T1": r"t1[nw]?|t1w?[-_]?pre",
    "T2": r"t2w?",
}
# Keywords in free text. The first match counts.
_MODALITY_DESCRIPTIONS = {
    "FLAIR": r"flair",
    "T1ce": r"^(?=.*t1)(?!.*(?:pre|non|un|no|without)[-_ ]?(?:contrast|enh|gd|gad))"
    r".*(?:contrast|enh|post|gd|gad|(?<![a-z])ce?(?![a-z]))",
    "T1": r"(?<![a-z0-9])t1(?!\d)",
    "T2": r"(?<![a-z0-9])t2(?![\d*])",
}
_PROCESSING_STEPS = (
    r"(?:hd)?bet|brain|skull(?:[-_]?strip(?:ped)?)?|(?:un)?stripped|defaced|r2s|reg(?:istered)?|ants|bias|n4"
    r"|norm(?:alized)?|resampled|preproc(?:essed)?|sri|mni|native|raw|orig(?:inal)?"
)
# If a case has several label maps, the first in this order is used: manual ones precede automatic ones.
_LABEL_NAMES = (
    r"seg(?:m|mentation)?",  # BraTS, UPenn-GBM, HD-GLIO
    r"(?:desc-|label-)?tumou?r[-_]?(?:d?seg|segmentation|mask)|segmentations|seg_mask"  # UCSF-PDGM, BIDS, LUMIERE
    r"|labels?|gt|(?:ground[-_]?)?truth|rtumorseg_manual_correction|glistrboost_manuallycorrected",  # UTSW, TCGA
    r"tumorseg_manual_correction",  # UTSW, before resampling to the image grid
    r"automated_approx_segm|tumorseg_fets|glistrboost",  # UPenn-GBM, UTSW, TCGA
)
_TISSUE_MASK_NAMES = (
    r"(?:brain|parenchyma|tissues?|head|skull|bet|wm|gm|csf|ventricles?|fast|atlas|cortex|hippocampus|vessels?|wmh)"
    r"[-_]?(?:d?seg\w*|mask|labels?)|aseg|synthseg"
)
_AUXILIARY_NAMES = {
    UNSPECIFIED_MASK: r"mask|dseg|probseg",
    "a sequence that is not an input channel": r"(?:adc|asl|dwi|dti|dsc|swi|bold|t[12][-_]?map)(?:[-_].+)?",
    PROBABILITY_MAP: r"probabilities|probs?|unc_(?:whole|core|enhance)",
}
_RESAMPLED_LABEL_MAP = re.compile(r"segmentation_\w+_origspace|(?:c?t1|t2|flair)_seg_mask", re.I)  # LUMIERE
_BIDS_CONTRAST_ENTITY = re.compile(r"_(?:ce-(?!no|pre|nat|false)[a-z0-9]+|acq-(?:ce|gd|gad|post\w*?))(?=_|$)", re.I)
BIDS_ACQUISITION_ENTITY = re.compile(r"_(?:acq|ce|rec|run|echo|part|space|res|desc)-[a-z0-9]+", re.I)

# Directories that hold differently processed copies of one case: LUMIERE, HD-GLIO-AUTO, BraTS-Toolkit, BrainLes.
VARIANT_DIRECTORY = re.compile(
    r"(?:hd-glio-auto|deepbratumia)-segmentation|atlas|native|registered|skull_strip|\w+-space|registrations"
    r"|(?:raw|normalized)_(?:bet|skull|defaced)",
    re.I,
)
# The variant with the lowest rank is used. The first pattern that matches its directories and steps gives the rank.
_VARIANT_RANKS = {
    r"unstripped|defaced|skull(?![-_]?strip)|native|niftis_|_raw|_orig": 7,
    r"atlas.*skull_strip|hdbet_brats": 0,
    r"robex_brats|bet_reg": 1,
    r"raw_bet": 2,
    r"bet|brain(?!.*ants)|strip": 3,
    r"reg": 4,
    r"^$": 5,
    r"": 6,
}
# Directories whose names identify neither a patient nor a visit.
STRUCTURAL_DIRECTORY = re.compile(
    r"anat|dwi|func|fmap|perf|nii|nifti|mri|scans|output|(?:images|labels)(?:t[rs])?|seg|(?:gt_)?segmentations?|masks"
    rf"|ground_?truth|images_(?:structural|segm)|automated_segm|{VARIANT_DIRECTORY.pattern}",
    re.I,
)
_UNSUPPORTED_EXTENSIONS = (".mgz", ".mgh", ".mnc", ".img", ".mhd", ".nhdr", ".par", ".mif", ".nii.bz2", ".nii.zst")
_PARTIAL_DOWNLOAD = re.compile(r".*\.nii(?:\.gz)?\.(?:part|partial|filepart|crdownload)")
_ARCHIVE_EXTENSIONS = (".zip", ".tar", ".tar.gz", ".tgz", ".7z", ".rar")


def _compile_name(pattern: str, trailer: str = "") -> re.Pattern[str]:
    """Compile a pattern for [PREFIX_]NAME[TRAILER], with the groups "prefix" and "name"."""
    return re.compile(rf"(?:(?P<prefix>.*?){SEPARATOR})??(?P<name>{pattern}){trailer}", re.I)


_IMAGE = _compile_name("|".join(_MODALITY_NAMES.values()), rf"(?P<steps>(?:[-_](?:{_PROCESSING_STEPS}))*)")
_LABEL_MAP = _compile_name("|".join(_LABEL_NAMES))
_BRATS_LABEL_MAP = _compile_name(_LABEL_NAMES[0])
_TISSUE_MASK = _compile_name(_TISSUE_MASK_NAMES)
_AUXILIARY_FILES = {description: _compile_name(pattern) for description, pattern in _AUXILIARY_NAMES.items()}
MODALITY_TOKEN = re.compile(rf"(?<![a-z0-9])(?:{'|'.join(_MODALITY_NAMES.values())})(?![a-z0-9])", re.I)


@dataclass(frozen=True)
class IndexedFile:
    """One volume and what its name says.

    Attributes:
        path: The file.
        directory: Its parent, not counting a directory that is named like a volume.
        stem: Its name without the extension.
        prefix: The part of `stem` that names the case. It is empty if only the directory does.
        role: One of `CHANNELS`, `LABELS`, the channel index in an nnU-Net name, or None.
        processing_steps: For an image, what its name says about its preprocessing, such as "_bet".
        label_rank: For a label map, its priority. The lowest is used.
        description: For a file without a role, what it is, if that is known.
    """

    path: Path
    directory: Path
    stem: str
    prefix: str
    role: str | int | None = None
    processing_steps: str = ""
    label_rank: int = 0
    description: str | None = None

    @property
    def is_image(self) -> bool:
        return self.role not in (None, LABELS)


@dataclass
class FileIndex:
    """The contents of the directory tree `root`. `unreadable_paths` and `skipped_paths` map each path to a reason."""

    root: Path
    files: list[IndexedFile] = field(default_factory=list)
    grade_tables: list[Path] = field(default_factory=list)  # The organisers' name_mapping.csv files.
    unreadable_paths: dict[Path, str] = field(default_factory=dict)  # DICOM and other formats, broken links.
    skipped_paths: dict[Path, str] = field(default_factory=dict)  # Archives, second links to a directory.
    empty_directories: list[Path] = field(default_factory=list)  # Those with no volume and no subdirectory.
    accept_dicom: bool = False
    dicom_files: dict[Path, list[Path]] = field(default_factory=dict)  # By directory, if `accept_dicom`.


@cache
def get_role(name: str) -> str | None:
    """Return the channel or `LABELS` that a modality name stands for, such as "T1ce" for "t1c" or "T1gd"."""
    patterns = _MODALITY_NAMES | {LABELS: "|".join(_LABEL_NAMES)}
    return next((role for role, pattern in patterns.items() if re.fullmatch(pattern, name, re.I)), None)


def infer_role(description: str) -> str | None:
    """Like `get_role`, but also for a free-text channel name in a dataset.json, such as "T1 post-contrast MRI"."""
    return get_role(description) or next(
        (role for role, pattern in _MODALITY_DESCRIPTIONS.items() if re.search(pattern, description, re.I)), None
    )


@cache
def rank_variant(variant: str) -> int:
    """Return the priority of images with these variant directories and processing steps. The lowest is used."""
    return next(rank for pattern, rank in _VARIANT_RANKS.items() if re.search(pattern, variant))


def parse_file_name(path: Path, extensions: Sequence[str] = IMAGE_EXTENSIONS) -> IndexedFile | None:
    """Parse the name of a volume. Return None if `path` has none of the `extensions`."""
    stem, directory = _remove_extension(path.name, extensions), path.parent
    if stem is None:
        return None
    outer_stem = _remove_extension(directory.name, extensions)
    if outer_stem and (_IMAGE.fullmatch(outer_stem) or _LABEL_MAP.fullmatch(outer_stem)):
        stem, directory = outer_stem, directory.parent  # Kaggle's 2023 copy: CASE-t1c.nii/ contains the file.
    create_file, directory_name = partial(IndexedFile, path, directory, stem, prefix=stem), directory.name.lower()
    if directory_name in ("labelstr", "labelsts", "gt_segmentations"):
        return create_file(role=LABELS)
    if _TISSUE_MASK.fullmatch(stem):
        return create_file(description=TISSUE_MASK)
    if _RESAMPLED_LABEL_MAP.fullmatch(stem):
        return create_file(description="a copy of a label map in another space")
    if match := _LABEL_MAP.fullmatch(stem):
        rank = next(rank for rank, names in enumerate(_LABEL_NAMES) if re.fullmatch(names, match["name"], re.I))
        return create_file(prefix=match["prefix"] or "", role=LABELS, label_rank=rank)
    if match := _IMAGE.fullmatch(stem):
        prefix, role, steps = match["prefix"] or "", get_role(match["name"]), match["steps"].lower()
        if role == "T1" and prefix.lower().startswith("sub-") and _BIDS_CONTRAST_ENTITY.search(prefix):
            prefix, role = _BIDS_CONTRAST_ENTITY.sub("", prefix), "T1ce"
        if directory_name.endswith("-space"):  # BraTS-Toolkit repeats the directory name before the modality.
            prefix = re.sub(r"(_(hdbet|robex|niftis))?_(brats|native)$", "", prefix)
        if prefix.lower() in ("brain", "output"):  # UTSW and BraTS-Toolkit use these for every patient.
            prefix, steps = "", f"_{prefix.lower()}{steps}"
        return create_file(prefix=prefix, role=role, processing_steps=steps)
    if match := re.fullmatch(r"(.+)_(00\d\d)", stem):
        return create_file(prefix=match[1], role=int(match[2]))
    if re.fullmatch(r"labels|ground_?truth", directory_name):
        return create_file(role=LABELS)
    description = next((text for text, pattern in _AUXILIARY_FILES.items() if pattern.fullmatch(stem)), None)
    return create_file(description=description)


def index_files(
    source: Path, suffix: str | None = None, exclude_directory: Path | None = None, *, accept_dicom: bool = False
) -> FileIndex:
    """Index `source`, a directory or one file. Raise `InputError` if it contains no volume.

    Args:
        source: Links are followed. Hidden files and directories are skipped.
        suffix: An extension to accept besides `IMAGE_EXTENSIONS`: the "file_ending" of a dataset.json.
        exclude_directory: A subdirectory to skip, such as the caller's output directory.
        accept_dicom: Collect DICOM files instead of reporting them as unreadable.
    """
    if not source.exists():
        raise InputError(f"{source} does not exist. Check the path.")
    extensions = (*IMAGE_EXTENSIONS, suffix.lower()) if suffix else IMAGE_EXTENSIONS
    index = FileIndex(source if source.is_dir() else source.parent, accept_dicom=accept_dicom)
    if source.is_dir():
        _walk_directory(index, extensions, exclude_directory)
    else:
        _add_directory(index, source.parent, [source], extensions, is_leaf=False)
    if index.files or index.dicom_files:
        return index
    for path, reason in (index.unreadable_paths | index.skipped_paths).items():
        raise InputError(f"Found no readable volume in {source}: {path} is {reason}")
    raise InputError(f"Found no volume ({', '.join(dict.fromkeys(extensions))}) in {source}. Check the path.")


def _remove_extension(name: str, extensions: Sequence[str]) -> str | None:
    lower_case_name = name.lower()
    for extension in extensions:
        if lower_case_name.endswith(extension):
            return name[: -len(extension)]
    return None


def _walk_directory(index: FileIndex, extensions: Sequence[str], exclude_directory: Path | None) -> None:
    def raise_error(error: OSError) -> None:
        raise error  # os.walk would skip an unreadable directory, and its cases with it.

    excluded_path = exclude_directory and os.path.realpath(exclude_directory)
    visited_directories: dict[str, Path] = {}
    entry_count = 0
    for name, subdirectories, file_names in os.walk(index.root, onerror=raise_error, followlinks=True):
        directory, real_path = Path(name), os.path.realpath(name)
        if real_path in visited_directories:
            index.skipped_paths[directory] = f"the same directory as {visited_directories[real_path]}."
        if real_path in visited_directories or (real_path == excluded_path and directory != index.root):
            subdirectories.clear()
            continue
        visited_directories[real_path] = directory
        entry_count += len(file_names) + len(subdirectories)
        if entry_count > MAX_FILE_COUNT:
            raise InputError(f"{index.root} contains over {MAX_FILE_COUNT:,} files. Pass the directory of the cases.")
        subdirectories[:] = sorted(
            name for name in subdirectories if name[0] != "." and name not in ("__MACOSX", "lost+found")
        )
        paths = [directory / name for name in sorted(file_names) if name[0] != "."]
        _add_directory(index, directory, paths, extensions, is_leaf=not subdirectories)


def _add_directory(
    index: FileIndex, directory: Path, paths: list[Path], extensions: Sequence[str], is_leaf: bool
) -> None:
    files, other_paths = [], []
    for path in paths:
        name = path.name.lower()
        if file := parse_file_name(path, extensions):
            files.append(file)
        elif index.accept_dicom and is_dicom(path):
            index.dicom_files.setdefault(directory, []).append(path)
        elif re.fullmatch(r"name_mapping.*\.csv", name):
            index.grade_tables.append(path)
        elif name.endswith(_ARCHIVE_EXTENSIONS):
            index.skipped_paths[path] = "an archive. Unpack it to use its contents."
        elif name.endswith(_UNSUPPORTED_EXTENSIONS):
            index.unreadable_paths[path] = "in an unsupported format. Convert it to NIfTI."
        elif _PARTIAL_DOWNLOAD.fullmatch(name):
            index.unreadable_paths[path] = "an incomplete download. Download it again."
        elif not path.suffix and not path.exists():
            index.unreadable_paths[path] = "a broken link. Restore its target, or remove it."
        else:
            other_paths.append(path)
    # Beside PREFIX_t1, PREFIX_seg is the label map even if PREFIX ends in a word such as "brain" or "tumor".
    prefixes = {file.prefix for file in files if file.is_image}
    for file in files:
        if not file.is_image and (match := _BRATS_LABEL_MAP.fullmatch(file.stem)) and match["prefix"] in prefixes:
            file = IndexedFile(file.path, file.directory, file.stem, match["prefix"], LABELS)
        elif file.role == LABELS and file.prefix not in prefixes and f"{file.prefix}_brain" in prefixes:
            file = replace(file, prefix=f"{file.prefix}_brain")  # CASE_tumorMask beside CASE_brain_t1c.
        index.files.append(file)
    if not files and any(map(is_dicom, other_paths[:2] + other_paths[-2:])):
        index.unreadable_paths[directory] = f"DICOM. {DICOM_HINT}"
    elif not files and is_leaf and directory not in index.dicom_files:
        index.empty_directories.append(directory)
