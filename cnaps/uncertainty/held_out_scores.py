"""Held-out scores of targets that aren't one of several classes, and the calibration that they give."""

import math
import warnings
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from cnaps.heads.base import Head
from cnaps.uncertainty.held_out import HeldOut, held_out_novelty, needed_for

# Gaussian priors of the logistic curves: the slope that labels share, and the deviations of it, of a label's
# own slope from it, and of a label's offset.
_SLOPE, _DEVIATIONS = 6.0, (3.0, 2.0, 0.5)


@dataclass(frozen=True)
class HeldOutScores(HeldOut):
    """`logits` are scores of the `targets` [N, k], and `shots` [1] is the number of groups."""

    targets: Tensor = field(kw_only=True)

    @classmethod
    @torch.no_grad()
    def of(cls, head: Head, features: Tensor, targets: Tensor, groups: Tensor | None = None) -> Self:
        every, count = torch.arange(len(targets)), len(targets if groups is None else groups.unique())
        if count < 2:
            raise ValueError("this task needs at least two examples that aren't copies, or of one group")
        scores = head.held_out_logits(features, targets, groups).cpu()
        novelty = held_out_novelty(head, features, targets, groups)
        return cls(scores, 0 * every, every, torch.tensor([count]), every, novelty, targets=targets.cpu())

    @property
    def accuracy(self) -> None:
        """There is none without classes."""

    def suspects(self) -> list[int]:
        return []

    def half_width(self, level: float) -> float:
        """How many predictive deviations `level` of the held-out errors lie within."""
        from scipy.special import stdtrit  # slow to import

        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1, such as 0.9, not {level}")
        assert self.novelty is not None
        errors, groups = (self.logits - self.targets)[:, 0].abs() / self.novelty, int(self.shots)
        if groups >= needed_for(level):
            rank = math.ceil((groups + 1) * level - 1e-9)
            return float(
                errors.kthvalue(min(round(rank * (len(errors) + 1) / (groups + 1)), len(errors))).values
            )
        warnings.warn(
            f"intervals of {level:.4g} can be checked from {needed_for(level)} separate examples, and there "
            f"are {groups}: these assume normal errors",
            stacklevel=3,
        )
        return max(
            float(errors.max()), float(stdtrit(groups - 1, (1 + level) / 2) * errors.square().mean().sqrt())
        )

    def probabilities(self, scores: Tensor) -> Tensor:
        """Of each label [Q, k], from its scores."""
        slopes, offsets = self._curves
        return (slopes * (scores - self.targets.mean(0)) + offsets).sigmoid()

    @cached_property
    def thresholds(self) -> Tensor:
        """[k]. Half of the best F1 that the probabilities expect, which attains it (Lipton et al. 2014)."""
        probs = self.probabilities(self.logits).sort(0, descending=True).values
        return (probs.cumsum(0) / (torch.arange(1, len(probs) + 1)[:, None] + probs.sum(0))).amax(0)

    @cached_property
    def _curves(self) -> tuple[Tensor, Tensor]:
        """Each label's slope and offset. Labels share a slope, since a rare one can't show its own."""
        from scipy.optimize import minimize  # slow to import

        targets, count = self.targets.double(), self.targets.shape[1]
        # Leaving an example out moves the mean away from its own target, which a query doesn't suffer.
        scores = self.logits.double() - (targets.sum(0) - targets) / (len(targets) - 1)
        odds, weight = ((targets.sum(0) + 0.5) / (len(targets) + 1)).logit(), int(self.shots) / len(targets)

        def curves(values: Tensor) -> tuple[Tensor, Tensor]:
            shared, own, offsets = map(torch.mul, values.split([1, count, count]), _DEVIATIONS)
            return (_SLOPE + shared + own).clamp(min=0.1), odds + offsets

        def loss(values: Tensor) -> Tensor:
            slopes, offsets = curves(values)
            fit = F.binary_cross_entropy_with_logits(slopes * scores + offsets, targets, reduction="sum")
            return weight * fit + values.square().sum() / 2

        def with_gradient(values: object) -> tuple[float, object]:
            gradient, value = torch.func.grad_and_value(loss)(torch.as_tensor(values))
            return float(value), gradient.numpy()

        best = minimize(with_gradient, [0.0] * (1 + 2 * count), jac=True, method="L-BFGS-B").x
        slopes, offsets = curves(torch.from_numpy(best))
        return slopes.float(), offsets.float()
