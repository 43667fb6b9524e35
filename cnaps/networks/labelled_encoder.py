"""A set encoder that reads the labels: how each view of the frozen backbone lays the classes out."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cnaps.backbones.base import Backbone
from cnaps.config.settings import SUMMARY_WIDTH
from cnaps.features.views import split_views, views_of
from cnaps.heads import kernels as gp
from cnaps.heads.kernels import Kernels
from cnaps.heads.solver import Solver
from cnaps.networks.encoder import Encoder, SupportSet

_STATISTICS = 8
_NOISE = 0.3
_HIDDEN = 32
_SIZES = 3
_MOST_SCORES = 56  # which leaves room in z_G for the summary


class LabelledSetEncoder(Encoder):
    """`z_G` is a score for each view, and then a summary of them all.

    It sees only statistics of Gram matrices. They ignore the order of images and classes, and don't show what
    the images are of, so there is little to learn by heart about the training domains.
    """

    name = "labelled"
    learning_rates = {"score": "gate", "pool": "gate", "embed": "gate", "identities": "gate"}

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.views = views_of(backbone)
        self.identities = nn.Parameter(torch.zeros(len(self.views), _HIDDEN))
        self.embed = nn.Linear(3 * _STATISTICS + _SIZES, _HIDDEN)
        self.score = nn.Linear(2 * _HIDDEN, 1)
        self.pool = nn.Linear(2 * _HIDDEN, SUMMARY_WIDTH - min(len(self.views), _MOST_SCORES))

    def summarise(self, support: SupportSet) -> Tensor:
        with torch.no_grad():
            rows, targets, _ = gp.subsample_support(support.views, support.targets, support.groups)
            kernels = Kernels.of(split_views(rows, self.views), targets)
        grams, spreads = (each.unflatten(0, (-1, len(self.views))) for each in kernels[:2])
        return self(Kernels(grams, spreads, targets)).mean(0)  # over an image's pictures

    def forward(self, kernels: Kernels) -> Tensor:
        """`z_G` [..., 64] of one task, or of a batch of tasks with the same labels."""
        with torch.no_grad():
            own = view_statistics(kernels)
        images, way = kernels.targets.shape
        sizes = own.new_tensor([way / images, 2 / way**0.5, 4 / images**0.5]).expand(*own.shape[:-1], -1)
        inputs = [own, own - own[..., :1, :], own - own.mean(-2, keepdim=True), sizes]
        each = F.gelu(self.embed(torch.cat(inputs, -1)) + self.identities)
        final, mean = each[..., 0, :], each.mean(-2)
        scores = self.score(torch.cat([each, each * final[..., None, :]], -1))[..., :_MOST_SCORES, 0]
        # Bounded, so that an unfamiliar domain cannot push anything far past what training saw.
        return torch.cat([scores, self.pool(torch.cat([final, mean], -1))], -1).tanh()


def view_statistics(kernels: Kernels) -> Tensor:
    """[..., V, 8], each of about unit size. The last three need a class with two images, and are else 0."""
    grams, targets = kernels.grams, kernels.targets
    images = len(targets)
    apart = 1 - torch.eye(images).to(grams)
    # Centring alone makes the mean similarity −1 / (N − 1).
    pairs = ((grams + 1 / (images - 1)) * apart).flatten(-2)
    roughness = (pairs.square().sum(-1) / apart.sum() + 1e-4).sqrt()
    standard = pairs / (roughness[..., None] * apart.sum().sqrt())
    agreement = standard @ standard.mT
    lengths = grams.diagonal(dim1=-2, dim2=-1)
    statistics = [
        kernels.spreads.log() / 2 + 1,
        2 * (roughness / 0.2).log(),
        3 * (lengths - 1).abs().mean(-1),
        2 * agreement[..., 0],
        2 * agreement.mean(-1),
    ]
    if kernels.is_one_shot:
        return F.pad(torch.stack(statistics, -1), (0, _STATISTICS - len(statistics)))
    together = (targets @ targets.T * apart).flatten()
    solver = Solver(grams, grams.new_tensor(_NOISE))
    statistics += [
        4 * pairs @ together / together.sum(),
        8 * solver.log_evidence(kernels.centred_targets),
        4 * gp.held_out_margin(solver, kernels),
    ]
    return torch.stack(statistics, -1)
