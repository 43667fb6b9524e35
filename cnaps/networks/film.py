"""The paper's feature adaptation network ψ_f (Requeima et al. 2019), which turns `z_G` into FiLM.

A FiLM layer follows each batch norm of the frozen feature extractor, and scales and shifts each channel:

    FiLM(f) = γ f + β,    γ = 1 + R_γ h_γ(z_G),    β = R_β h_β(z_G)

Each h is a small residual network. The gates R start near zero and carry an L2 penalty, which keeps the
adapted feature extractor close to the pretrained one.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cnaps.backbones.base import Film, Films, StageInputs
from cnaps.config.settings import SUMMARY_WIDTH
from cnaps.networks.generator import FilmGenerator, Layout

RESNET18: Layout = ((64,) * 4, (128,) * 4, (256,) * 4, (512,) * 4)


class FilmAdaptationNetwork(FilmGenerator):
    """The original generator: a sub-network for each stage, and in it a processor for each γ and β.

    Args:
        layout: The channels of each norm layer, a list for each stage.
        z_width: The width of `z_G`.

    Examples:
        >>> import torch
        >>> from cnaps import FilmAdaptationNetwork
        >>> film = FilmAdaptationNetwork([[8, 8], [16, 16]])(torch.randn(64))
        >>> film[1][0].gamma.shape
        torch.Size([16])
    """

    name = "original"
    learning_rates = {"shared": "gated"}

    def __init__(self, layout: Layout = RESNET18, z_width: int = SUMMARY_WIDTH) -> None:
        super().__init__()
        self.shared = nn.ModuleList(dense(z_width, min(channels)) for channels in layout)
        self.stages = nn.ModuleList(StageProcessors(channels) for channels in layout)

    def generate(self, z: Tensor, inputs: StageInputs) -> Films:
        return self(z)

    def forward(self, z: Tensor) -> list[list[Film]]:
        """`z_G` [z_width] to FiLM values."""
        return [stage(shared(z)) for shared, stage in zip(self.shared, self.stages, strict=True)]

    def penalty(self) -> Tensor:
        """The sum of the squared gates."""
        return squared_gates(self)


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, values: Tensor) -> Tensor:
        return values + self.linear(values)


class _Processor(nn.Module):
    """R · h(z), for one γ or β."""

    learning_rates = {"gate": "gate", "layers": "gated"}

    def __init__(self, width: int, channels: int, extra_inputs: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(dense(width + extra_inputs, width) if extra_inputs else ()),
            *residual_layers(width),
            # The last norm of a bottleneck block is wider than the others.
            *([nn.Linear(width, channels)] if channels != width else ()),
        )
        self.gate = nn.Parameter(0.001 * torch.randn(channels))

    def forward(self, values: Tensor) -> Tensor:
        return self.gate * self.layers(values)


class StageProcessors(nn.Module):
    """The γ and β of each norm layer in one stage."""

    def __init__(self, channels: Sequence[int], extra_inputs: int = 0) -> None:
        super().__init__()
        self.gamma = nn.ModuleList(_Processor(min(channels), count, extra_inputs) for count in channels)
        self.beta = nn.ModuleList(_Processor(min(channels), count, extra_inputs) for count in channels)

    def forward(self, values: Tensor) -> list[Film]:
        pairs = zip(self.gamma, self.beta, strict=True)
        return [Film(1 + gamma(values), beta(values)) for gamma, beta in pairs]


def dense(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.ReLU())


def residual_layers(width: int) -> list[nn.Module]:
    return [_Residual(width), nn.ReLU(), _Residual(width), nn.ReLU(), _Residual(width)]


def squared_gates(network: nn.Module) -> Tensor:
    gates: list[Tensor] = [module.gate for module in network.modules() if isinstance(module, _Processor)]
    return torch.cat(gates).square().sum()
