"""A colour histogram as a backbone. Pretrained networks learn to ignore colour, which may decide a task."""

import torch
from torch import Tensor, nn

from cnaps.backbones.base import Backbone
from episodes.preprocessing import Preprocessing

_BINS, _CELLS, _CELL_SIDE = 6, 14, 4
_FLOOR = 0.03  # keeps the root's slope finite in an empty bin


class ColourHistogram(Backbone):
    """The root of a 6 × 6 × 6 histogram, for each of 14 × 14 cells and for the whole image."""

    name = "colour"
    map_widths = (3, _BINS**3)
    fixed_size = True

    def __init__(self) -> None:
        net = nn.ParameterDict({"centres": torch.linspace(0, 1, _BINS)})
        super().__init__(net, _BINS**3, Preprocessing(_CELLS * _CELL_SIDE, (0, 0, 0), (1, 1, 1)))

    def stage(self, index: int, activations: Tensor) -> Tensor:
        cells = activations.reshape(-1, 3, _CELLS, _CELL_SIDE, _CELLS, _CELL_SIDE).permute(1, 0, 2, 4, 3, 5)
        # A pixel is shared between neighbouring bins, so that the histogram has a gradient.
        distances = (cells.flatten(4)[..., None] - self.net.get_parameter("centres")).abs()
        red, green, blue = (1 - (_BINS - 1) * distances).clamp(min=0).unbind()
        counts = (red[..., None] * green[..., None, :]).flatten(4).transpose(3, 4) @ blue
        return _root(counts.flatten(3).permute(0, 3, 1, 2).to(activations.dtype) / _CELL_SIDE**2)

    def pool(self, activations: Tensor) -> Tensor:
        return _root((activations * (activations + 2 * _FLOOR)).mean((2, 3)))


def _root(shares: Tensor) -> Tensor:
    return (shares + _FLOOR**2).sqrt() - _FLOOR
