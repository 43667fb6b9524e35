"""A tap reads one of the backbone's middle stages for the head."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cnaps.backbones.base import Backbone
from cnaps.config.settings import SUMMARY_WIDTH
from cnaps.features.views import GRID, grid_cells


class Tap(nn.Module):
    """One task's reader of one stage: a projection [C, 64] for the grid, and gains [2]."""

    projection: Tensor
    gains: Tensor

    def __init__(self, projection: Tensor, gains: Tensor) -> None:
        super().__init__()
        self.register_buffer("projection", projection)
        self.register_buffer("gains", gains)

    def forward(self, maps: Tensor) -> Tensor:
        """[N, C, H, W] to [N, C + 576]: the mean and the grid, each as long as its gain."""
        positions = maps.flatten(2).transpose(1, 2)
        grid = (grid_cells(maps).to(maps.dtype) @ positions @ self.projection).flatten(1)
        parts = (positions.mean(1), grid)
        return torch.cat(
            [F.normalize(part.to(self.gains.dtype)) * self.gains[i] for i, part in enumerate(parts)], 1
        )


_GRID_CHANNELS = 64
_MAX_GAIN = 4.0
_START = -4.0


class TapNetwork(nn.Module):
    """Turns `z_G` into a gain for each tap. They start near zero, at the backbone's own features."""

    learning_rates = {"scalars": "scalar"}

    def __init__(self, backbone: Backbone, reads_z: bool) -> None:
        super().__init__()
        widths = [backbone.map_widths[stage + 1] for stage in backbone.tap_stages]
        self.width = sum(widths) + len(widths) * GRID**2 * _GRID_CHANNELS
        self.projections = nn.ParameterList(
            nn.init.orthogonal_(torch.empty(width, _GRID_CHANNELS)) for width in widths
        )
        self.by_task = nn.Linear(SUMMARY_WIDTH, 2 * len(widths), bias=False) if reads_z else None
        if self.by_task:
            nn.init.zeros_(self.by_task.weight)
        self.scalars = nn.Parameter(torch.zeros(2 * len(widths)))

    def forward(self, z: Tensor | None) -> list[Tap]:
        """`z_G` [64] to one tap for each tapped stage. Without it, all tasks get the same gains."""
        values = self.scalars + self.by_task(z) if self.by_task else self.scalars
        gains = _MAX_GAIN * torch.sigmoid(_START + 4 * values)
        pairs = zip(self.projections, gains.view(-1, 2), strict=True)
        return [Tap(projection.clone(), gain) for projection, gain in pairs]
