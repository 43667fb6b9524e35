"""A head that reads all of the backbone's views, and weighs them by the evidence of the support set."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cnaps.backbones.base import Backbone
from cnaps.config.settings import SUMMARY_WIDTH
from cnaps.features.views import split_views, views_of
from cnaps.heads import kernels as gp
from cnaps.heads.base import Context, Head, Values
from cnaps.heads.groups import class_sizes
from cnaps.heads.kernels import Kernels
from cnaps.heads.name_prior import NamePrior, name_scores
from cnaps.heads.pile import has_few_shots
from cnaps.heads.view_ridge import KernelParameters, ViewRidge, damped

_FINAL_SHARE = 0.6
# At the start: the logarithms of the ridge, the trust in the evidence and the logits' scale, and the merit.
_START = (math.log(0.2), 0.0, math.log(10.0), 0.0)
_MOST_IMAGES = 200


class Settings(NamedTuple):
    """A task's view weights [..., V], and its other values [...], which `KernelParameters` describes."""

    weights: Tensor
    noise: Tensor
    scale: Tensor
    name_strength: Tensor | None
    merit: Tensor


class EvidenceHead(Head):
    """Gaussian-process regression on a mixture of the views' kernels, folded into one linear layer.

    The mixture maximises the marginal likelihood of the support labels, under a prior that `z_G` sets.
    Untrained, that prior favours the final features.

    Args:
        nuisances: Directions of each view along which images of one class differ in most domains, and which
            are damped. They start at zero, and gradient steps leave them there.
        small_merit: What FiLM's merit gains at 112 pixels and below, where a backbone that was pretrained at
            224 needs it more. The gain falls to 0 at that size.
    """

    name = "evidence"
    reads_views = True
    reads_names = True
    merges_copies = True
    learning_rates = {"prior": "scalar", "by_size": "scalar", "merit_weights": "scalar", "from_z": "gate"}

    def __init__(self, width: int, backbone: Backbone, nuisances: int = 0, small_merit: float = 0.0) -> None:
        super().__init__(width)
        self.small_merit = small_merit
        self.views = views_of(backbone)
        others = len(self.views) - 1
        shares = torch.tensor([_FINAL_SHARE, *[(1 - _FINAL_SHARE) / max(others, 1)] * others])
        start = torch.cat([shares.log(), torch.tensor(_START)])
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

    def given(self, context: Context, features: Tensor, targets: Tensor) -> ViewRidge:
        rows, labels, columns = gp.subsample_support(features, targets, context.groups)
        nuisances = list(self.nuisances.buffers())
        kernels = Kernels.of(map(damped, split_views(rows, self.views), nuisances), labels)
        texts, scores = context.texts, None
        if texts is not None:
            texts = texts - texts.mean(0)
            scores = name_scores(rows[:, : texts.shape[1]], texts[columns])
        settings = self.settle(
            kernels, context.z, context.amount, class_sizes(targets, context.groups), scores
        )
        names = None if texts is None or settings.name_strength is None else settings.name_strength * texts.T
        gains = settings.weights / kernels.spreads
        smallness = min(max(2 - context.image_size / 112, 0), 1)
        merit = settings.merit + context.amount * smallness * self.small_merit
        kernel = KernelParameters(
            settings.weights, gains, settings.noise, settings.scale, (-self.gain_by_share).exp(), names, merit
        )
        return ViewRidge(self.views, nuisances, kernel, features, targets, context.groups)

    def settle(
        self, kernels: Kernels, z: Tensor | None, amount: float, shots: Tensor, scores: Tensor | None = None
    ) -> Settings:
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
        weights = gp.weigh(kernels, values[..., :-4], noise, trust)
        solver = gp.mixed_solver(kernels, weights, noise)
        labels, merit = kernels.centred_targets, values[..., -1]
        if not kernels.is_one_shot:
            signs = solver.log_evidence(labels), gp.held_out_margin(solver, kernels)
            merit = merit + torch.stack(signs, -1).detach() @ F.softplus(self.merit_weights)
        strength = None if scores is None else self.name_prior(scores, solver.inverse, labels)
        return Settings(weights, noise, scale, strength, merit)

    def gains_from_pile(self, targets: Tensor) -> bool:
        return has_few_shots(targets)

    def fit(self, features: Tensor, targets: Tensor) -> Values:
        return self.given(Context(), features, targets).fit(features, targets)


def _size(shots: Tensor) -> Tensor:
    """What the priors know of a task's size, [3]. It levels off, since training sees no very large tasks."""
    shot, way = shots.clamp(max=_MOST_IMAGES).log().mean().exp(), shots.new_tensor(len(shots))
    return torch.stack([1 / shot, 1 / shot.sqrt(), 2 / way.sqrt()]) - 0.5
