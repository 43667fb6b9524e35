"""A run's answers against labels that the user already has."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from cnaps.labelling.check import section, share, with_interval
from cnaps.labelling.examples import LabelledFiles, LearnedLabel
from cnaps.labelling.files import content_of, identity
from cnaps.labelling.rows import Answer, Row
from cnaps.uncertainty.held_out import needed_for
from episodes.classes import Label
from episodes.collecting import Labelled
from episodes.errors import counted, log, some_of
from episodes.naming import as_seen

_PRECISIONS = (0.95, 0.99)


@dataclass
class Comparison:
    """Each query that has a true label, with that label, and counts of the images that can't be scored."""

    classes: list[str]
    true: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    unscored: Counter[str] = field(default_factory=Counter)
    seen: int = 0  # scored queries that are examples, or copies of them
    truths: dict[str, str] = field(default_factory=dict)  # by the query's path

    @property
    def given(self) -> list[str]:
        return [str(row.label) for row in self.rows]

    @property
    def is_right(self) -> np.ndarray:
        return np.equal(self.true, self.given)

    @property
    def confusions(self) -> Counter[tuple[str, str]]:
        """Counts by true and given label."""
        return Counter(zip(self.true, self.given, strict=True))

    def __str__(self) -> str:
        unscored = [f"{reason}: {count:,}" for reason, count in sorted(self.unscored.items()) if count]
        scores = self.scores() if self.true else ["Accuracy: unknown, since no query has a true label."]
        return "\n".join([*scores, *section("Not scored:", unscored)])

    def scores(self) -> Iterable[str]:
        from cnaps.evaluation.metrics import ece  # its package is slow to load, and most runs don't need it

        correct, confidence = self.is_right, np.array([row.confidence for row in self.rows])
        unknown = [row.unknown for row in self.rows]
        totals, confusions = Counter(self.true), self.confusions
        lines = [f"Accuracy: {with_interval(correct)}"]
        if self.seen:
            seen = counted(self.seen, "is an example or a copy of one", "are examples or copies of them")
            lines.append(f"Of these, {seen}, which flatters every figure")
        is_known = np.isin(self.true, self.classes)
        if strangers := sorted(totals.keys() - self.classes):
            lines.append(
                f"Classes that only the truth has: {some_of(strangers)}. "
                f"Their {counted((~is_known).sum(), 'image counts', 'images count')} as wrong"
            )
            lines += [f"Accuracy without them: {with_interval(correct[is_known])}"] if is_known.any() else []
        if absent := [name for name in self.classes if name not in totals]:
            lines.append(f"Classes that only the classifier has: {some_of(absent)}")
        for kind, among in (("known", is_known), ("other", ~is_known)):
            if among.any() and None not in unknown:
                lines.append(f"Called unknown, of {kind} classes: {share(np.array(unknown)[among])}")
        lines.append("Recall:")
        for name in sorted(totals, key=lambda name: (confusions[name, name] / totals[name], name)):
            right = confusions[name, name]
            lines.append(f"  {name}: {right / totals[name]:.1%} ({right:,} of {totals[name]:,})")
        mistakes = [f"{a} taken for {b}: {count:,}" for (a, b), count in confusions.most_common() if a != b]
        lines += section("Confusions:", mistakes) or ["Confusions: none"]
        lines.append(
            f"Calibration: mean confidence {confidence.mean():.1%}, "
            f"expected calibration error (ECE) {ece(confidence, correct):.1%}"
        )
        return [*lines, *self._sets(), *self._flags(), *self._acceptance(confidence)]

    def _sets(self) -> list[str]:
        sets, true = [list(map(str, row.prediction_set or ())) for row in self.rows], np.array(self.true)
        covered = np.array([name in own for name, own in zip(self.true, sets, strict=True)])
        size = np.mean(list(map(len, sets)))
        lines = [f"Prediction sets hold the truth for {share(covered)}, with {size:.2f} labels each"]
        each = sorted((covered[true == name].mean(), name) for name in set(self.true) & set(self.classes))
        return lines + [f"  least for {name}: {share(covered[true == name])}" for _, name in each[:1]]

    def _flags(self) -> Iterator[str]:
        for name in self.classes:
            own = [
                row.more.get(f"flagged_{name}")
                for row, true in zip(self.rows, self.true, strict=True)
                if true == name
            ]
            if own and None not in own:
                yield f"Flagged, of the true {name}: {share(np.array(own))}"

    def _acceptance(self, confidence: np.ndarray) -> Iterator[str]:
        """Each class has a threshold of its own, or a common one would hide a rare one's mistakes."""
        given, correct = np.array(self.given), self.is_right
        for precision in _PRECISIONS:
            accepted, lines = np.zeros_like(correct), []
            for name in sorted(set(self.given)):
                own = given == name
                least = least_confidence(confidence[own], correct[own], precision)
                accepted[own] = confidence[own] >= least
                how = (
                    f", with a confidence of {math.floor(least * 1e6) / 1e6:.6f} or more"
                    if least <= 1
                    else ""
                )
                if own.sum() < needed_for(precision):
                    how = f", since that takes {needed_for(precision)} answers"
                lines.append(f"  {name}: {share(accepted[own])}{how}")
            yield f"Can be accepted at {precision:.0%} precision in each class: {share(accepted)}"
            yield from lines if accepted.any() or precision == _PRECISIONS[0] else ()


def compare(
    answers: Iterable[Answer],
    truth: Labelled,
    classes: Sequence[Label],
    examples: LabelledFiles,
    learned: LearnedLabel,
    kind: type[Comparison] = Comparison,
) -> Comparison:
    """Match queries with the truth by their file or else, as for copies, by their content."""
    spellings = {as_seen(str(name)): str(name) for name in classes}
    result = kind(list(spellings.values()))
    images = {identity(image): image for image in truth.images}
    labels = {identity(image): label for image, label in zip(truth.images, truth.labels, strict=True)}
    matched: set[str] = set()

    def score(row: Row, keys: list[str]) -> None:
        matched.update(keys)
        if row.error:
            result.unscored["unreadable queries"] += 1
        elif len({labels[key] for key in keys}) != 1:
            result.unscored[f"queries with {'several true labels' if keys else 'no true label'}"] += 1
            if keys:
                copies = ", ".join(f"{images[key]} is {labels[key]}" for key in sorted(keys))
                log.warning("%s has several true labels: %s", row.path, copies)
        else:
            result.true.append(spellings.get(as_seen(labels[keys[0]]), labels[keys[0]]))
            result.truths[row.path] = result.true[-1]
            result.rows.append(row)
            result.seen += learned(images[keys[0]]) is not None

    elsewhere = []
    for image, row in answers:
        if (key := identity(image)) in labels:
            score(row, [key])
        else:
            elsewhere.append(row)
    by_content: dict[str | None, list[str]] = {}
    for key in labels.keys() - matched if elsewhere else ():
        by_content.setdefault(content_of(images[key]), []).append(key)
    for row in elsewhere:
        score(row, by_content.get(row.content, []) if row.content else [])
    for key in sorted(labels.keys() - matched):
        cause = "are labelled already" if key in examples.by_identity else "are no queries"
        result.unscored[f"images of the truth that {'are missing' if images[key].problem else cause}"] += 1
    return result


def least_confidence(confidence: np.ndarray, correct: np.ndarray, precision: float) -> float:
    """The lowest confidence from which answers [n] are right that often, or infinity if there is none.

    As in conformal selection, one more answer counts as wrong, so that a few lucky ones promise nothing.
    """
    levels, level, counts = np.unique(-confidence, return_inverse=True, return_counts=True)
    enough = np.bincount(level, correct).cumsum() >= precision * (counts.cumsum() + 1) - 1e-9
    return -float(levels[enough][-1]) if enough.any() else math.inf
