"""What a model answered on one task: the only input of the metrics and the report."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np


@dataclass(eq=False)
class TaskResult:
    """One model's predictions for the queries of one task.

    What follows from `log_probs` and `labels` is cached, so change those with `dataclasses.replace`.

    Attributes:
        dataset: The dataset's name.
        index: The task's number in that dataset. It pairs the task across models.
        classes: Class names, in the order of the columns of `log_probs`.
        shots: Support images of each class, [way].
        log_probs: Natural logarithms of the class probabilities, [queries, way].
        labels: The true column of each query, [queries].
        query_ids: Each query's image id in the dataset, [queries].
        sets: Which classes are in each query's prediction set, bool [queries, way].
        novelty: Novelty of the queries, higher for more novel, [queries].
        outsider_novelty: Novelty of added images that belong to none of the classes, [outsiders].
        seconds: Time taken to adapt and predict.
        run: Which of a method's several seeds answered, from 0.
        curve: Where each shot has a `dataset` name of its own, the name that they share.
        declined: Whether the model declined its FiLM. None for one that has no such choice.
    """

    dataset: str
    index: int
    classes: list[str]
    shots: np.ndarray
    log_probs: np.ndarray
    labels: np.ndarray
    query_ids: np.ndarray
    sets: np.ndarray | None = None
    novelty: np.ndarray | None = None
    outsider_novelty: np.ndarray | None = None
    seconds: float = 0.0
    run: int = 0
    curve: str | None = None
    declined: bool | None = None

    def __post_init__(self) -> None:
        task = f"Task {self.index} of {self.dataset!r}"
        if not len(self.labels):
            raise ValueError(f"{task} has no queries.")
        # An argmax over NaN picks the first class, which would pass for chance accuracy.
        if np.isnan(self.log_probs).any():
            raise ValueError(f"{task}: the model's predictions contain NaN.")

    def to_json(self) -> dict[str, Any]:
        """The fields as JSON values, with each array's exact bytes."""
        return {each.name: _encoded(getattr(self, each.name)) for each in fields(self)}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        return cls(**{name: _decoded(value) for name, value in values.items()})

    @property
    def way(self) -> int:
        return len(self.classes)

    @property
    def true_log_probs(self) -> np.ndarray:
        return self.log_probs[np.arange(len(self.labels)), self.labels]

    @cached_property
    def confidence(self) -> np.ndarray:
        """The probability of each query's top class, [queries]."""
        return np.exp(self.log_probs.max(axis=1).astype(np.float64))

    @cached_property
    def correct(self) -> np.ndarray:
        """Whether each query's top class is its true one, bool [queries]. The first class wins a tie."""
        return self.log_probs.argmax(axis=1) == self.labels


Results = Mapping[str, Sequence[TaskResult]]
"""The tasks of each model, by the model's name. The first model is the baseline."""


def by_dataset(tasks: Iterable[TaskResult]) -> dict[str, list[TaskResult]]:
    """Group tasks by dataset, in order of first appearance, and sort each group by index."""
    groups: dict[str, list[TaskResult]] = {}
    for task in tasks:
        groups.setdefault(task.dataset, []).append(task)
    return {name: sorted(group, key=lambda task: task.index) for name, group in groups.items()}


def by_curve(tasks: Iterable[TaskResult]) -> dict[str, list[TaskResult]]:
    """Like `by_dataset` with a dataset's shots joined, but only the groups in which the shot varies."""
    groups = by_dataset(replace(task, dataset=task.curve) if task.curve else task for task in tasks)
    return {name: own for name, own in groups.items() if np.ptp(np.concatenate([t.shots for t in own]))}


def by_run(tasks: Iterable[TaskResult]) -> list[list[TaskResult]]:
    """The tasks of each seed of a method, in the order that they came in."""
    runs: dict[int, list[TaskResult]] = {}
    for task in tasks:
        runs.setdefault(task.run, []).append(task)
    return [runs[number] for number in sorted(runs)]


def run_name(model: str, run: int, runs: int) -> str:
    """What one seed of a method is called where the seeds are listed apart."""
    return model if runs == 1 else f"{model} #{run + 1}"


def pooled(tasks: Sequence[TaskResult]) -> tuple[np.ndarray, np.ndarray]:
    """Confidence and correctness of the queries of all the tasks, [total queries] each."""
    return np.concatenate([t.confidence for t in tasks]), np.concatenate([t.correct for t in tasks])


def _encoded(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    data = base64.b64encode(value.tobytes()).decode()
    return {"dtype": value.dtype.str, "shape": value.shape, "data": data}


def _decoded(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return np.frombuffer(base64.b64decode(value["data"]), value["dtype"]).reshape(value["shape"])
