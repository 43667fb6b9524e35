"""Ridge regression onto the labels."""

import copy
import math
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cnaps.examples import Examples
from cnaps.heads.base import Head, Values
from cnaps.heads.groups import RATIO_FLOOR, at_full_size, can_be_held_out, offsets, variance_ratio
from cnaps.heads.pile import has_few_shots, smoothed_ridge
from cnaps.heads.solver import Ridge

_START_SCALE = 12.0


class RidgeRegression(nn.Module):
    """W = Xᵀ (X Xᵀ + s·I)⁻¹ Y on centred unit features. Training adjusts s and the logits' scale."""

    def __init__(self) -> None:
        super().__init__()
        self.log_regulariser = nn.Parameter(torch.zeros(()))
        self.log_scale = nn.Parameter(torch.tensor(math.log(_START_SCALE)))
        self.scale_by_shot = nn.Parameter(torch.zeros(()))

    def solved(self, features: Tensor) -> tuple[Ridge, Tensor]:
        """The regression on features [N, d], and the mean [d] of the unit features."""
        unit = F.normalize(features)
        centre = unit.mean(0)
        centred = unit - centre if unit.requires_grad else unit.sub_(centre)
        # The floor keeps a support set of identical images solvable.
        spread = (centred.norm(dim=1).square().mean()).clamp(min=1e-6)
        return Ridge.of(centred, spread * self.log_regulariser.exp()), centre

    def scale(self, targets: Tensor) -> Tensor:
        return (self.log_scale + self.scale_by_shot * targets.sum(0).mean().log()).exp()


class RidgeHead(Head):
    """Linear in the unit-length features. The whitened class means are the weights."""

    name = "ridge"
    _ratio: Tensor | None = None

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.ridge = RidgeRegression()

    def layer(self, means: Tensor, centre: Tensor, targets: Tensor) -> Values:
        """From the whitened class means [way, d], the unit features' mean [d], and the labels [N, way]."""
        weight = self.ridge.scale(targets) * means
        return {"weight": weight, "bias": -weight @ centre}

    def for_task(self, examples: Examples) -> Self:
        """It keeps the support set's variance ratio κ, since `fit` knows nothing of groups."""
        features, targets = examples.features, examples.targets
        if len(targets.sum(0).unique()) == 1 or examples.groups is None:
            return self
        head, group_size = copy.copy(self), len(targets) / len(examples.groups.unique())
        ratio = self._held_out(features.detach(), targets, examples.groups)[1]
        head._ratio = ratio + RATIO_FLOOR * group_size  # noqa: SLF001
        return head

    def fit(self, features: Tensor, targets: Tensor) -> Values:
        ridge, centre = self.ridge.solved(features)
        return self._balanced_layer(ridge.weights(targets - targets.mean(0)), centre, features, targets)

    @staticmethod
    def logits(values: Values, features: Tensor) -> Tensor:
        return Head.logits(values, F.normalize(features))

    def held_out_logits(self, features: Tensor, targets: Tensor, groups: Tensor | None = None) -> Tensor:
        """In closed form, with s held at its value for all examples."""
        scores = self._held_out(features, targets, groups)[0]
        return self.ridge.scale(targets) * (scores + self._shift(features, targets))

    def gains_from_pile(self, targets: Tensor) -> bool:
        return has_few_shots(targets)

    def fit_with_pile(self, features: Tensor, targets: Tensor, pile: Tensor, temperature: float) -> Values:
        ridge, centre = self.ridge.solved(features)
        guesses = self.logits(self.fit(features, targets), pile).argmax(1)
        together, labels = F.normalize(torch.cat([features, pile])) - centre, targets - targets.mean(0)
        weights = smoothed_ridge(lambda: [together], labels, targets, guesses, ridge.solver.noise)
        return self._balanced_layer(weights, centre, features, targets)

    def _balanced_layer(self, weights: Tensor, centre: Tensor, features: Tensor, targets: Tensor) -> Values:
        layer, shift = self.layer(weights.T, centre, targets), self._shift(features, targets)
        return layer | {"bias": layer["bias"] + self.ridge.scale(targets) * shift}

    @torch.no_grad()
    def _shift(self, features: Tensor, targets: Tensor) -> Tensor:
        """What each class's score gains, [way], so that a rare class loses no ground. 0 for equal sizes."""
        sizes = targets.sum(0)
        if (sizes == sizes[0]).all():
            return torch.zeros_like(sizes)
        ratio = (
            self._held_out(features, targets, None)[1] + RATIO_FLOOR if self._ratio is None else self._ratio
        )
        return targets.mean(0) - offsets(sizes, ratio)

    def _held_out(self, features: Tensor, targets: Tensor, groups: Tensor | None) -> tuple[Tensor, Tensor]:
        """Centred scores [N, way], as if no class had lost an example, and the κ that they show."""
        residuals = self.ridge.solved(features)[0].left_out(targets - targets.mean(0), groups).residuals
        leaving = (
            targets if groups is None else torch.zeros_like(targets).index_add(0, groups, targets)[groups]
        )
        remaining = targets.sum(0) - leaving
        scores, held = targets - residuals, can_be_held_out(targets, groups)
        if not held.any():
            return scores - remaining / remaining.sum(1, keepdim=True), scores.new_zeros(())
        ratio = variance_ratio(scores[held].detach(), targets[held], remaining[held])
        return at_full_size(scores, targets, remaining, targets.sum(0), ratio) - targets.mean(0), ratio
