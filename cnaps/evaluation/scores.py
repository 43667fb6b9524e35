"""One model's figures on one dataset, kept task by task so that two models can be paired."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from cnaps.evaluation import metrics
from cnaps.evaluation.results import TaskResult, by_run, pooled

_RESAMPLES = 500
_PAIRS = 10


def task_figures(task: TaskResult) -> dict[str, float]:
    """The figures of one task that can be averaged over tasks. Those not measured are absent."""
    figures = {
        "accuracy": float(task.correct.mean()),
        "nll": metrics.nll(task.log_probs, task.labels),
        "brier": metrics.brier(task.log_probs, task.labels),
    }
    if task.sets is not None:
        figures["set_coverage"] = float(task.sets[np.arange(len(task.labels)), task.labels].mean())
        figures["set_size"] = float(task.sets.sum(axis=1).mean())
    if task.novelty is not None and task.outsider_novelty is not None and len(task.outsider_novelty):
        figures["novelty_auroc"] = metrics.auroc(task.novelty, task.outsider_novelty)
    if task.declined is not None:
        figures["declined"] = float(task.declined)
    if task.seconds:
        figures["seconds"] = task.seconds
    return figures


class Scores:
    """With several seeds, each figure is the mean of the seeds' own. Their predictions are never mixed."""

    def __init__(self, tasks: Sequence[TaskResult]) -> None:
        self.runs = by_run(tasks)
        self.ece = float(np.mean([metrics.ece(*pooled(run)) for run in self.runs]))
        each = [[task_figures(task) for task in run] for run in self.runs]
        self.accuracies = np.array([[figures["accuracy"] for figures in run] for run in each])
        self.figures: dict[str, list[float]] = {}
        for seeds in zip(*each, strict=True):
            for key in (key for key in seeds[0] if all(key in figures for figures in seeds)):
                self.figures.setdefault(key, []).append(sum(figures[key] for figures in seeds) / len(seeds))

    def row(self) -> dict[str, Any]:
        return {
            "tasks": len(self.runs[0]),
            "queries": sum(len(task.labels) for task in self.runs[0]),
            **{key: float(np.mean(values)) for key, values in self.figures.items()},
            "accuracy_interval": metrics.interval(self.figures["accuracy"]),
            "ece": self.ece,
        }

    def by_class(self) -> dict[str, Any]:
        """Each class's accuracy, lowest first, and the most frequent mistakes. Seeds' answers all count."""
        answers = Counter(
            (task.classes[truth], task.classes[predicted])
            for run in self.runs
            for task in run
            for truth, predicted in zip(task.labels, task.log_probs.argmax(axis=1), strict=True)
        )
        asked = Counter(truth for truth, _ in answers.elements())
        accuracy = {name: answers[name, name] / count for name, count in asked.items()}
        wrong = [(*pair, count) for pair, count in answers.most_common() if pair[0] != pair[1]][:_PAIRS]
        return {
            "classes": {
                name: {"accuracy": accuracy[name], "answers": asked[name]}
                for name in sorted(asked, key=accuracy.__getitem__)
            },
            "confused": [dict(zip(("truth", "predicted", "count"), each, strict=True)) for each in wrong],
        }

    def minus(self, other: "Scores") -> dict[str, float]:
        row = {}
        for key in ("accuracy", "nll", "brier"):
            gaps = [ours - theirs for ours, theirs in zip(self.figures[key], other.figures[key], strict=True)]
            row[key] = sum(gaps) / len(gaps)
            row[f"{key}_interval"] = metrics.interval(gaps)
        spread = (self.resampled_ece - other.resampled_ece).std(ddof=1)
        row["ece"] = self.ece - other.ece
        row["ece_interval"] = metrics.t_95(len(self.runs[0])) * float(spread)
        return row

    @cached_property
    def resampled_ece(self) -> np.ndarray:
        """Pooled ECE isn't a mean over tasks, so its standard error comes from this bootstrap [resamples].

        Every model gets the same draws, which pairs them.
        """
        binned = [[metrics.reliability(task.confidence, task.correct) for task in run] for run in self.runs]
        gaps = np.array([[b.counts * (b.confidence - b.accuracy) for b in run] for run in binned])
        queries = np.array([len(task.labels) for task in self.runs[0]])
        rng, chances = np.random.default_rng(0), np.full(len(queries), 1 / len(queries))
        draws = (rng.multinomial(len(queries), chances) for _ in range(_RESAMPLES))
        return np.array([np.abs(drawn @ gaps).sum(axis=1).mean() / (drawn @ queries) for drawn in draws])
