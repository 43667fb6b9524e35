"""The files that an evaluation leaves: tasks.csv, summary.json and report.html."""

import csv
import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from cnaps.evaluation import metrics
from cnaps.evaluation.report import Picture, render_report
from cnaps.evaluation.results import Results, TaskResult, by_dataset
from cnaps.evaluation.summary import summarise, task_figures, without_nan
from cnaps.spreadsheet import as_text, open_csv
from episodes.files import atomic_path

FORMAT_VERSION = 1

_HEADER = (
    "model",
    "dataset",
    "task",
    "way",
    "shots",
    "support",
    "queries",
    "accuracy",
    "nll",
    "brier",
    "ece",
)


def write_outputs(
    out: Path, results: Results, settings: dict[str, Any], picture: Picture | None = None
) -> dict[str, Any]:
    """Write the three files into the folder `out`, and return summary.json's content.

    Args:
        out: The folder, which is created if needed.
        results: Each model's tasks. With several models, the first is the baseline.
        settings: How the evaluation was run. Values that JSON lacks, such as paths, are stored as text.
        picture: Loads an image, given a dataset's name and an image id. Without it, the report lists
            mistakes without pictures.
    """
    plain_settings = json.loads(json.dumps(without_nan(settings), default=str))
    summary = {"format_version": FORMAT_VERSION, "settings": plain_settings, **summarise(results)}

    # No file is replaced until all are written, so that a full disk can't mix two evaluations.
    with ExitStack() as staged:
        with open_csv(staged.enter_context(atomic_path(out / "tasks.csv"))) as file:
            writer = csv.writer(file)
            writer.writerow(_HEADER)
            for model, tasks in results.items():
                for group in by_dataset(tasks).values():
                    writer.writerows(_row(model, task) for task in group)
        text = json.dumps(summary, indent=2, allow_nan=False) + "\n"
        staged.enter_context(atomic_path(out / "summary.json")).write_text(text, encoding="ascii")
        try:
            page = render_report(results, summary, picture)
        except BaseException:  # a long run keeps its figures even so
            staged.close()
            (out / "report.html").unlink(missing_ok=True)
            raise
        report = staged.enter_context(atomic_path(out / "report.html"))
        report.write_text(page, encoding="utf-8", errors="backslashreplace")
    return summary


def _row(model: str, task: TaskResult) -> list[str | int]:
    shots = task.shots.tolist()
    figures = task_figures(task) | {"ece": metrics.ece(task.confidence, task.correct)}
    return [
        as_text(model),
        as_text(task.dataset),
        task.index,
        task.way,
        shots[0] if len(set(shots)) == 1 else " ".join(map(str, shots)),
        sum(shots),
        len(task.labels),
        *(f"{figures[key]:.10g}" for key in ("accuracy", "nll", "brier", "ece")),
    ]
