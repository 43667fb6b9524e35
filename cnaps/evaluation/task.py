"""Running one method on one task."""

import copy
import os
import time
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cnaps.classifier import Classifier
from cnaps.config.limits import check_limits
from cnaps.config.settings import Inference
from cnaps.evaluation.functions import checked_log_probs, seeded
from cnaps.evaluation.methods import Entrant
from cnaps.evaluation.results import TaskResult
from cnaps.features.cache import FeatureCache, digest
from cnaps.model import CNAPs
from episodes import Dataset, Episode, Episodes, Plan
from episodes.classes import Classes
from episodes.images import LazyImage


@dataclass(frozen=True)
class Conditions:
    """How the methods are asked: see `evaluate`. `image_size` is that of the tensors that functions get."""

    inference: Inference
    outsiders: int = 0
    names: bool = False
    image_size: int | None = None
    steps: int = 0
    pile: bool = False

    @property
    def uses_pile(self) -> bool:
        return self.pile or self.inference.transductive

    def __post_init__(self) -> None:
        check_limits(vars(self))


@dataclass(frozen=True)
class PlannedTask:
    """A task whose images aren't read yet, with the ids of its outsiders."""

    episodes: Episodes
    plan: Plan
    outsider_ids: np.ndarray

    @classmethod
    def of(cls, episodes: Episodes, index: int, conditions: Conditions) -> "PlannedTask":
        plan = episodes.plan(index)
        dataset = episodes.datasets[plan.dataset]
        rng = np.random.default_rng([conditions.inference.seed, plan.index])
        others = np.setdiff1d(np.arange(len(dataset.classes)), plan.class_ids)
        classes = rng.choice(others, conditions.outsiders) if len(others) else ()
        ids = [rng.integers(members.start, members.stop) for members in map(dataset.members, classes)]
        return cls(episodes, plan, np.array(ids, dtype=np.int64))

    @property
    def dataset(self) -> Dataset:
        return self.episodes.datasets[self.plan.dataset]

    @property
    def ids(self) -> np.ndarray:
        return np.concatenate([self.plan.support_ids, self.plan.query_ids, self.outsider_ids])

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.dataset.classes[class_id] for class_id in self.plan.class_ids)

    @property
    def groups(self) -> list[int] | None:
        """The support images' groups, if any two share one."""
        codes = self.dataset.groups(self.plan.support_ids).tolist()
        return codes if len(set(codes)) < len(codes) else None

    @cached_property
    def episode(self) -> Episode:
        """The task as its `Episodes` loads it."""
        return self.episodes.load(self.plan)

    def holding(self, support: Any, query: Any, title: str) -> Episode:
        labels = torch.tensor(self.plan.support_labels), torch.tensor(self.plan.query_labels)
        return Episode(support, labels[0], query, labels[1], self.classes, title)


def task_digest(task: PlannedTask | Episode) -> str:
    """Tells a task from the others that a changed setting or dataset would put in its place."""
    if isinstance(task, PlannedTask):
        pixels = (task.episodes.image_size, task.episodes.transform is None)
        described = (task.dataset.name, len(task.dataset), task.plan.index, task.classes, pixels)
        return digest(repr(described), torch.from_numpy(task.ids))[:16]
    labels = [torch.as_tensor(each) for each in (task.support_labels, task.query_labels)]
    images = [each for each in (task.support, task.query) if isinstance(each, Tensor)]
    listed = [image for each in (task.support, task.query) if not isinstance(each, Tensor) for image in each]
    pictures = [
        torch.from_numpy(np.array(each)) for each in listed if isinstance(each, Image.Image | np.ndarray)
    ]
    others = [
        each if isinstance(each, Tensor) else str(each)
        for each in listed
        if isinstance(each, Tensor | str | os.PathLike)
    ]
    return digest(repr((task.dataset, task.classes)), *labels, *images)[:16] + digest(*pictures, *others)[:16]


class Extras(NamedTuple):
    """What only models get, and only an `Episodes` can give."""

    outsiders: Any = ()
    groups: list[int] | None = None
    query_cache: FeatureCache | None = None


def run_episode(
    entrant: Entrant, episode: Episode, index: int, conditions: Conditions, extras: Extras | None = None
) -> TaskResult:
    classes = Classes.of(episode.support_labels)
    columns = classes.columns(episode.support_labels)
    titles = [episode.classes[int(label)] for label in classes.names]
    seed = int(np.random.default_rng([conditions.inference.seed, index]).integers(2**62))
    keys = range(len(titles)) if entrant.is_function else classes.names
    given: dict[str, Any] = {}
    if conditions.names and entrant.reads_names:
        given["names"] = dict(zip(keys, titles, strict=True))
    if conditions.steps and entrant.takes_steps:
        given |= {"steps": conditions.steps, "seed": seed + entrant.run}
    with seeded(seed + entrant.run):
        if entrant.is_function:
            who = f"{entrant.title!r}, on task {index} of {episode.dataset!r},"
            answers = _ask_function(entrant.method, episode, columns, given, who)
        else:
            answers = _ask_model(entrant.method, episode, extras or Extras(), given, conditions, seed)
    labels = classes.columns(episode.query_labels).numpy()
    return TaskResult(
        dataset=episode.dataset,
        index=index,
        classes=titles,
        shots=columns.bincount().numpy(),
        labels=labels,
        query_ids=np.arange(len(labels)),
        run=entrant.run,
        **answers,
    )


def _ask_function(
    method: Any, episode: Episode, columns: Tensor, given: dict[str, Any], who: str
) -> dict[str, Any]:
    # Copies, since the next method gets the same task.
    support, labels, query = map(_copied, (episode.support, columns, episode.query))
    started = time.perf_counter()
    answer = method(support, labels, query, **given)
    log_probs = checked_log_probs(answer, len(episode.query_labels), int(columns.max()) + 1, who)
    return {"log_probs": log_probs, "seconds": time.perf_counter() - started}


def _copied(images: Any) -> Any:
    """A deep copy, except of lazy images, which can't be changed and would bring their dataset."""
    return list(images) if isinstance(images[0], LazyImage) else copy.deepcopy(images)


def _ask_model(
    model: Any, episode: Episode, extras: Extras, given: dict[str, Any], conditions: Conditions, seed: int
) -> dict[str, Any]:
    inference, (outsiders, groups, query_cache) = conditions.inference, extras
    # `transductive` is the same method as a pile of the queries. It embeds them once, but can't sample.
    transductive = conditions.uses_pile and inference.samples == 1
    if conditions.uses_pile and not transductive:
        given = given | {"pile": episode.query}
    if groups:
        given = given | {"groups": groups}
    started = time.perf_counter()
    classifier = model.adapt(episode.support, episode.support_labels, **given)
    if query_cache and isinstance(classifier, Classifier) and classifier.task.cache is None:
        classifier.task.cache = query_cache
    sampling: dict[str, Any] = {"samples": inference.samples, "seed": seed, "readapt": inference.readapt}
    prediction = classifier.predict(episode.query, transductive=transductive, **sampling)
    answers = {"log_probs": prediction.log_probs.numpy(), "seconds": time.perf_counter() - started}
    answers["sets"] = prediction.members(inference.coverage).numpy()
    if isinstance(model, CNAPs) and model.fallback:
        answers["declined"] = classifier.task.kept_support("evaluating").context.amount == 0
    if len(outsiders):
        answers["novelty"] = prediction.novelty.numpy()
        answers["outsider_novelty"] = classifier.predict(outsiders, **sampling).novelty.numpy()
    return answers
