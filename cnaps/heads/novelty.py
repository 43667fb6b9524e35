"""How unlike every class an image is, by the cosine."""

from torch import Tensor
from torch.nn import functional as F

from cnaps.heads.groups import sizes_without

_TINY = 1e-12


def class_directions(features: Tensor, targets: Tensor) -> Tensor:
    """Unit vectors [way, d], from support features [N, d] and labels [N, way]."""
    return F.normalize((targets / _lengths(features)).T @ features)


def cosine_novelty(directions: Tensor, features: Tensor) -> Tensor:
    """The cosine distance [Q] from features [Q, d] to the nearest class."""
    return 1 - (F.normalize(features) @ directions.T).amax(1)


def allowed(novelty: Tensor, logits: Tensor, allowances: Tensor) -> Tensor:
    """Novelty [Q] over the allowance [way] of its label, which fades smoothly into a close rival's."""
    return novelty / ((logits - logits.amax(1, keepdim=True)).exp() * allowances).amax(1)


def held_out_cosine_novelty(features: Tensor, targets: Tensor, groups: Tensor | None = None) -> Tensor:
    """Each support image's novelty [N], had its group been left out.

    A class's only group is thus measured against the other classes, which overstates the novelty of a known
    image. Few known images are then called unknown, at the price of missing more strangers.
    """
    lengths = _lengths(features)
    sums = (targets / lengths).T @ features
    products, own = (features @ sums.T / lengths).cpu().double(), targets.cpu()
    squares = sums.square().sum(1).cpu() - own * (2 * products - 1)
    cosines = (products - own) / squares.clamp(min=_TINY).sqrt()
    for group in () if groups is None else (groups.bincount() > 1).nonzero().flatten():
        members = groups == group
        remaining = sums - (targets / lengths)[members].T @ features[members]
        cosines[members.cpu()] = (F.normalize(features[members]) @ F.normalize(remaining).T).cpu().double()
    return 1 - cosines.masked_fill(sizes_without(targets, groups).cpu() == 0, -1).amax(1).clamp(max=1).float()


def _lengths(features: Tensor) -> Tensor:
    """[N, 1]. Dividing the labels by these spares a copy of the features, which can be very wide."""
    return features.norm(dim=1, keepdim=True).clamp(min=_TINY)
