"""TaskNorm-I: normalising by a learned blend of the support set's and each image's own moments."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

EPSILON = 1e-5
_CACHED_VALUES = 1 << 20


class Moments(NamedTuple):
    """Per-channel mean and sum of squared deviations, [N, C] or [C], over `values` values each."""

    mean: Tensor
    squares: Tensor
    values: int

    @property
    def variance(self) -> Tensor:
        """Unbiased, and zero for a single value."""
        return self.squares / max(self.values - 1, 1)

    def pooled(self) -> "Moments":
        """The moments [C] of all images together, from those [N, C] of each."""
        mean = self.mean.mean(0)
        squares = self.squares.sum(0) + self.values * (self.mean - mean).square().sum(0)
        return Moments(mean, squares, self.values * len(self.mean))


def image_moments(maps: Tensor) -> Moments:
    """Each image's moments [N, C] of `maps` [N, C, H, W], in at least float32."""
    means, squares = [], []
    # Parts stay in the cache, but a graph would fix their number.
    for part in [maps] if torch.jit.is_tracing() else maps.split(max(1, _CACHED_VALUES // maps[0].numel())):
        part = part.to(torch.promote_types(part.dtype, torch.float32))
        mean = part.mean((2, 3), keepdim=True)
        centred = part - mean
        means.append(mean.flatten(1))
        squares.append((centred * centred if centred.requires_grad else centred.square_()).sum((2, 3)))
    return Moments(torch.cat(means), torch.cat(squares), maps.shape[2] * maps.shape[3])


def blend(alpha: Tensor, mean: Tensor, variance: Tensor, own: Moments) -> tuple[Tensor, Tensor]:
    """The mean and variance [N, C] of a mixture: the support set [C] with weight `alpha`, and each image."""
    gap = mean - own.mean
    mixed = alpha * variance + (1 - alpha) * own.variance + alpha * (1 - alpha) * gap.square()
    return own.mean + alpha * gap, mixed


class BlendWeight(nn.Module):
    """α = sigmoid(a·N + b) for a support set of N images."""

    # `a` multiplies the size of the support set, and so keeps the small rate.
    learning_rates = {"b": "scalar"}

    def __init__(self) -> None:
        super().__init__()
        self.a = nn.Parameter(torch.zeros(1))
        self.b = nn.Parameter(torch.zeros(1))

    def forward(self, support_size: int) -> Tensor:
        return torch.sigmoid(self.a * support_size + self.b)


class TaskNorm(nn.Module):
    """Stands in for a batch norm in one task's network.

    Without `mean` and `variance` [C] it takes its input for the whole support set, and leaves that set's
    moments in `seen`.
    """

    weight: Tensor
    bias: Tensor
    alpha: Tensor
    mean: Tensor | None
    variance: Tensor | None

    def __init__(
        self, norm: Any, alpha: Tensor, mean: Tensor | None = None, variance: Tensor | None = None
    ) -> None:
        super().__init__()
        ones = alpha.new_ones(norm.num_features)
        self.register_buffer("weight", ones if norm.weight is None else norm.weight.detach())
        self.register_buffer("bias", 0 * ones if norm.bias is None else norm.bias.detach())
        self.register_buffer("alpha", alpha)
        self.register_buffer("mean", mean)
        self.register_buffer("variance", variance)
        # timm fuses the activation into many of its norm layers.
        self.act = getattr(norm, "act", nn.Identity())
        self.seen: tuple[Tensor, Tensor] | None = None

    def hand_over(self) -> tuple[Tensor, Tensor]:
        """The support set's mean and variance. A norm that never ran, as in an unused head, gets 0 and 1."""
        mean, variance = self.seen or (torch.zeros_like(self.bias), torch.ones_like(self.bias))
        # A graph that recomputes holds this module. Holding the graph in turn would keep both for ever.
        self.seen = (mean.detach(), variance.detach())
        return mean, variance

    def forward(self, maps: Tensor) -> Tensor:
        """[N, C, H, W] to the same shape."""
        own = image_moments(maps)
        if self.mean is None or self.variance is None:
            support = own.pooled()
            mean, variance = support.mean, support.variance
            # A recomputed pass must not replace the tensors that gradients flow through.
            self.seen = self.seen or (mean, variance)
        else:
            mean, variance = self.mean, self.variance
        mean, variance = blend(self.alpha, mean, variance, own)
        scale = self.weight * torch.rsqrt(variance + EPSILON)
        shift = self.bias - mean * scale
        scale, shift = (values[:, :, None, None].to(maps.dtype) for values in (scale, shift))
        return self.act(torch.addcmul(shift, maps, scale))
