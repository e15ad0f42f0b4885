"""One step of training or validation. Neither synchronizes with the device: results stay on it until the epoch ends."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import Tensor, nn
from torch import distributed as dist

from nnunet_mambaformer.network.mambaformer import MambaFormer3D
from nnunet_mambaformer.ops.interface import summarize_error

Logits = Tensor | Sequence[Tensor]
# The default is 8. Each patch size, and validation, takes one per block shape and scan order: 4 to 16.
RECOMPILE_LIMIT = 256


class StepRunner:
    """Runs a network's steps, compiled and as CUDA graphs where possible.

    Compilation and graph capture are tried on a step's first batch, without side effects. If either fails, that batch
    and all later ones run eagerly. No trial communicates, so each rank can fall back independently.

    Args:
        network: The bare network.
        loss: Takes logits and targets: lists of them, finest first, if there are `output_strides`.
        output_strides: Those of the deep-supervision outputs, or None for a network with one output.
        dtype: The autocast dtype, or None.
        compiled: Compile one block for each shape and the loss, and replay them as CUDA graphs.
        distributed: Average the gradients over the process group.
        log: Receives the message about a fallback.
    """

    def __init__(
        self,
        network: nn.Module,
        loss: nn.Module,
        output_strides: Sequence[Sequence[int]] | None,
        *,
        dtype: torch.dtype | None,
        compiled: bool,
        distributed: bool,
        log: Callable[[str], None] = print,
    ) -> None:
        self.parameters = list(network.parameters())
        self.device = self.parameters[0].device
        if distributed:
            for tensor in network.state_dict().values():
                dist.broadcast(tensor, 0)
            if self.device.type == "cuda":
                network = nn.SyncBatchNorm.convert_sync_batchnorm(network)
        self.network, self.loss, self.output_strides = network, loss, output_strides
        self.dtype, self.distributed, self.log = dtype, distributed, log
        # SyncBatchNorm communicates, so a rank that fell back alone would deadlock the others.
        self.compiled = compiled and not any(isinstance(module, nn.SyncBatchNorm) for module in network.modules())
        # nnU-Net's batch Dice gathers its sums from all ranks.
        self._loss_communicates = distributed and any(getattr(module, "batch_dice", False) for module in loss.modules())
        self._blocks = network.get_blocks() if isinstance(network, MambaFormer3D) else [network]
        compile_function = partial(torch.compile, mode="reduce-overhead", dynamic=False)
        self._compiled_forwards = [compile_function(block.forward) for block in self._blocks if self.compiled]
        self._compiled_loss: Callable[[Logits, Tensor], Tensor] | None = None
        if self.compiled and not self._loss_communicates:
            self._compiled_loss = compile_function(self._compute_loss)
        self._warm_signatures: set[tuple[Any, ...]] = set()

    def train(
        self, batch: Mapping[str, Any], optimizer: torch.optim.Optimizer, scaler: torch.GradScaler, gradient_clip: float
    ) -> Tensor:
        """Update the weights, and return the loss."""
        data, target = self._prepare_batch(batch)
        optimizer.zero_grad()
        loss = (self._compiled_loss or self._compute_loss)(self._compute_logits(data), target)
        scaler.scale(loss).backward()
        if self.distributed:
            _average_over_ranks([parameter.grad for parameter in self.parameters if parameter.grad is not None])
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(self.parameters, gradient_clip, foreach=self.device.type != "mps")
        scaler.step(optimizer)
        scaler.update()
        return loss.detach().clone()  # The next replay of a CUDA graph overwrites its output.

    def close(self) -> None:
        """Release the memory of the gradients and of the CUDA graphs. Any later step runs eagerly."""
        self.network.zero_grad()
        if self.compiled:
            self.compiled, self._compiled_forwards, self._compiled_loss = False, [], None
            torch.compiler.reset()

    @torch.no_grad()
    def validate(self, batch: Mapping[str, Any], labels: LabelManager) -> dict[str, Tensor]:
        """Return the loss and the voxel counts of nnU-Net's pseudo Dice, under nnU-Net's keys."""
        data, target = self._prepare_batch(batch)
        output = self._compute_logits(data)
        loss, logits = self._compute_loss(output, target), output if isinstance(output, Tensor) else output[0]
        if labels.has_regions:
            predicted, truth = (logits > 0).contiguous(), target[:, : logits.shape[1]].bool()
            ignored = target[:, -1:].bool() if labels.has_ignore_label else None
        else:
            foreground = torch.arange(1, logits.shape[1], device=self.device).view(1, -1, 1, 1, 1)
            predicted, truth = logits.max(1, keepdim=True).indices == foreground, target == foreground
            ignored = target == labels.ignore_label if labels.has_ignore_label else None
        if ignored is not None:
            predicted, truth = predicted & ~ignored, truth & ~ignored
        tp, predicted_count, true_count = (mask.sum((0, 2, 3, 4)) for mask in (predicted & truth, predicted, truth))
        return {"loss": loss, "tp_hard": tp, "fp_hard": predicted_count - tp, "fn_hard": true_count - tp}

    def _prepare_batch(self, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
        """Return the data and the finest target on the device, after the warm-up for their shape."""
        target = batch["target"][0] if isinstance(batch["target"], list) else batch["target"]
        data, target = (tensor.to(self.device, non_blocking=True) for tensor in (batch["data"], target))
        signature = torch.is_grad_enabled(), self.network.training, data.shape
        if self.compiled and signature not in self._warm_signatures:
            self._warm_signatures.add(signature)
            try:
                self._warm_up(data, target)
            except Exception as error:  # Compilers raise many types. Any other error recurs in the eager step.
                self.log(f"Compilation or CUDA graph capture failed; continuing eagerly. {summarize_error(error)}")
                self.close()
        return data, target

    def _warm_up(self, data: Tensor, target: Tensor) -> None:
        """Compile, capture and replay the passes. Buffers and random generators keep their state."""
        buffers = [(buffer, buffer.clone()) for buffer in self.network.buffers()]
        try:
            with (
                torch.random.fork_rng([self.device] if self.device.type == "cuda" else []),
                torch.compiler.config.patch(recompile_limit=RECOMPILE_LIMIT),  # type: ignore[attr-defined]
            ):
                # The eager pass measures the kernels, whose temporary tensors would otherwise enlarge the graphs' pool.
                for allow_compiled in (False, True, True, True):
                    self._run_trial_pass(data, target, allow_compiled)
        finally:
            for buffer, saved in buffers:
                buffer.copy_(saved)

    def _run_trial_pass(self, data: Tensor, target: Tensor, allow_compiled: bool) -> None:
        self.network.zero_grad()
        logits = self._compute_logits(data, allow_compiled)
        if not torch.is_grad_enabled():
            return
        if allow_compiled and self._compiled_loss:
            self._compiled_loss(logits, target).backward()
        else:
            levels = [logits] if isinstance(logits, Tensor) else logits
            torch.stack([level.float().square().mean() for level in levels]).sum().backward()

    def _compute_logits(self, data: Tensor, allow_compiled: bool = True) -> Logits:
        blocks = self._use_compiled_blocks() if self.compiled and allow_compiled else nullcontext()
        with blocks, torch.autocast(self.device.type, self.dtype) if self.dtype else nullcontext():
            return self.network(data)

    @contextmanager
    def _use_compiled_blocks(self) -> Iterator[None]:
        """Shadow each block's `forward`. Inputs become float32, so that the blocks of one shape share their code."""
        torch.compiler.cudagraph_mark_step_begin()
        for block, forward in zip(self._blocks, self._compiled_forwards, strict=True):
            block.forward = lambda x, forward=forward: forward(x.float())
        try:
            yield
        finally:
            for block in self._blocks:
                del block.forward

    def _compute_loss(self, logits: Logits, target: Tensor) -> Tensor:
        # The loss sums over voxels, which is slower while a few channels are the innermost axis.
        if isinstance(logits, Tensor):
            return self.loss(logits.contiguous().float(), target)
        targets = [downsample_target(target, stride) for stride in self.output_strides or ()]
        return self.loss([level.contiguous().float() for level in logits], targets)


def downsample_target(target: Tensor, stride: Sequence[int]) -> Tensor:
    """Return the central voxel of each cell of (B, C, D, H, W), as nnU-Net does. A last, partial cell counts too."""
    for axis, step in enumerate(stride, start=2):
        if step > 1:
            size = target.shape[axis]
            centers = torch.arange(step // 2, size + step // 2, step, device=target.device).clamp(max=size - 1)
            target = target.index_select(axis, centers)
    return target


def _average_over_ranks(gradients: list[Tensor]) -> None:
    """All-reduce after the backward pass. DistributedDataParallel would communicate during the warm-up too."""
    total = torch.cat([gradient.flatten() for gradient in gradients]).div_(dist.get_world_size())
    dist.all_reduce(total)
    for gradient, average in zip(gradients, total.split([gradient.numel() for gradient in gradients]), strict=True):
        gradient.copy_(average.view(gradient.shape))
