"""`evaluate`: from methods and tasks to a summary and its files."""

import json
import logging
import os
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from cnaps.config.settings import Inference
from cnaps.embedder import runs_in_half
from cnaps.evaluation.benchmarks import caveats, published_rows
from cnaps.evaluation.folder import ReportFolder
from cnaps.evaluation.held_out import HeldOut
from cnaps.evaluation.loop import TaskLoop, planned_groups
from cnaps.evaluation.methods import Entrant, Method, Methods, entrants, method_digest
from cnaps.evaluation.outputs import TASK_LIST_FILE, optional_files, write_outputs
from cnaps.evaluation.results import Results, TaskResult, by_dataset
from cnaps.evaluation.summary import summarise
from cnaps.evaluation.task import Conditions
from cnaps.evaluation.task_list import save_tasks
from cnaps.evaluation.validation import BaselineFitting
from cnaps.features.cache import digest
from episodes import Dataset
from episodes.identity import dataset_identity, episodes_identity

logger = logging.getLogger("cnaps")

_INFERENCE = ("samples", "readapt", "transductive", "coverage", "seed")


def evaluate(
    models: Method | Methods,
    episodes: Iterable[Any],
    out: str | os.PathLike[str] | None = None,
    *,
    samples: int = 1,
    readapt: bool = False,
    transductive: bool = False,
    steps: int = 0,
    pile: bool = False,
    coverage: float = 0.9,
    outsiders: int = 0,
    seed: int = 0,
    names: bool = False,
    valid: Dataset | Sequence[Dataset] = (),
    tune: bool = False,
    calibrate: Collection[str] = (),
    allow_seen: bool = False,
    allow_unfinished: bool = False,
    resume: bool = False,
    paper: bool = False,
    probabilities: bool = False,
) -> dict[str, Any]:
    """Measure the accuracy and calibration of methods on the same tasks.

    Args:
        models: One method, or several by name. The others are compared with the first. A method is a model,
            a baseline, or a function `method(support, labels, query)` that returns probabilities [Q, way].
            A list of methods under one name are the seeds of one row.
        episodes: An `Episodes` with a length, a list of those, or any finite iterable that `train` takes.
        out: A folder for tasks.csv, summary.json and report.html. An earlier evaluation there is replaced.
        samples: As in `Classifier.predict`, like `readapt` and `seed`. For models only.
        steps: Gradient steps on each task's FiLM, for the models that `calibrate` doesn't name.
        pile: Give the models each task's queries as their unlabelled pile. `transductive` does the same.
        coverage: The level of the prediction sets.
        outsiders: Images of other classes to add to each task of an `Episodes`, for the novelty AUROC.
        names: Give the classes' names, as `names={label: name}`, to the methods that read them.
        valid: Validation data for the baselines. Each gets a temperature from the dataset with the tested
            one's name, or else from all. With none, it comes from the other half of the tested images.
        tune: Also choose the baselines' settings on `valid`.
        calibrate: The names of further methods that get a temperature as baselines do, such as frozen models.
        allow_seen: Test on classes that a model was trained or validated on. Datasets that were opened as
            the "train" split need no such leave, nor does "valid" for classes that were only validated on.
        allow_unfinished: Evaluate the model of a run that isn't finished.
        resume: Go on with an evaluation that was stopped in `out`. The tasks must come in the same order.
        paper: Also write table.tex, table.md and charts.pdf.
        probabilities: Also write each query's probabilities, as probabilities.jsonl.

    Returns:
        What summary.json holds. `["models"][name]["datasets"][dataset]` and `["models"][name]["mean"]` have
        the figures, such as "accuracy", "accuracy_interval", "ece" and "nll". "fitted" has what the
        baselines were given, "published" the papers' figures on a benchmark, and "notes" the caveats.

    Raises:
        ValueError: If a method can't be called or gives no probabilities, a model has seen the tested classes
            or is unfinished, or something that decides the answers has changed before a resume.
        FileExistsError: If `out` holds a file of one of these names that no evaluation wrote.

    Examples:
        >>> from cnaps import CNAPs
        >>> from cnaps.evaluation import evaluate
        >>> from episodes import Episodes, open_dataset
        >>> tasks = Episodes(open_dataset("birds", "test"), way=3, shot=2, query=2, length=2)
        >>> evaluate({"ours": CNAPs.pretrained("resnet18")}, tasks)["models"]["ours"]["mean"]["queries"]
        12
    """
    inference = Inference(
        samples=samples, readapt=readapt, transductive=transductive, coverage=coverage, seed=seed
    )
    named = models if isinstance(models, Mapping) else {"model": models}
    conditions = Conditions(inference, outsiders, names, None, steps, pile)
    comparison = Comparison(named, conditions, tune, calibrate, allow_seen, allow_unfinished)
    valid = [valid] if isinstance(valid, Dataset) else valid
    if out is None:
        if resume or paper or probabilities:
            raise ValueError("resume, paper and probabilities need the folder `out`")
        return comparison.run(episodes, valid)
    with ReportFolder(Path(out).expanduser(), True, resume, optional_files(paper, probabilities)) as folder:
        return comparison.run_in(folder, episodes, valid, {}, sys.argv)


class Comparison:
    """Named methods, and the conditions under which they answer. The arguments are those of `evaluate`.

    Attributes:
        notes: Sentences to show under the table, beside those that the comparison finds itself.
    """

    def __init__(
        self,
        models: Methods,
        conditions: Conditions,
        tune: bool = False,
        calibrate: Collection[str] = (),
        allow_seen: bool = False,
        allow_unfinished: bool = False,
    ) -> None:
        self.entrants, self.conditions = entrants(models, conditions.names, calibrate), conditions
        self.fitting = BaselineFitting(self.entrants, tune)
        self.held_out = HeldOut(self.entrants, allow_seen, allow_unfinished)
        self.notes: list[str] = []
        inference = conditions.inference
        self.settings = {name: getattr(inference, name) for name in _INFERENCE}
        self.settings |= {name: getattr(conditions, name) for name in ("outsiders", "names", "steps", "pile")}
        has_models = not all(each.is_function for each in self.entrants)
        if not has_models and (inference.samples > 1 or conditions.uses_pile):
            raise ValueError("samples and a pile apply to models, and not to baselines or functions")
        if conditions.steps and not any(each.takes_steps for each in self.entrants):
            raise ValueError("steps apply to models, and not to frozen heads, baselines or functions")

    @property
    def image_sizes(self) -> dict[str, int]:
        """By method, where it is known."""
        sizes = {each.name: each.model.image_size if each.model else None for each in self.entrants}
        return {name: known for name, size in sizes.items() if (known := size or self.conditions.image_size)}

    def run(self, tasks: Iterable[Any], valid: Sequence[Dataset]) -> dict[str, Any]:
        """The summary, with no files."""
        self._prepare(tasks, valid)
        loop = TaskLoop(self.entrants, self.conditions, tuned=self.fitting.settings)
        return self._summary(loop.run(tasks, self.held_out.check_episode), tasks, loop.datasets)[1]

    def run_in(
        self,
        folder: ReportFolder,
        tasks: Iterable[Any],
        valid: Sequence[Dataset],
        settings: dict[str, Any],
        command: Sequence[str],
    ) -> dict[str, Any]:
        """Answer the tasks that the folder lacks, saving each as it comes. Then write its files."""
        self._prepare(tasks, valid)
        identity = self.settings | {"image_size": self.conditions.image_size}
        models = [model for each in self.entrants for model in each.models]
        identity["fast"] = any(model.fast for model in models)
        identity["half precision"] = any(runs_in_half(each.precision, each.backbone) for each in models)
        identity["calibrate"] = [each.title for each in self.entrants if each.is_baseline]
        identity["tune"] = bool(self.fitting.settings)
        identity["datasets"] = [
            {"name": each.datasets[0].name} | episodes_identity(each) for each in planned_groups(tasks)
        ]
        identity["the list of methods"] = [each.title for each in self.entrants]
        keys = {each: f"the method {each.title!r}" for each in self.entrants}
        identity |= {key: method_digest(each.method) for each, key in keys.items()}
        tuned = self.fitting.settings
        identity |= {f"the tuning of {each.title!r}": repr(chosen) for each, chosen in tuned.items()}
        built_in = [key for each, key in keys.items() if each.model or not each.is_function]
        loop = TaskLoop(self.entrants, self.conditions, folder, folder.start(identity, built_in), tuned)
        answers = loop.run(tasks, self.held_out.check_episode)
        whole = digest(json.dumps([identity, *map(dataset_identity, valid)]), loop.digest)

        def write() -> dict[str, Any]:
            if TASK_LIST_FILE in folder.files:
                save_tasks(tasks, folder.out / TASK_LIST_FILE)  # type: ignore[arg-type]
            results, summary = self._summary(answers, tasks, loop.datasets)
            every = settings | self.settings | {"tune": bool(tuned), "image_size": self.image_sizes}
            figures = {"settings": every, **summary, "command": list(command), "digest": whole}
            return write_outputs(folder.out, results, figures, loop.datasets, folder.files)

        return folder.finish(whole, write)

    def _prepare(self, tasks: Iterable[Any], valid: Sequence[Dataset]) -> None:
        for episodes in planned_groups(tasks):
            for dataset in episodes.datasets:
                self.held_out.check_dataset(dataset)
        self.fitting.validate(tasks, valid, self.conditions)

    def _summary(
        self, answers: dict[Entrant, list[TaskResult]], tasks: Iterable[Any], datasets: Mapping[str, Dataset]
    ) -> tuple[Results, dict[str, Any]]:
        """The results by row, with a row's seeds in one list, and their summary."""
        self._report_lacking_outsiders(answers)
        answers, fitted = self.fitting.applied(answers)
        results: dict[str, list[TaskResult]] = {}
        for entrant, own in answers.items():
            results.setdefault(entrant.name, []).extend(own)
        summary = summarise(results)
        for entrant in self.entrants:
            marks = {"steps": entrant.takes_steps and self.conditions.steps}
            marks["pile"] = not entrant.is_function and self.conditions.uses_pile
            summary["models"][entrant.name] |= {name: value for name, value in marks.items() if value}
        tested = {name: datasets[name] for name in by_dataset(answers[self.entrants[0]]) if name in datasets}
        notes = [*caveats(self.entrants, list(tested.values())), *self.notes, *self.fitting.notes(fitted)]
        notes += self.held_out.notes.values()
        published = published_rows(planned_groups(tasks), tested)
        return results, summary | {"fitted": fitted, "published": published, "notes": notes}

    def _report_lacking_outsiders(self, answers: Mapping[Entrant, list[TaskResult]]) -> None:
        if self.conditions.outsiders and (model := next((e for e in answers if not e.is_function), None)):
            lacking = Counter(task.dataset for task in answers[model] if task.outsider_novelty is None)
            for name, count in lacking.items():
                logger.warning("%s: %d tasks use every class, and so have no outsiders", name, count)
