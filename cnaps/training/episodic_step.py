"""The episodic step: adapt to each task's support set, and descend on the loss of its queries."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from cnaps.compute import ranks
from cnaps.config.recipe import Recipe
from cnaps.model import CNAPs
from cnaps.sampling import sampled_logits
from cnaps.training.loss import Loss
from cnaps.training.resplit import Pooled, can_be_resplit, resplit
from cnaps.training.stream import seeded, task_rng
from cnaps.training.updater import Updater
from episodes import Episode
from episodes.classes import Classes

_PLAIN_PIXELS = 200 * 84 * 84


class Outcome:
    """A training task, and the model's differentiable answer to it.

    Args:
        model: The model that answers.
        episode: The task's images and labels.
        samples: Above 1, the model's noise is on.
        seed: Picks that noise.
        options: For `condition`, such as `lite`.

    Attributes:
        task: The model conditioned on the support set.
        logits: The queries' logits [Q, way]. With several samples, the logarithm of their mean probabilities.
        labels: The queries' true columns [Q].
        is_noisy: Whether the logits were made with the model's noise on.

    Examples:
        >>> from cnaps import CNAPs
        >>> from cnaps.training import Outcome
        >>> from episodes import Episodes, open_dataset
        >>> episode = Episodes(open_dataset("birds", "train"), way=3, shot=1, query=2)[0]
        >>> Outcome(CNAPs(image_size=32), episode).logits.shape
        torch.Size([6, 3])
    """

    def __init__(self, model: CNAPs, episode: Episode, samples: int = 1, seed: int = 0, **options: Any):
        self.model, self.episode = model, episode
        self.task = model.condition(episode.support, episode.support_labels, **options)
        self.is_noisy = samples > 1 or (model.training and model.trains_with_noise)
        if self.is_noisy:
            sampled = sampled_logits(self.task, episode.query, samples, seed)
            self.logits = (
                sampled.log_softmax(2).logsumexp(0) - math.log(samples) if samples > 1 else sampled[0]
            )
        else:
            self.logits = self.task.score(self.features)
        self.labels = Classes.of(episode.support_labels).columns(episode.query_labels).to(self.logits.device)

    @cached_property
    def features(self) -> Tensor:
        """The queries' adapted features [Q, d]."""
        return self.task.embed(self.episode.query)


def task_loss(
    model: CNAPs, episode: Episode, index: int, recipe: Recipe, loss: Loss
) -> tuple[Tensor, Tensor]:
    """The loss of task number `index`, and its queries' accuracy. The images are tensors."""
    assert isinstance(episode.support, Tensor)
    rng, size, memory = task_rng(recipe.seed, index, "loss"), episode.support.shape[-1], recipe.memory
    if memory == "auto" and (len(episode.support) + len(episode.query)) * size**2 > _PLAIN_PIXELS:
        memory = "recompute"
    # An override of `condition` gets only the option that is in use.
    by_mode: dict[str, dict] = {"lite": {"lite": recipe.lite_images}, "recompute": {"recompute": True}}
    options = by_mode.get(memory, {})
    outcome = Outcome(model.at_size(size), episode, recipe.samples, int(rng.integers(2**62)), **options)
    parts = (part for part in chain(model.modules(), loss.modules()) if hasattr(part, "loss_term"))
    terms = [_scalar(part.loss_term(outcome), f"{type(part).__name__}.loss_term") for part in parts]  # type: ignore[operator]
    answers = [(outcome.logits, outcome.labels)]
    # LITE's scaled gradients are right only for images that stay in the support set.
    if recipe.resplits and memory != "lite" and not outcome.is_noisy and can_be_resplit(model):
        pooled = Pooled.of(outcome.task, outcome.features, outcome.labels)
        answers += [pooled.answer(*resplit(pooled.columns, rng)) for _ in range(recipe.resplits)]
    mean = torch.stack([_scalar(loss(*answer), "the loss") for answer in answers]).mean()
    if outcome.logits.requires_grad and not any(term.requires_grad for term in (mean, *terms)):
        raise ValueError("the loss has no gradient: compute it from the logits with torch's own operations")
    total = sum(terms, mean * (len(outcome.labels) if loss.sums_queries else 1))
    return total, (outcome.logits.argmax(1) == outcome.labels).float().mean()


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
            # As in the original, each task adds the whole penalty.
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


def _scalar(value: object, source: str) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"one of shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise ValueError(f"{source} must give a tensor with one value, not {found}")
    return value.reshape(())
