"""An early exit: the task's network on smaller images answers the easy queries.

That pass has a head and a temperature of its own. The held-out examples say which of its answers can be
trusted. All other queries go through the full network.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from cnaps.backbones.base import Backbone
from cnaps.embedder import Embedder
from cnaps.heads.distances import class_directions
from cnaps.heads.layer import HeadLayer
from cnaps.storage.container import Tensors, under, with_prefix
from cnaps.uncertainty.held_out import HeldOut

if TYPE_CHECKING:
    from cnaps.task import Task

_SMALLEST_SIDE = 64
_FEWEST_EXAMPLES, _FEW_SHOTS = 10, 5
# In logits, as chosen on validation domains: the least margin, and how far a query's must lie above the
# log odds that the full network is right.
_LEAST_MARGIN, _CAUTION = 1.0, 0.5
# So many of the examples that stop must be right, which leaves a hard task no shortcut.
_LEAST_PRECISION = 0.95
# Only the full network calls an image unknown, so the most novel go on to it.
_NOVEL_SHARE = 0.05
# The share of a full pass that an exit must save for each query.
_LEAST_SAVING = 0.1


@dataclass(frozen=True)
class EarlyExit:
    """The small pass, and the rule for stopping after it.

    Attributes:
        directions: The classes' directions [way, d] in its features.
        least_margin: A query stops if its two best calibrated logits are further apart than this,
        most_novelty: and its novelty is below this.
        novelty_scale: Turns its novelty into that of the full network.
    """

    embedder: Embedder
    head: HeadLayer
    directions: Tensor
    temperature: float
    least_margin: float
    most_novelty: float
    novelty_scale: float

    @classmethod
    def of(cls, task: Task) -> Self | None:
        """None unless the task is fast, and its examples show that an exit saves work."""
        full, side = task.support, exit_side(task.embedder.frozen, task.preprocessing.image_size)
        if not side or full is None or full.pixels is None or len(full.held_out.columns) < _FEWEST_EXAMPLES:
            return None
        # A pile helps only the full head, and a network that was tuned on the examples would flatter them.
        if full.pile is not None or full.untuned or full.general_head.tunes_backbone or task.is_customised:
            return None
        small = task.at_size(side)
        support = small.kept_support("an early exit")
        held_out = support.held_out.at_temperature(small.temperature)
        if not keeps_every_class(held_out, full.held_out):
            return None
        least_margin = safe_margin(held_out, full.held_out)
        stopping = (margins(held_out.log_probs) > least_margin).double().mean()
        if stopping < task.embedder.frozen.exit_scale**2 + _LEAST_SAVING:
            return None
        pooled = (replace(each, example_columns=None) for each in (held_out, full.held_out))
        own, usual = (each.unknown_threshold(_NOVEL_SHARE) for each in pooled)
        directions = class_directions(support.features, support.targets)
        scale = usual / max(own, 1e-12)
        return cls(small.embedder, small.head, directions, small.temperature, least_margin, own, scale)

    def answer(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Calibrated logits [Q, way] and novelty [Q], from the small pass's features [Q, d]."""
        novelty = self.head.novelty_beside(self.directions, features)
        return self.head(features) / self.temperature, self.novelty_scale * novelty

    def stops(self, features: Tensor) -> Tensor:
        """Which of these queries need no full pass: bool [Q]."""
        logits, novelty = self.answer(features)
        return (margins(logits) > self.least_margin) & (novelty < self.novelty_scale * self.most_novelty)

    def tensors(self) -> Tensors:
        """What a file keeps."""
        rule = [self.temperature, self.least_margin, self.most_novelty, self.novelty_scale]
        own = {"directions": self.directions, "rule": torch.tensor(rule, dtype=torch.float64)}
        own["side"] = torch.tensor(self.embedder.side)
        return (
            own | with_prefix("head", self.head.values) | with_prefix("embedder", self.embedder.task_values())
        )

    @classmethod
    def stored(cls, task: Task, tensors: Tensors, device: torch.device) -> Self | None:
        """The inverse of `tensors`."""
        if not tensors:
            return None
        own, values = ({k: v.to(device) for k, v in under(p, tensors).items()} for p in ("embedder", "head"))
        embedder = Embedder.from_task_values(task.embedder.frozen, own, task.embedder.half_precision)
        embedder.side = int(tensors.get("side", task.preprocessing.image_size // 2))
        head = HeadLayer(task.head.logits, values, task.head.novelty)
        return cls(embedder, head, tensors["directions"].to(device), *tensors["rule"].tolist())


def exit_side(backbone: Backbone, image_size: int) -> int | None:
    """The side of the small pass's images, or None where there is no such pass."""
    side = round(image_size * backbone.exit_scale)
    return side if backbone.is_fast and not backbone.fixed_size and side >= _SMALLEST_SIDE else None


def margins(logits: Tensor) -> Tensor:
    """How far the best of each row's logits [Q, way] lies above the second best, [Q]."""
    best = logits.topk(2).values
    return best[:, 0] - best[:, 1]


def keeps_every_class(small: HeldOut, full: HeldOut) -> bool:
    """Whether the small pass finds over half as many of each rare class's examples as the full one.

    A class that it can't see passes for another, and a few examples don't show by how large a margin.
    """
    early, late = (
        each.columns[each.logits.argmax(1) == each.columns].bincount(minlength=len(each.shots))
        for each in (small, full)
    )
    return bool((2 * early > late)[full.shots < _FEW_SHOTS].all())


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
