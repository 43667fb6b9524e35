"""Tasks from elsewhere as episodes, and our datasets for learn2learn, which stays optional."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import cycle
from typing import Any

import torch
from torch.utils.data import DataLoader

from episodes.batches import as_batch
from episodes.classes import Classes, as_labels, plain_label
from episodes.dataset import Dataset
from episodes.errors import DataError
from episodes.images import check_resize, read_image, resize_all
from episodes.preprocessing import Normalised
from episodes.sampling.episode import Episode, Images
from episodes.sampling.sequence import Episodes

_FORMS = (
    "a task must be an Episode, (support, labels, query, labels) with or without easyfsl's class ids, "
    'torchmeta\'s {"train": (images, labels), "test": (images, labels)}, or learn2learn\'s (images, labels)'
)


class _Endless(map):
    """Converted tasks that remember that their source has no end."""


def is_endless(tasks: Any) -> bool:
    """Whether the tasks are known to have no end. learn2learn's then claim a length of 1."""
    if isinstance(tasks, DataLoader):
        return is_endless(tasks.dataset)
    if isinstance(tasks, Episodes):
        return count_tasks(tasks) is None
    return isinstance(tasks, _Endless | cycle) or getattr(tasks, "num_tasks", None) == -1


def check_finite(tasks: Any, purpose: str) -> None:
    """Refuse tasks that would keep `purpose`, such as "validation", going for ever."""
    if is_endless(tasks):
        raise DataError(
            f"{purpose} tasks need an end: give Episodes a length or a learn2learn task set num_tasks, or "
            "take some with itertools.islice"
        )


def count_tasks(tasks: Any) -> int | None:
    """How many episodes `each_episode` will give, or `None` if there is no end or no telling."""
    if isinstance(tasks, list | tuple):
        return sum(len(_unbatched(batch)) for batch in tasks)
    with suppress(TypeError):
        if isinstance(tasks, Episodes) or not is_endless(tasks):
            sized: Any = tasks.sampler if isinstance(tasks, DataLoader) and tasks.batch_size else tasks
            return len(sized)
    return None


def as_episodes(
    tasks: Iterable[Any],
    shot: int | None = None,
    *,
    image_size: int | None = None,
    resize: str = "antialias",
    preprocessed: bool = False,
    seed: int = 0,
    name: str = "learn2learn",
) -> Iterator[Episode]:
    """Turn learn2learn's tasks, or any `(images [N, C, H, W], labels [N])` pairs, into episodes, lazily.

    Args:
        tasks: A task set or another iterable. `Episode`s in it pass through unchanged.
        shot: The first `shot` images of each class are its support, and the rest its queries. `None`
            takes half, as learn2learn's examples do.
        image_size: The side of the uint8 tensors that come out. `None` gives PIL images.
        resize: As for `Episodes`.
        preprocessed: The images are already normalised for the model, so they stay float tensors.
            Otherwise they must be uint8, or floats from 0 to 1.
        seed: Seeds the shuffle of each episode, since learn2learn orders a task's images by class.
        name: The dataset name that the episodes carry.

    Returns:
        An episode for each task.

    Raises:
        DataError: If a task isn't such a pair, or a class has no image left for its queries.

    Examples:
        >>> import torch
        >>> from episodes import as_episodes
        >>> (task,) = as_episodes([(torch.rand(6, 3, 8, 8), torch.arange(6) % 2)], shot=1)
        >>> len(task.support), len(task.query)
        (2, 4)
    """
    check_resize(image_size, resize)
    if shot is not None and shot < 1:
        raise DataError(f"shot must be at least 1, not {shot}")
    generator = torch.Generator().manual_seed(seed)

    def pick(images: Any, rows: torch.Tensor) -> Images:
        if preprocessed:
            return torch.as_tensor(images)[rows].float().as_subclass(Normalised)
        return resize_all([read_image(images[row]) for row in rows.tolist()], image_size, resize)

    def convert(task: Any) -> Episode:
        if isinstance(task, Episode):
            return task
        if not isinstance(task, tuple | list) or len(task) != 2 or len(task[0]) != len(task[1]):
            raise DataError(f"{name}: a task must be (images, labels) of equal length; is LoadData missing?")
        classes, labels = torch.as_tensor(task[1]).cpu().flatten().unique(return_inverse=True)
        in_support = torch.zeros(len(labels), dtype=torch.bool)
        for label, given in enumerate(classes.tolist()):
            rows = (labels == label).nonzero().flatten()
            take = shot or max(len(rows) // 2, 1)
            if take >= len(rows):
                raise DataError(
                    f"{name}: class {given} has {len(rows)} images in a task, which leaves no query after "
                    f"{take} support images; give KShots the sum of shot and query"
                )
            in_support[rows[:take]] = True
        order = torch.randperm(len(labels), generator=generator)
        support, query = order[in_support[order]], order[~in_support[order]]
        names = tuple(map(str, classes.tolist()))
        return Episode(
            pick(task[0], support), labels[support], pick(task[0], query), labels[query], names, name
        )

    return (_Endless if is_endless(tasks) else map)(convert, tasks)


def each_episode(tasks: Iterable[Any]) -> Iterator[Episode]:
    """Episodes, from tasks in any of the `_FORMS`, single or in batches."""
    if isinstance(tasks, DataLoader) and is_endless(tasks):
        check_finite(tasks, "a DataLoader's")  # it would stop at the length that they claim

    def singles() -> Iterator[Any]:
        for batch in tasks:
            for task in _unbatched(batch):
                yield task if isinstance(task, Episode) or len(task) == 2 else _from_parts(*task)

    return as_episodes(singles())


def _unbatched(batch: Any) -> list[Any]:
    """Single tasks, each an `Episode` or a tuple of two, four or five parts."""
    if isinstance(batch, Episode):
        return [batch]
    if isinstance(batch, Mapping):
        for keys in (("train", "test"), ("support", "query")):
            if batch.keys() == set(keys):
                return _unbatched([part for key in keys for part in _pair(batch[key], key)])
        raise DataError(f"{_FORMS}, and this one has the keys {list(batch)}")
    if not isinstance(batch, tuple | list):
        raise DataError(f"{_FORMS}, and this one is a {type(batch).__name__}")
    if all(isinstance(each, Episode | Mapping) for each in batch):
        return [task for each in batch for task in _unbatched(each)]
    if len(batch) not in (2, 4, 5):
        raise DataError(f"{_FORMS}, and this one has {len(batch)} parts")
    return list(zip(*batch[:4], strict=True)) if getattr(batch[0], "ndim", 0) == 5 else [tuple(batch)]


def _pair(side: Any, key: str) -> Sequence[Any]:
    """Images and labels. Until a loader collates them, torchmeta keeps them as a dataset."""
    pair = list(zip(*side, strict=True)) if isinstance(side, torch.utils.data.Dataset) else side  # type: ignore[misc]
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise DataError(f"{_FORMS}, and this one's {key!r} isn't such a pair")
    return pair


def _from_parts(support: Any, labels: Any, query: Any, answers: Any, class_ids: Any = None) -> Episode:
    support, labels, query, answers = (
        as_batch(support),
        as_labels(labels),
        as_batch(query),
        as_labels(answers),
    )
    if len(query) != len(answers):
        raise ValueError(f"there are {len(query)} queries but {len(answers)} labels")
    classes = Classes.of(labels)
    names = tuple(map(str, classes.names))
    if class_ids is not None:
        if classes.names != list(range(len(class_ids))):
            raise DataError(f"{_FORMS}, and this one's fifth part has no id for each of the labels 0, 1, ...")
        names = tuple(str(plain_label(each)) for each in class_ids)
    return Episode(support, classes.columns(labels), query, classes.columns(answers), names, "tasks")


class _Tensors(torch.utils.data.Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, dataset: Dataset, size: int, resize: str) -> None:
        self._dataset, self._size, self._resize = dataset, size, resize

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        pixels = self._dataset.pixels([index], self._size, self._resize)[0]
        return pixels / 255, self._dataset.label(index)


def to_learn2learn(dataset: Dataset, image_size: int, *, resize: str = "antialias") -> Any:
    """A learn2learn `MetaDataset` of float tensors `[3, image_size, image_size]` from 0 to 1, and class ids.

    `MetaDataset(dataset)` works too, but it decodes every image to learn the labels, and its tasks
    can't stack PIL images.

    Args:
        dataset: What `open_dataset` returned.
        image_size: The side of the tensors.
        resize: As for `Episodes`.

    Raises:
        ImportError: If learn2learn isn't installed.

    Examples:
        >>> from episodes import open_dataset, to_learn2learn
        >>> to_learn2learn(open_dataset("examples"), 32)[0][0].shape  # doctest: +SKIP
        torch.Size([3, 32, 32])
    """
    check_resize(image_size or 0, resize)
    try:
        from learn2learn.data import MetaDataset
    except ImportError as error:
        raise ImportError(
            f"learn2learn can't be imported ({error}); docs/datasets.md says how to install it"
        ) from error
    members = {class_id: list(dataset.members(class_id)) for class_id in range(len(dataset.classes))}
    return MetaDataset(_Tensors(dataset, image_size, resize), labels_to_indices=members)
