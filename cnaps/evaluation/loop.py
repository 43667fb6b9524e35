"""Running methods on the same tasks, in one process or several, with each answer on record as it comes."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import islice
from typing import Any, TypeVar

import numpy as np
from tqdm import tqdm

from cnaps.compute import ranks
from cnaps.config.limits import check_limits
from cnaps.evaluation.folder import Answered, ReportFolder
from cnaps.evaluation.inputs import TaskInputs
from cnaps.evaluation.methods import Entrant
from cnaps.evaluation.results import TaskResult
from cnaps.evaluation.task import Conditions, Extras, PlannedTask, run_episode, task_digest
from cnaps.features.cache import FeatureCache, digest
from episodes import Dataset, Episode, Episodes, FixedTest
from episodes.tasks import check_finite, count_tasks, each_episode

AnyTask = TypeVar("AnyTask", PlannedTask, Episode)

# Processes wait for one another after this many tasks each, and what they did is then safe from a kill.
_TASKS_A_ROUND = 8
_SAME_PROBABILITY = 1e-3


def planned_groups(tasks: Iterable[Any]) -> Sequence[Episodes]:
    """The tasks as a list of `Episodes`, or an empty one if they come in another form."""
    groups = [tasks] if isinstance(tasks, Episodes) else tasks
    if not (isinstance(groups, Sequence) and all(isinstance(each, Episodes) for each in groups)):
        check_finite(tasks, "evaluation")
        return []
    for each in groups:
        check_finite(each, "evaluation")
    check_limits({"tasks": list(map(len, groups))})
    return groups


class TaskLoop:
    """Collects the entrants' results. Under torchrun, each process takes a share and gets them all.

    Args:
        folder: Keeps each answer as it comes.
        earlier: The answers that it kept before.
        tuned: For some entrants, their settings by dataset. Those under None serve the other datasets.
        title: For the progress bar, before the dataset's name.

    Attributes:
        datasets: By their names in the results.
        digest: Stands for all the tasks so far.
    """

    def __init__(
        self,
        entrants: Sequence[Entrant],
        conditions: Conditions,
        folder: ReportFolder | None = None,
        earlier: Iterable[Answered] = (),
        tuned: Mapping[Entrant, Mapping[str | None, dict[str, Any]]] | None = None,
        title: str = "evaluating",
    ) -> None:
        self.entrants, self.conditions, self._folder = entrants, conditions, folder
        self._earlier = {task.key: task for task in earlier}
        self._tuned, self._title = tuned or {}, title
        self.datasets: dict[str, Dataset] = {}
        self.digest = ""

    def run(
        self, tasks: Iterable[Any], check: Callable[[Episode], object] = bool
    ) -> dict[Entrant, list[TaskResult]]:
        """`check` sees each task that comes without its dataset, before it is answered."""
        if groups := planned_groups(tasks):
            answered = [task for group, each in enumerate(groups) for task in self._planned(group, each)]
        else:
            answered = self._unplanned(tasks, check)
        return {each: [task.results[n] for task in answered] for n, each in enumerate(self.entrants)}

    def _unplanned(self, tasks: Iterable[Any], check: Callable[[Episode], object]) -> list[Answered]:
        if self.conditions.outsiders:
            raise ValueError("outsiders come from a dataset's other classes, so they need an Episodes")

        def answer(episode: Episode, index: int) -> list[TaskResult]:
            return [run_episode(each, episode, index, self.conditions) for each in self.entrants]

        def checked() -> Iterator[Episode]:
            for episode in each_episode(tasks):
                check(episode)
                yield episode

        return self._answered(0, checked(), answer, self._title, count_tasks(tasks))

    def _planned(self, group: int, episodes: Episodes) -> list[Answered]:
        names = [self._register(dataset) for dataset in episodes.datasets]
        inputs = TaskInputs(episodes, self.entrants, self.conditions.image_size)
        rows = {}
        if isinstance(episodes, FixedTest) and len(episodes.shots) > 1:
            rows = {index: f"{names[0]}, {episodes.shot_of(index)}-shot" for index in range(len(episodes))}
            self.datasets |= dict.fromkeys(rows.values(), episodes.datasets[0])
        # An adapted model meets the same queries again, and often with the same FiLM.
        query_cache = FeatureCache() if isinstance(episodes, FixedTest) else None

        def planned() -> Iterator[PlannedTask]:
            for index in range(len(episodes)):
                task = PlannedTask.of(episodes, index, self.conditions)
                inputs.register(task)
                yield task

        def answer(task: PlannedTask, _: int) -> list[TaskResult]:
            inputs.embed(task)
            plan, results = task.plan, []
            name, curve = rows.get(plan.index, names[plan.dataset]), names[0] if rows else None
            for entrant in self.entrants:
                support, query, outsiders = inputs.images(entrant, task)
                tuned = self._tuned.get(entrant, {})
                asked = entrant.with_settings(tuned.get(name, tuned.get(None, {})))
                episode = task.holding(support, query, name)
                extras = Extras(outsiders, task.groups, query_cache)
                result = run_episode(asked, episode, plan.index, self.conditions, extras)
                seconds = result.seconds + inputs.feature_seconds(entrant, task)
                results.append(replace(result, query_ids=plan.query_ids, curve=curve, seconds=seconds))
            return results

        title = f"{self._title} on {ascii(names[0])[1:-1]}" if len(names) == 1 else self._title
        with inputs.sharing_features():
            answered = self._answered(group, planned(), answer, title, len(episodes))
        order = [*names, *dict.fromkeys(rows.values())]
        return sorted(answered, key=lambda task: order.index(task.results[0].dataset))

    def _register(self, dataset: Dataset) -> str:
        """The dataset's name, with a number after one that is taken."""
        name, number = dataset.name, 1
        while name in self.datasets:
            number += 1
            name = f"{dataset.name} ({number})"
        self.datasets[name] = dataset
        return name

    def _answered(
        self,
        group: int,
        tasks: Iterator[AnyTask],
        answer: Callable[[AnyTask, int], list[TaskResult]],
        title: str,
        total: int | None,
    ) -> list[Answered]:
        numbered, answered, folder = enumerate(tasks), [], self._folder
        size = 1 if ranks.count() == 1 else _TASKS_A_ROUND * ranks.count()
        with _progress(title, total) as bar:
            while some := list(islice(numbered, size)):
                digests = {index: task_digest(task) if folder else "" for index, task in some}
                self.digest = reduce(digest, digests.values(), self.digest)
                if folder and folder.finished:
                    continue
                mine = []
                for index, task in some:
                    if earlier := self._earlier.get((group, index)):
                        _check_same_task(earlier, digests[index])
                        if folder and folder.has_old_journal and index == 0:
                            self._check_same_answers(earlier, answer(task, index))
                        answered.append(earlier)
                    elif ranks.is_mine(index):
                        mine.append(Answered((group, index), digests[index], answer(task, index)))
                new = ranks.gathered(mine)
                if folder and new:
                    folder.record(new)
                answered += new
                bar.update(len(some))
        return sorted(answered, key=lambda task: task.key)

    def _check_same_answers(self, earlier: Answered, results: list[TaskResult]) -> None:
        for entrant, before, now in zip(self.entrants, earlier.results, results, strict=True):
            if np.abs(np.exp(before.log_probs) - np.exp(now.log_probs)).max() > _SAME_PROBABILITY:
                raise ValueError(
                    f"can't resume: an older release began this evaluation, and {entrant.title!r} answers "
                    "differently now. Give the data and settings that it had, finish with that release, or "
                    "start afresh with --overwrite"
                )


def _check_same_task(earlier: Answered, digest: str) -> None:
    if not digest.startswith(earlier.digest):  # older releases wrote only its first part
        raise ValueError(
            f"can't resume: task {earlier.results[0].index} of {earlier.results[0].dataset!r} isn't the "
            "one that was answered before. The data and the tasks' shape must be the same"
        )


def _progress(title: str, total: int | None) -> tqdm:
    """A log file gets a line now and then, and nothing from a short evaluation."""
    sparse: dict[str, Any] = {} if sys.stderr.isatty() else {"delay": 2, "mininterval": 2}
    return tqdm(desc=title, total=total, unit="task", disable=ranks.rank() > 0, **sparse)
