"""The loss of one task."""

import inspect
import math
from collections.abc import Callable
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cnaps.config.parts import Part
from cnaps.config.recipe import Recipe
from cnaps.model import CNAPs
from cnaps.sampling import sampled_logits
from cnaps.task import Task
from cnaps.training.resplit import Pooled, can_be_resplit, has_own_forward, resplit
from cnaps.training.stream import task_rng
from episodes import Episode
from episodes.classes import Classes

_PLAIN_PIXELS = 200 * 84 * 84


class Loss(Part, nn.Module):
    """Subclasses implement `forward`. Their parameters are trained, and kept in the checkpoint.

    A loss that needs more than logits, like any module of the model, may also define
    `loss_term(self, outcome)`. It gets each task's `Outcome`, and its scalar is added to that task's loss.

    Examples:
        >>> from torch.nn import functional as F
        >>> from cnaps.training import Loss, Recipe
        >>> class Hinge(Loss):
        ...     def forward(self, logits, labels):
        ...         return F.multi_margin_loss(logits, labels)
        >>> recipe = Recipe(loss=Hinge())
    """

    role = "loss"

    sums_queries = False
    """Whether a task's loss is multiplied by its number of queries."""

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The mean loss of logits [Q, way] with true columns [Q]. It is called on each resplit too."""
        raise NotImplementedError(f"{type(self).__name__} needs a forward(logits, labels) method")


class CrossEntropy(Loss):
    """The mean cross-entropy of the queries.

    Args:
        label_smoothing: The share of each label that is spread over all classes.
    """

    name = "mean"

    def __init__(self, label_smoothing: float = 0.0) -> None:
        super().__init__()
        if not 0 <= label_smoothing <= 1:
            raise ValueError(f"label_smoothing is a share between 0 and 1, not {label_smoothing}")
        self.label_smoothing = label_smoothing

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels, label_smoothing=self.label_smoothing)


class SummedCrossEntropy(CrossEntropy):
    """The sum of the queries' cross-entropy, as in the original implementation."""

    name = "sum"
    sums_queries = True


class _Plain(Loss):
    def __init__(self, function: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self.function(logits, labels)


def as_loss(function: Callable[[Tensor, Tensor], Tensor]) -> Loss:
    return function if isinstance(function, Loss) else _Plain(function)


class Outcome:
    """A training task, and the model's differentiable answer to it.

    Args:
        model: The model that answers.
        episode: The task's images and labels.
        samples: Above 1, the model's noise is on.
        seed: Picks that noise.
        options: For `condition`, such as `lite`.

    Attributes:
        logits: The queries' logits [Q, way]. With several samples, the logarithm of their mean probabilities.
        labels: The queries' true columns [Q].

    Examples:
        >>> from cnaps import CNAPs
        >>> from cnaps.training import Outcome
        >>> from episodes import Episodes, open_dataset
        >>> episode = Episodes(open_dataset("birds", "train"), way=3, shot=1, query=2)[0]
        >>> Outcome(CNAPs(image_size=32), episode).logits.shape
        torch.Size([6, 3])
    """

    def __init__(
        self, model: CNAPs, episode: Episode, samples: int = 1, seed: int = 0, **options: Any
    ) -> None:
        self.model, self.episode = model, episode
        self._options = options
        given = (episode.support, episode.support_labels, episode.query)
        if has_own_forward(model):
            sampled = model(*given, *((samples, seed) if samples > 1 else ()), **self._options)
        elif _is_noisy(model, samples):
            sampled = sampled_logits(self.task, episode.query, samples, seed)
        else:
            sampled = self.task.score(self.features)[None]
        self.logits = mean_log_probs(sampled) if samples > 1 else sampled[0]
        self.labels = Classes.of(episode.support_labels).columns(episode.query_labels).to(self.logits.device)

    @cached_property
    def task(self) -> Task:
        """The model conditioned on the support set."""
        return self.model.condition(self.episode.support, self.episode.support_labels, **self._options)

    @cached_property
    def features(self) -> Tensor:
        """The queries' adapted features [Q, d]."""
        return self.task.embed(self.episode.query)


def task_loss(
    model: CNAPs, task: Episode, index: int, recipe: Recipe, loss: Loss | None = None
) -> tuple[Tensor, Tensor]:
    """The loss, by default the mean cross-entropy, and the queries' accuracy. The images are tensors."""
    assert isinstance(task.support, Tensor)
    loss = CrossEntropy() if loss is None else loss
    rng = task_rng(recipe.seed, index, "loss")
    seed, size = int(rng.integers(2**62)), task.support.shape[-1]
    large = (len(task.support) + len(task.query)) * size**2 > _PLAIN_PIXELS
    lite = recipe.lite_images if recipe.memory == "lite" and _takes_lite(model) else None
    # Where an override can't be told of LITE, recomputing bounds the memory as well.
    recompute = large if recipe.memory == "auto" else recipe.memory in ("recompute", "lite") and not lite
    options = ({"lite": lite} if lite else {}) | ({"recompute": True} if recompute else {})
    outcome = Outcome(model.at_size(size), task, recipe.samples, seed, **options)
    parts = (part for part in chain(model.modules(), loss.modules()) if hasattr(part, "loss_term"))
    terms = [_scalar(part.loss_term(outcome), f"{type(part).__name__}.loss_term") for part in parts]  # type: ignore[operator]
    answers = [(outcome.logits, outcome.labels)]
    # LITE's scaled gradients are right only for images that stay in the support set.
    plain = not (lite or _is_noisy(model, recipe.samples) or has_own_forward(model))
    if plain and recipe.resplits and can_be_resplit(model):
        pooled = Pooled.of(outcome.task, outcome.features, task)
        answers += [pooled.answer(*resplit(pooled.columns, rng)) for _ in range(recipe.resplits)]
    mean = torch.stack([_scalar(loss(*answer), "the loss") for answer in answers]).mean()
    if outcome.logits.requires_grad and not any(term.requires_grad for term in (mean, *terms)):
        raise ValueError("the loss has no gradient: compute it from the logits with torch's own operations")
    total = sum(terms, mean * (len(outcome.labels) if loss.sums_queries else 1))
    return total, (outcome.logits.argmax(1) == outcome.labels).float().mean()


def mean_log_probs(logits: Tensor) -> Tensor:
    """The logarithm [Q, way] of the mean probabilities of sampled logits [S, Q, way]."""
    return logits.log_softmax(2).logsumexp(0) - math.log(len(logits))


def _is_noisy(model: CNAPs, samples: int) -> bool:
    return samples > 1 or (model.training and model.trains_with_noise)


def _takes_lite(model: CNAPs) -> bool:
    each = (inspect.signature(method).parameters.values() for method in (model.forward, model.condition))
    return all(any(p.name == "lite" or p.kind is p.VAR_KEYWORD for p in parameters) for parameters in each)


def _scalar(value: object, source: str) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"one of shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise ValueError(f"{source} must give a tensor with one value, not {found}")
    return value.reshape(())
