"""The report's charts, each for one dataset and all models.

In the report, titles and legends are HTML, so the browser's fonts cover every script and
matplotlib has no chance to read a `$` as mathematics. Only the PDF has them drawn in.
"""

import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from cnaps.evaluation import metrics
from cnaps.evaluation.results import Results, TaskResult, by_curve, by_dataset, pooled
from cnaps.evaluation.tables import printable

Models = Sequence[Sequence[TaskResult]]
"""One dataset's tasks for each model, in the order of the legend."""

Chart = Callable[[Models], Figure]

# Okabe and Ito's colours, which stay apart under colour blindness, after a grey for the baseline.
_COLOURS = ["#6b7280", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#111111"]
# And some of Tol's, for long lists of baselines.
_COLOURS += ["#882255", "#999933", "#332288", "#44aa99", "#ee3377", "#663300"]
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "cnaps",
    "pdf.fonttype": 42,  # conferences refuse Type 3 fonts, which are the default
    "font.size": 9,
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#c4c9d1",
    "axes.labelcolor": "#4b5563",
    "axes.labelpad": 2,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceef1",
    "xtick.color": "#4b5563",
    "ytick.color": "#4b5563",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "lines.linewidth": 1.4,
    "lines.markersize": 3,
}
_PERCENT = (0, 25, 50, 75, 100)


def colours(models: int) -> list[str]:
    """A colour for each model. The first is grey only if others are compared with it."""
    return [_COLOURS[1]] if models == 1 else [_COLOURS[i % len(_COLOURS)] for i in range(models)]


# The style holds whatever the user's own matplotlib settings are, and leaves those as they were.
@matplotlib.style.context(_STYLE, after_reset=True)
def svg(chart: Chart, models: Models) -> bytes:
    buffer = io.BytesIO()
    chart(models).savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()


@matplotlib.style.context(_STYLE, after_reset=True)
def pdf(results: Results) -> bytes:
    """Every chart on a page of its own, with a title and a legend."""
    buffer = io.BytesIO()
    each_page = ((chart, *item) for chart, own in charted(results).items() for item in own.items())
    with PdfPages(buffer, metadata={"Creator": "cnaps evaluate", "CreationDate": None}) as pages:
        handles = [Line2D([], [], color=colour) for colour in colours(len(results))]
        labels = [_drawable(model) for model in results]
        for chart, dataset, models in each_page:
            figure = chart(models)
            figure.text(0.575, 1, _drawable(dataset), ha="center", va="bottom", parse_math=False)
            # The names go in afterwards, since a legend drops those that start with an underscore.
            legend = figure.legend(
                handles, ["-"] * len(labels), loc="upper center", bbox_to_anchor=(0.5, 0), frameon=False
            )
            for text, label in zip(legend.get_texts(), labels, strict=True):
                text.set(text=label, parse_math=False)
            pages.savefig(figure, bbox_inches="tight", pad_inches=0.03)
    return buffer.getvalue()


def charted(results: Results) -> dict[Chart, dict[str, Models]]:
    """For each chart, the datasets that it suits. Shot and way are charted only where they vary."""

    def grouped(group: Callable) -> dict[str, Models]:
        groups = list(map(group, results.values()))
        return {name: [each[name] for each in groups] for name in groups[0]}

    every = grouped(by_dataset)
    ways = {name: models for name, models in every.items() if len({task.way for task in models[0]}) > 1}
    return {reliability: every, spread: every, risk_coverage: every, by_way: ways, by_shot: grouped(by_curve)}


def _drawable(name: str) -> str:
    """Escapes in place of the characters that the font lacks, which would all be the same empty box."""
    font = get_font(findfont(FontProperties()))
    return "".join(c if font.get_char_index(ord(c)) else ascii(c)[1:-1] for c in printable(name))


def reliability(models: Models) -> Figure:
    """Accuracy against confidence, above the number of queries in each bin."""
    figure = Figure(figsize=(2.4, 2.9))
    curve = figure.add_axes((0.2, 0.37, 0.75, 0.6), xlim=(-2, 102), ylim=(-2, 102), ylabel="Accuracy %")
    curve.set(xticks=_PERCENT, yticks=_PERCENT, xticklabels=[])
    curve.plot((0, 100), (0, 100), color="#9ca3af", linewidth=0.8, linestyle="--")
    bars = figure.add_axes((0.2, 0.13, 0.75, 0.19), xlim=(-2, 102), xticks=_PERCENT, xlabel="Confidence %")
    bars.set_ylabel("Queries")
    edges = np.linspace(0, 100, metrics.BINS + 1)
    for tasks, colour in _coloured(models):
        binned = metrics.reliability(*pooled(tasks))
        used = binned.counts > 0
        x, y = 100 * binned.confidence[used], 100 * binned.accuracy[used]
        share = binned.counts[used] / binned.counts.sum()
        # A bin with a handful of queries is noise, and a line through it would dominate the picture.
        solid = share >= 0.005
        curve.plot(x[solid], y[solid], color=colour)
        curve.scatter(x, y, s=3 + 70 * share, color=colour, linewidths=0, zorder=3, clip_on=False)
        bars.stairs(binned.counts, edges, color=colour, fill=True, alpha=0.12)
        bars.stairs(binned.counts, edges, color=colour, linewidth=1.1)
    bars.yaxis.set_major_locator(MaxNLocator(2, integer=True))
    bars.yaxis.set_major_formatter(lambda count, _: f"{count / 1000:g}k" if count >= 1000 else f"{count:g}")
    figure.align_ylabels()
    return figure


def spread(models: Models) -> Figure:
    """A box plot of the tasks' accuracies, with a row for each model."""
    figure, axes = _figure(0.55 + 0.24 * len(models), left=0.05)
    axes.set(xlim=(-2, 102), xticks=_PERCENT, xlabel="Task accuracy %")
    axes.set(ylim=(len(models) - 0.4, -0.6), yticks=[])
    axes.spines["left"].set_visible(False)
    for row, (tasks, colour) in enumerate(_coloured(models)):
        accuracy = np.array([100 * task.correct.mean() for task in tasks])
        low, first, median, third, high = np.percentile(accuracy, (5, 25, 50, 75, 95))
        rest = np.unique(accuracy[(accuracy < low) | (accuracy > high)].round(1))
        axes.plot((low, high), (row, row), color=colour)
        axes.plot((first, third), (row, row), color=colour, linewidth=9, solid_capstyle="butt")
        axes.plot(rest, np.full(len(rest), row), ".", color=colour, alpha=0.5, markeredgewidth=0, ms=5)
        axes.plot(median, row, "o", color="white", markeredgecolor=colour, markersize=5.5)
    return figure


def risk_coverage(models: Models) -> Figure:
    """The error rate among the answered queries, as less and less confident ones are answered."""
    figure, axes = _figure(2.0)
    coverage = np.linspace(0.02, 1, 50)
    for tasks, colour in _coloured(models):
        risk = metrics.risk_at(coverage, *pooled(tasks))
        axes.plot(100 * coverage, 100 * risk, color=colour, clip_on=False)
    axes.set(xlim=(0, 100), xticks=_PERCENT, xlabel="Answered %", ylabel="Error %")
    axes.set_ylim(0, max(axes.get_ylim()[1], 1))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    return figure


def by_shot(models: Models) -> Figure:
    """The accuracy of queries against the number of support images of their true class."""
    figure, axes = _figure(2.0)
    axes.set_xscale("log", base=2)
    axes.set_xlabel("Shots of the true class")
    for tasks, colour in _coloured(models):
        shots = np.concatenate([task.shots[task.labels] for task in tasks]).clip(min=1)
        groups = shots if len(np.unique(shots)) <= 10 else np.ceil(np.log2(shots))
        _plot_means(axes, groups, shots, pooled(tasks)[1], colour)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    return figure


def by_way(models: Models) -> Figure:
    """The accuracy of tasks against their number of classes."""
    figure, axes = _figure(2.0)
    for tasks, colour in _coloured(models):
        ways = np.array([task.way for task in tasks])
        groups = (ways - ways.min()) // (1 + np.ptp(ways) // 10)
        _plot_means(axes, groups, ways, np.array([task.correct.mean() for task in tasks]), colour)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axes.set_xlabel("Way")
    return figure


def _plot_means(axes: Axes, groups: np.ndarray, x: np.ndarray, accuracy: np.ndarray, colour: str) -> None:
    _, which, counts = np.unique(groups, return_inverse=True, return_counts=True)
    means = np.bincount(which, x) / counts, 100 * np.bincount(which, accuracy) / counts
    axes.plot(*means, "o-", color=colour, clip_on=False)
    axes.set(ylabel="Accuracy %", ylim=(0, 100), yticks=_PERCENT)


def _coloured(models: Models) -> Iterator[tuple[Sequence[TaskResult], str]]:
    return zip(models, colours(len(models)), strict=True)


def _figure(height: float, left: float = 0.2) -> tuple[Figure, Axes]:
    # Fixed margins line the charts up, and cost far less than a layout engine.
    figure = Figure(figsize=(2.4, height))
    return figure, figure.add_axes((left, 0.38 / height, 0.95 - left, 1 - 0.47 / height))
