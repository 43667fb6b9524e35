"""Compare the Monte Carlo methods and the calibrations of the shipped resnet18, on validation classes.

    python scripts/measure/sampling.py DATA

It prints the table of docs/uncertainty.md.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from shared import SEEN, print_table
from tqdm import trange

from cnaps import CNAPs, Ensemble
from cnaps.evaluation.results import TaskResult
from cnaps.evaluation.summary import summarise
from cnaps.evaluation.task import PlannedTask
from cnaps.uncertainty import DropBlock, DropConnect, Dropout, Standout, StochasticDepth
from cnaps.uncertainty.calibration import Calibration
from episodes import Episodes, open_dataset

SAMPLED: dict[str, dict[str, Any]] = {
    "dropout, `partial`": {"noise": Dropout()},
    "dropout, `last`": {"noise": Dropout(placement="last")},
    "dropout, `all`, rate 0.02": {"noise": Dropout(placement="all", rate=0.02)},
    "dropout of filters": {"noise": Dropout(filters=True)},
    "DropConnect": {"noise": DropConnect()},
    "DropBlock": {"noise": DropBlock()},
    "stochastic depth": {"noise": StochasticDepth()},
    "Standout": {"noise": Standout()},
    "dropout, re-adapted": {"noise": Dropout(), "readapt": True},
}
BASELINE = "no sampling, task temperature (default)"
OUTSIDERS = 10


def timed(planned: PlannedTask, classifier: Any, images: Any, **options: Any) -> TaskResult:
    """The answers for the task's queries and outsiders, with the processor time of predicting them."""
    plan, queries = planned.plan, len(planned.plan.query_ids)
    started = time.process_time()
    prediction = classifier.predict(images[len(plan.support_ids) :], **options)
    seconds, novelty = time.process_time() - started, prediction.novelty.numpy()
    shots = np.bincount(plan.support_labels)
    return TaskResult(
        "all",
        plan.index,
        [""] * len(shots),
        shots,
        prediction.log_probs[:queries].numpy(),
        plan.query_labels,
        plan.query_ids,
        novelty=novelty[:queries],
        outsider_novelty=novelty[queries:],
        seconds=seconds,
    )


def run_task(model: CNAPs, ensemble: Ensemble, planned: PlannedTask, samples: int) -> dict[str, TaskResult]:
    """Every row's result. Those of `model` share one adaptation."""
    plan, own = planned.plan, model._calibration
    images, support = planned.episodes.read(0, planned.ids), len(plan.support_ids)
    classifier = model.adapt(images[:support], plan.support_labels)
    assert classifier._support is not None
    calibrations = {
        "no sampling, no temperature": Calibration(),
        "no sampling, global temperature": replace(own, regressions=None),
        BASELINE: own,
    }
    results = {}
    for name, calibration in calibrations.items():
        classifier._temperature = calibration.temperature(*classifier._support[:3])
        results[name] = timed(planned, classifier, images)
    for name, options in SAMPLED.items():
        results[name] = timed(planned, classifier, images, samples=samples, seed=plan.index, **options)
    both = ensemble.adapt(images[:support], plan.support_labels)
    results["`dinov2-small` alone"] = timed(planned, both.members[1], images)
    results["ensemble of both shipped models"] = timed(planned, both, images)
    return {BASELINE: results[BASELINE]} | results


def cells(row: dict[str, Any], plain_seconds: float) -> list[str]:
    def figure(key: str, scale: int, digits: int) -> str:
        text, gap = f"{scale * row[key]:.{digits}f}", row.get("difference")
        return f"{text} (± {scale * gap[f'{key}_interval']:.{digits}f})" if gap else text

    cost = f"{row['seconds'] / plain_seconds:.1f}"
    return [
        figure("accuracy", 100, 1),
        figure("ece", 100, 1),
        figure("nll", 1, 3),
        f"{row['novelty_auroc']:.3f}",
        cost,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of the ten datasets")
    parser.add_argument("--tasks", type=int, default=42)
    parser.add_argument("--samples", type=int, default=10)
    options = parser.parse_args()
    model = CNAPs.pretrained("resnet18")
    ensemble = Ensemble([model, CNAPs.pretrained("dinov2-small")])
    # The models were calibrated on seed 0.
    each = [Episodes(open_dataset(options.data / name, "valid"), 10, 5, 4, 1) for name in SEEN]
    planned = (
        PlannedTask.of(each[index % len(each)], index, OUTSIDERS, 1) for index in trange(options.tasks)
    )
    tasks = [run_task(model, ensemble, task, options.samples) for task in planned]
    summary = summarise({name: [task[name] for task in tasks] for name in tasks[0]})
    rows = {name: entry["mean"] for name, entry in summary["models"].items()}
    print_table(
        ["method", "accuracy %", "ECE %", "NLL", "novelty AUROC", "cost"],
        ([name, *cells(row, rows[BASELINE]["seconds"])] for name, row in rows.items()),
    )


if __name__ == "__main__":
    main()
