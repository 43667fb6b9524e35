"""The paper's autoregressive feature adaptation network (Requeima et al. 2019).

The support set goes through the feature extractor one stage at a time. Stage i is adapted from `z_G` and from
z_AR, a local summary of the activations that the stages before it gave, under their own FiLM:

    z_AR = mean over the support set of g_i(input of stage i),    (γ_i, β_i) = ψ_i(z_AR, z_G)
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cnaps.backbones.base import Film, Films, StageInputs
from cnaps.config.settings import SUMMARY_WIDTH
from cnaps.networks.film import RESNET18, StageProcessors, dense, residual_layers, squared_gates
from cnaps.networks.generator import FilmGenerator, Layout


class FilmArAdaptationNetwork(FilmGenerator):
    """Autoregressive FiLM: each stage's values also depend on the support activations that enter it.

    Args:
        layout: The channels of each norm layer, a list for each stage.
        input_widths: The channels that enter each stage.
        z_width: The width of `z_G`.

    Examples:
        >>> import torch
        >>> from cnaps import FilmArAdaptationNetwork
        >>> network = FilmArAdaptationNetwork([[8, 8], [16, 16]], [4, 8])
        >>> network(torch.randn(64), 1, torch.randn(5, 8))[0].gamma.shape  # z_G, the stage, its inputs
        torch.Size([16])
    """

    name = "original-ar"
    learning_rates = {"local": "gated", "shared": "gated"}

    def __init__(
        self,
        layout: Layout = RESNET18,
        input_widths: Sequence[int] = (64, 64, 128, 256),
        z_width: int = SUMMARY_WIDTH,
    ) -> None:
        super().__init__()
        widths = [min(channels) for channels in layout]
        self.local = nn.ModuleList(
            nn.Sequential(*dense(inputs, width), *residual_layers(width))
            for inputs, width in zip(input_widths, widths, strict=True)
        )
        self.shared = nn.ModuleList(dense(width, width) for width in widths)
        self.stages = nn.ModuleList(StageProcessors(channels, z_width) for channels in layout)

    def generate(self, z: Tensor, inputs: StageInputs) -> Films:
        return (self(z, stage, inputs(stage)) for stage in range(len(self.stages)))

    def forward(self, z: Tensor, stage: int, pooled: Tensor) -> list[Film]:
        """One stage's FiLM, from `z_G` [z_width] and the spatial means [N, C] of its support inputs."""
        z_ar = self.shared[stage](self.local[stage](pooled).mean(0))
        return self.stages[stage](torch.cat([z_ar, z]))

    def penalty(self) -> Tensor:
        """The sum of the squared gates."""
        return squared_gates(self)
