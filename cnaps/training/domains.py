"""Giving a whole task a new look, so that a few datasets stand for many domains."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

Random = np.random.Generator


def new_domain(images: Tensor, rng: Random) -> Tensor:
    """uint8 images [N, 3, S, S] after one to three random changes, the same for all of them."""
    chosen = rng.choice(len(_CHANGES), size=rng.integers(1, 4), replace=False)
    values = images / 255
    for index in sorted(chosen):
        values = _CHANGES[index](values, rng)
    return values.clamp(0, 1).mul(255).round().to(torch.uint8)


def _each(images: Tensor, rng: Random, low: float, high: float, values: int = 1) -> Tensor:
    """Uniform numbers [N, values, 1, 1]."""
    return images.new_tensor(rng.uniform(low, high, (len(images), values, 1, 1)))


def _turned(images: Tensor, rng: Random) -> Tensor:
    return (images.flip(3) if rng.random() < 0.5 else images).rot90(int(rng.integers(4)), (2, 3))


def _loosely_framed(images: Tensor, rng: Random) -> Tensor:
    """Each image gets its own zoom, tilt and shift."""
    strength = rng.uniform(0.3, 1)
    zoom, tilt, x, y = (strength * _each(images, rng, -0.3, 0.3, 4).flatten(1)).T
    cos, sin = zoom.exp() * tilt.cos(), zoom.exp() * tilt.sin()
    matrices = torch.stack([cos, -sin, x, sin, cos, y], 1).view(-1, 2, 3)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _inverted(images: Tensor, rng: Random) -> Tensor:
    return 1 - images


def _recoloured(images: Tensor, rng: Random) -> Tensor:
    return (
        images.mean(1, keepdim=True).expand_as(images)
        if rng.random() < 0.5
        else images[:, rng.permutation(3)]
    )


def _unevenly_lit(images: Tensor, rng: Random) -> Tensor:
    """Each image gets its own exposure, colour cast and haze."""
    gain = (_each(images, rng, -1.3, 0.4) + _each(images, rng, -0.12, 0.12, 3)).exp()
    return (images * gain + _each(images, rng, 0, 0.15)).clamp(max=1)


def _coarse(images: Tensor, rng: Random) -> Tensor:
    """A low resolution, which also blurs."""
    small = F.interpolate(images, int(rng.integers(20, 49)), mode="bilinear", antialias=True)
    return F.interpolate(small, images.shape[2:], mode="bilinear")


_CHANGES: list[Callable[[Tensor, Random], Tensor]] = [
    _turned,
    _loosely_framed,
    _inverted,
    _recoloured,
    _unevenly_lit,
    _coarse,
]
