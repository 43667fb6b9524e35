"""The stages of a run. Each has its own tasks, trained weights, optimiser and cycle of the schedule."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from cnaps.compute.sharing import view_of
from cnaps.config.recipe import Recipe
from cnaps.model import CNAPs
from cnaps.networks import ConstantSetEncoder
from cnaps.training.loss import Loss, task_loss
from cnaps.training.stream import Preparation, my_tasks

PRIORS = ("head.", "set_encoder.")
"""The parameters that a transfer run trains in its second stage, by the start of their names."""


@dataclass
class Stage:
    """Trains the whole model on episodes of images. `steps` are its numbers within the run."""

    model: CNAPs
    episodes: Iterable[Any]
    recipe: Recipe
    steps: range

    def trains(self, parameter: str) -> bool:
        return True

    def begin(self) -> None:
        """Before the stage's first step, and again when it is resumed."""

    def tasks(self, numbers: range, workers: int) -> Generator[Any, None, None]:
        """This process's share of the tasks with these numbers."""
        prepare = Preparation.of(self.model, self.recipe)
        return my_tasks(self.episodes, numbers, self.recipe.tasks_per_step, prepare, workers)

    def loss(self, task: Any, index: int, loss: Loss) -> tuple[Tensor, Tensor]:
        """One task's loss and accuracy."""
        return task_loss(self.model, task, index, self.recipe, loss)

    def end(self) -> None:
        """After the stage's last step, before that step is saved."""


class FilmStage(Stage):
    """Trains FiLM alone. The head stays as it starts, so FiLM can't rely on priors that flatter it."""

    def trains(self, parameter: str) -> bool:
        return not parameter.startswith(PRIORS)

    def loss(self, task: Any, index: int, loss: Loss) -> tuple[Tensor, Tensor]:
        model = under_amount(self.model, max(self.model.architecture.amounts))
        return task_loss(model, task, index, self.recipe, loss)


def under_amount(model: CNAPs, amount: float) -> CNAPs:
    """A model with the same weights that always takes this amount of its shared FiLM, and reads no labels."""
    view = view_of(model)
    view.architecture = replace(model.architecture, amounts=(amount,))
    if model.set_encoder is not None:
        with torch.random.fork_rng([]):
            encoder = ConstantSetEncoder().requires_grad_(False)
        encoder.summary.zero_()
        view.set_encoder = encoder.to(next(model.parameters()))
    return view
