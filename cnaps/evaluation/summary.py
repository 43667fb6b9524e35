"""Task results reduced to a few figures for each model and dataset."""

import math
from typing import Any

import numpy as np

from cnaps.evaluation import ranking
from cnaps.evaluation.results import Results, by_dataset
from cnaps.evaluation.scores import Scores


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
    baseline = next(iter(results))
    grouped = {model: by_dataset(tasks) for model, tasks in results.items()}
    scored = {
        model: {name: Scores(groups[name]) for name in grouped[baseline]} for model, groups in grouped.items()
    }
    models = {
        model: _entry(datasets, None if model == baseline else scored[baseline])
        for model, datasets in scored.items()
    }
    if len(models) > 1:
        _add_standings(list(models.values()), list(scored.values()))
    return without_nan({"baseline": baseline if len(results) > 1 else None, "models": models})


def _entry(datasets: dict[str, Scores], baseline: dict[str, Scores] | None) -> dict[str, Any]:
    rows = {name: scores.row() for name, scores in datasets.items()}
    mean = _mean(list(rows.values()))
    rows = {name: row | datasets[name].by_class() for name, row in rows.items()}
    if baseline is not None:
        for name, row in rows.items():
            row["difference"] = datasets[name].minus(baseline[name])
        mean["difference"] = _mean([row["difference"] for row in rows.values()])
    by_seed = np.array([scores.accuracies.mean(axis=1) for scores in datasets.values()])
    if by_seed.shape[1] == 1:
        return {"datasets": rows, "mean": mean}
    for row, accuracies in zip([*rows.values(), mean], [*by_seed, by_seed.mean(axis=0)], strict=True):
        row["accuracy_by_seed"] = accuracies
    return {"seeds": by_seed.shape[1], "datasets": rows, "mean": mean}


def _add_standings(entries: list[dict[str, Any]], scored: list[dict[str, Scores]]) -> None:
    for name in scored[0]:
        rows = [entry["datasets"][name] for entry in entries]
        places = ranking.ranks([row["accuracy"] for row in rows])
        tied = ranking.tied_with_best([[datasets[name].accuracies] for datasets in scored])
        for row, place, best in zip(rows, places, tied, strict=True):
            row |= {"rank": place, "best": best}
    tied = ranking.tied_with_best([[each.accuracies for each in datasets.values()] for datasets in scored])
    for entry, best in zip(entries, tied, strict=True):
        entry["mean"] |= {"rank": np.mean([row["rank"] for row in entry["datasets"].values()]), "best": best}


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
    for key in rows[0]:
        if not all(key in row for row in rows):
            continue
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
