"""Episodic training."""

from cnaps.config.recipe import Recipe
from cnaps.training.callbacks import Callback, Run
from cnaps.training.episodic_step import Outcome
from cnaps.training.loss import Loss
from cnaps.training.recipe_parts import Optimiser, Schedule
from cnaps.training.swag import Swag
from cnaps.training.trainer import train
from cnaps.training.transfer import train_transfer

__all__ = [
    "Callback",
    "Loss",
    "Optimiser",
    "Outcome",
    "Recipe",
    "Run",
    "Schedule",
    "Swag",
    "train",
    "train_transfer",
]
