"""Monte Carlo methods, for CNAPs or for any module."""

from typing import TYPE_CHECKING, Any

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


def __getattr__(name: str) -> Any:
    # It loads on first use, since the command line's help imports this package and must not wait for torch.
    if name != "MonteCarlo":
        raise AttributeError(f"module 'cnaps.uncertainty' has no attribute {name!r}")
    from cnaps.uncertainty.sampler import MonteCarlo

    return MonteCarlo
