"""Running methods on the same tasks, in one process or several, and recording each answer as it comes."""

import copy
import sys
import time
from functools import partial
from itertools import islice
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from cnaps.classifier import Classifier
from cnaps.compute import ranks
from cnaps.evaluation.folder import Answered, ReportFolder
from cnaps.evaluation.methods import Conditions, NamedMethod
from cnaps.evaluation.results import TaskResult
from cnaps.evaluation.tasks import Inputs, LazyTask, Tasks
from cnaps.model import CNAPs
from episodes.classes import Classes
from episodes.images import LazyImage
from episodes.sampling.seeding import seeded_globals

Answers = dict[NamedMethod, list[TaskResult]]

# Processes wait for one another after this many tasks each, and what they did is then safe from a kill.
_TASKS_A_ROUND = 8
# A softmax in bfloat16 is off by up to 0.4%.
_SUM_TOLERANCE = 0.01


def answer_all(tasks: Tasks, title: str, folder: ReportFolder | None = None) -> Answers:
    """Each method's results, in the datasets' order. Under torchrun, every process gets them all.

    Args:
        title: For the progress bar.
        folder: Records each answer, and gives those that it has already.
    """

    def answer(task: LazyTask) -> list[TaskResult]:
        return [_answer(each, task, tasks.conditions) for each in tasks.methods]

    # A log file gets a line now and then, and nothing from a short evaluation.
    sparse: dict[str, Any] = {} if sys.stderr.isatty() else {"delay": 2, "mininterval": 2}
    size = 1 if ranks.count() == 1 else _TASKS_A_ROUND * ranks.count()
    answered: list[Answered] = []
    with tqdm(tasks, title, tasks.count, unit="task", disable=ranks.rank() > 0, **sparse) as bar:
        stream = iter(bar)
        while some := list(islice(stream, size)):
            mine = []
            for number, task in enumerate(some):
                digest = task.digest() if folder else ""
                if folder and folder.has_answered(task.key, digest, partial(answer, task)):
                    continue
                if ranks.is_mine(number):
                    mine.append((task.key, digest, answer(task)))
            answered += (new := ranks.gathered(mine))
            if folder and new:
                folder.record(new)
    places = {name: place for place, name in enumerate(tasks.datasets)}
    answered += folder.reused if folder else []
    by_key = [results for *_, results in sorted(answered, key=itemgetter(0))]
    by_key.sort(key=lambda results: places.get(results[0].dataset, 0))
    return {each: [results[n] for results in by_key] for n, each in enumerate(tasks.methods)}


def _answer(named: NamedMethod, task: LazyTask, conditions: Conditions) -> TaskResult:
    episode, method = task.episode, named.tuned_for(task.episode.dataset)
    classes = Classes.of(episode.support_labels)
    columns, truth = classes.columns(episode.support_labels), classes.columns(episode.query_labels).numpy()
    titles = [episode.classes[int(label)] for label in classes.names]
    seed = int(np.random.default_rng([conditions.seed, task.index]).integers(2**62))
    options: dict[str, Any] = {}
    if conditions.names and named.reads_names:
        options["names"] = dict(enumerate(titles))
    if conditions.steps and named.takes_steps:
        options |= {"steps": conditions.steps, "seed": seed + named.run}
    # The global generators are seeded, so that an answer depends on no task or method before it.
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with task.read(named) as inputs, seeded_globals(seed + named.run), torch.random.fork_rng(gpus):
        if gpus:
            torch.cuda.manual_seed(seed + named.run)
        if named.is_function:
            # Copies, since the next method gets the same task.
            arguments = list(map(_copied, (inputs.support, columns, inputs.query)))
            started = time.perf_counter()
            probs = method(*arguments, **options)
            who = f"{named.title!r}, on task {task.index} of {episode.dataset!r},"
            log_probs = _checked_log_probs(probs, len(truth), len(titles), who)
            answers: dict[str, Any] = {"log_probs": log_probs, "seconds": time.perf_counter() - started}
        else:
            answers = _model_answers(method, task, inputs, columns, options, conditions, seed)
    answers["seconds"] += inputs.seconds
    described = episode.dataset, task.index, titles, columns.bincount().numpy()
    return TaskResult(
        *described, labels=truth, query_ids=task.query_ids, run=named.run, curve=task.curve, **answers
    )


def _model_answers(
    model: Any, task: LazyTask, inputs: Inputs, labels: Any, options: dict, conditions: Conditions, seed: int
) -> dict[str, Any]:
    # `transductive` is the same method as a pile of the queries. It embeds them once, but can't sample.
    transductive = conditions.uses_pile and conditions.samples == 1
    if conditions.uses_pile and not transductive:
        options["pile"] = inputs.query
    if task.groups:
        options["groups"] = task.groups
    started = time.perf_counter()
    classifier = model.adapt(inputs.support, labels, **options)
    if task.query_cache and isinstance(classifier, Classifier) and classifier.task.embedder.cache is None:
        classifier.task.embedder.cache = task.query_cache
    sampling: dict[str, Any] = {"samples": conditions.samples, "seed": seed, "readapt": conditions.readapt}
    prediction = classifier.predict(inputs.query, transductive=transductive, **sampling)
    answers = {"log_probs": prediction.log_probs.numpy(), "seconds": time.perf_counter() - started}
    answers["sets"] = prediction.members(conditions.coverage).numpy()
    if isinstance(model, CNAPs) and model.fallback:
        answers["declined"] = classifier.task.amount == 0
    if len(inputs.outsiders):
        answers["novelty"] = prediction.novelty.numpy()
        answers["outsider_novelty"] = classifier.predict(inputs.outsiders, **sampling).novelty.numpy()
    return answers


def _copied(images: Any) -> Any:
    """A deep copy, except of lazy images, which can't be changed and would bring their dataset."""
    return list(images) if isinstance(images[0], LazyImage) else copy.deepcopy(images)


def _checked_log_probs(answer: Any, queries: int, way: int, who: str) -> np.ndarray:
    """The logarithms [Q, way] of a method's answer, or an error that starts with `who`."""
    if isinstance(answer, torch.Tensor):
        answer = answer.detach().cpu().double().numpy()
    try:
        probs = np.asarray(answer).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"{who} returned {type(answer).__name__}, not an array of probabilities") from None
    if probs.shape != (queries, way):
        raise ValueError(
            f"{who} returned the shape {list(probs.shape)}, and [queries, way] is [{queries}, {way}]"
        )
    if not np.isfinite(probs).all():
        raise ValueError(f"{who} returned {'NaN' if np.isnan(probs).any() else 'infinite values'}")
    sums = probs.sum(axis=1)
    if len(wrong := np.flatnonzero(np.abs(sums - 1) > _SUM_TOLERANCE)):
        raise ValueError(
            f"{who} returned rows that don't sum to 1: row {wrong[0]} sums to {sums[wrong[0]]:.6g}. "
            "If these are logits, return their softmax"
        )
    if probs.min() < 0:
        raise ValueError(f"{who} returned a negative probability, {probs.min():.6g}")
    with np.errstate(divide="ignore"):
        return np.log(probs / sums[:, None])
