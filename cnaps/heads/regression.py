"""Gaussian-process regression on the views, for targets that aren't one of several classes.

The views' weights and the noise come from the evidence, as in the shipped head, but under fixed priors: its
learned ones are about classes.
"""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from cnaps.backbones.base import Backbone
from cnaps.examples import Examples
from cnaps.features.views import split_views, views_of
from cnaps.heads import kernels as gp
from cnaps.heads.base import Head, Values
from cnaps.heads.evidence import KernelParameters, ViewRidge, starting_shares
from cnaps.heads.gaussian import GaussianRidge, predictive_variance
from cnaps.heads.name_prior import NamePrior

# The noise's log-normal prior, and the grid on which its posterior mean is taken.
_NOISE, _NOISE_SPREAD, _NOISES = 0.2, 1.5, torch.logspace(-2.5, 0.5, 13)
_ROUNDS, _INDUCING = 2, 64


class RegressionHead(Head):
    """From targets [N, k] of any values to scores [Q, k]. Its novelty is the predictive deviation."""

    name = "regression"
    listed = False
    reads_views = reads_names = merges_copies = True

    def __init__(self, width: int, backbone: Backbone) -> None:
        super().__init__(width)
        self.views, self.name_prior = views_of(backbone), NamePrior()

    @staticmethod
    def novelty(values: Values, features: Tensor) -> Tensor:
        return predictive_variance(values, features).sqrt()

    def for_task(self, examples: Examples) -> "ScoreRidge":
        features, groups = examples.features, examples.groups
        views, rows = self.views * (features.shape[1] // self.width), gp.sample_of_groups(features, groups)
        # The evidence counts one column fewer than it is given, as one-hot labels sum to 1.
        kernels = gp.Kernels.of(split_views(features[rows], views), F.pad(examples.targets[rows], (0, 1)))
        labels, noises, names = kernels.centred_targets, _NOISES.to(features), None
        # Halfway between the classes' starting shares and equal ones, and less for the wide grids.
        prior = starting_shares(self.views).log().tile(len(views) // len(self.views)) / 2
        prior = (prior - torch.tensor([float(view.cells > 1) for view in views])).to(features)
        weights, noise, degrees = (
            prior.softmax(0),
            noises.new_tensor(_NOISE),
            (len(rows) - 1) * labels[0, 1:].numel(),
        )
        for _ in range(_ROUNDS * bool(labels.any())):
            evidence = gp.mixed_solver(kernels, weights.expand(len(noises), -1), noises).log_evidence(labels)
            posterior = degrees * evidence - ((noises / _NOISE).log() / _NOISE_SPREAD) ** 2 / 2
            noise = (posterior.softmax(0) @ noises.log()).exp()
            weights = gp.weigh(kernels, prior, noise, torch.ones_like(noise))
        solver, one = gp.mixed_solver(kernels, weights, noise), torch.ones_like(noise)
        if (texts := examples.texts) is not None and labels.any():
            scores = F.pad(features[rows, : texts.shape[1]] @ texts.T, (0, 1))
            names = self.name_prior(scores - scores.mean(0), solver.inverse, labels) * texts.T
        score = solver.log_evidence(labels)
        kernel = KernelParameters(weights, weights / kernels.spreads, noise, one, one, names, score)
        return ScoreRidge(views, [features[:0]] * len(views), kernel, features, examples.targets, groups)


class ScoreRidge(ViewRidge):
    """One support set's head, without what evens out the sizes of classes."""

    listed = False
    novelty = staticmethod(RegressionHead.novelty)

    def fit(self, features: Tensor, targets: Tensor) -> Values:
        return super().fit(features, targets) | self._process.posterior.values

    def held_out_logits(self, features: Tensor, targets: Tensor, groups: Tensor | None = None) -> Tensor:
        return self._own_scores

    def held_out_novelty(self, features: Tensor, targets: Tensor, groups: Tensor | None = None) -> Tensor:
        return self._process.held_out_variances.sqrt()

    @property
    def _offsets(self) -> Tensor:
        return self.targets.new_zeros(())

    @cached_property
    def _process(self) -> GaussianRidge:
        """The variance doesn't depend on the targets."""
        alike = torch.ones_like(self.targets[:, :1])
        ridge = ViewRidge(self.views, self.nuisances, self.kernel, self.features, alike, self.groups)
        return GaussianRidge(ridge, _INDUCING, 0.0)
