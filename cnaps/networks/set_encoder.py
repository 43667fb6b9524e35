"""The paper's global set encoder g (Requeima et al. 2019), which summarises a support set as `z_G`.

    z_G = mean over the support images x of g(x)

The mean makes it a deep set: neither the order of the images nor their number matters.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cnaps.compute.chunks import Batch, Chunks
from cnaps.config.settings import SUMMARY_WIDTH
from cnaps.networks.encoder import Encoder, SupportSet
from cnaps.networks.task_norm import EPSILON, BlendWeight, Moments, blend, image_moments

_CACHED_VALUES = 1 << 21


class SetEncoder(Encoder):
    """The original encoder: five times convolution, norm, ReLU and max-pool, then a mean.

    Its norms use the statistics of the whole set, so it goes layer by layer and keeps one pooled map an
    image.

    Args:
        norm: "batch" or "task".

    Examples:
        >>> import torch
        >>> from cnaps import SetEncoder
        >>> SetEncoder()(torch.randn(5, 3, 32, 32)).shape
        torch.Size([64])
    """

    name = "original"
    reads_labels = False

    def __init__(self, norm: str = "batch") -> None:
        super().__init__()
        if norm not in ("batch", "task"):
            raise ValueError(f"unknown norm {norm!r}: choose from batch, task")
        self.layers = nn.ModuleList(
            _EncoderLayer(channels, norm == "task") for channels in (3, *[SUMMARY_WIDTH] * 4)
        )

    def summarise(self, support: SupportSet) -> Tensor:
        return self(support.images, support.chunks)

    def forward(self, images: Batch, chunks: Chunks | None = None) -> Tensor:
        """Preprocessed images [N, 3, H, W] to `z_G` [64]."""
        chunks = (chunks or Chunks()).exact
        first, size = images[:1], chunks.size
        # Small parts stay in a CPU's cache. They would leave a GPU idle, and fragment a recomputed graph.
        if first.is_cpu and not (chunks.recompute and torch.is_grad_enabled()):
            size = min(size, max(1, _CACHED_VALUES // (SUMMARY_WIDTH * first.shape[2:].numel())))
        parts: list[Callable[[], Tensor]] = [
            partial(images.__getitem__, part) for part in Chunks(size).slices(len(images))
        ]
        for layer in self.layers:
            assert isinstance(layer, _EncoderLayer)
            pooled, moments = zip(*(chunks.call(layer.convolve, part) for part in parts), strict=True)
            own = Moments(
                torch.cat([m.mean for m in moments]),
                torch.cat([m.squares for m in moments]),
                moments[0].values,
            )
            scale, shift = layer.affine(own)
            parts = [
                partial(_activate, *values)
                for values in zip(pooled, scale.split(size), shift.split(size), strict=True)
            ]
        return torch.cat([part().mean((2, 3)) for part in parts]).mean(0)


class _EncoderLayer(nn.Module):
    """Pools before it normalises, which leaves a quarter of the values to keep and to rescale.

    That is exact once the sign of the norm's weight is moved into the convolution, since the norm then
    only ever increases with its input.
    """

    def __init__(self, channels: int, task_norm: bool) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, SUMMARY_WIDTH, kernel_size=3, padding=1)
        self.weight = nn.Parameter(torch.ones(SUMMARY_WIDTH))
        self.bias = nn.Parameter(torch.zeros(SUMMARY_WIDTH))
        self.blend = BlendWeight() if task_norm else None

    def _sign(self) -> Tensor:
        return torch.ones_like(self.weight).copysign(self.weight.detach())

    def convolve(self, inputs: Callable[[], Tensor]) -> tuple[Tensor, Moments]:
        assert self.conv.bias is not None
        sign = self._sign()
        maps = inputs().contiguous(memory_format=torch.channels_last)
        maps = F.conv2d(maps, self.conv.weight * sign[:, None, None, None], self.conv.bias * sign, padding=1)
        return F.max_pool2d(maps, [min(2, side) for side in maps.shape[2:]]), image_moments(maps)

    def affine(self, own: Moments) -> tuple[Tensor, Tensor]:
        """The norm as a scale and a shift [N, C]."""
        support = own.pooled()
        if self.blend is None:
            mean, variance = support.mean, support.squares / support.values
        else:
            mean, variance = blend(self.blend(len(own.mean)), support.mean, support.variance, own)
        scale = self.weight * self._sign() * torch.rsqrt(variance + EPSILON)
        return scale.expand_as(own.mean), (self.bias - mean * scale).expand_as(own.mean)


def _activate(maps: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return torch.addcmul(shift[:, :, None, None], maps, scale[:, :, None, None]).relu_()
