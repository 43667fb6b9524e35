"""The episodic step: adapt to each task's support set, and descend on the loss of its queries."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from cnaps.compute import ranks
from cnaps.model import CNAPs
from cnaps.training.stream import seeded
from cnaps.training.updater import Updater


def episodic_step(
    model: CNAPs,
    tasks: Iterable[tuple[int, Any]],
    loss_of: Callable[[Any, int], tuple[Tensor, Tensor]],
    updater: Updater,
    step: int,
    factor: float,
) -> tuple[dict[str, Any], Any]:
    """One update from the mean gradient of the numbered tasks, with the rates multiplied by `factor`.

    Returns the figures for the log, and the last task that wasn't skipped.
    """
    device, recipe = next(model.parameters()).device, updater.recipe
    sums, finite_task = torch.zeros(3, device=device), None
    for index, task in tasks:
        # A head's solver raises this error on features that aren't finite.
        with seeded(device, recipe.seed, index, "global"), suppress(torch.linalg.LinAlgError):
            loss, accuracy = loss_of(task, index)
            if finite := updater.add(loss / recipe.tasks_per_step + recipe.penalty * model.penalty()):
                sums, finite_task = sums + torch.stack([loss.detach(), accuracy, finite]), task
    losses, accuracies, used = ranks.summed(sums.cpu().double()).tolist()
    if used:
        with seeded(device, recipe.seed, step, "optimiser"):
            updater.step(factor)
    return {
        "loss": losses / used if used else None,
        "accuracy": accuracies / used if used else None,
        "skipped_tasks": recipe.tasks_per_step - int(used),
        "learning_rate": recipe.learning_rate * factor,
    }, finite_task
