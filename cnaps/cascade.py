"""An early exit: a classifier on smaller images answers the easy queries.

It has a head and a temperature of its own. The held-out examples say which of its answers can be trusted.
All other queries go through the full network.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from cnaps.adaptation.amounts import small_side
from cnaps.classifier import Classifier, Embed
from cnaps.compute.chunks import without_autocast
from cnaps.heads.base import HeadLayer
from cnaps.prediction import Answers
from cnaps.saving import values_under
from cnaps.storage.container import Header, Tensors, under, with_prefix
from cnaps.task import Task
from cnaps.uncertainty.held_out import HeldOut
from episodes.batches import Images
from episodes.classes import Label, Labels

__all__ = ["Cascade", "Classifier"]

_FEWEST_EXAMPLES, _FEW_SHOTS = 10, 5
# In logits, as chosen on validation domains: the least margin, and how far a query's must lie above the
# log odds that the full network is right.
_LEAST_MARGIN, _CAUTION = 1.0, 0.5
# So many of the examples that stop must be right, which leaves a hard task no shortcut.
_LEAST_PRECISION = 0.95
# Only the full network calls an image unknown, so the most novel go on to it.
_NOVEL_SHARE = 0.05
# Shares of a full pass: what an exit must save for each query, and what companions add to a small pass.
_LEAST_SAVING, _COMPANIONS_COST = 0.1, 0.14


@dataclass(frozen=True)
class EarlyExit:
    """The small task, and the rule for stopping after it.

    Attributes:
        directions: The classes' directions [way, d] in its features.
        least_margin: A query stops if its two best calibrated logits are further apart than this,
        most_novelty: and its novelty is below this.
        novelty_scale: Turns its novelty into that of the full network.
    """

    task: Task
    directions: Tensor
    least_margin: float
    most_novelty: float
    novelty_scale: float

    @classmethod
    def between(cls, small: Classifier, full: Classifier) -> Self | None:
        """None unless the examples show that it keeps every class and saves work."""
        if not keeps_every_class(small.held_out, full.held_out):
            return None
        least_margin = safe_margin(small.held_out, full.held_out)
        stopping = (margins(small.held_out.log_probs) > least_margin).double().mean()
        backbone = full.task.embedder.frozen
        if stopping < backbone.exit_scale**2 + _COMPANIONS_COST * bool(backbone.companions) + _LEAST_SAVING:
            return None
        pooled = (replace(each.held_out, example_columns=None) for each in (small, full))
        own, usual = (each.unknown_threshold(_NOVEL_SHARE) for each in pooled)
        return cls(small.task, small.directions, least_margin, own, usual / max(own, 1e-12))

    def answers(self, features: Tensor) -> tuple[Answers, Tensor]:
        """From the small pass's features [Q, d], with the queries that need no full pass: bool [Q]."""
        logits, novelty = self.task.score(features), self.task.layer.novelty_beside(self.directions, features)
        stops = (margins(logits) > self.least_margin) & (novelty < self.most_novelty)
        return Answers.of(logits, self.novelty_scale * novelty), stops

    def tensors(self) -> Tensors:
        """What a file keeps."""
        task = self.task
        rule = [task.likelihood.temperature, self.least_margin, self.most_novelty, self.novelty_scale]
        own = {"directions": self.directions, "rule": torch.tensor(rule, dtype=torch.float64)}
        own |= {"side": torch.tensor(task.embedder.side)} | with_prefix("head", task.layer.values)
        return own | with_prefix("embedder", task.embedder.task_values())

    @classmethod
    def stored(cls, full: Task, tensors: Tensors, like: Tensor) -> Self:
        """The inverse of `tensors`."""
        temperature, *rule = tensors["rule"].tolist()
        embedder = full.embedder.with_values(values_under("embedder", tensors, like))
        embedder.side = int(tensors.get("side", embedder.preprocessing.image_size // 2))
        layer = HeadLayer(full.layer, values_under("head", tensors, like), full.layer.head_name)
        task = Task(embedder, layer, replace(full.likelihood, temperature=temperature), full.noise)
        return cls(task, tensors["directions"].to(like), *rule)


class Cascade(Classifier):
    """A fast model's classifier, which tries its early exit first."""

    def __init__(self, task: Task, stored: Tensors | None = None) -> None:
        super().__init__(task, stored)
        self._is_dropped = stored is not None and "early_exit_dropped" in stored
        if stored is not None:
            own = under("early_exit", stored)
            self._exit = EarlyExit.stored(task, own, self.directions) if own else None

    @classmethod
    def suits(cls, task: Task) -> bool:
        return isinstance(task, Task) and task.embedder.frozen.is_fast and task.has_classes

    @property
    def early_exit(self) -> EarlyExit | None:
        return None if self._is_dropped else self._exit

    @early_exit.setter
    def early_exit(self, early: EarlyExit | None) -> None:
        self._is_dropped, self._exit = early is None, early

    def explain(
        self, images: Images, label: Label | Labels | None = None, *, size: int | None = None
    ) -> Tensor | list[Tensor]:
        images = self.task.embedder.pixels(images).images
        if label is None and self.early_exit:  # its answer needn't be the full network's
            label = self.predict(images).labels
        return super().explain(images, label, size=size)

    @cached_property
    def _exit(self) -> EarlyExit | None:
        if len(self.held_out.columns) < _FEWEST_EXAMPLES or self._small is None:
            return None
        return EarlyExit.between(Classifier(self._small), self)

    @cached_property
    @torch.no_grad()
    @without_autocast()
    def _small(self) -> Task | None:
        task, fitted = self.task, self.task.fitted
        side = small_side(task.embedder.frozen, task.embedder.preprocessing.image_size)
        # A pile helps only the full head, and a network that was tuned on the examples would flatter them.
        if not side or not fitted or fitted.examples.pile is not None or fitted.examples.is_tuned:
            return None
        return None if self._is_dropped or fitted.model_head.tunes_backbone else task.at_size(side)

    def _answer(self, embed: Embed, count: int) -> Answers:
        if (early := self.early_exit) is None:
            return super()._answer(embed, count)
        answers, stops = early.answers(embed(early.task.embedder, torch.arange(count)))
        if stops.all():
            return answers
        full = self.task.answers(self.directions, embed(self.task.embedder, (~stops).nonzero()[:, 0].cpu()))
        return Answers(*(each.index_put((~stops,), own) for each, own in zip(answers, full, strict=True)))

    def _with(self, task: Task) -> Self:
        other = super()._with(task)
        other._is_dropped = self._is_dropped  # noqa: SLF001
        return other

    def _state(self, examples: bool) -> tuple[Header, Tensors]:
        if examples and self._small:  # a later update can't embed these examples again
            self.task = replace(self.task, most_film=self._small.most_film)
        header, tensors = super()._state(examples)
        if self._is_dropped:
            tensors["early_exit_dropped"] = torch.tensor(True)
        return header, tensors | with_prefix(
            "early_exit", self.early_exit.tensors() if self.early_exit else {}
        )


def margins(logits: Tensor) -> Tensor:
    """How far the best of each row's logits [Q, way] lies above the second best, [Q]."""
    best = logits.topk(2).values
    return best[:, 0] - best[:, 1]


def keeps_every_class(small: HeldOut, full: HeldOut) -> bool:
    """Whether the small pass finds over half as many of each class's examples as the full one.

    A class that it can't see passes for another, and a few examples don't show by how large a margin. In a
    class that isn't rare, one or two lost examples are taken for chance.
    """
    early, late = (
        each.columns[each.logits.argmax(1) == each.columns].bincount(minlength=len(each.shots))
        for each in (small, full)
    )
    return bool((2 * early > late)[(full.shots < _FEW_SHOTS) | (late - early > 2)].all())


def safe_margin(small: HeldOut, full: HeldOut) -> float:
    """Above it, the small pass is surer than the full one usually is, spoils no answer, and seldom errs."""
    is_right, is_right_early = (each.logits.argmax(1) == each.columns for each in (full, small))
    own, odds = margins(small.log_probs), float((is_right.sum() + 1) / ((~is_right).sum() + 1))
    least = max(_LEAST_MARGIN, math.log(odds) + _CAUTION, *own[is_right & ~is_right_early].tolist())
    for mistake in own[~is_right_early & (own > least)].sort().values.tolist():
        if is_right_early[own > least].double().mean() >= _LEAST_PRECISION:
            break
        least = mistake
    return least
