"""The right half of figure 1."""

from typing import cast

from torch import Tensor, nn

from nnunet_mambaformer.network.encoder import BlockFactory
from nnunet_mambaformer.network.layers import PointwiseConv, Upsample
from nnunet_mambaformer.network.resblock import ResBlock
from nnunet_mambaformer.network.settings import NetworkSettings
from nnunet_mambaformer.network.strides import Strides


class Decoder(nn.Module):
    """Four times: upsample, concatenate the skip, and refine. At full resolution a Res-Block does the refining.

    nnU-Net switches `deep_supervision`, and leaves `seg_layers` out of pretrained weights, by those names.
    """

    def __init__(
        self,
        num_classes: int,
        settings: NetworkSettings,
        strides: Strides,
        block: BlockFactory,
        deep_supervision: bool,
    ) -> None:
        super().__init__()
        self.deep_supervision = deep_supervision
        widths = (settings.stem_width, *settings.widths)  # Finest first, as is every list here.
        self.upsamples = nn.ModuleList(map(Upsample, widths[1:], widths[:-1], strides))
        self.stages = nn.ModuleList([ResBlock(2 * widths[0], widths[0])])
        self.stages.extend(
            nn.Sequential(PointwiseConv(2 * width, width), *(block(width) for _ in range(settings.decoder_depth)))
            for width in widths[1:-1]
        )
        self.seg_layers = nn.ModuleList(PointwiseConv(width, num_classes) for width in widths[:3])

    def forward(self, x: Tensor, skips: list[Tensor]) -> Tensor | list[Tensor]:
        """Give logits at full size or, with deep supervision, a list of them at full size, 1/4 and 1/8."""
        features = []
        for upsample, stage in zip(reversed(self.upsamples), reversed(self.stages), strict=True):
            x = stage(cast(Upsample, upsample).join(x, skips.pop()))
            features.append(x)
        if not self.deep_supervision:
            return self.seg_layers[0](x)
        return [head(feature) for head, feature in zip(self.seg_layers, reversed(features), strict=False)]
