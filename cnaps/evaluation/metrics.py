"""Intervals, calibration figures and the paired test, on plain arrays and in float64."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

BINS = 15


class Reliability(NamedTuple):
    """Predictions binned by confidence, [bins] each. An empty bin has zero confidence and accuracy."""

    counts: np.ndarray
    confidence: np.ndarray
    accuracy: np.ndarray


def interval(values: ArrayLike) -> float:
    """Half the width of the 95% interval of the mean, by Student's t. NaN for a single value."""
    array = np.asarray(values, dtype=np.float64)
    if array.size < 2 or not np.isfinite(array).all():
        return math.nan
    return t_95(array.size) * float(array.std(ddof=1)) / math.sqrt(array.size)


def t_95(count: int) -> float:
    """The standard errors in half of a 95% interval from so many values. NaN for a single one."""
    return float(stats.t.ppf(0.975, count - 1))


def p_value(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> float:
    """The two-sided t-test of equal mean accuracy, paired by task, with datasets weighed equally.

    Each method has its accuracies [seeds, tasks] on each dataset.
    On one dataset with one seed each, this is the usual paired t-test. Further datasets, and the spread
    between a model's seeds, each add their variance, with Welch and Satterthwaite's degrees of freedom.
    """
    gaps = [ours.mean(axis=0) - theirs.mean(axis=0) for ours, theirs in zip(first, second, strict=True)]
    if min(map(len, gaps)) < 2:
        return 1.0
    samples = [each / len(gaps) for each in gaps]
    samples += [seeds for seeds in map(by_seed, (first, second)) if len(seeds) > 1]
    variances = np.array([sample.var(ddof=1) / len(sample) for sample in samples])
    gap = abs(float(np.mean([each.mean() for each in gaps])))
    if variances.sum() < 1e-24:
        return float(gap < 1e-12)
    freedom = variances.sum() ** 2 / (variances**2 / [len(sample) - 1 for sample in samples]).sum()
    return float(2 * stats.t.sf(gap / variances.sum() ** 0.5, freedom))


def by_seed(accuracies: Sequence[np.ndarray]) -> np.ndarray:
    """Each seed's mean accuracy, from accuracies [seeds, tasks] on each dataset."""
    return np.mean([dataset.mean(axis=1) for dataset in accuracies], axis=0)


def nll(log_probs: np.ndarray, labels: np.ndarray) -> float:
    """Mean negative log-likelihood in nats, from log_probs [queries, way] and labels [queries]."""
    # Subtracting from zero, unlike negating, doesn't turn a perfect score into -0.0.
    return 0.0 - float(log_probs[np.arange(len(labels)), labels].mean(dtype=np.float64))


def brier(log_probs: np.ndarray, labels: np.ndarray) -> float:
    """Mean squared distance from the one-hot label, summed over classes, so from 0 to 2."""
    errors = np.exp(log_probs.astype(np.float64))
    errors[np.arange(len(labels)), labels] -= 1
    return float(np.square(errors).sum()) / len(labels)


def reliability(confidence: np.ndarray, correct: np.ndarray, bins: int = BINS) -> Reliability:
    """Sort predictions [queries] into equal-width bins that are closed on the right."""
    # Searching the inner edges alone keeps 0, and a 1 with rounding error, in the outer bins.
    which = np.searchsorted(np.arange(1, bins) / bins, confidence, side="left")
    counts = np.bincount(which, minlength=bins)
    divisor = np.maximum(counts, 1)
    return Reliability(
        counts, np.bincount(which, confidence, bins) / divisor, np.bincount(which, correct, bins) / divisor
    )


def ece(confidence: np.ndarray, correct: np.ndarray, bins: int = BINS) -> float:
    """Expected calibration error: the count-weighted mean gap between a bin's confidence and accuracy."""
    binned = reliability(confidence, correct, bins)
    return float(np.average(np.abs(binned.confidence - binned.accuracy), weights=binned.counts))


def auroc(negatives: np.ndarray, positives: np.ndarray) -> float:
    """The chance that a positive scores above a negative, with ties counting half."""
    wins = stats.mannwhitneyu(positives, negatives, method="asymptotic").statistic
    return float(wins) / (len(positives) * len(negatives))


def risk_at(coverage: np.ndarray, confidence: np.ndarray, correct: np.ndarray) -> np.ndarray:
    """The error rate when only the most confident share of the queries is answered.

    Equally confident queries share their errors evenly, so the result doesn't depend on their order.

    Args:
        coverage: Shares of the queries, in (0, 1], [points].
        confidence: [queries].
        correct: Bool [queries].

    Returns:
        The error rate at each coverage, [points].
    """
    _, level, counts = np.unique(-confidence, return_inverse=True, return_counts=True)
    answered = np.append(0, counts.cumsum())
    errors = np.append(0, np.bincount(level, ~correct).cumsum())
    wanted = coverage * len(confidence)
    return np.interp(wanted, answered, errors) / wanted
