"""The built-in Monte Carlo methods other than dropout. Like `noise`, this module loads without torch."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from cnaps.config.settings import check_at_least
from cnaps.uncertainty.noise import Draws, Layer, Noise

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class DropConnect(Noise):
    """Inverted dropout on weights, with one mask a pass. Biases are left alone.

    Examples:
        >>> import torch
        >>> from torch import nn
        >>> from cnaps.uncertainty import DropConnect, MonteCarlo
        >>> sampler = MonteCarlo(nn.Linear(4, 3), DropConnect(exempt_input=False))
        >>> sampler.sample(torch.ones(2, 4), samples=5, seed=0).shape
        torch.Size([5, 2, 3])
    """

    def on_weight(self, weight: "Tensor", layer: Layer, draws: Draws) -> "Tensor":
        return weight * draws.mask(self.rate)


@dataclass(frozen=True, kw_only=True)
class DropBlock(Noise):
    """Needs a convolutional backbone: zeroes square patches of its maps, and scales up the rest.

    Args:
        block_size: The side of a patch. It shrinks to fit a smaller feature map.

    Examples:
        >>> import torch
        >>> from torch import nn
        >>> from cnaps.uncertainty import DropBlock, MonteCarlo
        >>> sampler = MonteCarlo(nn.Conv2d(3, 4, 3), DropBlock(exempt_input=False))
        >>> sampler.sample(torch.ones(2, 3, 8, 8), samples=5, seed=0).shape
        torch.Size([5, 2, 4, 6, 6])
    """

    block_size: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least(1, self, "block_size")

    def applies_to(self, layer: Layer) -> bool:
        return layer.kind == "conv"

    def on_output(self, y: "Tensor", layer: Layer, draws: Draws) -> "Tensor":
        # torchvision.ops.drop_block2d has the same formula, but draws for each image from global state.
        from torch.nn import functional

        _, channels, *extent = draws.shape
        size = min(self.block_size, *extent)
        corners = [length - size + 1 for length in extent]
        chance = self.rate * math.prod(extent) / (size ** len(extent) * math.prod(corners))
        starts = draws.uniform((1, channels, *corners)).lt_(chance)
        pool = getattr(functional, f"max_pool{len(extent)}d")
        keep = 1 - pool(functional.pad(starts, [size - 1] * 2 * len(extent)), size, stride=1).float()
        return y * (keep / keep.mean().clamp(min=1 / keep.numel())).to(y.dtype)


@dataclass(frozen=True, kw_only=True)
class StochasticDepth(Noise):
    """Drops residual branches: the k-th of n with probability rate * k / n. Survivors are scaled up.

    Examples:
        >>> from torchvision.models import resnet18
        >>> import torch
        >>> from cnaps.uncertainty import MonteCarlo, StochasticDepth
        >>> MonteCarlo(resnet18(), StochasticDepth()).layers(torch.ones(1, 3, 32, 32))
        ['layer4.0.bn2', 'layer4.1.bn2']
    """

    def on_branch(self, y: "Tensor", layer: Layer, draws: Draws) -> "Tensor":
        return y * draws.mask(self.rate * layer.depth, ())


@dataclass(frozen=True, kw_only=True)
class Standout(Noise):
    """Keeps each output x with probability sigmoid(alpha * x + beta), without rescaling.

    Args:
        alpha: How much more often large outputs are kept.
        beta: By default, the value at which an output of 0 is dropped with probability `rate`.

    Examples:
        >>> import torch
        >>> from torch import nn
        >>> from cnaps.uncertainty import MonteCarlo, Standout
        >>> sampler = MonteCarlo(nn.Linear(4, 3), Standout(alpha=2, exempt_input=False))
        >>> sampler.sample(torch.ones(2, 4), samples=5, seed=0).shape
        torch.Size([5, 2, 3])
    """

    alpha: float = 1.0
    beta: float | None = None

    def applies_to(self, layer: Layer) -> bool:
        return layer.kind != "dropout"

    # Zeroing a logit would mean nothing, so a head's inputs are dropped in place of its outputs.
    def on_input(self, x: "Tensor", layer: Layer, draws: Draws) -> "Tensor":
        return self._thin(x, draws) if layer.kind == "head" else x

    def on_output(self, y: "Tensor", layer: Layer, draws: Draws) -> "Tensor":
        return y if layer.kind == "head" else self._thin(y, draws)

    def _thin(self, x: "Tensor", draws: Draws) -> "Tensor":
        beta = self.beta
        if beta is None:
            beta = math.log((1 - self.rate) / self.rate) if self.rate else math.inf
        return x * (draws.uniform() < (self.alpha * x.detach().float() + beta).sigmoid())


@dataclass(frozen=True, kw_only=True)
class Readapting(Noise):
    """A method that perturbs no layer, and makes another task of the support set for each sample."""

    listed: ClassVar = False


@dataclass(frozen=True, kw_only=True)
class Exits(Readapting):
    """Each sample is an exit: the task at an image size from the full one down, with its own head.

    The smallest has half the side, or 160 of SigLIP's 224 pixels. The rate, placement and seed play no part.

    Examples:
        >>> from cnaps import CNAPs
        >>> from cnaps.uncertainty import Exits
        >>> classifier = CNAPs.pretrained("resnet18").adapt("examples")
        >>> classifier.predict("photos", samples=2, noise=Exits()).mutual_information.shape
        torch.Size([1])
    """


@dataclass(frozen=True, kw_only=True)
class Posterior(Readapting):
    """Adapts afresh for each sample, with a variational `z_G` and SWAG's weights drawn from their Gaussians.

    It perturbs no layer, so the rate and the placement play no part.

    Args:
        scale: Multiplies each sample's distance from the mean.

    Examples:
        >>> from cnaps import CNAPs
        >>> from cnaps.uncertainty import Posterior
        >>> model = CNAPs("conv4", set_encoder="variational", noise=Posterior(scale=0.5))
        >>> model.adapt("examples").predict("photos", samples=2).mutual_information.shape
        torch.Size([1])
    """

    scale: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least(0, self, "scale")
