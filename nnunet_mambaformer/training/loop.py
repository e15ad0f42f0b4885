"""The training loop. It calls nnU-Net's hooks in nnU-Net's order, but can stop and resume at any step."""

from __future__ import annotations

import random
import sys
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from nnunet_mambaformer.nnunet_compat import is_exit_requested
from nnunet_mambaformer.ops import describe_kernel_choices
from nnunet_mambaformer.training.data.degradation import degrade_images
from nnunet_mambaformer.training.data.loader_factory import seed_generators
from nnunet_mambaformer.training.error_handling import check_finite

if TYPE_CHECKING:
    from nnunet_mambaformer.training.trainer import nnUNetTrainerMambaFormer3D

DISTRIBUTED_SIGNAL_INTERVAL = 10  # In steps. With several ranks, checking for SIGUSR1 synchronises the GPUs.


def run_epochs(trainer: nnUNetTrainerMambaFormer3D) -> None:
    """Run the remaining epochs. On SIGUSR1, save a checkpoint after the current step and exit with status 0."""
    is_first_step = True
    while trainer.current_epoch < trainer.num_epochs:
        trainer.weight_average.select_weights(averaged=False)
        trainer.on_epoch_start()
        trainer.on_train_epoch_start()
        for step in range(len(trainer.epoch_outputs), trainer.num_iterations_per_epoch):
            _run_training_step(trainer, step)
            if is_first_step:
                is_first_step = False
                for line in describe_kernel_choices(trainer.device):
                    trainer.print_to_log_file(line, also_print_to_console=False)
        outputs = _convert_to_numpy(trainer.epoch_outputs)
        check_finite(trainer.network, [output["loss"] for output in outputs], trainer.current_epoch)
        trainer.on_train_epoch_end(outputs)

        trainer.weight_average.select_weights(averaged=True)
        with torch.no_grad():
            trainer.on_validation_epoch_start()
            step_count = trainer.num_val_iterations_per_epoch
            outputs = [trainer.validation_step(next(trainer.dataloader_val)) for _ in range(step_count)]
            trainer.on_validation_epoch_end(_convert_to_numpy(outputs))
        trainer.on_epoch_end()


def _run_training_step(trainer: nnUNetTrainerMambaFormer3D, step: int) -> None:
    batch, epoch = next(trainer.dataloader_train), trainer.current_epoch
    seed_generators(trainer.settings.seed, trainer.fold, trainer.global_rank, epoch, step)  # For dropout.
    _degrade_batch(trainer, batch)
    trainer.lr_scheduler.step(epoch + step / trainer.num_iterations_per_epoch)
    trainer.epoch_outputs.append(trainer.train_step(batch))
    trainer.weight_average.update_average(epoch * trainer.num_iterations_per_epoch + step)

    should_exit = (not trainer.is_ddp or step % DISTRIBUTED_SIGNAL_INTERVAL == 0) and is_exit_requested(trainer)
    if should_exit or trainer.checkpoint_manager.rate_limiter.is_overdue():
        trainer.checkpoint_manager.save_progress()
    if should_exit:
        trainer.print_to_log_file(f"Received SIGUSR1. Stopped after step {step} of epoch {epoch}; resume with --c.")
        sys.exit(0)


def _degrade_batch(trainer: nnUNetTrainerMambaFormer3D, batch: dict[str, Any]) -> None:
    settings, configuration = trainer.settings, trainer.configuration_manager
    degrade_images(
        batch["data"][:, : len(configuration.normalization_schemes)],  # A cascade appends label channels.
        np.random.default_rng(random.getrandbits(63)),
        [size or 1.0 for size in configuration.spacing],  # Plans for nnssl weights may have a null spacing.
        settings.thick_slices,
        settings.modality_dropout,
    )


def _convert_to_numpy(outputs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """nnU-Net's end-of-epoch hooks take NumPy arrays."""
    return [
        {key: value.numpy(force=True) if isinstance(value, torch.Tensor) else value for key, value in output.items()}
        for output in outputs
    ]
