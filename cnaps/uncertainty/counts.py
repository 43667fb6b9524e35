"""How many images of each class a pile has, from a classifier's answers and a random sample's true labels.

As in prediction-powered inference (Angelopoulos et al. 2023), the sample corrects the answers. Its normal
intervals fail for rare classes, so these invert an exact likelihood-ratio test. The images that were given a
class and the others are two strata, and each one's sample is hypergeometric, whatever the classifier does.
"""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from episodes.classes import Label

_SPLITS, _TRIED = 96, 12
_NEGLIGIBLE = -12.0  # a log-probability


class Interval(NamedTuple):
    """An estimate, and the ends of its confidence interval."""

    estimate: float
    low: float
    high: float


class Stratum(NamedTuple):
    """So many images, of which so many were audited, of which so many are of the kind that is counted."""

    size: int
    audited: int
    hits: int


class Counts(dict[Label, Interval]):
    """Each class's number of images. Each interval holds on its own, and not all of them at once.

    Attributes:
        accuracy: The share of the pile's answers that are right.
        precision: By class, like `recall`. An estimate is NaN where the audit has no such image.
        by_group: Each group's own `Counts`.
    """

    def __init__(
        self,
        names: Sequence[Label],
        answers: np.ndarray,
        truth: np.ndarray,
        level: float,
        groups: Sequence[Hashable] = (),
    ) -> None:
        """`answers` and `truth` [Q] are positions in `names`. The truth is −1 where it isn't known."""
        way, is_audited = len(names), truth >= 0
        sizes, confusion = np.bincount(answers, minlength=way), np.zeros((way, way), int)
        np.add.at(confusion, (answers[is_audited], truth[is_audited]), 1)
        audited, found, right = confusion.sum(1), confusion.sum(0), confusion.diagonal()
        # Answers of which none was audited are taken at their word.
        estimates = sizes @ np.where(audited[:, None], confusion / audited.clip(1)[:, None], np.eye(way))
        whole = Stratum(len(answers), audited.sum(), right.sum())
        self.accuracy, self.precision, self.recall = _share(whole, level), {}, {}
        for k, name in enumerate(names):
            own = Stratum(sizes[k], audited[k], right[k])
            rest = Stratum(whole.size - own.size, whole.audited - own.audited, found[k] - own.hits)
            (low, high), estimate = total_interval(own, rest, level), float(estimates[k])
            self[name] = Interval(estimate, min(low, int(estimate)), max(high, int(np.ceil(estimate - 1e-9))))
            self.precision[name] = _share(own, level)
            # The class's audited images are a random sample of it, whose size isn't known.
            recall = float(right[k] / found[k]) if found[k] else np.nan
            ends = (
                (recall, recall)
                if found[k] and is_audited.all()
                else _binomial(right[k], found[k], 1 - level)
            )
            self.recall[name] = Interval(recall, *ends)
        members: dict[Hashable, list[int]] = {}
        for position, group in enumerate(groups):
            members.setdefault(group, []).append(position)
        self.by_group = {name: Counts(names, answers[at], truth[at], level) for name, at in members.items()}


@lru_cache(4096)
def total_interval(first: Stratum, second: Stratum, level: float) -> tuple[int, int]:
    """The least and the most hits in both strata together that the audit doesn't rule out."""
    fewest = first.hits + second.hits
    most = fewest + first.size + second.size - first.audited - second.audited
    likeliest = sum(_likeliest(each, each.hits) for each in (first, second))

    def end(outer: int, inner: int) -> int:
        """From the outside in, and in ever finer steps."""
        for total in np.unique(np.linspace(outer, inner, _TRIED).round())[:: 1 if outer < inner else -1]:
            if total == inner or _p_value(first, second, total) > 1 - level:
                return int(total) if total == outer else end(outer, int(total))
            outer = int(total + np.sign(inner - total))
        return inner

    return end(int(fewest), int(likeliest)), end(int(most), int(likeliest))


def _p_value(first: Stratum, second: Stratum, total: float) -> float:
    """The chance of a sample that speaks as much against this total, under its most favourable split."""
    splits = np.unique(np.linspace(max(total - second.size, 0), min(total, first.size), _SPLITS).round())
    a, b = _log_chances(first, splits[:, None]), _log_chances(second, total - splits[:, None])
    best_a, best_b = (
        _log_chances(each, _likeliest(each, np.arange(each.audited + 1))) for each in (first, second)
    )
    seen = a[:, first.hits] - best_a[first.hits] + b[:, second.hits] - best_b[second.hits]
    if not (plausible := seen > _NEGLIGIBLE).any():
        return 0.0
    rows, columns = (np.flatnonzero(each[plausible].max(0) > _NEGLIGIBLE) for each in (a, b))
    ratios = ((a - best_a)[:, rows, None] + (b - best_b)[:, None, columns]).max(0)
    milder = np.exp(a[plausible][:, rows]) @ (ratios > seen.max() + 1e-9) * np.exp(b[plausible][:, columns])
    return float(1 - milder.sum(1).min())


def _likeliest(stratum: Stratum, hits: Any) -> Any:
    """The stratum's total that makes a sample with so many hits likeliest."""
    return np.minimum(hits * (stratum.size + 1) // max(stratum.audited, 1), stratum.size)


def _log_chances(stratum: Stratum, totals: np.ndarray) -> np.ndarray:
    """Of 0 to `audited` hits in the sample, along the last axis, where the stratum has these totals."""
    from scipy.special import gammaln  # slow to import

    def ways(among: Any, chosen: Any) -> np.ndarray:
        return gammaln(among + 1) - gammaln(chosen + 1) - gammaln(np.maximum(among - chosen + 1, 0))

    size, audited, hits = stratum.size, stratum.audited, np.arange(stratum.audited + 1)
    return ways(totals, hits) + ways(size - totals, audited - hits) - ways(size, audited)


def _binomial(hits: int, count: int, miss: float) -> tuple[float, float]:
    """Clopper and Pearson's interval of a share."""
    from scipy.special import betaincinv

    low = betaincinv(hits, count - hits + 1, miss / 2) if hits else 0
    return float(low), float(betaincinv(hits + 1, count - hits, 1 - miss / 2) if hits < count else 1)


def _share(stratum: Stratum, level: float) -> Interval:
    if not stratum.audited:
        return Interval(np.nan, 0.0, 1.0)
    low, high = (float(end / stratum.size) for end in total_interval(stratum, Stratum(0, 0, 0), level))
    estimate = float(stratum.hits / stratum.audited)
    return Interval(estimate, min(low, estimate), max(high, estimate))
