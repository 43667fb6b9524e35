"""The original implementation's FiLM generators."""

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
    autoregressive = False

    def __init__(self, layout: Layout = RESNET18, z_width: int = SUMMARY_WIDTH) -> None:
        super().__init__()
        self.shared = nn.ModuleList(_dense(z_width, min(channels)) for channels in layout)
        self.stages = nn.ModuleList(_StageProcessors(channels) for channels in layout)

    def generate(self, z: Tensor, inputs: StageInputs) -> Films:
        return self(z)

    def forward(self, z: Tensor) -> list[list[Film]]:
        """`z_G` [z_width] to FiLM values."""
        return [stage(shared(z)) for shared, stage in zip(self.shared, self.stages, strict=True)]

    def penalty(self) -> Tensor:
        """The sum of the squared gates."""
        return _squared_gates(self)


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
    autoregressive = True

    def __init__(
        self,
        layout: Layout = RESNET18,
        input_widths: Sequence[int] = (64, 64, 128, 256),
        z_width: int = SUMMARY_WIDTH,
    ) -> None:
        super().__init__()
        widths = [min(channels) for channels in layout]
        self.local = nn.ModuleList(
            nn.Sequential(*_dense(inputs, width), *_residuals(width))
            for inputs, width in zip(input_widths, widths, strict=True)
        )
        self.shared = nn.ModuleList(_dense(width, width) for width in widths)
        self.stages = nn.ModuleList(_StageProcessors(channels, z_width) for channels in layout)

    def generate(self, z: Tensor, inputs: StageInputs) -> Films:
        return (self(z, stage, inputs(stage)) for stage in range(len(self.stages)))

    def forward(self, z: Tensor, stage: int, pooled: Tensor) -> list[Film]:
        """One stage's FiLM, from `z_G` [z_width] and the spatial means [N, C] of its support inputs."""
        local = self.shared[stage](self.local[stage](pooled).mean(0))
        return self.stages[stage](torch.cat([local, z]))

    def penalty(self) -> Tensor:
        """The sum of the squared gates."""
        return _squared_gates(self)


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, values: Tensor) -> Tensor:
        return values + self.linear(values)


class _Processor(nn.Module):
    learning_rates = {"gate": "gate"}

    def __init__(self, width: int, channels: int, extra_inputs: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(_dense(width + extra_inputs, width) if extra_inputs else ()),
            *_residuals(width),
            # The last norm of a bottleneck block is wider than the others.
            *([nn.Linear(width, channels)] if channels != width else ()),
        )
        self.gate = nn.Parameter(0.001 * torch.randn(channels))

    def forward(self, values: Tensor) -> Tensor:
        return self.gate * self.layers(values)


class _StageProcessors(nn.Module):
    def __init__(self, channels: Sequence[int], extra_inputs: int = 0) -> None:
        super().__init__()
        self.gamma = nn.ModuleList(_Processor(min(channels), count, extra_inputs) for count in channels)
        self.beta = nn.ModuleList(_Processor(min(channels), count, extra_inputs) for count in channels)

    def forward(self, values: Tensor) -> list[Film]:
        pairs = zip(self.gamma, self.beta, strict=True)
        return [Film(1 + gamma(values), beta(values)) for gamma, beta in pairs]


def _dense(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.ReLU())


def _residuals(width: int) -> list[nn.Module]:
    return [_Residual(width), nn.ReLU(), _Residual(width), nn.ReLU(), _Residual(width)]


def _squared_gates(network: nn.Module) -> Tensor:
    gates = [module.gate for module in network.modules() if isinstance(module, _Processor)]
    return torch.cat(list(gates)).square().sum()
