"""A temperature for each task, from its support set alone.

log T is linear in a few descriptors of the task. Tasks with held-out answers know more about
themselves than one-shot tasks do, so each kind has its own weights.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

from cnaps.uncertainty.held_out import HeldOut

_MIN_HELD_OUT = 4
_PRIOR_STRENGTH = 2.0
_BEST = 4  # the place of the held-out answers' best log T among the descriptors
# A fit on a narrow range of ways has a noisy slope, so no steeper one than this is continued.
_STEEPEST_WAY_SLOPE = -0.3
# From so many held-out examples, or classes at one shot, a task's own estimate outweighs the regression.
_MANY_EXAMPLES, _MANY_CLASSES = 150, 30
# With Gaussian scores, the best T is their deviation over the number of deviations between two classes. This
# is what that number comes to on training and validation domains, at one shot and 40 to 250 classes.
_SEPARATION = 1.35


@dataclass(frozen=True)
class Calibration:
    """A temperature for all tasks and, optionally, a correction for each.

    Attributes:
        log_temperature: The part that all tasks share.
        regressions: By kind of task ("held_out" or "one_shot"): the correction's "weights" and
            "bias", and the "low" and "high" ends that each descriptor had in fitting, to which it is clamped.
            The first descriptor is the log of the way, and it alone is followed past its high end.
        backbone_width: How many of the leading features are the backbone's own output. None means all.
    """

    log_temperature: float = 0.0
    regressions: dict[str, dict[str, list[float]]] | None = None
    backbone_width: int | None = None

    @torch.no_grad()
    def temperature(self, features: Tensor, held_out: HeldOut) -> float:
        """Of a task with these support features [N, d] and held-out answers."""
        kind, descriptors = self.describe(features, held_out)
        predicted = self.temperature_of(kind, descriptors)
        # A large task is outside all that the regression saw, and is large enough to calibrate itself.
        if kind == "held_out":
            own = math.exp(self.log_temperature + descriptors[_BEST])
            trust = _trust(len(held_out.columns), _MANY_EXAMPLES)
        else:
            # The rivals' spread says nothing of how hard this task is, so the regression still tells that.
            usual = self.temperature_of(kind, self._usual(kind, descriptors))
            own = held_out.rival_spread / _SEPARATION * predicted / usual
            trust = _trust(len(held_out.shots), _MANY_CLASSES) if own else 0.0
        return predicted ** (1 - trust) * own**trust

    def temperature_of(self, kind: str, descriptors: Tensor) -> float:
        if not self.regressions or kind not in self.regressions:
            return math.exp(self.log_temperature)
        fit = {name: descriptors.new_tensor(values) for name, values in self.regressions[kind].items()}
        descriptors = descriptors[: len(fit["weights"])]  # an older fit knows only the first few
        correction = descriptors.clamp(fit["low"], fit["high"]) @ fit["weights"] + fit["bias"]
        # More classes share the same range of scores, so the temperature must go on falling.
        more_classes = (descriptors[0] - fit["high"][0]).clamp(min=0)
        correction += more_classes * fit["weights"][0].clamp(_STEEPEST_WAY_SLOPE, 0)
        return math.exp(self.log_temperature + float(correction))

    def _usual(self, kind: str, descriptors: Tensor) -> Tensor:
        """The descriptors of a task of this way that is in the middle of all other ranges."""
        if not self.regressions or kind not in self.regressions:
            return descriptors
        ends = descriptors.new_tensor([self.regressions[kind][end] for end in ("low", "high")])
        return torch.cat([descriptors[:1], ends.mean(0)[1:]])

    def describe(self, features: Tensor, held_out: HeldOut) -> tuple[str, Tensor]:
        """A task's kind and descriptors [k]."""
        shots = held_out.shots.double()
        way = shots.new_tensor(len(shots)).log()
        # The strength of the backbone's response says how well it knows such images, even at one shot.
        length = features[:, : self.backbone_width].norm(dim=1).clamp(min=1e-9).log().mean().cpu().double()
        if len(held_out.columns) < _MIN_HELD_OUT:
            return "one_shot", torch.stack([way, length, *_layout(features, self.backbone_width)])
        logits = held_out.logits.double() / math.exp(self.log_temperature)
        best = best_log_temperature([logits], [held_out.columns], _PRIOR_STRENGTH)
        accuracy = (((logits.argmax(1) == held_out.columns).sum() + 1) / (len(logits) + 2)).double()
        scarcity = shots.reciprocal().mean()
        descriptors = [way, length, shots.log().mean(), scarcity, best, best * scarcity, accuracy.logit()]
        return "held_out", torch.stack(descriptors)


def _layout(features: Tensor, width: int | None) -> tuple[Tensor, Tensor]:
    """How far apart the final features lie, and how well the other views agree with them on which are close.

    Nothing in one example says how its class varies, but close classes are more often mixed up.
    """
    features, count = features.detach().cpu().double(), len(features)
    final, others = F.normalize(features[:, :width]), features[:, width or features.shape[1] :]
    pairs = []
    for each in (final, others):
        gram = (each - each.mean(0)) @ (each - each.mean(0)).T
        # Centring alone makes the mean similarity −1 / (N − 1).
        pairs.append((gram / gram.diag().mean().clamp(min=1e-12) + 1 / (count - 1)).triu(1).flatten())
    return final.var(0).sum().clamp(min=1e-6).log(), F.cosine_similarity(pairs[0], pairs[1], dim=0, eps=1e-3)


def _trust(size: int, half: int) -> float:
    return 1 / (1 + (half / size) ** 2)


def best_log_temperature(logits: Sequence[Tensor], columns: Sequence[Tensor], prior: float = 0.0) -> Tensor:
    """The log T that minimises the summed NLL of tasks' logits [Q, way], plus `prior` · (log T)².

    It is found on finer and finer grids. The first holds 0, so the result is never worse than no temperature.
    """

    @cache
    def loss(at: float) -> float:
        pairs = zip(logits, columns, strict=True)
        each = (F.cross_entropy(values / math.exp(at), true, reduction="sum") for values, true in pairs)
        return prior * at**2 + sum(map(float, each))

    best = 0.0
    for step in (2.0, 0.5, 0.125, 0.03, 0.008):
        # The loss has one valley, so each grid is walked only while it falls.
        step *= -1 if loss(best - step) < loss(best) else 1
        for _ in range(4):
            best += step if loss(best + step) < loss(best) else 0
    return torch.tensor(best, dtype=torch.float64)
