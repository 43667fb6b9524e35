"""The head of Simple CNAPS."""

import torch
from torch import Tensor

from cnaps.heads.base import Head, Values, class_means


class MahalanobisHead(Head):
    """The logit is −(x − μ_k)ᵀ Q_k⁻¹ (x − μ_k), with Q_k = λ_k Σ_k + (1 − λ_k) Σ + I.

    No Q_k is formed. With C the centred support features [N, d], Q_k = I + Cᵀ M_k C, and in the eigenbasis
    of Σ, which has min(N, d) dimensions, it is diagonal plus a term of the class's rank. One small solve a
    class inverts that by the Woodbury identity.
    """

    name = "mahalanobis"

    def fit(self, features: Tensor, targets: Tensor) -> Values:
        shots = targets.sum(0)
        share = shots / (shots + 1)
        centre = features.mean(0)
        centred = features - centre
        means = class_means(centred, targets)
        task_weight = (1 - share) / max(len(features) - 1, 1)
        class_weight = share / (shots - 1).clamp(min=1e-3) * (shots > 1)

        # Classes are padded to the largest with rows of weight zero, so that they are solved as one batch.
        memberships, members = targets.T.topk(int((targets > 0).sum(0).max()))
        row_weights = (class_weight[:, None] * memberships).sqrt().detach()
        values = {"centre": centre, "means": means}
        if centred.requires_grad:  # only the gradient needs the support set itself
            values |= {"centred": centred, "members": members}
            values |= {"row_weights": row_weights, "task_weight": task_weight}
        with torch.no_grad():
            # The SVD raises on NaN, and training must get a NaN loss that it can skip.
            _, singular, basis = torch.linalg.svd(centred.nan_to_num(0, 0, 0), full_matrices=False)
            inverse_diagonal = 1 / (1 + task_weight[:, None] * singular.square())
            rows = _class_rows(centred @ basis.T, means @ basis.T, members, row_weights)
            if rows.shape[1] > rows.shape[2]:  # fewer rows give the same covariance
                rows = torch.linalg.qr(rows, mode="r").R
            scaled = rows * inverse_diagonal[:, None]
            capacitance = scaled @ rows.mT
            capacitance.diagonal(dim1=1, dim2=2).add_(1)
            factor = torch.linalg.cholesky_ex(capacitance).L
            reduction = torch.linalg.solve_triangular(factor, scaled, upper=False)
        return values | {"basis": basis, "inverse_diagonal": inverse_diagonal, "reduction": reduction}

    @staticmethod
    def logits(values: Values, features: Tensor) -> Tensor:
        centred, basis = features - values["centre"], values["basis"]
        with torch.no_grad():
            projected = centred @ basis.T
            outside = centred - projected @ basis
            inside = projected - (values["means"] @ basis.T)[:, None]
            reduced = inside @ values["reduction"].mT
            scaled = inside * values["inverse_diagonal"][:, None]
            distances = outside.square().sum(1) + (inside * scaled).sum(2) - reduced.square().sum(2)
        if not centred.requires_grad:
            return -distances.T

        # vᵀQ⁻¹v is the maximum of 2aᵀv − aᵀQa, at a = Q⁻¹v. So that expression, with a held fixed, has the
        # same gradient, and nothing is differentiated through the SVD, whose gradient is unstable.
        solved = outside + (scaled - reduced @ values["reduction"]) @ basis
        surrogate = 2 * (solved * (centred - values["means"][:, None])).sum(2)
        if "centred" in values:
            rows = _class_rows(values["centred"], values["means"], values["members"], values["row_weights"])
            along_task = (solved @ values["centred"].T).square().sum(2)
            along_class = (solved @ rows.mT).square().sum(2)
            surrogate = surrogate - values["task_weight"][:, None] * along_task - along_class
        return -(distances + (surrogate - surrogate.detach())).T


def _class_rows(centred: Tensor, means: Tensor, members: Tensor, row_weights: Tensor) -> Tensor:
    """U [way, largest class, d], with U_kᵀ U_k = λ_k Σ_k."""
    return (centred[members] - means[:, None]) * row_weights[:, :, None]
