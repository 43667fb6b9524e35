"""What the examples say about themselves, when each is labelled by a head that was fitted without it."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

import numpy as np

from cnaps.labelling.examples import AnyClassifier
from episodes.errors import counted, some_of

_MAX_LINES = 10
_Z_95 = NormalDist().inv_cdf(0.975)
_FEW_EXAMPLES = 3
_LOW_RECALL = 0.7


@dataclass(frozen=True)
class Check:
    """The answers for n held-out examples.

    Attributes:
        probs: [n, way].
        columns: Their true classes, [n].
        positions: Their positions in the support set, [n].
        suspects: The positions of the examples that look mislabelled, most suspect first.
        groups: How many groups the n examples are in.
        paths: The support set's images. A saved classifier has none.
    """

    classes: list[str]
    probs: np.ndarray
    columns: np.ndarray
    positions: np.ndarray
    groups: int
    suspects: Sequence[int] = ()
    paths: Sequence[object] = ()

    @classmethod
    def of(cls, classifier: AnyClassifier, paths: Sequence[object] = ()) -> Self:
        held_out = classifier.held_out
        arrays = held_out.log_probs.exp().numpy(), held_out.columns.numpy(), held_out.positions.numpy()
        groups = int(held_out.shots[held_out.columns.unique()].sum())
        return cls(
            list(map(str, classifier.classes)), *arrays, groups, held_out.suspects() if paths else (), paths
        )

    @property
    def is_right(self) -> np.ndarray:
        return self.probs.argmax(1) == self.columns

    def answer(self, position: int) -> tuple[int, np.ndarray]:
        """The true column and the probabilities [way] of the example at this position."""
        row = np.flatnonzero(self.positions == position)[0]
        return self.columns[row], self.probs[row]

    def needy_classes(self) -> dict[int, str]:
        """The columns of the classes that most need examples, neediest first, each with the reason."""
        way = len(self.classes)
        total, right = (np.bincount(self.columns, w, way).astype(int) for w in (None, self.is_right))
        is_weak = right < min(_LOW_RECALL, self.is_right.mean() if total.any() else 0) * total
        needy = np.flatnonzero(is_weak | (total < _FEW_EXAMPLES))
        return {
            int(k): f"{right[k]} of {total[k]} right" if is_weak[k] else _too_few(total[k])
            for k in sorted(needy, key=lambda k: right[k] / (total[k] + 1))
        }

    def __str__(self) -> str:
        classes = self.classes
        if not len(self.columns):
            return "Leave-one-out accuracy: unknown, since every class has only one example or group."
        lines = [f"Leave-one-out accuracy: {with_interval(self.is_right, ' examples', self.groups)}"]
        if alone := [name for column, name in enumerate(classes) if column not in self.columns]:
            lines.append(f"Not checked, with only one example or group: {some_of(alone)}")
        answers = np.stack([self.columns, self.probs.argmax(1)], 1)[~self.is_right]
        pairs = Counter(map(tuple, np.sort(answers))).most_common()
        confused = [f"{classes[a]} and {classes[b]}: {counted(count, 'mistake')}" for (a, b), count in pairs]
        lines += section("Classes that get confused:", confused)
        needy = [f"{classes[column]}: {reason}" for column, reason in self.needy_classes().items()]
        lines += section("Classes that need examples:", needy)
        suspects = []
        for position in self.suspects:
            own, probs = self.answer(position)
            odds = (f"{probs[column]:.0%} {classes[column]}" for column in (probs.argmax(), own))
            suspects.append(f"{self.paths[position]}: {', '.join(odds)}")
        return "\n".join(lines + section("Examples that look mislabelled:", suspects))


def _too_few(held_out: int) -> str:
    return f"only {held_out} examples" if held_out > 1 else "only one example or group"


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
