"""Scoring the answers of one class, several labels or numbers, against true labels or held-out examples."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cnaps.labelling.check import share
from cnaps.labelling.examples import label_of
from cnaps.labelling.truth import Comparison
from episodes.files import atomic_path


class Departures(Comparison):
    """Any true label but the task's one class is a fault."""

    def scores(self) -> Iterator[str]:
        true, flags = np.array(self.true), np.array([row.unknown for row in self.rows])
        novelty, is_good = np.array([row.novelty for row in self.rows]), true == self.classes[0]
        if not is_good.any():
            yield f"No true label is {self.classes[0]}, which is the examples' class"
        elif not is_good.all():
            good, faults = np.sort(novelty[is_good]), novelty[~is_good]
            below = (good.searchsorted(faults) + good.searchsorted(faults, "right")).mean()
            yield f"AUROC of novelty, for {self.classes[0]} against the rest: {below / 2 / len(good):.1%}"
        yield "Called unknown:"
        yield from (f"  {name}: {share(flags[true == name])}" for name in sorted(set(self.true)))


class Tagging(Comparison):
    """True labels are joined, as in a table."""

    def scores(self) -> Iterator[str]:
        true, precisions = [label_of(text, "multi-label") for text in self.true], []
        answers: list = [row.label for row in self.rows]
        for name in sorted({*self.classes, *(name for own in true for name in own)}):
            has, given = (np.array([name in own for own in each]) for each in (true, answers))
            probs = np.array([row.more.get(f"prob_{name}", 0) for row in self.rows])
            parts = [f"precision {share(has[given])}" if given.any() else "never given"]
            if has.any():
                precisions.append(average_precision(has, probs))
                parts += [f"recall {share(given[has])}", f"average precision {precisions[-1]:.1%}"]
            yield f"  {name}: {', '.join(parts)}"
        if precisions:
            yield f"Mean average precision: {np.mean(precisions):.1%}"


class Errors(Comparison):
    """True labels are numbers."""

    def _numbers(self) -> np.ndarray:
        """The true values, the answers, and their intervals' ends: [4, n]."""
        ends = [[row.more[name] for row in self.rows] for name in ("value", "low", "high")]
        return np.array([list(map(float, self.true)), *ends])

    def scores(self) -> Iterator[str]:
        true, value, low, high = self._numbers()
        absolute, square = np.abs(value - true).mean(), ((value - true) ** 2).mean()
        fit = f", R² {1 - square / true.var():.2f}" if true.var() else ""
        yield f"Mean absolute error {absolute:.4g}, root mean square {square**0.5:.4g}{fit}"
        covered, width = (low <= true) & (true <= high), (high - low).mean()
        yield f"Intervals hold the truth for {share(covered)}, and are {width:.4g} wide"

    def plot(self, path: Path) -> None:
        from matplotlib.figure import Figure  # slow to import

        (true, value, low, high), figure = self._numbers(), Figure((5, 5), layout="constrained")
        axes = figure.subplots(subplot_kw={"xlabel": "true", "ylabel": "predicted, with its interval"})
        axes.errorbar(true, value, [value - low, high - value], fmt="o", markersize=3, ecolor="0.8")
        axes.axline((true.mean(),) * 2 if len(true) else (0, 0), slope=1, color="0.4", linewidth=1)
        with atomic_path(path) as partial:
            figure.savefig(partial, format=path.suffix[1:].lower(), dpi=150)


COMPARISONS = {"classes": Comparison, "one-class": Departures, "multi-label": Tagging, "regression": Errors}


def average_precision(has: np.ndarray, scores: np.ndarray) -> float:
    """The mean precision at the score of each image that has the label. Equal scores share theirs."""
    above = (len(each) - np.searchsorted(np.sort(each), scores[has]) for each in (scores[has], scores))
    return float(np.divide(*above).mean())
