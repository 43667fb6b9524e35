"""Heads turn a task's support features into a classifier. Importing them registers their names."""

from cnaps.heads.base import Head
from cnaps.heads.linear import LinearClassifierAdaptationNetwork, WhitenedLinearHead
from cnaps.heads.mahalanobis import MahalanobisHead
from cnaps.heads.prototype import PrototypeHead
from cnaps.heads.ridge import RidgeHead

__all__ = [
    "Head",
    "LinearClassifierAdaptationNetwork",
    "MahalanobisHead",
    "PrototypeHead",
    "RidgeHead",
    "WhitenedLinearHead",
]
