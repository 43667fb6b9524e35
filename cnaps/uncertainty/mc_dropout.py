"""Monte Carlo dropout (Gal and Ghahramani 2016): dropout stays on at prediction, and answers are averaged.

Sample t multiplies each noisy layer's input by a mask m_t, of 0 with probability `rate` and else
1 / (1 − rate). The prediction is the mean, and the mutual information is the samples' disagreement:

    p(y | x) = mean over t of softmax(f(x; m_t)),    I = H[p] − mean over t of H[softmax(f(x; m_t))]

`MonteCarlo` runs the samples.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from cnaps.uncertainty.noise import Draws, Layer, Noise

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Dropout(Noise):
    """Inverted dropout on the inputs of layers.

    Args:
        filters: Drop whole input channels: a convolution's at every position, a linear layer's in
            every token.

    Examples:
        >>> import torch
        >>> from torch import nn
        >>> from cnaps.uncertainty import Dropout, MonteCarlo
        >>> sampler = MonteCarlo(nn.Linear(4, 3), Dropout(rate=0.2, exempt_input=False))
        >>> sampler.sample(torch.ones(2, 4), samples=5, seed=0).shape
        torch.Size([5, 2, 3])
    """

    filters: bool = False

    def on_input(self, x: "Tensor", layer: Layer, draws: Draws) -> "Tensor":
        shape = draws.shape
        if layer.whole_channels or (self.filters and layer.kind == "conv"):
            shape = shape[:2] + (1,) * (len(shape) - 2)
        elif self.filters and layer.kind != "dropout":
            shape = shape[-1:]
        return x * draws.mask(self.rate, shape)
