"""report.html: one page that needs no network, no script and no other file."""

import base64
import functools
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np

from cnaps.evaluation import charts, metrics
from cnaps.evaluation.results import Results, TaskResult, by_curve, by_dataset, pooled
from cnaps.evaluation.tables import columns, marks
from cnaps.evaluation.task_list import ImageNames
from episodes.errors import log

_MISTAKES = 6
_THUMBNAIL = 128


class Mistake(NamedTuple):
    """A wrong answer. The margin is the log-odds of the predicted class against the true one."""

    confidence: float
    margin: float
    task: int
    image: Any
    predicted: str
    truth: str


def render_report(results: Results, summary: dict[str, Any], images: Mapping[str, ImageNames]) -> str:
    """The page for these results and their summary. Datasets in `images` get pictures and file names."""
    grouped = {model: by_dataset(tasks) for model, tasks in results.items()}
    datasets = {name: [tasks[name] for tasks in grouped.values()] for name in next(iter(grouped.values()))}
    models = summary["models"]
    rows = [row for model in models.values() for row in model["datasets"].values()]
    ways = {name: {task.way for task in tasks[0]} for name, tasks in datasets.items()}
    fitted = {"fitted": summary["fitted"]} if summary["fitted"] else {}
    curves = [by_curve(tasks) for tasks in results.values()]

    def draw(chart: charts.Chart, dataset: str) -> str:
        shown = [each[dataset] for each in curves] if chart is charts.by_shot else datasets[dataset]
        return _data_url("image/svg+xml", charts.svg(chart, shown))

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cnaps.evaluation"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html.jinja").render(
        models=models,
        baseline=summary["baseline"],
        datasets=list(datasets),
        rows={name: [model["datasets"][name] for model in models.values()] for name in datasets},
        colours=dict(zip(models, charts.colours(len(models)), strict=True)),
        columns=columns(rows),
        paired_columns=columns([row["difference"] for row in rows if "difference" in row]),
        reach=_reach(rows),
        way=_span(set().union(*ways.values())),
        shot=_span({n for task in next(iter(results.values())) for n in task.shots.tolist()}),
        varied_way=[name for name, values in ways.items() if len(values) > 1],
        varied_shot=list(curves[0]),
        bins=metrics.BINS,
        binned={name: [metrics.reliability(*pooled(t)) for t in tasks] for name, tasks in datasets.items()},
        mistakes={m: {name: _mistakes(groups[name]) for name in datasets} for m, groups in grouped.items()},
        settings=list(_flatten(summary["settings"] | fitted)),
        published=summary["published"],
        notes=summary["notes"],
        marks=marks,
        charts=charts,
        draw=draw,
        images=images,
        # Models often fail on the same images, so each is loaded once.
        thumbnail=functools.cache(functools.partial(_thumbnail, images)),
    )


def _mistakes(tasks: Sequence[TaskResult]) -> list[Mistake]:
    """The most confident wrong answers, with no image twice although tasks share their images."""
    wrong: list[tuple] = []
    for task in tasks:
        # Confidence often rounds to exactly 1, and the margin then decides.
        margin, names = task.log_probs.max(axis=1) - task.true_log_probs, np.array(task.classes, object)
        where = np.full(len(margin), task.index), task.query_ids
        fields = task.confidence, margin, *where, names[task.log_probs.argmax(axis=1)], names[task.labels]
        wrong += zip(*(each[~task.correct].tolist() for each in fields), strict=True)
    worst = {mistake.image: mistake for mistake in map(Mistake._make, sorted(wrong))}
    return sorted(worst.values(), reverse=True)[:_MISTAKES]


def _thumbnail(images: Mapping[str, ImageNames], dataset: str, image_id: Any) -> str | None:
    if dataset not in images:
        return None
    try:
        image = images[dataset].dataset[image_id][0].convert("RGB")
    except (OSError, ValueError) as error:
        log.warning("The report leaves out image %s of %r: %s", image_id, dataset, error)
        return None
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85)
    return _data_url("image/jpeg", buffer.getvalue())


def _data_url(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def _reach(rows: list[dict[str, Any]]) -> tuple[float, float]:
    """The ends of an axis that holds zero and every accuracy difference with its interval."""
    ends = [0.0]
    for difference in (row["difference"] for row in rows if "difference" in row):
        half = difference["accuracy_interval"] or 0
        ends += [difference["accuracy"] - half, difference["accuracy"] + half]
    margin = 0.05 * (max(ends) - min(ends)) or 0.01
    return min(ends) - margin, max(ends) + margin


def _span(values: set[int]) -> str:
    return str(min(values)) if len(values) == 1 else f"{min(values)}–{max(values)}"


def _flatten(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, dict) and value:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
