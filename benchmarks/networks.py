"""A forward pass beside nnU-Net's U-Net and Swin UNETR, and a training step beside the U-Net, on a CPU in float32.

Each peer runs in both memory layouts: compare with its faster one. All share one process and one allocator.
"""

from collections.abc import Callable
from functools import partial

import click
import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from timing import keep_memory_option, print_timings, time_interleaved
from torch import nn

from nnunet_mambaformer import MambaFormer3D
from nnunet_mambaformer.model.baselines import SWIN_UNETR_OPTIONS, import_monai_networks
from nnunet_mambaformer.model.precision import get_inference_dtype

LAYOUTS = {"channels first": torch.contiguous_format, "channels last": torch.channels_last_3d}


def build_unet(deep_supervision: bool = False) -> nn.Module:
    """What nnU-Net plans for BraTS at a 128³ patch."""
    return PlainConvUNet(
        *(4, 6, (32, 64, 128, 256, 320, 320), nn.Conv3d, 3, (1, 2, 2, 2, 2, 2), 2, 3, 2),
        conv_bias=True,
        norm_op=nn.InstanceNorm3d,
        norm_op_kwargs={"affine": True},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
        deep_supervision=deep_supervision,
    )


def bind_forward_pass(network: nn.Module, image: torch.Tensor) -> Callable[[], object]:
    return torch.inference_mode()(partial(network.eval(), image))


def bind_training_step(network: nn.Module, image: torch.Tensor) -> Callable[[], object]:
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)

    def step() -> None:
        optimizer.zero_grad()
        sum(logits.square().mean() for logits in network(image)).backward()
        optimizer.step()

    return step


def bind_candidates(
    task: Callable, image: torch.Tensor, network: nn.Module, peers: dict[str, Callable[[], nn.Module]]
) -> dict:
    calls = {"MambaFormer3D": task(network, image)}
    for peer, build in peers.items():
        for name, layout in LAYOUTS.items():
            calls[f"{peer}, {name}"] = task(build().to(memory_format=layout), image.contiguous(memory_format=layout))
    return calls


@click.command(help=__doc__)
@click.option("--size", type=int, nargs=3, default=(128, 128, 128), show_default=True, help="Multiples of 32.")
@click.option("--patch", type=int, nargs=3, default=(64, 64, 64), show_default=True, help="Of the training step.")
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
@click.option("--swin/--no-swin", default=True, help="Whether to run Swin UNETR, which takes most of the time.")
@keep_memory_option
def main(size: tuple[int, ...], patch: tuple[int, ...], rounds: int, swin: bool) -> None:
    torch.manual_seed(0)
    threads = f"{torch.get_num_threads()} threads"
    peers = {"U-Net": build_unet} | (
        {"Swin UNETR": partial(import_monai_networks().SwinUNETR, 4, 3, **SWIN_UNETR_OPTIONS)} if swin else {}
    )
    calls = bind_candidates(bind_forward_pass, torch.randn(1, 4, *size), MambaFormer3D(), peers)
    if dtype := get_inference_dtype(torch.device("cpu")):  # Emulated, one pass would take minutes.
        calls["MambaFormer3D, bf16 autocast"] = torch.autocast("cpu", dtype)(calls["MambaFormer3D"])
    print_timings(f"Forward pass, {size}, {threads}", time_interleaved(calls, rounds))
    network = MambaFormer3D(deep_supervision=True)
    calls = bind_candidates(
        bind_training_step, torch.randn(2, 4, *patch), network, {"U-Net": partial(build_unet, deep_supervision=True)}
    )
    print_timings(f"Training step, 2 x {patch}, {threads}", time_interleaved(calls, rounds))


if __name__ == "__main__":
    main()
