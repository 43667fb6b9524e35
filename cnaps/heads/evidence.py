"""The shipped head. It reads all of the backbone's views, and weighs them by the support set's evidence.

`EvidenceHead` holds the learned priors and finds a task's view weights. `ViewRidge` is the ridge regression
under those weights.
"""

import math
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cnaps.backbones.base import Backbone
from cnaps.config.settings import SUMMARY_WIDTH
from cnaps.examples import Examples
from cnaps.features.views import View, split_views, views_of
from cnaps.heads import groups as fair
from cnaps.heads import kernels as gp
from cnaps.heads.base import Head, Values
from cnaps.heads.groups import can_be_held_out, class_sizes, sizes_without
from cnaps.heads.kernels import LEAST_SPREAD, MARGIN_SCALE, Kernels
from cnaps.heads.name_prior import NamePrior, name_scores
from cnaps.heads.pile import has_few_shots, smoothed_ridge
from cnaps.heads.solver import Ridge

MOST_SOLVED = 6000
"""The side of the largest matrix that a fit factorises."""
_SOLVED_ONCE_FROM = 500  # a larger fit takes the held-out scores along, to spare them a second Gram matrix


class KernelParameters(NamedTuple):
    """The fitted view weights, ridge and logit scale.

    Attributes:
        weights: The views' shares [V].
        gains: [V]. The kernel is the sum of the views' dot products, each times its gain.
        noise: The ridge.
        scale: Multiplies the logits.
        ratio_gain: Multiplies the variance ratio that evens out class sizes. More favours small classes.
        names: The prior mean of the weights on the final features, [backbone width, way], if any.
        film_score: How well the features suit the task.
    """

    weights: Tensor
    gains: Tensor
    noise: Tensor
    scale: Tensor
    ratio_gain: Tensor
    names: Tensor | None
    film_score: Tensor


def damped(features: Tensor, directions: Tensor) -> Tensor:
    """One view's features [N, width] under the symmetric map I − DᵀD on each cell, for D [k, channels]."""
    if not len(directions):
        return features
    cells = features.reshape(-1, directions.shape[1])
    return torch.addmm(cells, cells @ directions.T, directions, alpha=-1).view(features.shape)


class ViewRidge(Head):
    """The head of one support set. It works view by view, so that the wide features are never copied."""

    listed = False

    def __init__(
        self,
        views: list[View],
        nuisances: list[Tensor],
        kernel: KernelParameters,
        features: Tensor,
        targets: Tensor,
        groups: Tensor | None = None,
    ) -> None:
        super().__init__(sum(view.width for view in views))
        self.views, self.nuisances, self.kernel = views, nuisances, kernel
        self.features, self.targets, self.groups = features, targets, groups
        self.sizes = class_sizes(targets, groups)

    def fit(self, features: Tensor, targets: Tensor) -> Values:
        ridge = self._ridge(features)
        if features is self.features and len(features) > _SOLVED_ONCE_FROM:
            vars(self).setdefault("_own_scores", self._held_out_scores(features, targets, self.groups, ridge))
        return self._layer(ridge.weights(self._labels(features, targets)), features)

    def fit_with_pile(self, features: Tensor, targets: Tensor, pile: Tensor, temperature: float) -> Values:
        guesses = Head.logits(self.fit(features, targets), pile).argmax(1)
        together, labels = torch.cat([features, pile]), self._labels(features, targets)
        weights = smoothed_ridge(
            lambda: self._blocks(together, len(features)), labels, targets, guesses, self.kernel.noise
        )
        return self._layer(weights, features)

    def held_out_logits(self, features: Tensor, targets: Tensor, groups: Tensor | None = None) -> Tensor:
        """In closed form, with the kernel held at its value for all examples."""
        scores = (
            self._own_scores
            if features is self.features
            else self._held_out_scores(features, targets, groups)
        )
        scores = fair.at_full_size(scores, targets, sizes_without(targets, groups), self.sizes, self._ratio)
        return self.kernel.scale * (scores - self._offsets)

    def held_out_loss(self, features: Tensor, targets: Tensor, groups: Tensor | None = None) -> Tensor:
        head = ViewRidge(self.views, self.nuisances, self._rescaled(features), features, targets, groups)
        held, scores = can_be_held_out(targets, groups), head._own_scores  # noqa: SLF001
        return F.cross_entropy(MARGIN_SCALE * scores[held], targets[held])

    def with_features(self, features: Tensor) -> "ViewRidge":
        moved = ViewRidge(
            self.views, self.nuisances, self._rescaled(features), features, self.targets, self.groups
        )
        moved._ratio = self._ratio  # tuned examples would flatter it  # noqa: SLF001
        return moved

    def film_score(self, features: Tensor, targets: Tensor, groups: Tensor | None = None) -> float:
        return float(self.kernel.film_score.detach())

    @cached_property
    def _own_scores(self) -> Tensor:
        return self._held_out_scores(self.features, self.targets, self.groups)

    @cached_property
    def _ratio(self) -> Tensor:
        """κ of `class_sizes`, in groups."""
        floor = fair.RATIO_FLOOR * self.sizes.sum() / len(self.targets)
        if not (held := can_be_held_out(self.targets, self.groups)).any():
            return floor
        sizes = sizes_without(self.targets, self.groups)[held]
        ratio = fair.variance_ratio(self._own_scores[held].detach(), self.targets[held], sizes)
        return self.kernel.ratio_gain * ratio + floor

    @property
    def _offsets(self) -> Tensor:
        # Equal sizes need no ratio, which spares most training tasks a second solve.
        is_even = bool((self.sizes == self.sizes[0]).all())
        return self.sizes / self.sizes.sum() if is_even else fair.offsets(self.sizes, self._ratio)

    def _held_out_scores(
        self, features: Tensor, targets: Tensor, groups: Tensor | None, ridge: Ridge | None = None
    ) -> Tensor:
        return (
            targets
            - (ridge or self._ridge(features)).left_out(self._labels(features, targets), groups).residuals
        )

    def _layer(self, solved: Tensor, features: Tensor) -> Values:
        """The linear layer on all views, from the weights [D, way] of the mapped views that are in use."""
        kernel, used = self.kernel, self._in_use(len(features))
        parts = [features.new_zeros(solved.shape[1], view.width) for view in self.views]
        for v, part in zip(used, solved.T.split([self.views[v].width for v in used], 1), strict=True):
            parts[v] = self._mapped(v, part)
        if kernel.names is not None:
            parts[0] = parts[0] + kernel.names.T
        weight = torch.cat(parts, 1)
        bias = self.targets.mean(0) - self._offsets - weight @ features.mean(0)
        return {"weight": kernel.scale * weight, "bias": kernel.scale * bias}

    def _labels(self, features: Tensor, targets: Tensor) -> Tensor:
        """The centred labels [N, way], minus what the class names predict."""
        names = self.kernel.names
        labels = targets if names is None else targets - features[:, : len(names)] @ names
        return labels - labels.mean(0)

    def _rescaled(self, features: Tensor) -> KernelParameters:
        """The kernel in which each view has its share of the variance of these features."""
        centred = (view - view.mean(0) for view in split_views(features, self.views))
        spreads = [view.square().sum(1).mean() for view in map(damped, centred, self.nuisances)]
        return self.kernel._replace(gains=self.kernel.weights / torch.stack(spreads).clamp(min=LEAST_SPREAD))

    def _in_use(self, images: int) -> list[int]:
        """All views or, if there are too many images for that, the heaviest that fit in one matrix."""
        if images <= MOST_SOLVED:
            return list(range(len(self.views)))
        chosen: list[int] = []
        for v in self.kernel.weights.argsort(descending=True).tolist():
            if not chosen or sum(self.views[u].width for u in (*chosen, v)) <= MOST_SOLVED:
                chosen.append(v)
        return sorted(chosen)

    def _mapped(self, view: int, features: Tensor) -> Tensor:
        """One view's features [N, width], changed so that their dot products are its part of the kernel."""
        return damped(features, self.nuisances[view]) * self.kernel.gains[view].sqrt()

    def _blocks(self, features: Tensor, examples: int) -> Iterator[Tensor]:
        """The mapped views that are in use, centred on the first rows, which are the examples."""
        views = split_views(features, self.views)
        return (self._mapped(v, views[v] - views[v][:examples].mean(0)) for v in self._in_use(examples))

    def _ridge(self, features: Tensor) -> Ridge:
        shape = len(features), sum(self.views[v].width for v in self._in_use(len(features)))
        return Ridge(lambda: self._blocks(features, len(features)), shape, self.kernel.noise)


_FINAL_SHARE, _FIRST_BACKBONE_SHARE = 0.6, 0.8
# At the start: the logs of the ridge, the trust in the evidence and the logits' scale, and FiLM's score.
_START = (math.log(0.2), 0.0, math.log(10.0), 0.0)
_MOST_IMAGES = 200


class Hyperparameters(NamedTuple):
    """A task's view weights [..., V], and its other values [...], which `KernelParameters` describes."""

    weights: Tensor
    noise: Tensor
    scale: Tensor
    name_strength: Tensor | None
    film_score: Tensor


class EvidenceHead(Head):
    """Gaussian-process regression on a mixture of the views' kernels, folded into one linear layer.

    The mixture maximises the marginal likelihood of the support labels, under a prior that `z_G` sets.
    Untrained, that prior favours the final features.

    Args:
        nuisances: Directions of each view along which images of one class differ in most domains, and which
            are damped. They start at zero, and gradient steps leave them there.
    """

    name = "evidence"
    reads_views = True
    reads_names = True
    merges_copies = True
    learning_rates = {"prior": "scalar", "by_size": "scalar", "merit_weights": "scalar", "from_z": "gate"}

    def __init__(self, width: int, backbone: Backbone, nuisances: int = 0) -> None:
        super().__init__(width)
        self.views = views_of(backbone)
        start = torch.cat([starting_shares(self.views).log(), torch.tensor(_START)])
        # A row for the frozen backbone, and what the whole of the FiLM adds to it.
        self.prior = nn.Parameter(torch.stack([start, torch.zeros_like(start)]))
        self.by_size = nn.Parameter(torch.zeros(3, len(start)))
        self.from_z = nn.Parameter(torch.zeros(2, SUMMARY_WIDTH, len(start)))
        self.merit_weights = nn.Parameter(torch.tensor([10.0, 10.0]))
        # Below zero, it favours small classes more.
        self.gain_by_share = nn.Parameter(torch.zeros(()))
        self.name_prior = NamePrior()
        self.nuisances = nn.Module()
        for view in self.views:
            self.nuisances.register_buffer(view.name, torch.zeros(nuisances, view.channels))

    def for_task(self, examples: Examples) -> ViewRidge:
        features, targets = examples.features, examples.targets
        rows, labels, columns = gp.subsample_support(features, targets, examples.groups)
        pictures = features.shape[1] // self.width
        nuisances = list(self.nuisances.buffers()) * pictures
        kernels = Kernels.of(map(damped, split_views(rows, self.views), nuisances), labels)
        texts, scores = examples.texts, None
        if texts is not None:
            texts = texts - texts.mean(0)
            scores = name_scores(rows[:, : texts.shape[1]], texts[columns])
        settings = self.fit_hyperparameters(
            kernels, examples.z, examples.amount, class_sizes(targets, examples.groups), scores
        )
        names = None if texts is None or settings.name_strength is None else settings.name_strength * texts.T
        gains = settings.weights / kernels.spreads
        kernel = KernelParameters(
            settings.weights,
            gains,
            settings.noise,
            settings.scale,
            (-self.gain_by_share).exp(),
            names,
            settings.film_score,
        )
        return ViewRidge(self.views * pictures, nuisances, kernel, features, targets, examples.groups)

    def fit_hyperparameters(
        self, kernels: Kernels, z: Tensor | None, amount: float, shots: Tensor, scores: Tensor | None = None
    ) -> Hyperparameters:
        """The settings of one task, or of a batch of tasks with the same labels.

        Args:
            z: [..., 64].
            shots: The size [way] of each class in the whole support set.
            scores: The class names' `name_scores` [..., N, way].
        """
        values = self.prior[0] + amount * self.prior[1] + _size(shots) @ self.by_size
        if z is not None:
            values = values + z @ (self.from_z[0] + amount * self.from_z[1])
        values = values.expand(*kernels.spreads.shape[:-1], -1)
        noise, trust, scale = values[..., -4:-1].clamp(-6, 6).exp().unbind(-1)
        weights = gp.weigh(
            kernels, values[..., :-4].tile(kernels.spreads.shape[-1] // len(self.views)), noise, trust
        )
        solver = gp.mixed_solver(kernels, weights, noise)
        labels, film_score = kernels.centred_targets, values[..., -1]
        if not kernels.is_one_shot:
            signs = solver.log_evidence(labels), gp.held_out_margin(solver, kernels)
            film_score = film_score + torch.stack(signs, -1).detach() @ F.softplus(self.merit_weights)
        strength = None if scores is None else self.name_prior(scores, solver.inverse, labels)
        return Hyperparameters(weights, noise, scale, strength, film_score)

    def gains_from_pile(self, targets: Tensor) -> bool:
        return has_few_shots(targets)

    def fit(self, features: Tensor, targets: Tensor) -> Values:
        return self.for_task(Examples(features, targets)).fit(features, targets)


def starting_shares(views: list[View]) -> Tensor:
    """[V]. Most goes to the first backbone, and most of each backbone's share to its final features."""
    shares, companions = [], views[-1].backbone
    for number, count in Counter(view.backbone for view in views).items():
        own = [_FINAL_SHARE, *[(1 - _FINAL_SHARE) / max(count - 1, 1)] * (count - 1)]
        factor = (1 - _FIRST_BACKBONE_SHARE) / _FIRST_BACKBONE_SHARE / companions if number else 1
        shares += [factor * each for each in own]
    return torch.tensor(shares)


def _size(shots: Tensor) -> Tensor:
    """What the priors know of a task's size, [3]. It levels off, since training sees no very large tasks."""
    shot, way = shots.clamp(max=_MOST_IMAGES).log().mean().exp(), shots.new_tensor(len(shots))
    return torch.stack([1 / shot, 1 / shot.sqrt(), 2 / way.sqrt()]) - 0.5
