"""Monte Carlo methods, for CNAPs or for any module."""

from typing import TYPE_CHECKING

import lazy_loader

from cnaps.uncertainty.mc_dropout import Dropout
from cnaps.uncertainty.methods import DropBlock, DropConnect, Exits, Posterior, Standout, StochasticDepth
from cnaps.uncertainty.noise import Draws, Layer, Noise

if TYPE_CHECKING:
    from cnaps.uncertainty.sampler import MonteCarlo

__all__ = [
    "Draws",
    "DropBlock",
    "DropConnect",
    "Dropout",
    "Exits",
    "Layer",
    "MonteCarlo",
    "Noise",
    "Posterior",
    "Standout",
    "StochasticDepth",
]

# The sampler loads on first use, since the command line's help imports this package and must not load torch.
__getattr__ = lazy_loader.attach(__name__, submod_attrs={"sampler": ["MonteCarlo"]})[0]
