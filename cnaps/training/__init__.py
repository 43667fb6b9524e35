"""Episodic training."""

from cnaps.config import Recipe
from cnaps.training.loop import train

__all__ = ["Recipe", "train"]
