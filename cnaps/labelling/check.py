"""What the examples say about themselves, when each is labelled by a head that was fitted without it."""

import math
from collections import Counter
from collections.abc import Iterator
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from cnaps.labelling.examples import AnyClassifier, LabelledFiles, members
from cnaps.uncertainty.held_out_scores import HeldOutScores
from episodes.errors import counted, some_of

_MAX_LINES = 10
_Z_95 = NormalDist().inv_cdf(0.975)
_FEW_EXAMPLES = 3
_LOW_RECALL = 0.7


class Check(NamedTuple):
    """The report, and the class that each mislabelled-looking example resembles, by its position."""

    report: str
    classes: list[str]
    suspects: dict[int, str]


def check(classifier: AnyClassifier, examples: LabelledFiles) -> Check:
    """Only these examples can be named as suspects: a saved classifier's own have no files."""
    held_out, classes = classifier.held_out, list(map(str, classifier.classes))
    if isinstance(held_out, HeldOutScores):
        return Check(_of_scores(held_out, members(classifier)[0].task.likelihood), classes, {})
    probs, columns = held_out.log_probs.exp().numpy(), held_out.columns.numpy()
    if not len(columns):
        report = "Leave-one-out accuracy: unknown, since every class has only one example or group."
        return Check(report, classes, {})
    answers, groups = probs.argmax(1), int(held_out.shots[held_out.columns.unique()].sum())
    is_right = answers == columns
    lines = [f"Leave-one-out accuracy: {with_interval(is_right, ' examples', groups)}"]
    if alone := [name for column, name in enumerate(classes) if column not in columns]:
        lines.append(f"Not checked, with only one example or group: {some_of(alone)}")
    pairs = Counter(map(tuple, np.sort(np.stack([columns, answers], 1)[~is_right]))).most_common()
    confused = [f"{classes[a]} and {classes[b]}: {counted(count, 'mistake')}" for (a, b), count in pairs]
    lines += section("Classes that get confused:", confused)
    lines += section("Classes that need examples:", list(_needy(classes, columns, is_right)))
    suspects, named, positions = {}, [], held_out.positions.tolist()
    for position in filter(examples.by_position.__contains__, held_out.suspects()):
        row = positions.index(position)
        suspects[position] = classes[answers[row]]
        odds = (f"{probs[row, column]:.0%} {classes[column]}" for column in (answers[row], columns[row]))
        named.append(f"{examples.by_position[position].image}: {', '.join(odds)}")
    return Check("\n".join(lines + section("Examples that look mislabelled:", named)), classes, suspects)


def _of_scores(held_out: HeldOutScores, likelihood: Any) -> str:
    scores, targets = held_out.logits, held_out.targets
    if likelihood.kind == "one-class":
        return f"The threshold for unknown images rests on {counted(int(held_out.shots), 'held-out example')}"
    if likelihood.kind == "regression":
        error, fit = (
            likelihood.unit * (scores - targets).abs().mean(),
            1 - (scores - targets).square().mean() / targets.var(correction=0),
        )
        return f"Leave-one-out: mean absolute error {error:.4g}, R² {fit:.2f}"
    given, has = (held_out.probabilities(scores) >= held_out.thresholds).T.numpy(), targets.T.bool().numpy()
    each = zip(likelihood.classes.names, given, has, strict=True)
    lines = [
        f"  {name}: finds {share(own[true])}, and is wrongly given {(own & ~true).sum():,} times"
        for name, own, true in each
    ]
    return "\n".join(["Leave-one-out, for each label:", *lines])


def _needy(classes: list[str], columns: np.ndarray, is_right: np.ndarray) -> Iterator[str]:
    """The classes that most need examples, neediest first, each with the reason."""
    total, right = (np.bincount(columns, weights, len(classes)).astype(int) for weights in (None, is_right))
    for k in np.argsort(right / (total + 1), kind="stable"):
        if right[k] < min(_LOW_RECALL, is_right.mean()) * total[k]:
            yield f"{classes[k]}: {right[k]} of {total[k]} right"
        elif total[k] < _FEW_EXAMPLES:
            yield f"{classes[k]}: only {f'{total[k]} examples' if total[k] > 1 else 'one example or group'}"


def section(title: str, items: list[str]) -> list[str]:
    """The lines of a short list, or none for an empty one."""
    rest = [f"and {len(items) - _MAX_LINES:,} more"] if len(items) > _MAX_LINES else []
    return [title, *(f"  {item}" for item in items[:_MAX_LINES] + rest)] if items else []


def share(flags: np.ndarray, unit: str = "") -> str:
    return f"{flags.mean():.1%} ({flags.sum():,} of {len(flags):,}{unit})"


def with_interval(flags: np.ndarray, unit: str = "", groups: int | None = None) -> str:
    """The frames of a burst are right or wrong together, so the interval counts `groups`, if given."""
    total = groups or len(flags)
    low, high = wilson_interval(flags.mean() * total, total)
    return f"{share(flags, unit)}, 95% interval {low:.1%} to {high:.1%}"


def wilson_interval(right: float, total: int) -> tuple[float, float]:
    """The 95% interval of a share. Unlike two standard errors, it has a width at 0% and at 100%."""
    centre = right + _Z_95**2 / 2
    half = _Z_95 * math.sqrt(right * (total - right) / total + _Z_95**2 / 4)
    return max(0.0, (centre - half) / (total + _Z_95**2)), (centre + half) / (total + _Z_95**2)
