"""Task results reduced to a few figures for each model and dataset, and the table that shows them."""

import math
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cnaps.evaluation import metrics
from cnaps.evaluation.results import Results, TaskResult, by_dataset, pooled

_RESAMPLES = 500


class Column(NamedTuple):
    """How one figure is shown, in the terminal and in the report."""

    key: str
    title: str
    scale: int
    digits: int

    def value(self, row: dict[str, Any], signed: bool = False) -> str:
        if row.get(self.key) is None:
            return "n/a"
        return f"{row[self.key] * self.scale:{'+' if signed else ''}z.{self.digits}f}"

    def interval(self, row: dict[str, Any]) -> str:
        half = row.get(f"{self.key}_interval")
        return "" if half is None else f"± {half * self.scale:.{self.digits}f}"


_COLUMNS = (
    Column("accuracy", "Accuracy %", 100, 1),
    Column("ece", "ECE %", 100, 1),
    Column("nll", "NLL", 1, 3),
    Column("brier", "Brier", 1, 3),
    Column("set_coverage", "Coverage %", 100, 1),
    Column("set_size", "Set size", 1, 2),
    Column("novelty_auroc", "AUROC", 1, 3),
    Column("seconds", "s/task", 1, 3),
)


def columns(rows: Sequence[dict[str, Any]]) -> list[Column]:
    """The columns that at least one of the rows has a figure for."""
    return [column for column in _COLUMNS if any(column.key in row for row in rows)]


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
    if task.seconds:
        figures["seconds"] = task.seconds
    return figures


def summarise(results: Results) -> dict[str, Any]:
    """Reduce each model's tasks to figures that JSON can hold.

    The result is `{"baseline": name or None, "models": {name: {"datasets": {name: row}, "mean": row}}}`.
    A dataset's ECE is computed on the pooled queries of its tasks, and every other figure is a mean over
    tasks. `"mean"` weighs datasets equally. A key that ends in `_interval` is half the width of a 95%
    interval. A figure that wasn't measured is absent, and one that isn't finite is None.

    With several models the first is the baseline, and each row of the others has a `"difference"`: that
    model minus the baseline, paired task by task.

    Raises:
        ValueError: If there are no tasks, or the models weren't given the same ones.
    """
    if not results or not all(results.values()):
        raise ValueError("There is nothing to summarise: every model needs at least one task.")
    baseline = next(iter(results))
    for model, tasks in results.items():
        if model != baseline and _identities(tasks) != _identities(results[baseline]):
            raise ValueError(f"{model!r} and {baseline!r} saw different tasks, so they can't be compared.")

    scored = {
        model: {name: _Scores(group) for name, group in by_dataset(tasks).items()}
        for model, tasks in results.items()
    }
    models = {}
    for model, datasets in scored.items():
        rows = {name: datasets[name].row() for name in scored[baseline]}
        mean = _mean(list(rows.values()))
        if model != baseline:
            for name, row in rows.items():
                row["difference"] = datasets[name].minus(scored[baseline][name])
            mean["difference"] = _mean([row["difference"] for row in rows.values()])
        models[model] = {"datasets": rows, "mean": mean}
    return without_nan({"baseline": baseline if len(results) > 1 else None, "models": models})


def without_nan(value: Any) -> Any:
    """A copy of nested dicts and lists with None for NaN and infinities, which JSON doesn't have."""
    if isinstance(value, dict):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_nan(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return without_nan(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _identities(tasks: Sequence[TaskResult]) -> list[tuple[Any, ...]]:
    return sorted((t.dataset, t.index, t.classes, t.shots.tolist(), t.query_ids.tolist()) for t in tasks)


class _Scores:
    """One model's figures on one dataset, kept task by task so that two models can be paired."""

    def __init__(self, tasks: Sequence[TaskResult]) -> None:
        self.tasks = tasks
        self.ece = metrics.ece(*pooled(tasks))
        self.figures: dict[str, list[float]] = {}
        for task in tasks:
            for key, value in task_figures(task).items():
                self.figures.setdefault(key, []).append(value)

    def row(self) -> dict[str, Any]:
        return {
            "tasks": len(self.tasks),
            "queries": sum(len(task.labels) for task in self.tasks),
            **{key: float(np.mean(values)) for key, values in self.figures.items()},
            "accuracy_interval": metrics.interval(self.figures["accuracy"]),
            "ece": self.ece,
        }

    def minus(self, other: "_Scores") -> dict[str, float]:
        row = {}
        for key in ("accuracy", "nll", "brier"):
            gaps = [ours - theirs for ours, theirs in zip(self.figures[key], other.figures[key], strict=True)]
            row[key] = sum(gaps) / len(gaps)
            row[f"{key}_interval"] = metrics.interval(gaps)
        # Pooled ECE isn't a mean over tasks, so its standard error comes from a bootstrap over them.
        count = len(self.tasks)
        draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), size=_RESAMPLES)
        spread = (self._resampled_ece(draws) - other._resampled_ece(draws)).std(ddof=1)
        row["ece"] = self.ece - other.ece
        row["ece_interval"] = metrics.Z_95 * float(spread) if count > 1 else math.nan
        return row

    def _resampled_ece(self, draws: np.ndarray) -> np.ndarray:
        """Pooled ECE [resamples], given how often each task is drawn [resamples, tasks]."""
        binned = [metrics.reliability(task.confidence, task.correct) for task in self.tasks]
        gaps = np.stack([b.counts * (b.confidence - b.accuracy) for b in binned])
        return np.abs(draws @ gaps).sum(axis=1) / (draws @ [len(task.labels) for task in self.tasks])


def _mean(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Combine datasets with equal weight, in the figures that all of them have."""
    mean: dict[str, Any] = {}
    for key in rows[0]:
        if not all(key in row for row in rows):
            continue
        values = [row[key] for row in rows]
        if key in ("tasks", "queries"):
            mean[key] = sum(values)
        elif key.endswith("_interval"):
            # The datasets are fixed and their tasks are drawn independently, so the variances add.
            mean[key] = math.hypot(*values) / len(rows)
        else:
            mean[key] = sum(values) / len(rows)
    return mean


def format_table(summary: dict[str, Any]) -> str:
    """The summary as text: a table for each model, with a row for each dataset."""
    tables = []
    for model, entry in summary["models"].items():
        rows = list(entry["datasets"].items())
        if len(rows) > 1:
            rows.append(("mean", entry["mean"]))
        shown = columns([row for _, row in rows])
        cells = [["Dataset", "Tasks", *(column.title for column in shown)]]
        for name, row in rows:
            cells.append([_printable(name), str(row["tasks"]), *(_cell(column, row) for column in shown)])
        title = _printable(model)
        if "difference" in entry["mean"]:
            title += f"  (gain: accuracy points over {_printable(summary['baseline'])}, paired by task)"
            cells[0].insert(3, "Gain")
            for line, (_, row) in zip(cells[1:], rows, strict=True):
                line.insert(3, _cell(_COLUMNS[0], row["difference"], signed=True))
        tables.append("\n".join([title, *_align(cells)]))
    return "\n\n".join(tables)


def _cell(column: Column, row: dict[str, Any], signed: bool = False) -> str:
    return f"{column.value(row, signed)} {column.interval(row)}".rstrip()


def _printable(name: str) -> str:
    """Escape control characters and the undecodable bytes of file names, which would break the table."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") else c for c in name)


def _width(text: str) -> int:
    """Terminal cells that the text takes: two for a wide character, none for a combining one."""
    spacing = (c for c in text if unicodedata.category(c) not in ("Mn", "Me", "Cf"))
    return sum(2 if unicodedata.east_asian_width(c) in ("W", "F") else 1 for c in spacing)


def _align(cells: list[list[str]]) -> list[str]:
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        pads = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        figures = (pad + cell for pad, cell in zip(pads[1:], row[1:], strict=True))
        lines.append("  ".join([row[0] + pads[0], *figures]))
    lines.insert(1, "  ".join("-" * width for width in widths))
    return lines
