"""A numbered sequence of episodes from one dataset or a mixture."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

from episodes.dataset import Dataset
from episodes.errors import DataError
from episodes.images import check_resize, read_image, resize_all
from episodes.sampling.episode import Episode, Images, Plan
from episodes.sampling.protocol import MIN_WAY, Sampler, Shape
from episodes.sampling.seeding import seeded_globals

_EPOCH = 2**40  # between the numbers of two epochs' first episodes


class Episodes(torch.utils.data.Dataset[Episode]):
    """Episodes by number. `episodes[i]` depends on the arguments, `set_epoch` and `i` alone.

    Neither a group nor copies of one image are ever in both the support set and the queries.
    Each `for` loop over a train split gets new episodes, and one over any other data gets the same again.

    Args:
        datasets: What `open_dataset` or `open_datasets` returned. An episode comes from one of them.
        way: Classes in an episode: a number, or `(low, high)` with both ends included and `high`
            capped at the dataset's classes. `None` follows Meta-Dataset, hierarchies included.
        shot: Support images of each class, as a number or a range that is drawn from once an
            episode. `None` gives Meta-Dataset's uneven shots.
        query: Queries of each class. `None` gives 10, or as many as the episode's smallest class allows.
        seed: Picks the sequence.
        weights: The relative frequency of each dataset. They are equal by default.
        image_size: Gives uint8 tensors `[N, 3, image_size, image_size]`. `None` gives PIL images.
        resize: A method of `resize_image`. `"meta-dataset"` gives the pixels of the original models.
        augment: A transform, which gets each PIL image before the resize, or `True` for a mild crop and
            colour change. The global generators of torch, NumPy and `random` are seeded for it.
        max_way: The largest way when `way` is `None`.
        max_support: The largest support set when `shot` is `None`.
        length: How many episodes an epoch has. `None` means no end, and so no `len`.

    Raises:
        DataError: If a dataset has too few classes or images for such episodes.

    Examples:
        >>> from episodes import Episodes, open_dataset
        >>> tasks = Episodes(open_dataset("birds", "test"), way=5, shot=2, query=3, image_size=32)
        >>> tasks[0].support.shape
        torch.Size([10, 3, 32, 32])
    """

    _epoch = _loops = 0
    _has_epochs = False  # as for a subclass that lists its plans

    def __init__(
        self,
        datasets: Dataset | Sequence[Dataset],
        way: int | Sequence[int] | None = None,
        shot: int | Sequence[int] | None = None,
        query: int | None = None,
        seed: int = 0,
        *,
        weights: Sequence[float] | None = None,
        image_size: int | None = None,
        resize: str = "antialias",
        augment: Callable[[Image.Image], Any] | bool | None = None,
        max_way: int = 50,
        max_support: int = 500,
        length: int | None = None,
    ) -> None:
        self.datasets: list[Dataset] = list(datasets) if isinstance(datasets, Sequence) else [datasets]
        if not self.datasets or not all(isinstance(dataset, Dataset) for dataset in self.datasets):
            raise DataError("Episodes takes one or more datasets from open_dataset or open_datasets")
        check_resize(image_size, resize)
        if not (augment is None or isinstance(augment, bool) or callable(augment)):
            raise DataError(f"augment must be a transform or True, not {augment!r}")
        shape = Shape(
            _span("way", way),
            _span("shot", shot),
            None if query is None else _whole("query", query, 1),
            _whole("max_way", max_way, MIN_WAY if way is None else 1),
            _whole("max_support", max_support, 1),
        )
        self._samplers = [Sampler(dataset, shape) for dataset in self.datasets]
        widest = min(shape.way[1] if shape.way else max_way, max(len(d.classes) for d in self.datasets))
        if shot is None and max_support < widest:
            raise DataError(f"max_support={max_support} leaves no image for each of up to {widest} classes")
        self._shares = _shares(weights, len(self.datasets))
        self._seed = _whole("seed", seed, 0)
        self._length = None if length is None else _whole("length", length, 0)
        self._has_epochs = any(dataset.split not in ("valid", "test") for dataset in self.datasets)
        self.image_size = image_size
        self.resize = resize
        self.transform = _mild_augmentation(image_size or 224) if augment is True else augment or None

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("these episodes have no end; pass length= to give them one")
        return self._length

    def __bool__(self) -> bool:
        return self._length != 0

    def __iter__(self) -> Iterator[Episode]:
        first = self._loops * _EPOCH
        self._loops += any(dataset.split == "train" for dataset in self.datasets)
        for index in count() if self._length is None else range(self._length):
            yield self._later(index, first)

    def set_epoch(self, epoch: int) -> None:
        """Go to that epoch's episodes, as Accelerate does. Valid and test splits keep theirs."""
        self._epoch, self._loops = _whole("epoch", epoch, 0) if self._has_epochs else 0, 0

    def loader(self, **options: Any) -> DataLoader[Episode]:
        """A `DataLoader` of single episodes, which are new in each epoch unless the split is valid or test.

        Args:
            **options: For the `DataLoader`, such as `num_workers` or `pin_memory`.

        Examples:
            >>> from episodes import Episodes, open_dataset
            >>> loader = Episodes(open_dataset("birds", "train"), 3, 1, length=2).loader()
            >>> [len(task.support) for epoch in range(2) for task in loader]
            [3, 3, 3, 3]
        """
        epochs = _Epochs(self, _EPOCH if self._has_epochs else 0)
        # Batches of one, since Accelerate drops the sampler of a loader that has no batch size.
        return DataLoader(epochs, sampler=epochs, collate_fn=operator.itemgetter(0), **options)

    def _later(self, index: int, offset: int) -> Episode:
        return self.load(self._drawn(self._epoch * _EPOCH + offset + index)) if offset else self[index]

    def __getitem__(self, index: int) -> Episode:
        return self.load(self.plan(index))

    def plan(self, index: int) -> Plan:
        """Choose the images of an episode. They are read only as far as it takes to tell copies.

        Raises:
            IndexError: If there is no such episode.
            DataError: If groups or copies leave no way to keep support and query apart.
        """
        number = operator.index(index)
        if number < 0 and self._length:
            number += self._length
        if number < 0 or (self._length is not None and number >= self._length):
            raise IndexError(f"there is no episode {index}")
        return self._drawn(self._epoch * _EPOCH + number)

    def _drawn(self, number: int) -> Plan:
        rng = self._rng(number, stream=0)
        dataset = int(rng.choice(len(self.datasets), p=self._shares))
        class_ids, support, query = self._samplers[dataset].draw(rng)
        return Plan(dataset, class_ids, *_shuffled(rng, support), *_shuffled(rng, query), index=number)

    def load(self, plan: Plan) -> Episode:
        """Read the images of a plan, and augment them if that was asked for."""
        dataset = self.datasets[plan.dataset]
        return Episode(
            self._images(plan, plan.support_ids, stream=1),
            torch.tensor(plan.support_labels, dtype=torch.int64),
            self._images(plan, plan.query_ids, stream=2),
            torch.tensor(plan.query_labels, dtype=torch.int64),
            tuple(dataset.classes[class_id] for class_id in plan.class_ids),
            dataset.name,
        )

    def read(self, dataset: int, ids: Iterable[int]) -> Images:
        """Images of `datasets[dataset]` in the form that episodes hold them, never augmented."""
        if self.image_size is None:
            return [self.datasets[dataset][index][0] for index in ids]
        return self.datasets[dataset].pixels(ids, self.image_size, self.resize)

    def _images(self, plan: Plan, ids: np.ndarray, stream: int) -> Images:
        if self.transform is None or len(ids) == 0:
            return self.read(plan.dataset, ids)
        with seeded_globals(int(self._rng(plan.index, stream).integers(2**63))):
            images = [read_image(self.transform(self.datasets[plan.dataset][index][0])) for index in ids]
        return resize_all(images, self.image_size, self.resize)

    def _rng(self, index: int, stream: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=(stream, index)))


class _Epochs(torch.utils.data.Dataset[Episode], torch.utils.data.Sampler[int]):
    """A loader's sampler and dataset. The epoch is part of each number, so that workers keep no state."""

    def __init__(self, episodes: Episodes, stride: int) -> None:
        self._episodes, self._stride, self._length, self._epoch = episodes, stride, len(episodes), 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        first = self._epoch * self._stride
        self._epoch += 1
        yield from range(first, first + self._length)

    def __getitem__(self, number: int) -> Episode:
        index = number % _EPOCH
        return self._episodes._later(index, number - index)  # noqa: SLF001


def _mild_augmentation(size: int) -> Any:
    """A crop and a colour change. It has no flip, which would turn one character or sign into another."""
    from torchvision.transforms import v2  # takes a second or two to import

    return v2.Compose([v2.RandomResizedCrop(size, scale=(0.7, 1.0)), v2.ColorJitter(0.2, 0.2, 0.2)])


def _shuffled(rng: np.random.Generator, by_label: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Image ids and their labels, in an order that says nothing about the label."""
    labels = np.repeat(np.arange(len(by_label)), [len(ids) for ids in by_label])
    order = rng.permutation(len(labels))
    return np.concatenate(by_label)[order], labels[order]


def _whole(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise DataError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def _span(name: str, value: int | Sequence[int] | None) -> tuple[int, int] | None:
    if value is None:
        return None
    ends = [_whole(name, end, 1) for end in (value if isinstance(value, list | tuple) else (value, value))]
    if len(ends) != 2 or ends[0] > ends[1]:
        raise DataError(f"{name} must be a number or a range (low, high), not {value!r}")
    return ends[0], ends[1]


def _shares(weights: Sequence[float] | None, datasets: int) -> np.ndarray:
    shares = np.ones(datasets) if weights is None else np.array(weights, float)
    if shares.shape != (datasets,):
        raise DataError(f"there are {datasets} datasets but {shares.size} weights")
    if not (np.isfinite(shares).all() and shares.min() >= 0 and shares.sum() > 0):
        raise DataError(f"weights must be finite, not negative and not all zero, but are {weights}")
    return shares / shares.sum()


class ListedEpisodes(Episodes):
    """These plans, in this order. Nothing is drawn, so the datasets need not suit any sampler."""

    def __init__(self, datasets: list[Dataset], plans: list[Plan], image_size: int | None) -> None:
        self.datasets, self._plans = datasets, plans
        self.image_size, self.resize, self.transform = image_size, "antialias", None
        check_resize(self.image_size, self.resize)

    def __len__(self) -> int:
        return len(self._plans)

    def __bool__(self) -> bool:
        return bool(self._plans)

    def __iter__(self) -> Iterator[Episode]:
        return map(self.load, self._plans)

    def plan(self, index: int) -> Plan:
        return self._plans[index]
