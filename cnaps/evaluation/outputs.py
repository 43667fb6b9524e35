"""The files that an evaluation leaves."""

import csv
import json
import platform
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from cnaps.evaluation import charts, metrics
from cnaps.evaluation.report import render_report
from cnaps.evaluation.results import Results, TaskResult, by_dataset, by_run, run_name
from cnaps.evaluation.summary import task_figures, without_nan
from cnaps.evaluation.tables import markdown_text, printable, results_table
from cnaps.evaluation.task_list import ImageNames
from cnaps.storage.spreadsheet import as_text, open_csv
from episodes import Dataset
from episodes.files import atomic_path

FORMAT_VERSION = 1
FILES = ("tasks.csv", "summary.json", "report.html")
PAPER_FILES = ("table.tex", "table.md", "charts.pdf")
PROBABILITIES_FILE = "probabilities.jsonl"
TASK_LIST_FILE = "tasks.json"
OPTIONAL_FILES = (*PAPER_FILES, PROBABILITIES_FILE, TASK_LIST_FILE)

_HEADER = "model,dataset,task,way,shots,support,queries,accuracy,nll,brier,ece"
_NOTE = (
    "From cnaps evaluate. Accuracy %, with its 95% interval. Bold: the best, and its ties in a paired t-test."
)
_LIBRARIES = "cnaps torch torchvision timm transformers numpy pillow scikit-learn learn2learn"


def optional_files(paper: bool, probabilities: bool, save_tasks: bool) -> list[str]:
    return [*PAPER_FILES] * paper + [PROBABILITIES_FILE] * probabilities + [TASK_LIST_FILE] * save_tasks


def write_outputs(
    out: Path,
    results: Results,
    figures: dict[str, Any],
    datasets: Mapping[str, Dataset],
    files: Sequence[str],
) -> dict[str, Any]:
    """Write the files into the folder `out`, and return summary.json's content.

    Args:
        figures: The summary so far, with "settings" first. Values that JSON lacks are stored as text.
        datasets: By the names in the results. Without them, images have neither pictures nor names.
    """
    summary = {"format_version": FORMAT_VERSION, **figures, "files": list(files), "versions": _versions()}
    summary = json.loads(json.dumps(without_nan(summary), default=str))
    with atomic_path(out / "tasks.csv") as partial, open_csv(partial) as table:
        csv.writer(table).writerows([_HEADER.split(","), *(_row(*entry) for entry in _each_task(results))])

    naming = cache(ImageNames)
    names = {name: naming(dataset) for name, dataset in datasets.items()}
    notes = summary["notes"]
    texts = {
        "summary.json": lambda: [json.dumps(summary, indent=2, allow_nan=False), "\n"],
        "report.html": lambda: [render_report(results, summary, names)],
        "table.tex": lambda: [
            f"% {_NOTE} Needs booktabs.\n",
            *(f"% {printable(note)}\n" for note in notes),
            results_table(summary, "latex"),
        ],
        "table.md": lambda: [
            f"<!-- {_NOTE} -->\n\n",
            results_table(summary, "markdown"),
            *(f"\n{markdown_text(note)}\n" for note in notes),
        ],
        PROBABILITIES_FILE: lambda: _probabilities(results, names),
    }
    for name in filter(texts.__contains__, files):
        with (
            atomic_path(out / name) as path,
            path.open("w", encoding="utf-8", errors="backslashreplace") as file,
        ):
            file.writelines(texts[name]())
    if "charts.pdf" in files:
        with atomic_path(out / "charts.pdf") as partial:
            partial.write_bytes(charts.pdf(results))
    return summary


@cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "platform": platform.platform()}
    for library in _LIBRARIES.split():
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions


def _each_task(results: Results) -> Iterator[tuple[str, TaskResult]]:
    for model, tasks in results.items():
        runs = by_run(tasks)
        for run in runs:
            for group in by_dataset(run).values():
                yield from ((run_name(model, task.run, len(runs)), task) for task in group)


def _probabilities(results: Results, names: Mapping[str, ImageNames]) -> Iterator[str]:
    for model, task in _each_task(results):
        ids = task.query_ids.tolist()
        line = {
            "format_version": FORMAT_VERSION,
            "model": model,
            "dataset": task.dataset,
            "task": task.index,
            "classes": task.classes,
            "query": [names[task.dataset][image] for image in ids] if task.dataset in names else ids,
            "query_labels": task.labels.tolist(),
            "probabilities": np.exp(task.log_probs.astype(np.float64)).tolist(),
        }
        yield json.dumps(line) + "\n"


def _row(model: str, task: TaskResult) -> list[str | int]:
    shots = task.shots.tolist()
    figures = task_figures(task) | {"ece": metrics.ece(task.confidence, task.correct)}
    listed = shots[0] if len(set(shots)) == 1 else " ".join(map(str, shots))
    sizes = [task.index, task.way, listed, sum(shots), len(task.labels)]
    values = (f"{figures[key]:.10g}" for key in ("accuracy", "nll", "brier", "ece"))
    return [as_text(model), as_text(task.dataset), *sizes, *values]
