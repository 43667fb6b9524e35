"""Task results reduced to a few figures for each model and dataset."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
from scipy import stats

from cnaps.evaluation import metrics
from cnaps.evaluation.results import Results, TaskResult, by_dataset, by_run

_SIGNIFICANCE = 0.05
_RESAMPLES = 500
_CONFUSED_PAIRS = 10


def summarise(results: Results) -> dict[str, Any]:
    """Reduce each model's tasks to figures that JSON can hold.

    The result is `{"baseline": name or None, "models": {name: {"datasets": {name: row}, "mean": row}}}`.
    A dataset's ECE is computed on the pooled queries of its tasks, and every other figure is a mean over
    tasks. `"mean"` weighs datasets equally. A key that ends in `_interval` is half the width of a 95%
    interval. A figure that wasn't measured is absent, and one that isn't finite is None. A dataset's row
    also has each class's accuracy in `"classes"`, and the most frequent mistakes in `"confused"`.

    With several models the first is the baseline, and each row of the others has a `"difference"`: that
    model minus the baseline, paired task by task. Every row then has a `"rank"` by accuracy, and `"best"`,
    which is true for the most accurate model and for those that a paired test can't tell from it.

    A model with several seeds has `"seeds"`, their number, and `"accuracy_by_seed"` in each row.
    """
    if not all(results.values()):
        raise ValueError("there is nothing to evaluate: it takes at least one task")
    scored = {
        name: {d: _Scores(each) for d, each in by_dataset(own).items()} for name, own in results.items()
    }
    baseline = next(iter(results))
    models = {
        name: _entry(own, None if name == baseline else scored[baseline]) for name, own in scored.items()
    }
    if len(models) > 1:
        _add_ranks(list(models.values()), list(scored.values()))
    return without_nan({"baseline": baseline if len(models) > 1 else None, "models": models})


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


class _Scores:
    """One method on one dataset. With several seeds, each figure is the mean of the seeds' own."""

    def __init__(self, tasks: Sequence[TaskResult]) -> None:
        self._tasks, runs = tasks, by_run(tasks)
        self._figures = [[task_figures(task) for task in run] for run in runs]
        self._queries = np.array([len(task.labels) for task in runs[0]])
        binned = [[metrics.reliability(task.confidence, task.correct) for task in run] for run in runs]
        self._gaps = np.array([[b.counts * (b.confidence - b.accuracy) for b in run] for run in binned])

    def __getitem__(self, key: str) -> np.ndarray:
        """A figure that every task has, [seeds, tasks]."""
        return np.array([[figures[key] for figures in run] for run in self._figures])

    def ece(self, tasks: np.ndarray | slice = slice(None)) -> float:
        """Of the pooled queries of these tasks."""
        return np.abs(self._gaps[:, tasks].sum(axis=1)).sum(axis=1).mean() / self._queries[tasks].sum()

    def row(self) -> dict[str, Any]:
        measured = defaultdict(list)
        for key, value in (item for run in self._figures for figures in run for item in figures.items()):
            measured[key].append(value)
        return {
            "tasks": len(self._queries),
            "queries": self._queries.sum(),
            **{key: fmean(values) for key, values in measured.items()},
            "accuracy_interval": metrics.interval(self["accuracy"].mean(axis=0)),
            "ece": self.ece(),
        }

    def by_class(self) -> dict[str, Any]:
        """Each class's accuracy, lowest first, and the most frequent mistakes. Seeds' answers all count."""
        answers = Counter(
            (task.classes[truth], task.classes[predicted])
            for task in self._tasks
            for truth, predicted in zip(task.labels, task.log_probs.argmax(axis=1), strict=True)
        )
        asked = Counter(truth for truth, _ in answers.elements())
        accuracy = {name: answers[name, name] / count for name, count in asked.items()}
        wrong = [(*pair, count) for pair, count in answers.most_common() if pair[0] != pair[1]]
        return {
            "classes": {
                name: {"accuracy": accuracy[name], "answers": asked[name]}
                for name in sorted(asked, key=accuracy.__getitem__)
            },
            "confused": [{"truth": a, "predicted": b, "count": n} for a, b, n in wrong[:_CONFUSED_PAIRS]],
        }

    @np.errstate(invalid="ignore")  # both may have an infinite NLL
    def minus(self, other: "_Scores") -> dict[str, float]:
        row: dict[str, Any] = {}
        count = len(self._queries)
        for key in ("accuracy", "nll", "brier"):
            gaps = self[key].mean(axis=0) - other[key].mean(axis=0)
            row |= {key: gaps.mean(), f"{key}_interval": metrics.interval(gaps)}
        # Pooled ECE isn't a mean over tasks, so its standard error comes from a paired bootstrap.
        draws = np.random.default_rng(0).integers(count, size=(_RESAMPLES, count))
        error = np.std([self.ece(tasks) - other.ece(tasks) for tasks in draws], ddof=1)
        return row | {"ece": self.ece() - other.ece(), "ece_interval": metrics.t_95(count) * error}


def _entry(datasets: dict[str, _Scores], baseline: dict[str, _Scores] | None) -> dict[str, Any]:
    rows = {name: scores.row() for name, scores in datasets.items()}
    entry: dict[str, Any] = {"datasets": rows, "mean": _mean(list(rows.values()))}
    by_seed = metrics.by_seed([scores["accuracy"] for scores in datasets.values()])
    for name, scores in datasets.items():
        rows[name] |= scores.by_class()
        if baseline:
            rows[name]["difference"] = scores.minus(baseline[name])
        if len(by_seed) > 1:
            rows[name]["accuracy_by_seed"] = scores["accuracy"].mean(axis=1)
    if baseline:
        entry["mean"]["difference"] = _mean([row["difference"] for row in rows.values()])
    if len(by_seed) > 1:
        entry["seeds"], entry["mean"]["accuracy_by_seed"] = len(by_seed), by_seed
    return entry


def _add_ranks(entries: list[dict[str, Any]], scored: list[dict[str, _Scores]]) -> None:
    def mark_best(rows: list[dict[str, Any]], datasets: list[str]) -> None:
        accuracies = [[own[name]["accuracy"] for name in datasets] for own in scored]
        best = max(accuracies, key=lambda each: metrics.by_seed(each).mean())
        for row, each in zip(rows, accuracies, strict=True):
            row["best"] = metrics.p_value(best, each) >= _SIGNIFICANCE

    for name in scored[0]:
        rows = [entry["datasets"][name] for entry in entries]
        # Rounded, since equal numbers of right answers can add up differently in the last digit.
        for row, rank in zip(rows, stats.rankdata([-round(r["accuracy"], 12) for r in rows]), strict=True):
            row["rank"] = rank
        mark_best(rows, [name])
    for entry in entries:
        entry["mean"]["rank"] = fmean(row["rank"] for row in entry["datasets"].values())
    mark_best([entry["mean"] for entry in entries], list(scored[0]))


def without_nan(value: Any) -> Any:
    """A copy of nested dicts and lists with None for NaN and infinities, which JSON doesn't have."""
    if isinstance(value, dict):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_nan(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return without_nan(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _mean(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Combine datasets with equal weight, in the figures that all of them have."""
    mean: dict[str, Any] = {}
    for key in (key for key in rows[0] if all(key in row for row in rows)):
        values = [row[key] for row in rows]
        if key in ("tasks", "queries"):
            mean[key] = sum(values)
        elif key.endswith("_interval"):
            # The datasets are fixed and their tasks are drawn independently, so the variances add.
            # Each keeps its own t, which errs on the wide side.
            mean[key] = math.hypot(*values) / len(rows)
        else:
            mean[key] = sum(values) / len(rows)
    return mean
