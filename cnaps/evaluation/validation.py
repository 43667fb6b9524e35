"""Fair baselines: a temperature, and if asked their settings, from data that they aren't tested on."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import log_softmax

from cnaps.baselines import Baseline
from cnaps.compute import ranks
from cnaps.evaluation.loop import TaskLoop, planned_groups
from cnaps.evaluation.methods import Entrant
from cnaps.evaluation.results import TaskResult, by_dataset
from cnaps.evaluation.task import Conditions
from cnaps.uncertainty.calibration import best_log_temperature
from episodes import DataError, Dataset, Episodes, FixedTest, Plan

logger = logging.getLogger("cnaps")

_MOST_TASKS = 30  # from each validation dataset
_PRIOR = 0.5  # keeps the temperature above zero when no validation query is missed
_SOURCES = {
    "validation split": "the validation split",
    "other validation data": "the other datasets' validation tasks",
    "cross-validation": "the other half of the tested images, for lack of a validation split",
}

Answers = dict[Entrant, list[TaskResult]]
Fitted = dict[str, dict[str, dict[str, Any]]]
"""By method and dataset: the temperature, where it is from, and the chosen settings."""


class Fit(NamedTuple):
    """What validation tasks chose for a baseline. The temperature divides its own log-probabilities."""

    settings: dict[str, Any]
    temperature: float


class BaselineFitting:
    """Call `validate` before the test, run it with `settings`, and pass its answers through `applied`.

    Attributes:
        baselines: The entrants that get a temperature or settings.
    """

    def __init__(self, entrants: Sequence[Entrant], tune: bool) -> None:
        self._grids = {
            each: each.method.grid()
            for each in entrants
            if tune and isinstance(each.method, Baseline) and each.method.choices
        }
        if tune and not self._grids:
            raise ValueError("tune chooses the settings of baselines, and none of these has any")
        self.baselines = [each for each in entrants if each.needs_temperature or each in self._grids]
        # By dataset. Under None is the fit to all of them, for any other dataset.
        self._fits: dict[Entrant, dict[str | None, Fit]] = defaultdict(dict)

    @property
    def settings(self) -> dict[Entrant, dict[str | None, dict[str, Any]]]:
        """What was chosen for each tuned entrant, by dataset."""
        return {each: {name: fit.settings for name, fit in self._fits[each].items()} for each in self._grids}

    def validate(self, tasks: Iterable[Any], valid: Sequence[Dataset], conditions: Conditions) -> None:
        groups = planned_groups(tasks)
        if valid and not groups:
            raise ValueError("validation tasks are shaped like the tested ones, so `valid` needs an Episodes")
        validation = list(_validation_tasks(groups, valid)) if self.baselines else []
        if self._grids and not validation:
            raise ValueError("tune needs a validation split that can give tasks like the tested ones")
        try:
            if validation:
                self._fit(validation, conditions)
        except DataError as error:
            if self._grids or ranks.count() > 1:  # the other processes wouldn't know of it
                raise
            logger.warning("The baselines go without validation. %s", error)

    def applied(self, answers: Answers) -> tuple[Answers, Fitted]:
        """The answers under the baselines' temperatures, and a record of what each was given."""
        answers, fitted = dict(answers), {}
        for entrant in self.baselines:
            fits, scaled, records = self._fits[entrant], [], {}
            for name, tasks in by_dataset(answers[entrant]).items():
                fit = fits.get(name) or fits.get(None)
                records[name] = dict(fit.settings) if fit else {}
                if entrant.needs_temperature:
                    tasks, temperature = _scaled(tasks, fit)
                    source = (
                        "validation split"
                        if name in fits
                        else "other validation data"
                        if fit
                        else "cross-validation"
                    )
                    temperature *= getattr(entrant.method, "temperature", 1)
                    records[name] |= {"temperature": temperature, "temperature_from": source}
                scaled += tasks
            answers[entrant], fitted[entrant.title] = scaled, records
        return answers, fitted

    def notes(self, fitted: Fitted) -> Iterator[str]:
        records = [(name, record) for own in fitted.values() for name, record in own.items()]
        sources = {name: each["temperature_from"] for name, each in records if "temperature_from" in each}
        for source, words in _SOURCES.items():
            if names := [name for name, own in sources.items() if own == source]:
                where = f" for {', '.join(names)}" if len(names) < len(sources) else ""
                yield f"The baselines' temperatures{where} were fitted on {words}."
        if self._grids:
            yield "The baselines' settings were chosen on validation tasks: see 'fitted' in the summary."

    def _fit(self, validation: Sequence[Episodes], conditions: Conditions) -> None:
        candidates = {
            entrant: [
                (settings, entrant.with_settings(settings)) for settings in self._grids.get(entrant, [{}])
            ]
            for entrant in self.baselines
        }
        everyone = [candidate for each in candidates.values() for _, candidate in each]
        results = TaskLoop(everyone, replace(conditions, outsiders=0), title="validating").run(validation)
        for entrant, each in candidates.items():
            tried = defaultdict(list)
            for settings, candidate in each:
                for name, tasks in [(None, results[candidate]), *by_dataset(results[candidate]).items()]:
                    tried[name].append((settings, tasks))
            self._fits[entrant] = {name: _best(own) for name, own in tried.items()}


def _validation_tasks(groups: Sequence[Episodes], valid: Sequence[Dataset]) -> Iterator[Episodes]:
    """For each dataset, tasks of the shape that its test tasks have, or else the first dataset's."""
    tested: dict[str, tuple[Episodes, int]] = {}
    for episodes in groups:
        for number, dataset in enumerate(episodes.datasets):
            tested.setdefault(dataset.name, (episodes, number))
    plans: dict[Episodes, list[Plan]] = {}
    for dataset in valid:
        episodes, number = tested.get(dataset.name) or next(iter(tested.values()))
        try:
            if isinstance(episodes, FixedTest):
                settings: dict[str, Any] = {
                    "query": episodes.queries_a_class,
                    "image_size": episodes.image_size,
                }
                yield FixedTest(episodes.train, dataset, episodes.shots, 1, 0, **settings)
                continue
            if episodes not in plans:
                plans[episodes] = list(map(episodes.plan, range(len(episodes))))
            if own := [plan for plan in plans[episodes] if plan.dataset == number]:
                yield _shaped_like(own[:_MOST_TASKS], dataset, episodes)
        except DataError as error:
            if ranks.rank() == 0:
                logger.warning("The baselines go without this validation split. %s", error)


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
    pixels: dict[str, Any] = {"image_size": episodes.image_size, "resize": episodes.resize}
    limits = {"max_way": max(ways), "max_support": max(len(plan.support_ids) for plan in plans)}
    return Episodes(dataset, way, shot, query, length=len(plans), **pixels, **limits)


def _best(tried: list[tuple[dict[str, Any], list[TaskResult]]]) -> Fit:
    """The most accurate settings, and the first of equal ones."""
    settings, tasks = max(tried, key=lambda each: round(fmean(task.correct.mean() for task in each[1]), 9))
    return Fit(settings, _temperature(tasks, [np.ones(len(task.labels), bool) for task in tasks]))


def _scaled(tasks: list[TaskResult], fit: Fit | None) -> tuple[list[TaskResult], float]:
    """One dataset's results under a temperature, and that temperature.

    Without a fit the images are halved, each half gets the other's temperature, and the mean is reported.
    This is test-time cross-validation (Ashukha et al. 2020).
    """
    if fit:
        pair = np.full(2, fit.temperature)
    else:
        pair = np.array([_temperature(tasks, [t.query_ids % 2 != half for t in tasks]) for half in (0, 1)])
    logits = (task.log_probs.astype(np.float64) / pair[task.query_ids % 2, None] for task in tasks)
    scaled = [replace(t, log_probs=log_softmax(each, axis=1)) for t, each in zip(tasks, logits, strict=True)]
    return scaled, float(np.sqrt(pair.prod()))


def _temperature(tasks: Sequence[TaskResult], chosen: Sequence[np.ndarray]) -> float:
    """The one with the least NLL on the chosen queries. A true class at probability 0 says nothing on it."""
    logits, labels = [], []
    for task, rows in zip(tasks, chosen, strict=True):
        rows = rows & np.isfinite(task.log_probs[np.arange(len(rows)), task.labels])
        logits.append(torch.tensor(task.log_probs[rows], dtype=torch.float64))
        labels.append(torch.tensor(task.labels[rows]))
    return float(best_log_temperature(logits, labels, _PRIOR).exp())
