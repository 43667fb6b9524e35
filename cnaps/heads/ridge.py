"""Ridge regression onto the labels."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cnaps.heads.base import Head, Values

_START_SCALE = 12.0


class _System(NamedTuple):
    """Centred unit features [N, d], their old mean [d], and the smaller Gram matrix's Cholesky factor."""

    centred: Tensor
    centre: Tensor
    factor: Tensor

    @property
    def is_dual(self) -> bool:
        return len(self.factor) == len(self.centred)

    def solve(self, targets: Tensor) -> Tensor:
        """W [d, way] for centred targets [N, way]."""
        if self.is_dual:
            return self.centred.T @ torch.cholesky_solve(targets, self.factor)
        return torch.cholesky_solve(self.centred.T @ targets, self.factor)

    def leverages(self) -> Tensor:
        """The diagonal [N] of X (XᵀX + s·I)⁻¹ Xᵀ."""
        if self.is_dual:
            return torch.cholesky_solve(self.centred @ self.centred.T, self.factor).diagonal()
        return torch.linalg.solve_triangular(self.factor, self.centred.T, upper=False).square_().sum(0)


class RidgeRegression(nn.Module):
    """W = Xᵀ (X Xᵀ + s·I)⁻¹ Y on centred unit features. Training adjusts s and the logits' scale."""

    def __init__(self) -> None:
        super().__init__()
        self.log_regulariser = nn.Parameter(torch.zeros(()))
        self.log_scale = nn.Parameter(torch.tensor(math.log(_START_SCALE)))
        self.scale_by_shot = nn.Parameter(torch.zeros(()))

    def system(self, features: Tensor) -> _System:
        unit = F.normalize(features)
        centre = unit.mean(0)
        centred = unit - centre if unit.requires_grad else unit.sub_(centre)
        gram = centred @ centred.T if len(centred) <= centred.shape[1] else centred.T @ centred
        # The floor keeps a support set of identical images solvable.
        spread = (gram.diagonal().sum() / len(centred)).clamp(min=1e-6)
        gram.diagonal().add_(spread * self.log_regulariser.exp())
        return _System(centred, centre, torch.linalg.cholesky_ex(gram).L)

    def scale(self, targets: Tensor) -> Tensor:
        return (self.log_scale + self.scale_by_shot * targets.sum(0).mean().log()).exp()

    def forward(self, features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The whitened class means [way, d], and the mean [d] of the unit features."""
        system = self.system(features)
        return system.solve(targets - targets.mean(0)).T, system.centre


class RidgeHead(Head):
    """Linear in the unit-length features, with the whitened class means as weights."""

    name = "ridge"

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.ridge = RidgeRegression()

    def fit(self, features: Tensor, targets: Tensor) -> Values:
        means, centre = self.ridge(features, targets)
        weight = self.ridge.scale(targets) * means
        return {"weight": weight, "bias": -weight @ centre}

    @staticmethod
    def logits(values: Values, features: Tensor) -> Tensor:
        return Head.logits(values, F.normalize(features))

    def held_out_logits(self, features: Tensor, targets: Tensor) -> Tensor:
        """Leave-one-out logits [N, way] in closed form, with s held at its value for the whole set."""
        system = self.ridge.system(features)
        centred_targets = targets - targets.mean(0)
        residuals = centred_targets - system.centred @ system.solve(centred_targets)
        predictions = targets - residuals / (1 - 1 / len(targets) - system.leverages())[:, None]
        others_mean = (targets.sum(0) - targets) / (len(targets) - 1)
        return self.ridge.scale(targets) * (predictions - others_mean)
