"""The head for features from any other model, of any width and in any units.

It is ridge regression on four views, which the evidence weighs as it does a backbone's: the features, the
same with standardised columns, and a Gaussian kernel of each, for classes that no line separates.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from cnaps.examples import Examples
from cnaps.features.views import View
from cnaps.heads import kernels as gp
from cnaps.heads.base import Head, Values, class_means
from cnaps.heads.evidence import KernelParameters, ViewRidge
from cnaps.heads.groups import sizes_without
from cnaps.heads.pile import has_few_shots

_WAVES = 128
_FREQUENCY = 1.5
# A column may spread this many times as far as the median one. More than that is taken for its unit.
_MOST_SPREAD = 5.0
_FEW = 6
# In standard deviations. A few examples can make a column look almost constant by chance.
_REACH = 3.0
_STANDARDISED_SHARE = 0.4
_SCALE = 10.0


class FeatureHead(Head):
    """`ridge` is relative to the features' variance, and was chosen by scripts/measure/features.py."""

    name = "features"
    listed = False

    def __init__(self, width: int, ridge: float = 0.3) -> None:
        super().__init__(width)
        self.ridge = ridge

    def for_task(self, examples: Examples) -> Head:
        return _Fitted(self.ridge, examples.features, examples.targets, examples.groups)

    def gains_from_pile(self, targets: Tensor) -> bool:
        return has_few_shots(targets)

    @staticmethod
    def logits(values: Values, features: Tensor) -> Tensor:
        return Head.logits(values, torch.cat(_views(values, features), 1))

    @staticmethod
    def novelty(values: Values, features: Tensor) -> Tensor:
        """The distance to the nearest class's mean, in units of the support set's spread."""
        return torch.cdist(_scaled(values, features), values["means"]).amin(1)


class _Fitted(FeatureHead):
    """The head of one support set."""

    def __init__(self, ridge: float, features: Tensor, targets: Tensor, groups: Tensor | None) -> None:
        super().__init__(features.shape[1], ridge)
        self.frame = _frame(features, targets)
        parts = _views(self.frame, features)
        self.rows, views = torch.cat(parts, 1), [View(str(i), part.shape[1]) for i, part in enumerate(parts)]
        spreads = torch.stack([part.var(0, correction=0).sum() for part in parts]).clamp(min=gp.LEAST_SPREAD)
        noise, one = features.new_tensor(ridge), features.new_ones(())
        rows, labels, _ = gp.subsample_support(self.rows, targets, groups)
        kernels = gp.Kernels.of(rows.split([view.width for view in views], 1), labels)
        # The more columns there are, the likelier a line is to do, and the less the waves can cover.
        curved = 0.25 / (1 + (4 * self.width / _WAVES) ** 2)
        shares = features.new_tensor([1 - _STANDARDISED_SHARE, _STANDARDISED_SHARE])
        weights = gp.weigh(kernels, torch.cat([shares, curved * shares]).log(), noise, one)
        kernel = KernelParameters(weights, weights / spreads, noise, _SCALE * one, one, None, 0 * one)
        self.inner = ViewRidge(views, [features[:0]] * len(views), kernel, self.rows, targets, groups)

    def fit(self, features: Tensor, targets: Tensor) -> Values:
        return self._whole(self.inner.fit(self._lifted(features), targets), features, targets)

    def fit_with_pile(self, features: Tensor, targets: Tensor, pile: Tensor, temperature: float) -> Values:
        layer = self.inner.fit_with_pile(self._lifted(features), targets, self._lifted(pile), temperature)
        return self._whole(layer, features, targets)

    def held_out_logits(self, features: Tensor, targets: Tensor, groups: Tensor | None = None) -> Tensor:
        return self.inner.held_out_logits(self._lifted(features), targets, groups)

    def held_out_novelty(self, features: Tensor, targets: Tensor, groups: Tensor | None = None) -> Tensor:
        """A class's only group is measured against the other classes, as with the cosine."""
        rows = _scaled(self.frame, features)
        sums, counts = targets.T @ rows, targets.sum(0)
        # Leaving one of n examples out moves their mean away from it, by the factor n / (n − 1).
        distances = torch.cdist(rows, sums / counts[:, None]) * counts / (counts - targets).clamp(min=1)
        for group in () if groups is None else (groups.bincount() > 1).nonzero().flatten():
            members = groups == group
            left = (counts - targets[members].sum(0)).clamp(min=1)[:, None]
            distances[members] = torch.cdist(
                rows[members], (sums - targets[members].T @ rows[members]) / left
            )
        # No two examples are further apart than this, which keeps the result finite.
        widest = 2 * float(rows.norm(dim=1).max())
        return distances.masked_fill(sizes_without(targets, groups) == 0, widest).amin(1)

    def _lifted(self, features: Tensor) -> Tensor:
        return torch.cat(_views(self.frame, features), 1)

    def _whole(self, layer: Values, features: Tensor, targets: Tensor) -> Values:
        return layer | self.frame | {"means": class_means(_scaled(self.frame, features), targets)}


def on_sphere(values: Values, features: Tensor | None = None) -> Tensor:
    """Features [Q, d], or else the class means, as [Q, d + 1], whose cosines fall with their distances."""
    return F.pad(values["means"] if features is None else _scaled(values, features), (0, 1), value=1.0)


def _frame(features: Tensor, targets: Tensor) -> Values:
    """Each column's centre, and the spread that it is divided by, and what the further views need."""
    variances, width = features.var(0, correction=0), features.shape[1]
    # The variance of a constant column is rounding error, which must not be blown up.
    varies, units = features.amax(0) > features.amin(0), torch.ones_like(variances)
    if varies.any():
        # Within classes, as far as the shots allow, so that a column isn't shrunk for telling them apart.
        within = (features - class_means(features, targets)[targets.argmax(1)]).square().sum(0)
        deviations = (within + variances).sqrt()
        excess = deviations / (_MOST_SPREAD * deviations[varies].median())
        # Among few examples a column stands out by chance, and shrinking it would make every query novel.
        units = excess.where(excess > _MOST_SPREAD ** (_FEW / len(features)), 1)
        units = units * (variances / units.square()).sum().sqrt()
    # Random Fourier features stand for a Gaussian kernel (Rahimi and Recht 2007).
    waves = torch.randn(width, _WAVES, generator=torch.Generator().manual_seed(0)).to(features)
    deviation = features.new_tensor(float(varies.sum().clamp(min=1)) ** -0.5)
    return {
        "centre": features.mean(0),
        "spread": units,
        "gains": torch.where(varies, deviation * units / variances.sqrt(), 0),
        "reach": _REACH * deviation,
        "waves": _FREQUENCY * waves,
    }


def _scaled(values: Values, features: Tensor) -> Tensor:
    return (features - values["centre"]) / values["spread"]


def _views(values: Values, features: Tensor) -> list[Tensor]:
    """The features, then with standardised columns, then the Gaussian kernel's view of both."""
    rows = _scaled(values, features)
    # Files before version 4 have no reach and, above 32 columns, only the first view.
    if "waves" not in values:
        return [rows]
    reach = float(values.get("reach", torch.inf))
    linear = [rows, (rows * values["gains"]).clamp(-reach, reach)]
    phases = (view @ values["waves"] for view in linear)
    return linear + [torch.cat([phase.cos(), phase.sin()], 1) / _WAVES**0.5 for phase in phases]
