"""The final validation: nnU-Net's export, metrics and files, in one process and within the job's memory."""

import math
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.evaluation.evaluate_predictions import compute_metrics, save_summary_json
from nnunetv2.inference.export_prediction import export_prediction_from_logits, resample_and_save
from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class, nnUNetBaseDataset
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.json_export import recursive_fix_for_json_export
from nnunetv2.utilities.label_handling.label_handling import convert_labelmap_to_one_hot
from torch import Tensor
from torch import distributed as dist

from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.formats.results_directory import FoldDirectory
from nnunet_mambaformer.model.sliding_window import predict_logits
from nnunet_mambaformer.nnunet_compat import PROPERTIES_SUFFIXES, add_rank_attributes, load_case_properties
from nnunet_mambaformer.resources import get_memory_limit
from nnunet_mambaformer.training.data.loader_factory import get_rank_cpu_count
from nnunet_mambaformer.training.error_handling import translate_case_errors
from nnunet_mambaformer.utils.filesystem import atomic_path
from nnunet_mambaformer.utils.progress import ProgressCallback, ignore_progress

# Measured: up to 16 with three regions. With fewer outputs, fewer logits share the per-channel float64 buffers.
EXPORT_BYTES_PER_LOGIT = 32
CASES_BETWEEN_BARRIERS = 20


def validate_fold(
    trainer: nnUNetTrainer, mirror: bool, save_probabilities: bool = False, progress: ProgressCallback | None = None
) -> None:
    """Predict and score any trainer's validation cases. `summary.json` is written last, so it marks completion.

    Args:
        trainer: An initialised trainer.
        mirror: Use mirroring as test-time augmentation.
        save_probabilities: Write the probabilities that nnU-Net's ensembling reads.
        progress: Called with the number of predicted cases, before the first case and after each one.
    """
    add_rank_attributes(trainer)
    fold = FoldDirectory(Path(trainer.output_folder))
    cases = sorted(trainer.do_split()[1])
    fold.validation_directory.mkdir(exist_ok=True)
    fold.summary_path.unlink(missing_ok=True)
    dataset = trainer.dataset_class(
        trainer.preprocessed_dataset_folder,
        cases[trainer.global_rank :: trainer.world_size],
        folder_with_segs_from_previous_stage=trainer.folder_with_segs_from_previous_stage,
    )
    trainer.set_deep_supervision_enabled(False)
    network = getattr(trainer.network, "_orig_mod", trainer.network).eval()
    patch_size = trainer.configuration_manager.patch_size
    mirror_axes = (trainer.inference_allowed_mirroring_axes or ()) if mirror else ()
    thread_count = get_rank_cpu_count(trainer)
    export_byte_limit = get_memory_limit() // 4 // trainer.local_world_size
    progress = progress or ignore_progress

    results = []
    pending: deque[Future[dict[str, Any]]] = deque()
    progress("validation cases", 0, len(dataset.identifiers))
    with ThreadPoolExecutor(thread_count) as pool:
        for count, case in enumerate(dataset.identifiers, start=1):
            trainer.print_to_log_file(f"predicting {case}")
            volume, properties = _load_input(trainer, dataset, case)
            logits = predict_logits([network], volume, patch_size, mirror_axes=mirror_axes)
            stem = fold.validation_directory / case
            pending.append(pool.submit(_export_and_score, trainer, stem, logits, properties, save_probabilities))
            progress("validation cases", count, len(dataset.identifiers))

            export_bytes = EXPORT_BYTES_PER_LOGIT * len(logits) * math.prod(properties["shape_before_cropping"])
            while len(pending) > min(thread_count, export_byte_limit // export_bytes):
                results.append(pending.popleft().result())
            # A rank that finished far ahead of the others would time out waiting for them.
            if trainer.is_ddp and count % CASES_BETWEEN_BARRIERS == 0 and count <= len(cases) // trainer.world_size:
                dist.barrier()
        results += [future.result() for future in pending]
    trainer.set_deep_supervision_enabled(True)

    if trainer.is_ddp:
        rank_results: list[Any] = [None] * trainer.world_size
        dist.all_gather_object(rank_results, results)
        results = [result for rank_result in rank_results for result in rank_result]
    if trainer.global_rank == 0:
        summary = _summarise_results(results)
        with atomic_path(fold.summary_path) as partial_path:
            save_summary_json(summary, str(partial_path))
        for label, means in summary["mean"].items():
            trainer.logger.log_summary(f"final_val/class_{label}_dice", means["Dice"])
        trainer.logger.log_summary("final_val/foreground_dice", summary["foreground_mean"]["Dice"])
        trainer.print_to_log_file("Validation complete")
        trainer.print_to_log_file("Mean Validation Dice: ", summary["foreground_mean"]["Dice"])


def _load_input(trainer: nnUNetTrainer, dataset: nnUNetBaseDataset, case: str) -> tuple[Tensor, dict[str, Any]]:
    with translate_case_errors(case, dataset.source_folder):
        image, _, previous_labels = dataset.load_case(case)[:3]
        channels, properties = [image[:]], load_case_properties(dataset, case)
        if trainer.is_cascaded:
            labels = trainer.label_manager.foreground_labels
            channels.append(convert_labelmap_to_one_hot(previous_labels[:], labels, output_dtype=image.dtype))
    return torch.from_numpy(np.concatenate(channels)), properties


def _export_and_score(
    trainer: nnUNetTrainer, stem: Path, logits: Tensor, properties: dict[str, Any], save_probabilities: bool
) -> dict[str, Any]:
    plans, configuration, labels = trainer.plans_manager, trainer.configuration_manager, trainer.label_manager
    preprocessed_directory = Path(trainer.preprocessed_dataset_folder_base)
    name = stem.name + trainer.dataset_json["file_ending"]
    thread_count = torch.get_num_threads()  # nnU-Net sets it for the process, while the network is running.

    for stage in configuration.next_stage_names or ():
        stage_directory = preprocessed_directory / plans.get_configuration(stage).data_identifier
        if not any((stage_directory / f"{stem.name}{suffix}").exists() for suffix in PROPERTIES_SUFFIXES):
            trainer.print_to_log_file(f"No input for {stage} from {stem.name}: preprocess {stage}, then run --val.")
            continue
        dataset_class = infer_dataset_class(str(stage_directory))
        shape = dataset_class(str(stage_directory), [stem.name]).load_case(stem.name)[0].shape[1:]
        output_path = Path(trainer.output_folder_base, "predicted_next_stage", stage, stem.name)
        output_path.parent.mkdir(parents=True, exist_ok=True)
        resample_and_save(
            logits,
            shape,
            str(output_path),
            plans,
            configuration,
            properties,
            trainer.dataset_json,
            thread_count,
            dataset_class,
        )

    if not save_probabilities:  # An ensemble would otherwise use the probabilities of earlier weights.
        for suffix in (".npz", *PROPERTIES_SUFFIXES):
            stem.with_name(stem.name + suffix).unlink(missing_ok=True)
    try:
        export_prediction_from_logits(
            logits, properties, configuration, plans, trainer.dataset_json, str(stem), save_probabilities, thread_count
        )
        return compute_metrics(
            str(preprocessed_directory / "gt_segmentations" / name),
            str(stem.with_name(name)),
            plans.image_reader_writer_class(),
            labels.foreground_regions if labels.has_regions else labels.foreground_labels,
            labels.ignore_label,
        )
    except RuntimeError as error:
        if "SimpleITK" not in str(error):  # It has no exception type, and does not report a full disk.
            raise
        path = stem.with_name(name)
        raise InputError(f"Could not write or score {path}. Check that the disk is not full.\n{error}") from None


def _summarise_results(results: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the result of nnU-Net's `compute_metrics_on_folder`, which would spawn processes that import torch."""
    results.sort(key=lambda result: result["prediction_file"])
    means = {
        label: {name: float(np.nanmean([case["metrics"][label][name] for case in results])) for name in metrics}
        for label, metrics in results[0]["metrics"].items()
    }
    names = next(iter(means.values()))
    foreground = {name: float(np.mean([values[name] for values in means.values()])) for name in names}
    for result in results:
        recursive_fix_for_json_export(result)
    return {"metric_per_case": results, "mean": means, "foreground_mean": foreground}
