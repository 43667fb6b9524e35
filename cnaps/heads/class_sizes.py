"""Making regression scores fair to classes of different sizes.

Regression shrinks the score of a class with n examples to about s = n / (n + κ), where κ is the ratio of the
variance within classes to that between them. An image of class t then scores π_c + s_t (δ_tc − π_c) for class
c, with π = s / Σ s. Subtracting π_c + s_c (1 − π_c) / 2 puts every boundary midway between two classes.
"""

import torch
from torch import Tensor

_RATIOS = torch.logspace(-1, 2, 40)


RATIO_FLOOR = 2.0
"""Added to a fitted κ, which few examples leave noisy. Erring high is the cheaper mistake."""


def variance_ratio(scores: Tensor, targets: Tensor, sizes: Tensor) -> Tensor:
    """The κ that best explains held-out scores [n, way], whose fits had these class sizes [n, way]."""
    # Classes of one size are summed first, so that trying a κ costs the same for any number of classes.
    ratios, occurs = _RATIOS.to(scores), (whole := sizes.long()).flatten().bincount() > 0
    levels, places = occurs.nonzero().to(scores), (occurs.cumsum(0) - 1)[whole]
    empty = scores.new_zeros(len(scores), len(levels))
    counts, sums = (empty.scatter_add(1, places, each) for each in (torch.ones_like(scores), scores))
    shrinkage, size = levels / (levels + ratios), _own(sizes, targets)
    own, total = size / (size + ratios), counts @ shrinkage
    # The model's scores are s_t δ_tc + rest · s_c, and this is their squared error less a constant.
    rest = (1 - own) / total
    squares = own**2 * (1 + 2 * rest) + rest**2 * (counts @ shrinkage**2)
    products = own * _own(scores, targets) + rest * (sums @ shrinkage)
    return ratios[(squares - 2 * products).sum(0).argmin()]


def offsets(sizes: Tensor, ratio: Tensor) -> Tensor:
    """What to subtract from each class's score, [way]. It is 1 / way if all sizes are equal."""
    shrinkage, shares = _shrinkage(sizes, ratio)
    midpoints = shrinkage * (1 - shares) / 2
    return shares + midpoints - midpoints.mean()


def at_full_size(scores: Tensor, targets: Tensor, without: Tensor, sizes: Tensor, ratio: Tensor) -> Tensor:
    """Held-out scores [N, way] as a new image would get them, whose class has lost no example.

    Without this, an example competes with one classmate fewer than a query has. At two shots, that makes the
    held-out accuracy more than ten points too low.
    """
    (reduced, reduced_shares), (full, shares) = _shrinkage(without, ratio), _shrinkage(sizes, ratio)
    centred, way = scores - reduced_shares, targets.shape[1]
    expected = _own(reduced * (1 - reduced_shares), targets)
    growth = (_own(full * (1 - shares), targets) / expected.clamp(min=1e-6) - 1) * (expected > 0)
    return shares + centred + growth * _own(centred, targets) * (targets - (1 - targets) / (way - 1))


def _shrinkage(sizes: Tensor, ratio: Tensor) -> tuple[Tensor, Tensor]:
    """s and π."""
    shrinkage = sizes / (sizes + ratio)
    return shrinkage, shrinkage / shrinkage.sum(-1, keepdim=True)


def _own(values: Tensor, targets: Tensor) -> Tensor:
    return (values * targets).sum(1, keepdim=True)
