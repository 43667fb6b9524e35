"""The protocol of CoOp, Tip-Adapter and CLIP-LoRA: a few training images a class, and all test images."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from episodes.catalog import Catalog, ChainStore, ClassEntry
from episodes.dataset import Dataset
from episodes.errors import DataError, counted, log, some_of
from episodes.naming import SPLITS
from episodes.sampling.episode import Plan
from episodes.sampling.groups import linked
from episodes.sampling.sequence import ListedEpisodes

SEEDS = 3

_ENDS = (0.5, 0.7)  # of the train and valid images, as CoOp divides a dataset that has no splits


class FixedTest(ListedEpisodes):
    """Tasks whose examples come from `train`, and whose queries are all of `test`.

    There is a task for each shot and seed. Under one seed, a larger support set holds the smaller ones. A
    training image that is a copy of a test image, or shares its group, is never drawn. An evaluation gives
    each shot a row of its own, and embeds the queries once for methods whose features allow it.

    Args:
        train: The split that the examples are drawn from.
        test: A split with the same classes, or some of them.
        shot: Examples of each class: a number or several. A class that has fewer gives all, with a notice.
        seeds: How many support sets are drawn for each shot.
        seed: Picks those.
        query: Score a fixed sample of so many test images a class, and not all.
        image_size: As in `Episodes`.

    Raises:
        DataError: If `test` has a class that `train` lacks, or a class has no image to draw.

    Examples:
        >>> import numpy as np
        >>> from episodes import FixedTest, open_dataset
        >>> images = np.random.default_rng(0).integers(256, size=(2, 10, 8, 8), dtype="uint8")
        >>> train, test = (open_dataset((half, [0, 1] * 5)) for half in images)
        >>> tasks = FixedTest(train, test, shot=[1, 4])
        >>> [(len(task.support), len(task.query)) for task in tasks]
        [(2, 10), (2, 10), (2, 10), (8, 10), (8, 10), (8, 10)]
    """

    def __init__(
        self,
        train: Dataset,
        test: Dataset,
        shot: int | Sequence[int],
        seeds: int = SEEDS,
        seed: int = 0,
        *,
        query: int | None = None,
        image_size: int | None = None,
    ) -> None:
        self.train, self.shots = train, sorted({shot} if isinstance(shot, int) else set(shot))
        self.queries_a_class = query
        if not self.shots or min(*self.shots, seeds) < 1 or len(train.classes) < 2:
            raise DataError(
                f"a fixed test needs two classes, a shot and a seed, not {shot} shots and {seeds} seeds"
            )
        if query is not None and query < 1:
            raise DataError(f"query must be at least 1, not {query}")
        if unseen := sorted(set(test.classes) - set(train.classes)):
            raise DataError(
                f"{test.name}: a fixed test needs training images of the test classes, and there are none "
                f"of {some_of(unseen)}. Splits with different classes are for episodes"
            )
        joined, classes = _joined(train, test), np.arange(len(train.classes))
        sides = [np.split(np.array([*joined.members(c)]), [len(train.members(c))]) for c in classes.tolist()]
        rng = np.random.default_rng(0)
        queries = _shuffled([np.sort(rng.permutation(ids)[:query]) for _, ids in sides])
        renumbered = np.concatenate([ids for ids, _ in sides])  # from the ids of `train` to those of `joined`
        draws = [_draw(train, test, self.shots[-1], np.random.default_rng([seed, n])) for n in range(seeds)]
        plans = [
            Plan(0, classes, *_shuffled([renumbered[ids[:count]] for ids in drawn]), *queries, index=index)
            for index, (count, drawn) in enumerate(product(self.shots, draws))
        ]
        super().__init__([joined], plans, image_size)
        counts = zip(train.classes, map(len, draws[0]), strict=True)
        if short := [f"{name!r} has {count}" for name, count in counts if count < self.shots[-1]]:
            log.warning(f"{train.name}: fewer than {self.shots[-1]} examples can be drawn: {some_of(short)}")

    def shot_of(self, index: int) -> int:
        """The shot of the task with this number."""
        return self.shots[index * len(self.shots) // len(self)]


def split_images(dataset: Dataset, seed: int) -> dict[str, Dataset]:
    """Half of each class's images for train, a fifth for valid and the rest for test. Groups stay whole."""
    entries: dict[str, list[ClassEntry]] = {split: [] for split in SPLITS}
    for number, entry in enumerate(dataset.catalog.entries):
        if entry.groups is None:
            count = len(entry.keys)
            places = np.random.default_rng([seed % 2**64, number]).permutation(count) / max(count - 1, 1)
        else:
            places = np.array([np.random.default_rng([seed % 2**64, code]).random() for code in entry.groups])
        for side, split in enumerate(SPLITS):
            if (chosen := np.digitize(places, _ENDS) == side).any():
                groups = None if entry.groups is None else entry.groups[chosen]
                entries[split].append(
                    replace(entry, split=split, keys=np.asarray(entry.keys)[chosen], groups=groups)
                )
    return {
        split: Dataset(dataset.catalog.with_entries(each), split, True)
        for split, each in entries.items()
        if each
    }


def _draw(train: Dataset, test: Dataset, shot: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Up to `shot` ids for each class, passing over those that are linked to a test image."""
    orders = [rng.permutation(train.members(class_id)) for class_id in range(len(train.classes))]
    passed_over = 0
    while True:
        ids = np.concatenate([order[:shot] for order in orders])
        ours, theirs = linked([(train, ids), (test, np.arange(len(test)))])
        if not len(leaking := ids[np.isin(ours, theirs)]):
            break
        orders = [order[~np.isin(order, leaking)] for order in orders]
        passed_over += len(leaking)
    if empty := [name for name, order in zip(train.classes, orders, strict=True) if not len(order)]:
        raise DataError(
            f"{train.name}: every training image of {some_of(empty)} is a copy of a test image, or shares "
            "its group with one"
        )
    if passed_over:
        images = counted(passed_over, "training image")
        log.warning(
            f"{train.name}: passed over {images} with a copy, or an image of its group, among the queries"
        )
    return [order[:shot] for order in orders]


def _shuffled(by_label: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Ids and their labels, in a fixed order that says nothing about the label."""
    labels = np.repeat(np.arange(len(by_label)), list(map(len, by_label)))
    order = np.random.default_rng(0).permutation(len(labels))
    return np.concatenate(by_label)[order], labels[order]


def _joined(train: Dataset, test: Dataset) -> Dataset:
    """Each class's training images, and then its test images. Only the former keep their groups."""
    sizes = [1 + max(int(np.max(entry.keys)) for entry in each.catalog.entries) for each in (train, test)]
    tested = {entry.name: sizes[0] + np.asarray(entry.keys) for entry in test.catalog.entries}
    entries = []
    for entry in train.catalog.entries:
        queries = tested.get(entry.name, np.zeros(0, int))
        groups = None if entry.groups is None else np.concatenate([entry.groups, np.full(len(queries), -1)])
        entries.append(ClassEntry(entry.name, None, np.concatenate([entry.keys, queries]), groups))
    store = ChainStore([train.catalog.store, test.catalog.store], sizes)
    return Dataset(Catalog(test.name, entries, store), test.split, False)
