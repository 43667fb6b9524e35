"""`evaluate`: from methods and tasks to a summary and its files."""

import json
import os
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from cnaps.baselines import Baseline
from cnaps.embedder import runs_in_half
from cnaps.evaluation import caveats, task_list
from cnaps.evaluation.answering import Answers, answer_all
from cnaps.evaluation.folder import ReportFolder
from cnaps.evaluation.methods import Conditions, Method, Methods, image_size_of, method_digest, named_methods
from cnaps.evaluation.outputs import TASK_LIST_FILE, optional_files, write_outputs
from cnaps.evaluation.results import Results, by_dataset
from cnaps.evaluation.summary import summarise
from cnaps.evaluation.tasks import Tasks
from cnaps.evaluation.validation import Validation
from cnaps.features.cache import digest
from cnaps.model import CNAPs
from episodes import Dataset, Episode
from episodes.identity import dataset_identity, episodes_identity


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
    image_size: int | None = None,
    valid: Dataset | Sequence[Dataset] = (),
    tune: bool = False,
    calibrate: Collection[str] = (),
    allow_seen: bool = False,
    allow_unfinished: bool = False,
    resume: bool = False,
    overwrite: bool = True,
    paper: bool = False,
    probabilities: bool = False,
    save_tasks: bool = False,
    settings: Mapping[str, Any] | None = None,
    command: Sequence[str] | None = None,
) -> dict[str, Any]:
    """Measure the accuracy and calibration of methods on the same tasks.

    Args:
        models: One method, or several by name. The others are compared with the first. A method is a model,
            a baseline, or a function `method(support, labels, query)` that returns probabilities [Q, way].
            A list of methods under one name are the seeds of one row.
        episodes: An `Episodes` with a length, a list of those, or any finite iterable that `train` takes.
        out: A folder for tasks.csv, summary.json and report.html.
        samples: As in `Classifier.predict`, like `readapt` and `seed`. For models only.
        steps: Gradient steps on each task's FiLM, for the models that `calibrate` doesn't name.
        pile: Give the models each task's queries as their unlabelled pile. `transductive` does the same.
        coverage: The level of the prediction sets.
        outsiders: Images of other classes to add to each task of an `Episodes`, for the novelty AUROC.
        names: Give the classes' names, as `names={label: name}`, to the methods that read them.
        image_size: Plain functions get uint8 tensors of this size, if the `Episodes` have no size.
        valid: Validation data for the baselines. Each gets a temperature from the dataset with the tested
            one's name, or else from all. With none, it comes from the other half of the tested images.
        tune: Also choose the baselines' settings on `valid`.
        calibrate: The names of further methods that get a temperature as baselines do, such as frozen models.
        allow_seen: Test on classes that a model was trained or validated on. Datasets that were opened as
            the "train" split don't need this, nor does "valid" for classes that were only validated on.
        allow_unfinished: Evaluate the model of a run that isn't finished.
        resume: Go on with an evaluation that was stopped in `out`. The tasks must come in the same order.
        overwrite: Whether an earlier evaluation in `out` may be replaced.
        paper: Also write table.tex, table.md and charts.pdf.
        probabilities: Also write each query's probabilities, as probabilities.jsonl.
        save_tasks: Also write which images each task has, as tasks.json.
        settings: Further settings to record in summary.json and the report.
        command: The command line to record there. Without it, the program's own.

    Returns:
        What summary.json holds. `["models"][name]["datasets"][dataset]` and `["models"][name]["mean"]` have
        the figures, such as "accuracy", "accuracy_interval", "ece" and "nll". "fitted" has what the
        baselines were given, "published" the papers' figures on a benchmark, and "notes" the caveats.

    Raises:
        ValueError: If a method can't be called or gives no probabilities, a model has seen the tested classes
            or is unfinished, or something that decides the answers has changed before a resume.
        FileExistsError: If `out` holds a file of one of these names that no evaluation wrote, or an
            evaluation that may not be replaced.

    Examples:
        >>> from cnaps import CNAPs
        >>> from cnaps.evaluation import evaluate
        >>> from episodes import Episodes, open_dataset
        >>> tasks = Episodes(open_dataset("birds", "test"), way=3, shot=2, query=2, length=2)
        >>> evaluate({"ours": CNAPs.pretrained("resnet18")}, tasks)["models"]["ours"]["mean"]["queries"]
        12
    """
    inference: dict[str, Any] = {"samples": samples, "readapt": readapt, "transductive": transductive}
    inference |= {"coverage": coverage, "seed": seed, "steps": steps, "pile": pile}
    conditions = Conditions(outsiders=outsiders, names=names, image_size=image_size, **inference)
    methods = named_methods(
        models if isinstance(models, Mapping) else {"model": models}, conditions, calibrate
    )
    files = optional_files(paper, probabilities, save_tasks)
    if out is None and (resume or files):
        raise ValueError("resume, paper, probabilities and save_tasks need the folder `out`")
    valid = [valid] if isinstance(valid, Dataset) else valid
    notes = list(caveats.unfinished_runs(methods, allow_unfinished))

    def check(tested: Dataset | Episode) -> None:
        notes.extend(caveats.seen_classes(methods, tested, allow_seen))

    tasks = Tasks(episodes, methods, conditions, check)
    if save_tasks:
        task_list.check_listable(tasks.episodes or [episodes])
    for dataset in (dataset for each in tasks.episodes for dataset in each.datasets):
        check(dataset)
    if out is None:
        validation = Validation(tasks, valid, tune)
        return _summary(answer_all(tasks, "evaluating"), tasks, validation, notes)[1]

    with ReportFolder(Path(out).expanduser(), overwrite, resume, files) as folder:
        validation, identity = Validation(tasks, valid, tune), _identity(tasks)
        folder.start(identity, [f"the method {e.title!r}" for e in methods if e.model or not e.is_function])
        answers = answer_all(tasks, "evaluating", folder)
        whole = digest(json.dumps([identity, *map(dataset_identity, valid)]), folder.tasks_digest)

        def write() -> dict[str, Any]:
            if save_tasks:
                task_list.save_tasks(tasks.episodes, folder.out / TASK_LIST_FILE)
            results, summary = _summary(answers, tasks, validation, notes)
            every = {**(settings or {}), **_settings(tasks), "tune": tune}
            figures = {"settings": every, **summary, "command": list(command or sys.argv), "digest": whole}
            return write_outputs(folder.out, results, figures, tasks.datasets, folder.files)

        return folder.finish(whole, write)


def _identity(tasks: Tasks) -> dict[str, Any]:
    """All that decides the answers, apart from the tasks themselves. A resume needs the same."""
    methods, models = tasks.methods, [model for each in tasks.methods for model in each.models]
    return asdict(tasks.conditions) | {
        "fast": any(model.fast for model in models),
        "half precision": any(runs_in_half(model.precision, model.backbone) for model in models),
        "calibrate": [e.title for e in methods if e.is_baseline and not isinstance(e.method, Baseline)],
        "tune": any(each.tuned for each in methods),
        "datasets": [{"name": each.datasets[0].name} | episodes_identity(each) for each in tasks.episodes],
        "the list of methods": [each.title for each in methods],
        **{f"the method {each.title!r}": method_digest(each.method) for each in methods},
        **{f"the tuning of {each.title!r}": repr(each.tuned) for each in methods if each.tuned},
    }


def _settings(tasks: Tasks) -> dict[str, Any]:
    """The conditions, with each method's image size and noise."""
    sizes = {each.name: image_size_of(each.method, tasks.conditions.image_size) for each in tasks.methods}
    settings = asdict(tasks.conditions) | {"image_size": {name: size for name, size in sizes.items() if size}}
    if tasks.conditions.samples > 1:
        models = (each for each in tasks.methods if isinstance(each.method, CNAPs))
        settings["noise"] = {each.name: each.method.noise.to_dict() for each in models}
    return settings


def _summary(
    answers: Answers, tasks: Tasks, validation: Validation, notes: list[str]
) -> tuple[Results, dict[str, Any]]:
    """The results by row, with a row's seeds in one list, and their summary."""
    answers, fitted = validation.apply(answers)
    results: dict[str, list] = {}
    for method, own in answers.items():
        results.setdefault(method.name, []).extend(own)
    summary = summarise(results)
    for each in tasks.methods:
        marks = {"steps": each.takes_steps and tasks.conditions.steps}
        marks["pile"] = not each.is_function and tasks.conditions.uses_pile
        summary["models"][each.name] |= {name: value for name, value in marks.items() if value}
    answered = by_dataset(answers[tasks.methods[0]])
    tested = {name: dataset for name, dataset in tasks.datasets.items() if name in answered}
    notes = [
        *caveats.benchmark_notes(tasks.methods, list(tested.values())),
        *validation.notes(fitted),
        *notes,
    ]
    published = caveats.published_rows(tasks.episodes, tested)
    return results, summary | {"fitted": fitted, "published": published, "notes": list(dict.fromkeys(notes))}
