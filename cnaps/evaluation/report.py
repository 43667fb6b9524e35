"""report.html: one page that needs no network, no script and no other file."""

import base64
import functools
import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np
import yaml

from cnaps.evaluation import charts, metrics
from cnaps.evaluation.results import Results, TaskResult, pooled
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
    shown, models = charts.charted(results), summary["models"]
    datasets, tasks = shown[charts.reliability], next(iter(results.values()))
    rows = [row for model in models.values() for row in model["datasets"].values()]
    settings = summary["settings"] | ({"fitted": summary["fitted"]} if summary["fitted"] else {})
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cnaps.evaluation"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html.jinja").render(
        summary,
        datasets=list(datasets),
        rows={name: [model["datasets"][name] for model in models.values()] for name in datasets},
        colours=dict(zip(models, charts.colours(len(models)), strict=True)),
        columns=columns(rows),
        paired_columns=columns([row["difference"] for row in rows if "difference" in row]),
        reach=_reach(rows),
        way=_span({task.way for task in tasks}),
        shot=_span({n for task in tasks for n in task.shots.tolist()}),
        varied_way=list(shown[charts.by_way]),
        varied_shot=list(shown[charts.by_shot]),
        bins=metrics.BINS,
        binned={name: [metrics.reliability(*pooled(t)) for t in own] for name, own in datasets.items()},
        mistakes={m: {d: _mistakes(own[n]) for d, own in datasets.items()} for n, m in enumerate(models)},
        settings=yaml.safe_dump(settings, sort_keys=False, allow_unicode=True),
        marks=marks,
        charts=charts,
        draw=lambda chart, name: _data_url("image/svg+xml", charts.svg(chart, shown[chart][name])),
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
