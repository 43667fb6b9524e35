"""Fair baselines: a temperature, and if asked their settings, from data that they aren't tested on."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from statistics import fmean
from typing import Any

import numpy as np
import torch
from scipy.special import log_softmax

from cnaps.baselines import Baseline
from cnaps.compute import ranks
from cnaps.evaluation.answering import Answers, answer_all
from cnaps.evaluation.methods import Conditions, NamedMethod
from cnaps.evaluation.results import TaskResult, by_dataset
from cnaps.evaluation.tasks import Tasks
from cnaps.uncertainty.calibration import best_log_temperature
from episodes import DataError, Dataset, Episodes, FixedTest, Plan
from episodes.errors import log

_MOST_TASKS = 30  # from each validation dataset
_PRIOR = 0.5  # keeps the temperature above zero when no validation query is missed
_SOURCES = {
    "validation split": "the validation split",
    "other validation data": "the other datasets' validation tasks",
    "cross-validation": "the other half of the tested images, for lack of a validation split",
}

Fitted = dict[str, dict[str, dict[str, Any]]]
"""By method and dataset: the temperature, where it is from, and the chosen settings."""


class Validation:
    """Runs the baselines on validation tasks. With `tune`, it sets their `tuned` settings."""

    def __init__(self, tested: Tasks, valid: Sequence[Dataset], tune: bool) -> None:
        self._tunable = [
            each
            for each in tested.methods
            if tune and isinstance(each.method, Baseline) and each.method.choices
        ]
        self._baselines = [each for each in tested.methods if each.is_baseline or each in self._tunable]
        # By dataset. Under None is the fit to all of them, for any other dataset.
        self._temperatures: dict[NamedMethod, dict[str | None, float]] = {
            each: {} for each in self._baselines
        }
        if tune and not self._tunable:
            raise ValueError("tune chooses the settings of baselines, and none of these has any")
        if valid and not tested.episodes:
            raise ValueError("validation tasks are shaped like the tested ones, so `valid` needs an Episodes")
        episodes = list(_validation_tasks(tested.episodes, valid)) if self._baselines else []
        if tune and not episodes:
            raise ValueError("tune needs a validation split that can give tasks like the tested ones")
        try:
            if episodes:
                self._fit(episodes, replace(tested.conditions, outsiders=0))
        except DataError as error:
            if tune or ranks.count() > 1:  # the other processes wouldn't know of it
                raise
            log.warning("The baselines go without validation. %s", error)

    def _fit(self, episodes: Sequence[Episodes], conditions: Conditions) -> None:
        candidates = {
            each: [replace(each, tuned={None: settings}) for settings in each.method.grid()]
            if each in self._tunable
            else [each]
            for each in self._baselines
        }
        answers = answer_all(Tasks(episodes, list(chain(*candidates.values())), conditions), "validating")
        results = {each: {None: tasks, **by_dataset(tasks)} for each, tasks in answers.items()}
        for baseline, own in candidates.items():
            for name in results[own[0]]:
                # Rounded, so that the first of equally accurate settings wins.
                accuracies = [round(fmean(t.correct.mean() for t in results[e][name]), 9) for e in own]
                best = own[np.argmax(accuracies)]
                self._temperatures[baseline][name] = _temperature(results[best][name])
                if best.tuned:
                    baseline.tuned[name] = best.tuned[None]

    def apply(self, answers: Answers) -> tuple[Answers, Fitted]:
        """The answers under the baselines' temperatures, and a record of what each was given."""
        answers, fitted = dict(answers), {}
        for baseline, known in self._temperatures.items():
            groups = by_dataset(answers[baseline])
            records = fitted[baseline.title] = {name: dict(baseline.settings_for(name)) for name in groups}
            for name in groups if baseline.is_baseline else ():
                groups[name], temperature = _scaled(groups[name], known.get(name, known.get(None)))
                source = list(_SOURCES)[0 if name in known else 1 if known else 2]
                temperature *= getattr(baseline.method, "temperature", 1)
                records[name] |= {"temperature": temperature, "temperature_from": source}
            answers[baseline] = list(chain(*groups.values()))
        return answers, fitted

    def notes(self, fitted: Fitted) -> Iterator[str]:
        records = [(name, record) for own in fitted.values() for name, record in own.items()]
        sources = {name: each["temperature_from"] for name, each in records if "temperature_from" in each}
        for source, words in _SOURCES.items():
            if names := [name for name, own in sources.items() if own == source]:
                where = f" for {', '.join(names)}" if len(names) < len(sources) else ""
                yield f"The baselines' temperatures{where} were fitted on {words}."
        if self._tunable:
            yield "The baselines' settings were chosen on validation tasks: see 'fitted' in the summary."


def _validation_tasks(groups: Sequence[Episodes], valid: Sequence[Dataset]) -> Iterator[Episodes]:
    """For each dataset, tasks of the shape that its test tasks have, or else the first dataset's."""
    tested: dict[str, tuple[Episodes, int]] = {}
    for episodes in groups:
        for number, dataset in enumerate(episodes.datasets):
            tested.setdefault(dataset.name, (episodes, number))
    plans = cache(lambda episodes: list(map(episodes.plan, range(len(episodes)))))
    for dataset in valid:
        episodes, number = tested.get(dataset.name) or next(iter(tested.values()))
        try:
            if isinstance(episodes, FixedTest):
                query, size = episodes.queries_a_class, episodes.image_size
                yield FixedTest(episodes.train, dataset, episodes.shots, 1, 0, query=query, image_size=size)
            elif own := [plan for plan in plans(episodes) if plan.dataset == number]:
                yield _shaped_like(own[:_MOST_TASKS], dataset, episodes)
        except DataError as error:
            if ranks.rank() == 0:
                log.warning("The baselines go without this validation split. %s", error)


def _shaped_like(plans: list[Plan], dataset: Dataset, episodes: Episodes) -> Episodes:
    shots = [np.bincount(plan.support_labels) for plan in plans]
    ways = [max(2, min(len(each), len(dataset.classes))) for each in shots]
    way: tuple[int, int] | None = (min(ways), max(ways))
    shot = query = None
    if all(each.min() == each.max() for each in shots):
        shot = (int(min(each[0] for each in shots)), int(max(each[0] for each in shots)))
        smallest = min(len(entry.keys) for entry in dataset.catalog.entries)
        query = max(1, min(int(np.bincount(plans[0].query_labels).max()), smallest - shot[1]))
    elif 5 <= min(ways) < max(ways):  # Meta-Dataset's protocol, hierarchies included
        way = None
    options: dict[str, Any] = {"image_size": episodes.image_size, "resize": episodes.resize}
    options |= {"max_way": max(ways), "max_support": max(len(plan.support_ids) for plan in plans)}
    return Episodes(dataset, way, shot, query, length=len(plans), **options)


def _scaled(tasks: list[TaskResult], temperature: float | None) -> tuple[list[TaskResult], float]:
    """One dataset's results under a temperature, and that temperature.

    Without one the images are halved, each half gets the other's temperature, and the mean is reported.
    This is test-time cross-validation (Ashukha et al. 2020).
    """
    pair = np.array([temperature or _temperature(tasks, left_out=half) for half in (0, 1)])
    logits = (task.log_probs.astype(np.float64) / pair[task.query_ids % 2, None] for task in tasks)
    scaled = [replace(t, log_probs=log_softmax(each, axis=1)) for t, each in zip(tasks, logits, strict=True)]
    return scaled, float(np.sqrt(pair.prod()))


def _temperature(tasks: Sequence[TaskResult], left_out: int | None = None) -> float:
    """The one with the least NLL, without that half of the images, and true classes at probability 0."""
    logits, labels = [], []
    for task in tasks:
        rows = (task.query_ids % 2 != left_out) & np.isfinite(task.true_log_probs)
        logits.append(torch.tensor(task.log_probs[rows], dtype=torch.float64))
        labels.append(torch.tensor(task.labels[rows]))
    return float(best_log_temperature(logits, labels, _PRIOR).exp())
