"""The benchmark's datasets, and Markdown tables, for the scripts in this folder."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from episodes import Episodes, open_dataset

SEEN = ("omniglot", "quickdraw", "vgg_flower", "caltech101", "plankton", "cifar100")
UNSEEN = ("traffic_sign", "mnist", "dtd", "cu_birds")
GROUPS = {name: (name,) for name in SEEN + UNSEEN} | {"**seen**": SEEN, "**unseen**": UNSEEN}


def five_shot_tests(data: Path, tasks: int) -> list[Episodes]:
    """10-way 5-shot tasks from each dataset's test classes, the seen datasets first."""
    return [Episodes(open_dataset(data / name, "test"), 10, 5, 5, length=tasks) for name in SEEN + UNSEEN]


def mean_of(rows: dict[str, Any], datasets: Sequence[str], key: str) -> float:
    """The plain mean of a figure over datasets, from one model's rows of a summary."""
    return fmean(rows[name][key] for name in datasets)


def gain(rows: dict[str, Any], datasets: Sequence[str]) -> str:
    """Accuracy points over the summary's baseline, with the 95% interval of the paired difference."""
    gaps = [rows[name]["difference"] for name in datasets]
    interval = np.linalg.norm([gap["accuracy_interval"] for gap in gaps]) / len(gaps)
    return f"{100 * fmean(gap['accuracy'] for gap in gaps):+z.1f} ± {100 * interval:.1f}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
    print()
