"""The left half of figure 1."""

from collections.abc import Callable

from torch import Tensor, nn

from nnunet_mambaformer.network.layers import Downsample
from nnunet_mambaformer.network.resblock import ResBlock
from nnunet_mambaformer.network.settings import NetworkSettings
from nnunet_mambaformer.network.strides import Strides

BlockFactory = Callable[[int], nn.Module]


class Encoder(nn.Module):
    """Four stages of blocks, with a Res-Block on each skip. The first stage's `Downsample` is the patch embedding."""

    def __init__(self, input_channels: int, settings: NetworkSettings, strides: Strides, block: BlockFactory) -> None:
        super().__init__()
        inputs = (input_channels, *settings.widths[:-1])
        self.stages = nn.ModuleList(
            nn.Sequential(Downsample(before, width, stride), *(block(width) for _ in range(depth)))
            for before, width, stride, depth in zip(inputs, settings.widths, strides, settings.depths, strict=True)
        )
        self.skips = nn.ModuleList(map(ResBlock, inputs, (settings.stem_width, *settings.widths[:-1])))

    def forward(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Map an image to the hidden feature at 1/32, and the skips at full size, 1/4, 1/8 and 1/16."""
        skips = []
        for skip, stage in zip(self.skips, self.stages, strict=True):
            skips.append(skip(x))
            x = stage(x)
        return x, skips
