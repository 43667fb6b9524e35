"""Views: several readings of one pass through a backbone, each a vector of unit length.

The final features of a pretrained network say what is in a picture, and little about where, or about colours,
strokes and textures. So each stage is read too. Saved models depend on these views and their order.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from cnaps.backbones.base import Backbone
from cnaps.compute.chunks import sent

GRID = 3


class View(NamedTuple):
    """A view is `cells` vectors of `channels` numbers, one after another. Backbones count from 0."""

    name: str
    channels: int
    cells: int = 1
    backbone: int = 0

    @property
    def width(self) -> int:
        return self.cells * self.channels


def views_of(backbone: Backbone) -> list[View]:
    """In the order of the features: the backbone's, and then each companion's. Final features come first."""
    views = _own_views(backbone)
    for number, companion in enumerate(backbone.companions, 1):
        views += [
            each._replace(name=f"{each.name}_{number}", backbone=number) for each in _own_views(companion)
        ]
    return views


def _own_views(backbone: Backbone) -> list[View]:
    views = [View("final", backbone.width)]
    for stage, channels in enumerate(backbone.map_widths[1:]):
        views += [View(f"{kind}{stage}", channels) for kind in ("mean", "spread", "peak")]
        views.append(View(f"grid{stage}", channels, GRID**2))
        if _reads_token(backbone, stage):
            views.append(View(f"token{stage}", channels))
    return views


def split_views(features: Tensor, views: list[View]) -> tuple[Tensor, ...]:
    """Features [N, d] as each view's [N, width], without a copy. Each picture of an image has all views."""
    widths = [view.width for view in views]
    return features.split(widths * (features.shape[1] // sum(widths)), 1)


def read_stage(backbone: Backbone, stage: int, activations: Tensor, dtype: torch.dtype) -> Tensor:
    """A stage's views side by side, [N, k], from its output."""
    maps = backbone.as_map(activations).to(dtype)
    positions = maps.flatten(2).transpose(1, 2)
    mean = positions.mean(1)
    # A floor and not a sum, which the ONNX exporter would take for adding zero.
    spread = (positions - mean[:, None]).square().mean(1).clamp(min=1e-12).sqrt()
    views = [mean, spread, positions.amax(1), (grid_cells(maps).to(dtype) @ positions).flatten(1)]
    if _reads_token(backbone, stage):
        token = backbone.class_token(activations)
        assert token is not None
        views.append(token.to(dtype))
    return torch.cat([F.normalize(view) for view in views], 1)


def grid_cells(maps: Tensor) -> Tensor:
    """Weights [9, H·W] that average maps [N, C, H, W] over the cells of a 3×3 grid."""
    rows, columns = (sent(triangles(int(side), GRID), maps.device) for side in maps.shape[2:])
    return (rows[:, None, :, None] * columns[None, :, None, :]).reshape(GRID**2, -1)


def _reads_token(backbone: Backbone, stage: int) -> bool:
    """The last stage's class token is the final features already."""
    return backbone.has_class_token and stage < backbone.stages - 1


def triangles(side: int, cells: int, reach: float = 1) -> Tensor:
    """Weights [cells, side] that reach so many cells far, so that a small shift changes a cell little."""
    positions = (torch.arange(side) + 0.5) * (cells / side)
    distances = (positions - (torch.arange(cells)[:, None] + 0.5)).abs()
    weights = (1 - distances / reach).clamp(min=1e-6)
    return weights / weights.sum(1, keepdim=True)
