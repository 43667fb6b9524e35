"""The evidence head with its Gaussian process's predictive variance, which grows away from the examples."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from cnaps.backbones.base import Backbone
from cnaps.config.limits import check_limits
from cnaps.examples import Examples
from cnaps.features.views import split_views
from cnaps.heads.base import Head, Values
from cnaps.heads.evidence import EvidenceHead, ViewRidge, damped
from cnaps.heads.groups import content_order, ranks_in_class
from cnaps.heads.novelty import class_directions, cosine_novelty, held_out_cosine_novelty
from cnaps.heads.solver import Solver

_ROWS_AT_ONCE = 256
# Below this, a root would magnify the rounding of the cosine.
_LEAST_DISTANCE = 1e-4


class GaussianHead(EvidenceHead):
    """The evidence head's weights and labels, with confidence and novelty that heed the predictive variance.

    Args:
        nuisances: As in the evidence head.
        inducing: The variance is conditioned on at most this many support images, spread over the classes.
            A saved classifier keeps a row of features for each.
        softening: An image's logits are divided by its variance, relative to that of the support images, to
            this power. 0 leaves the logits as they are, and 0.5 divides by the standard deviation.
    """

    name = "gp"

    def __init__(
        self,
        width: int,
        backbone: Backbone,
        nuisances: int = 0,
        inducing: int = 64,
        softening: float = 0.3,
    ) -> None:
        check_limits({"inducing": inducing, "softening": softening})
        super().__init__(width, backbone, nuisances)
        self.inducing, self.softening = inducing, softening

    def for_task(self, examples: Examples) -> "GaussianRidge":  # type: ignore[override]
        ridge = super().for_task(examples)
        return GaussianRidge(ridge, self.inducing, self.softening)

    @staticmethod
    def logits(values: Values, features: Tensor) -> Tensor:
        return _softened(values, Head.logits(values, features), predictive_variance(values, features))

    @staticmethod
    def novelty(values: Values, features: Tensor) -> Tensor:
        means, variances = Head.logits(values, features), predictive_variance(values, features)
        return _novelty(values, means, variances, cosine_novelty(values["directions"], features))


class _Posterior(NamedTuple):
    """The values behind the variance, the inducing images' positions [M], and their solver."""

    values: Values
    positions: Tensor
    solver: Solver


class GaussianRidge(Head):
    """One support set's head. Its variance stays that of the examples, whatever the mean is fitted to."""

    listed = False
    logits = staticmethod(GaussianHead.logits)
    novelty = staticmethod(GaussianHead.novelty)

    def __init__(self, ridge: ViewRidge, inducing: int, softening: float) -> None:
        super().__init__(ridge.width)
        self.ridge, self.inducing, self.softening = ridge, inducing, softening

    def fit(self, features: Tensor, targets: Tensor) -> Values:
        return self.ridge.fit(features, targets) | self.posterior.values

    def fit_with_pile(self, features: Tensor, targets: Tensor, pile: Tensor, temperature: float) -> Values:
        return self.ridge.fit_with_pile(features, targets, pile, temperature) | self.posterior.values

    def held_out_logits(self, features: Tensor, targets: Tensor, groups: Tensor | None = None) -> Tensor:
        means = self.ridge.held_out_logits(features, targets, groups)
        return _softened(self.posterior.values, means, self.held_out_variances)

    def held_out_novelty(self, features: Tensor, targets: Tensor, groups: Tensor | None = None) -> Tensor:
        means = self.ridge.held_out_logits(features, targets, groups)
        distance = held_out_cosine_novelty(features, targets, groups).to(features)
        return _novelty(self.posterior.values, means, self.held_out_variances, distance)

    def held_out_loss(self, features: Tensor, targets: Tensor, groups: Tensor | None = None) -> Tensor:
        return self.ridge.held_out_loss(features, targets, groups)

    def with_features(self, features: Tensor) -> "GaussianRidge":
        return GaussianRidge(self.ridge.with_features(features), self.inducing, self.softening)

    def film_score(self, features: Tensor, targets: Tensor, groups: Tensor | None = None) -> float:
        return self.ridge.film_score(features, targets, groups)

    @cached_property
    def held_out_variances(self) -> Tensor:
        """[N]. Leaving out the inducing images B adds w_Bᵀ Q_BB⁻¹ w_B, where w are their kriging weights."""
        values, positions, solver = self.posterior
        features, groups, precision = self.ridge.features, self.ridge.groups, _precision(solver)
        variances = torch.cat([predictive_variance(values, part) for part in features.split(_ROWS_AT_ONCE)])
        if groups is None:
            return variances.index_put((positions,), 1 / precision.diagonal().clamp(min=1e-6))
        inducing = _mapped(values, features[positions])
        for group in groups[positions].unique():
            members, leaving = groups == group, groups[positions] == group
            weights = solver.solve(inducing @ _mapped(values, features[members]).T)[leaving] + 1 / len(
                positions
            )
            added = weights * torch.linalg.solve_ex(precision[leaving][:, leaving], weights).result
            variances[members] += added.sum(0).nan_to_num(0, 0, 0).clamp(min=0)
        return variances

    @cached_property
    def posterior(self) -> _Posterior:
        ridge, kernel = self.ridge, self.ridge.kernel
        positions = _spread_over_classes(ridge.features, ridge.targets, self.inducing)
        rows = ridge.features[positions]
        values = {"roots": kernel.gains.sqrt(), "scale": kernel.scale.clone()}
        for v, centre in enumerate(split_views(rows.mean(0, keepdim=True), ridge.views)):
            values[f"centre.{v}"] = centre.clone()
            if len(ridge.nuisances[v]):
                values[f"nuisances.{v}"] = ridge.nuisances[v]
        mapped = _mapped(values, rows)
        solver = Solver(mapped @ mapped.T, kernel.noise)
        values["basis"], values["floor"] = solver.whiten(mapped), kernel.noise * (1 + 1 / len(rows))
        values["directions"] = class_directions(ridge.features, ridge.targets)
        values["typical"] = (-_precision(solver).diagonal().clamp(min=1e-6).log().mean()).exp()
        values["softening"] = rows.new_tensor(self.softening)
        return _Posterior(values, positions, solver)


def _precision(solver: Solver) -> Tensor:
    """Q [M, M]. The constant term has a flat prior, which gives the 1 / M here and in the floor."""
    return solver.inverse - 1 / (len(solver.inverse) * solver.noise)


def predictive_variance(values: Values, features: Tensor) -> Tensor:
    """k(x, x) − kᵀ (K + noise·I)⁻¹ k + noise for features [Q, d], [Q]."""
    mapped = _mapped(values, features)
    unexplained = mapped.square().sum(1) - (mapped @ values["basis"].T).square().sum(1)
    return unexplained.clamp(min=0) + values["floor"]


def _mapped(values: Values, features: Tensor) -> Tensor:
    """Features [N, d] whose dot products are the kernel."""
    centres = [values[f"centre.{v}"] for v in range(len(values["roots"]))]
    parts = []
    for v, part in enumerate(features.split([centre.shape[1] for centre in centres], 1)):
        part = (part - centres[v]) * values["roots"][v]
        parts.append(damped(part, values[f"nuisances.{v}"]) if f"nuisances.{v}" in values else part)
    return torch.cat(parts, 1)


def _softened(values: Values, means: Tensor, variances: Tensor) -> Tensor:
    return means * (values["typical"] / variances[:, None]) ** values["softening"]


def _novelty(values: Values, means: Tensor, variances: Tensor, distance: Tensor) -> Tensor:
    """sqrt(distance · variance · exp(−best score)), [Q].

    The variance and the score find other classes of the same domain. The cosine distance finds other domains.
    """
    return (variances * distance.clamp(min=_LEAST_DISTANCE) * (-means.amax(1) / values["scale"]).exp()).sqrt()


def _spread_over_classes(features: Tensor, targets: Tensor, most: int) -> Tensor:
    """The positions of up to `most` images, taken from each class in turn, whatever the images' order."""
    if len(features) <= most:
        return torch.arange(len(features), device=features.device)
    order = content_order(features)
    return order[ranks_in_class(targets[order]).argsort(stable=True)[:most]]
