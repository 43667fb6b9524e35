"""Groups of examples, such as the frames of one clip, which are held out together.

`groups` [N] numbers them from 0. None means that each example is a group of its own.
"""

import torch
from torch import Tensor


def class_sizes(targets: Tensor, groups: Tensor | None) -> Tensor:
    """The number of groups [way] in each class, from labels [N, way]."""
    return _classes_of_groups(targets, groups).sum(0)


def sizes_without(targets: Tensor, groups: Tensor | None) -> Tensor:
    """For each example, the `class_sizes` [N, way] that remain when its group is held out."""
    present = _classes_of_groups(targets, groups)
    return present.sum(0) - (present if groups is None else present[groups])


def can_be_held_out(targets: Tensor, groups: Tensor | None = None) -> Tensor:
    """Which examples [N] can leave with their group without emptying a class."""
    return ((sizes_without(targets, groups) > 0) | (targets.sum(0) == 0)).all(1)


def deal_folds(targets: Tensor, groups: Tensor | None, order: Tensor, count: int) -> Tensor:
    """A fold [N] for each example, with whole groups, and each class spread evenly. -1 is never held out."""
    held = can_be_held_out(targets, groups).cpu()
    present = _classes_of_groups(targets, groups).cpu()
    groups = torch.arange(len(targets)) if groups is None else groups.cpu()
    shares, filled = present / present.sum(0).clamp(min=1), present.new_zeros(count, targets.shape[1])
    folds = torch.full((len(present),), -1)
    for group in dict.fromkeys(groups[order.cpu()][held[order.cpu()]].tolist()):
        folds[group] = (filled @ shares[group]).argmin()
        filled[folds[group]] += shares[group]
    return folds[groups].to(targets.device)


def content_order(features: Tensor) -> Tensor:
    """A shuffle [N] that depends on the features [N, d] alone, and not on their order."""
    # The sine works as a hash. Sorting by the sum itself would put the most extreme images first.
    return (features.detach().sum(1) * 20).sin().argsort()


def ranks_in_class(targets: Tensor) -> Tensor:
    """Each example's place [N] among those of its class, from 1."""
    return (targets.cumsum(0) * targets).sum(1)


def _classes_of_groups(targets: Tensor, groups: Tensor | None) -> Tensor:
    """[G, way], 1 where a group has examples of a class."""
    if groups is None:
        return targets
    return (
        targets.new_zeros(int(groups.max()) + 1, targets.shape[1]).index_add(0, groups, targets).clamp(max=1)
    )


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
