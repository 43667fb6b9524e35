"""A task's images in the form that each method takes, decoded and embedded once for all tasks.

Frozen methods share one feature cache. The last digits of an image's features depend on its batch, so the
batches are fixed: an image goes with the others that the same task was the first to use. Then neither
resuming nor more processes change a result.
"""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cnaps.evaluation.methods import Entrant
from cnaps.evaluation.task import PlannedTask
from cnaps.features.cache import FeatureCache
from cnaps.features.views import views_of
from cnaps.model import CNAPs
from episodes import Dataset, Episodes
from episodes.images import read_image, resize_image

# Images past these are embedded, or decoded, again in each task.
FEATURE_BYTES = 2 << 30
PIXEL_BYTES = 512 << 20


class _FilledInBatches(FeatureCache):
    """Keeps only what is embedded while `is_filling`."""

    is_filling = False

    def put(self, key: str, features: Tensor) -> None:
        if self.is_filling:
            super().put(key, features)


class TaskInputs:
    """Serves the tasks of one `Episodes`. With `image_size`, plain functions get tensors of that size."""

    def __init__(self, episodes: Episodes, entrants: Sequence[Entrant], image_size: int | None) -> None:
        self._episodes, self._image_size = episodes, image_size
        frozen = (each.model for each in entrants if each.is_frozen and episodes.transform is None)
        self._models = [model for model in dict.fromkeys(frozen) if model and model.cache is None]
        passes = set(map(_pass, self._models))
        self._room = FEATURE_BYTES // (4 * sum(width for *_, width in passes)) if passes else 0
        self._features, self._pixels = _FilledInBatches(max_bytes=2**62), FeatureCache(PIXEL_BYTES)
        self._batch_of: dict[tuple[int, int], int] = {}
        self._waiting: dict[int, list[int]] = {}
        self._task_features: dict[CNAPs, list[Tensor]] = {}
        self._task_seconds: dict[CNAPs | None, float] = {}
        self._seconds_an_image: dict[tuple, dict[int | None, float]] = defaultdict(dict)  # by pass and batch

    @contextmanager
    def sharing_features(self) -> Iterator[None]:
        """Inside, the frozen models have the shared cache."""
        for model in self._models:
            model.cache = self._features
        try:
            yield
        finally:
            for model in self._models:
                model.cache = None

    def register(self, task: PlannedTask) -> None:
        """Give the task's new images their batch. Call it for every task in order, answered or not."""
        images = {(task.plan.dataset, image) for image in task.ids.tolist()}
        new = sorted(images.difference(self._batch_of))[: self._room - len(self._batch_of)]
        if new:
            batch = len(self._batch_of)
            self._batch_of |= dict.fromkeys(new, batch)
            self._waiting[batch] = [image for _, image in new]

    def embed(self, task: PlannedTask) -> None:
        """Start on a task: put the batches that hold its images in the cache."""
        self._task_features.clear()
        self._task_seconds.clear()
        batches = {self._batch_of.get((task.plan.dataset, image)) for image in task.ids.tolist()}
        self._features.is_filling = True
        for batch in sorted(self._waiting.keys() & batches):  # type: ignore[type-var]
            ids = np.array(self._waiting.pop(batch))  # type: ignore[arg-type]
            for model in self._models:
                seconds = _timed_features(model, self._read(task, ids, model, False))[1]
                self._seconds_an_image[_pass(model)].setdefault(batch, seconds / len(ids))
        self._features.is_filling = False

    def feature_seconds(self, entrant: Entrant, task: PlannedTask) -> float:
        """What the method would have spent on the features that it was given, had it worked alone."""
        if not (entrant.model and entrant.is_frozen):
            return 0.0
        costs = self._seconds_an_image[_pass(entrant.model)] if entrant.model in self._models else {}
        ids = [*task.plan.support_ids.tolist(), *task.plan.query_ids.tolist()]
        shared = sum(costs.get(self._batch_of.get((task.plan.dataset, image)), 0) for image in ids)
        return shared + (self._task_seconds.get(entrant.model, 0) if entrant.is_function else 0)

    def images(self, entrant: Entrant, task: PlannedTask) -> list[Any]:
        """The support set, the queries and the outsiders. Frozen baselines get their features."""
        plan, outsiders = task.plan, task.outsider_ids
        if self._episodes.transform is not None:
            others = self._episodes.read(plan.dataset, outsiders) if len(outsiders) else ()
            return [task.episode.support, task.episode.query, others]
        if (model := entrant.model) and entrant.is_function and entrant.is_frozen:
            if model not in self._task_features:
                images = self._read(task, task.ids, model, True)
                features, self._task_seconds[model] = _timed_features(model, images)
                sizes = [len(plan.support_ids), len(plan.query_ids), len(outsiders)]
                self._task_features[model] = list(features.split(sizes))
            return self._task_features[model]
        sides = (plan.support_ids, plan.query_ids, outsiders[: 0 if entrant.is_function else None])
        return [
            self._read(task, ids, entrant.model, entrant.is_function) if len(ids) else () for ids in sides
        ]

    def _read(self, task: PlannedTask, ids: np.ndarray, model: CNAPs | None, is_function: bool) -> Any:
        size, resize, draft = self._episodes.image_size, self._episodes.resize, False
        if size is None and model is not None:
            size, resize, draft = model.image_size, model.preprocessing.resize, model.preprocessing.draft
            if len(ids) * 3 * size**2 > PIXEL_BYTES:  # the model then reads a chunk at a time
                return list(map(task.dataset.lazy, ids.tolist()))
        elif size is None and is_function:
            size = self._image_size
        if size is None:
            return [_image(task.dataset, image) for image in ids]
        keys = {image: f"{task.plan.dataset} {image} {size} {resize} {draft}" for image in ids.tolist()}
        rows = {image: row for image, key in keys.items() if (row := self._pixels.get(key)) is not None}
        if missing := [image for image in keys if image not in rows]:
            for image, row in zip(missing, _pixels(task.dataset, missing, size, resize, draft), strict=True):
                rows[image] = row
                self._pixels.put(keys[image], row)
        return torch.stack([rows[image] for image in ids.tolist()])


def _pixels(dataset: Dataset, ids: list[int], size: int, resize: str, draft: bool) -> Tensor:
    """With `draft`, large JPEGs are decoded at a reduced scale, as the fast mode does for its users."""
    if not draft:
        return dataset.pixels(ids, size, resize)
    return torch.stack([resize_image(read_image(dataset.lazy(image), size), size, resize) for image in ids])


def _image(dataset: Dataset, image: int) -> Image.Image:
    return dataset[image][0]


def _timed_features(model: CNAPs, images: Any) -> tuple[Tensor, float]:
    started = time.perf_counter()
    features = model.embed(images)
    features[:1].cpu()  # waits for the device
    return features, time.perf_counter() - started


def _pass(model: CNAPs) -> tuple[int, int, int]:
    """What models that share their features have in common, ending in the features' width."""
    views = views_of(model.backbone)[: None if model.head.reads_views else 1]
    return id(model.backbone), model.image_size, sum(view.width for view in views)
