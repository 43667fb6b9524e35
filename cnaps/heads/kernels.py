"""The views' Gram matrices, and the mixture of them that best explains a support set's labels.

Functions on `Kernels` take leading batch dimensions, so that training can run many tasks at once.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from cnaps.heads.groups import content_order, ranks_in_class
from cnaps.heads.solver import Solver

_SUBSAMPLE = 200
_LEAST_PER_CLASS = 4
LEAST_SPREAD = 1e-6
MARGIN_SCALE = 10.0
"""Turns regression scores into logits where no temperature has been fitted."""
_SCORING_STEPS = 4
_LONGEST_STEP = 2.0


class Kernels(NamedTuple):
    """A support set's Gram matrices [..., V, N, N], centred and scaled to a mean diagonal of 1, the mean
    diagonals [..., V] that they had, and the one-hot labels [N, way]."""

    grams: Tensor
    spreads: Tensor
    targets: Tensor

    @classmethod
    def of(cls, views: Iterable[Tensor], targets: Tensor) -> "Kernels":
        """From each view's features [N, width]."""
        centred = (view - view.mean(0) for view in views)
        return cls.scaled(torch.stack([view @ view.T for view in centred]), targets)

    @classmethod
    def scaled(cls, centred: Tensor, targets: Tensor) -> "Kernels":
        # The floor keeps a support set of identical images solvable.
        spreads = centred.diagonal(dim1=-2, dim2=-1).mean(-1).clamp(min=LEAST_SPREAD)
        return cls(centred / spreads[..., None, None], spreads, targets)

    @property
    def centred_targets(self) -> Tensor:
        return self.targets - self.targets.mean(0)

    @property
    def is_one_shot(self) -> bool:
        return len(self.targets) == self.targets.shape[1]


def subsample_support(
    features: Tensor, targets: Tensor, groups: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """At most 200 examples, used to fit the view weights. A group gives one to each of its classes.

    Returns their features [n, d], their one-hot labels [n, k], and the columns [k] of those classes in
    `targets`. The choice doesn't depend on the order of the images or of the classes.
    """
    columns = torch.arange(targets.shape[1], device=targets.device)
    if len(targets) <= _SUBSAMPLE and groups is None:
        return features, targets, columns
    order, classes = content_order(features), targets.argmax(1)
    if groups is not None:
        pairs = (groups * len(columns) + classes)[order].tolist()
        order = order[sorted(dict(zip(pairs[::-1], range(len(pairs))[::-1], strict=True)).values())]
    if len(order) > _SUBSAMPLE:
        ranks, sizes = ranks_in_class(targets[order]), targets[order].sum(0)
        # Classes with several images first, since only they say anything.
        firsts = classes[order][ranks == 1]
        firsts = firsts[(sizes[firsts] == 1).argsort(stable=True)]
        columns = firsts[: _SUBSAMPLE // _LEAST_PER_CLASS].sort().values
        order = order[torch.isin(classes[order], columns) & (ranks <= _SUBSAMPLE // len(columns))]
    return features[order], targets[order][:, columns], columns


def sample_of_groups(features: Tensor, groups: Tensor | None) -> Tensor:
    """The same where there are no classes: positions of at most 200 examples, each of another group."""
    order = content_order(features)
    if groups is not None:
        order = order[sorted({group: i for i, group in enumerate(groups[order].tolist())}.values())]
    return order[:_SUBSAMPLE]


def mixed_solver(kernels: Kernels, weights: Tensor, noise: Tensor) -> Solver:
    """The solver of Σ wᵥKᵥ + noise·I, from weights [..., V] and noise [...]."""
    mixed = weights[..., None, :] @ kernels.grams.flatten(-2)
    return Solver(mixed.unflatten(-1, kernels.grams.shape[-2:]).squeeze(-3), noise)


def held_out_margin(solver: Solver, kernels: Kernels) -> Tensor:
    """The mean probability [...] that left-out images give to their own class, at a fixed temperature."""
    scores = kernels.targets - solver.held_out_residuals(kernels.centred_targets)
    return ((MARGIN_SCALE * scores).softmax(-1) * kernels.targets).sum(-1).mean(-1)


def weigh(kernels: Kernels, prior: Tensor, noise: Tensor, trust: Tensor) -> Tensor:
    """The views' weights [..., V] that maximise `trust` times the log evidence, under a unit Gaussian prior.

    The weights are the softmax of values whose prior mean is `prior`. They are found by Fisher scoring, and
    gradients reach `prior` and `trust` through its last step, which gives the implicit derivative.
    """
    if kernels.is_one_shot or prior.shape[-1] == 1:
        return prior.softmax(-1)
    values = prior
    for _ in range(_SCORING_STEPS):
        values = values.detach()
        with torch.no_grad():
            slope, information = _score(kernels, values.softmax(-1), noise)
        pull = trust[..., None] * slope - (values - prior)
        curvature = Solver(trust[..., None, None] * information, torch.ones_like(trust))
        step = curvature.solve(pull[..., None])[..., 0]
        values = values + _LONGEST_STEP * (step / _LONGEST_STEP).tanh()
    return values.softmax(-1)


def _score(kernels: Kernels, weights: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The log evidence's gradient [..., V] and Fisher information [..., V, V] in the softmax's inputs."""
    labels, grams = kernels.centred_targets, kernels.grams
    images, way = labels.shape
    inverse = mixed_solver(kernels, weights, noise).inverse
    dual = inverse @ labels
    by_kernel = (images - 1) * (dual @ dual.mT) / (dual * labels).sum((-2, -1), keepdim=True) - inverse
    slope = (grams.flatten(-2) @ by_kernel.flatten(-2)[..., None])[..., 0]
    whitened = (grams.flatten(-3, -2) @ inverse).view_as(grams)
    traces = whitened.diagonal(dim1=-2, dim2=-1).sum(-1)
    information = whitened.flatten(-2) @ whitened.mT.flatten(-2).mT
    information = information - traces[..., None] * traces[..., None, :] / (images - 1)  # the scale is free
    jacobian = weights.diag_embed() - weights[..., None] * weights[..., None, :]
    half = 0.5 * (way - 1)
    return half * (jacobian @ slope[..., None])[..., 0], half * jacobian @ information @ jacobian
