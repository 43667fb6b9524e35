"""An evaluation's tasks as one stream, with their images in the form that each method takes."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cnaps.config.limits import check_limits
from cnaps.evaluation.methods import Conditions, NamedMethod
from cnaps.features.cache import FeatureCache, digest
from cnaps.features.views import views_of
from cnaps.model import CNAPs
from episodes import Dataset, Episode, Episodes, FixedTest, Plan
from episodes.errors import log
from episodes.images import read_image, resize_image
from episodes.tasks import check_finite, count_tasks, each_episode

# Images past these are embedded, or decoded, again in each task.
FEATURE_BYTES = 2 << 30
PIXEL_BYTES = 512 << 20


class Inputs(NamedTuple):
    """A task's images or features, and the seconds that a method would have spent on shared features."""

    support: Any
    query: Any
    outsiders: Any = ()
    seconds: float = 0.0


@dataclass(frozen=True)
class LazyTask:
    """A task whose images are read only when a method is run on it.

    Attributes:
        key: The number of its `Episodes`, and its position there.
        index: Its number in the results. The other names are as in `TaskResult`.
        episode: Its labels and names. The images come from `read`.
        digest: Tells it from the tasks that a changed setting or dataset would put in its place.
        groups: The support images' groups, if any two share one.
        query_cache: For the features of queries that other tasks have too.
    """

    key: tuple[int, int]
    index: int
    episode: Episode
    query_ids: np.ndarray
    read: Callable[[NamedMethod], AbstractContextManager[Inputs]]
    digest: Callable[[], str]
    groups: list[int] | None = None
    query_cache: FeatureCache | None = None
    curve: str | None = None


class Tasks:
    """What `evaluate` takes as `episodes`, to iterate over once.

    Args:
        check: Sees each task that comes without its dataset, before it is answered.

    Attributes:
        episodes: The tasks as a list of `Episodes`, or an empty one if they come in another form.
        datasets: Those of the tasks so far, by their names in the results.
    """

    def __init__(
        self,
        given: Iterable[Any],
        methods: Sequence[NamedMethod],
        conditions: Conditions,
        check: Callable[[Episode], object] = bool,
    ) -> None:
        self._given, self.methods, self.conditions, self._check = given, methods, conditions, check
        listed: Any = given if isinstance(given, Sequence) else [given]
        self.episodes: Sequence[Episodes] = listed if all(isinstance(e, Episodes) for e in listed) else []
        for each in self.episodes or [given]:
            check_finite(each, "evaluation")
        check_limits({"tasks": list(map(len, self.episodes))})
        if conditions.outsiders and not self.episodes:
            raise ValueError("outsiders come from a dataset's other classes, so they need an Episodes")
        self.count = sum(map(len, self.episodes)) if self.episodes else count_tasks(given)
        self.datasets: dict[str, Dataset] = {}

    def __iter__(self) -> Iterator[LazyTask]:
        for number, episodes in enumerate(self.episodes):
            yield from self._drawn(number, episodes)
        for index, episode in enumerate(() if self.episodes else each_episode(self._given)):
            self._check(episode)
            ids, read = np.arange(len(episode.query_labels)), partial(_as_loaded, episode)
            yield LazyTask((0, index), index, episode, ids, read, partial(_content_digest, episode))

    def _drawn(self, number: int, episodes: Episodes) -> Iterator[LazyTask]:
        names = [self._unique_name(dataset) for dataset in episodes.datasets]
        reader, without_outsiders = _Reader(episodes, self.methods, self.conditions), Counter[str]()
        # An adapted model meets a fixed test's queries again, and often with the same FiLM.
        query_cache = FeatureCache() if isinstance(episodes, FixedTest) else None
        for index in range(len(episodes)):
            plan = episodes.plan(index)
            dataset, name, curve = episodes.datasets[plan.dataset], names[plan.dataset], None
            if isinstance(episodes, FixedTest) and len(episodes.shots) > 1:
                name, curve = f"{name}, {episodes.shot_of(index)}-shot", name
                self.datasets[name] = dataset
            outsiders = _outsiders(dataset, plan, self.conditions)
            without_outsiders[name] += len(outsiders) < self.conditions.outsiders
            ids = np.concatenate([plan.support_ids, plan.query_ids, outsiders])
            classes = tuple(dataset.classes[class_id] for class_id in plan.class_ids)
            pixels = (episodes.image_size, episodes.transform is None)
            described = repr((dataset.name, len(dataset), plan.index, classes, pixels))
            groups = dataset.groups(plan.support_ids).tolist()
            yield LazyTask(
                (number, index),
                plan.index,
                Episode(
                    [], torch.tensor(plan.support_labels), [], torch.tensor(plan.query_labels), classes, name
                ),
                plan.query_ids,
                reader.add(plan, ids),
                partial(_short_digest, described, torch.from_numpy(ids)),
                groups if len(set(groups)) < len(groups) else None,
                query_cache,
                curve,
            )
        for name, count in (+without_outsiders).items():
            log.warning("%s: %d tasks use every class, and so have no outsiders", name, count)

    def _unique_name(self, dataset: Dataset) -> str:
        """Enter the dataset under its name, with a number after one that is taken."""
        name, number = dataset.name, 1
        while name in self.datasets:
            number += 1
            name = f"{dataset.name} ({number})"
        self.datasets[name] = dataset
        return name


def _outsiders(dataset: Dataset, plan: Plan, conditions: Conditions) -> np.ndarray:
    """The ids of images from the classes that the task lacks."""
    rng = np.random.default_rng([conditions.seed, plan.index])
    others = np.setdiff1d(np.arange(len(dataset.classes)), plan.class_ids)
    classes = rng.choice(others, conditions.outsiders) if len(others) else ()
    return np.array([rng.integers(each.start, each.stop) for each in map(dataset.members, classes)], np.int64)


def _as_loaded(episode: Episode, _: NamedMethod) -> AbstractContextManager[Inputs]:
    return nullcontext(Inputs(episode.support, episode.query))


def _short_digest(*values: Tensor | str) -> str:
    return digest(*values)[:16]


def _content_digest(task: Episode) -> str:
    """The first half is all that older releases recorded."""
    labels = [torch.as_tensor(each) for each in (task.support_labels, task.query_labels)]
    tensors = [each for each in (task.support, task.query) if isinstance(each, Tensor)]
    listed = [image for each in (task.support, task.query) if not isinstance(each, Tensor) for image in each]
    arrays = [torch.tensor(np.array(each)) for each in listed if isinstance(each, Image.Image | np.ndarray)]
    others = [
        e if isinstance(e, Tensor) else str(e) for e in listed if isinstance(e, Tensor | str | os.PathLike)
    ]
    first = _short_digest(repr((task.dataset, task.classes)), *labels, *tensors)
    return first + _short_digest(*arrays, *others)


class _BatchCache(FeatureCache):
    """Keeps only what is embedded while `is_filling`."""

    is_filling = False

    def put(self, key: str, features: Tensor) -> None:
        if self.is_filling:
            super().put(key, features)


class _Reader:
    """Decodes and embeds each image of an `Episodes` once, for all tasks and all frozen methods.

    The last digits of an image's features depend on its batch, so the batches are fixed: an image goes with
    the others that the same task was the first to use. Then neither resuming nor more processes change a
    result.
    """

    def __init__(self, episodes: Episodes, methods: Sequence[NamedMethod], conditions: Conditions) -> None:
        self._episodes, self._image_size = episodes, conditions.image_size
        frozen = (each.model for each in methods if each.is_frozen and episodes.transform is None)
        self._passes = {model: _pass(model) for model in frozen if model and model.cache is None}
        width = sum(width for *_, width in set(self._passes.values()))
        self._room = FEATURE_BYTES // (4 * width) if width else 0
        self._features, self._pixels = _BatchCache(max_bytes=2**62), FeatureCache(PIXEL_BYTES)
        self._batch_of: dict[tuple[int, int], int] = {}  # by dataset and image
        self._batches: list[np.ndarray] = []
        self._embedded: set[tuple[CNAPs, int]] = set()
        self._seconds_an_image: dict[tuple[object, int | None], float] = {}  # by pass and batch

    def add(self, plan: Plan, ids: np.ndarray) -> Callable[[NamedMethod], AbstractContextManager[Inputs]]:
        """The task's `read`. Call this for every task in order, since it gives new images their batch."""
        new = sorted({(plan.dataset, image) for image in ids.tolist()}.difference(self._batch_of))
        if new := new[: self._room - len(self._batch_of)]:
            self._batch_of |= dict.fromkeys(new, len(self._batches))
            self._batches.append(np.array([image for _, image in new]))
        sizes = [len(plan.support_ids), len(plan.query_ids)]
        sides = np.split(ids, np.cumsum(sizes))
        augmented = cache(partial(self._episodes.load, plan))
        features = cache(partial(self._timed_features, plan.dataset, ids))

        @contextmanager
        def read(method: NamedMethod) -> Iterator[Inputs]:
            with self._sharing(method, plan.dataset, ids, sum(sizes)) as seconds:
                if self._episodes.transform is not None:
                    outsiders = self._episodes.read(plan.dataset, sides[2]) if len(sides[2]) else ()
                    yield Inputs(augmented().support, augmented().query, outsiders)
                elif method.is_function and method.is_frozen:
                    rows, own_seconds = features(method.model)
                    yield Inputs(rows[: sizes[0]], rows[sizes[0] : sum(sizes)], (), seconds + own_seconds)
                else:
                    size = self._image_size if method.is_function else None
                    wanted = (each for each in sides[: 2 if method.is_function else 3] if len(each))
                    images = [self._images(plan.dataset, each, method.model, size) for each in wanted]
                    yield Inputs(*images)._replace(seconds=seconds)

        return read

    @contextmanager
    def _sharing(self, method: NamedMethod, dataset: int, ids: np.ndarray, charged: int) -> Iterator[float]:
        """Lend a frozen model the cache, with these images in it. Gives the time that the first ones took."""
        model = method.model
        if not (model and method.is_frozen and model in self._passes):
            yield 0.0
            return
        batches = [self._batch_of.get((dataset, image)) for image in ids.tolist()]
        model.cache, self._features.is_filling = self._features, True
        try:
            for batch in sorted({b for b in batches if b is not None and (model, b) not in self._embedded}):
                rows, seconds = self._timed_features(dataset, self._batches[batch], model)
                self._seconds_an_image.setdefault((self._passes[model], batch), seconds / len(rows))
                self._embedded.add((model, batch))
            self._features.is_filling = False
            yield sum(self._seconds_an_image.get((self._passes[model], b), 0) for b in batches[:charged])
        finally:
            model.cache = None

    def _timed_features(self, dataset: int, ids: np.ndarray, model: CNAPs) -> tuple[Tensor, float]:
        images, started = self._images(dataset, ids, model), time.perf_counter()
        features = model.embed(images)
        features[:1].cpu()  # waits for the device
        return features, time.perf_counter() - started

    def _images(self, number: int, ids: np.ndarray, model: CNAPs | None, size: int | None = None) -> Any:
        """At the episodes' size, or else the model's, or else `size`, or else as PIL images."""
        dataset = self._episodes.datasets[number]
        size, resize, draft = self._episodes.image_size or size, self._episodes.resize, False
        if model and not self._episodes.image_size:
            size, resize, draft = model.image_size, model.preprocessing.resize, model.preprocessing.draft
            if len(ids) * 3 * size**2 > PIXEL_BYTES:  # the model then reads a chunk at a time
                return list(map(dataset.lazy, ids.tolist()))
        if size is None:
            return [dataset[image][0] for image in ids]
        keys = {image: f"{number} {image} {size} {resize} {draft}" for image in ids.tolist()}
        rows = {image: row for image, key in keys.items() if (row := self._pixels.get(key)) is not None}
        if missing := [image for image in keys if image not in rows]:
            # The fast mode decodes large JPEGs at a reduced scale.
            drafts = (resize_image(read_image(dataset.lazy(image), size), size, resize) for image in missing)
            for image, row in zip(
                missing, drafts if draft else dataset.pixels(missing, size, resize), strict=True
            ):
                rows[image] = row
                self._pixels.put(keys[image], row)
        return torch.stack([rows[image] for image in ids.tolist()])


def _pass(model: CNAPs) -> tuple[int, int, int]:
    """What models that share their features have in common, ending in the features' width."""
    views = views_of(model.backbone)[: None if model.head.reads_views else 1]
    return id(model.backbone), model.image_size, sum(view.width for view in views)
