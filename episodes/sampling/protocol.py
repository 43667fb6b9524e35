"""Choosing the classes and images of an episode from one dataset."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from episodes.dataset import Dataset
from episodes.errors import DataError, counted, log, some_of
from episodes.sampling.groups import draw_apart, find_copies, joined, support_room

# Meta-Dataset's constants (Triantafillou et al. 2020).
MIN_WAY = 5
MAX_QUERY = 10
MAX_LEAVES = 392
MAX_CONTRIBUTION = 100

_ATTEMPTS = 200  # only copies, and groups that span classes, can make a draw fail

Groups = list[np.ndarray | None]  # of each class in an episode
Draw = tuple[np.ndarray, list[np.ndarray], list[np.ndarray]]


@dataclass(frozen=True)
class Shape:
    """The sizes asked for. Ranges include both ends, and `None` leaves a size to the variable protocol."""

    way: tuple[int, int] | None
    shot: tuple[int, int] | None
    query: int | None
    max_way: int
    max_support: int


class Sampler:
    """Draws episodes of one shape from one dataset, and refuses at once if it is too small for them."""

    def __init__(self, dataset: Dataset, shape: Shape) -> None:
        self._dataset = dataset
        self._shape = shape
        self._title = f"{dataset.name} ({dataset.split})" if dataset.split else dataset.name
        self._entries = dataset.catalog.entries
        self._sizes = np.array([len(entry.keys) for entry in self._entries])
        self._hierarchy = "flat" if shape.way else dataset.catalog.hierarchy
        self._ways = shape.way or (MIN_WAY, shape.max_way)
        self._pools = self._find_pools()
        self._told: set[str] = set()
        self._check_sizes()
        if any(entry.groups is not None for entry in self._entries):
            self.draw(np.random.default_rng(0))  # groups that span classes can rule out every episode

    def draw(self, rng: np.random.Generator) -> Draw:
        """Class ids in random order, and the dataset indices of each class's support and of its queries.

        Only images that are drawn are read. If copies fall on both sides, those found so far count as groups,
        and the images are drawn again. So an episode without such a leak never depends on any copies.
        """
        class_ids, cause = None, "its groups span classes so widely"
        seen: set[int] = set()
        for _ in range(_ATTEMPTS):
            if class_ids is None:
                class_ids = self._draw_classes(rng)
                groups = [self._entries[class_id].groups for class_id in class_ids]
            if not (drawn := self._draw_images(rng, class_ids, groups)):
                if seen:
                    self._tell(
                        "short", "a class is passed over where its copies leave too few different images"
                    )
                class_ids = None
                continue
            support, query = (np.concatenate(side).tolist() for side in drawn[1:])
            if not any(each[0] < len(support) <= each[-1] for each in self._copies(support + query)):
                return drawn
            seen.update(support, query)
            groups, cause = self._with_copies(class_ids, seen), "so many of its images are copies"
        raise DataError(
            f"{self._title}: {cause} that none of {_ATTEMPTS} draws kept support and query apart; use finer "
            "groups or more images, or a smaller way, shot or query"
        )

    def _copies(self, ids: list[int]) -> list[list[int]]:
        dataset = self._dataset
        copies = find_copies([(dataset.catalog.store, dataset.key(index)) for index in ids])
        if copies:
            pair = " and ".join(dataset.locate(ids[position]) for position in copies[0][:2])
            self._tell("copies", f"it holds copies, such as {pair}; they stay on one side of each task")
        return copies

    def _with_copies(self, class_ids: np.ndarray, seen: set[int]) -> Groups:
        """The classes' groups, joined wherever images that were seen are copies."""
        members = np.concatenate([np.array(self._dataset.members(class_id)) for class_id in class_ids])
        places = np.flatnonzero(np.isin(members, list(seen)))
        copies = [places[each].tolist() for each in self._copies(members[places].tolist())]
        codes = joined(self._dataset.groups(members), copies)
        return list(np.split(codes, np.cumsum(self._sizes[class_ids])[:-1]))

    def _tell(self, topic: str, notice: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            log.warning(f"{self._title}: {notice}")

    def _draw_images(self, rng: np.random.Generator, class_ids: np.ndarray, groups: Groups) -> Draw | None:
        if not (sizes := self._draw_sizes(rng, self._sizes[class_ids], groups)):
            return None
        shots, query = sizes
        support, queries = [], []
        is_query: dict[int, bool] = {}
        for class_id, shot, codes in zip(class_ids.tolist(), shots.tolist(), groups, strict=True):
            members = self._dataset.members(class_id)
            if codes is None:
                drawn = rng.choice(len(members), shot + query, replace=False)
                sides = drawn[:shot], drawn[shot:]
            elif apart := draw_apart(rng, codes, shot, query, is_query):
                sides = apart
            else:
                return None
            support.append(members.start + sides[0])
            queries.append(members.start + sides[1])
        return class_ids, support, queries

    def _draw_classes(self, rng: np.random.Generator) -> np.ndarray:
        pool = self._pools[rng.integers(len(self._pools))]
        most = min(self._ways[1], len(pool))
        way = most if self._hierarchy == "dag" else rng.integers(self._ways[0], most + 1)
        return rng.choice(pool, way, replace=False)

    def _draw_sizes(
        self, rng: np.random.Generator, sizes: np.ndarray, groups: Groups
    ) -> tuple[np.ndarray, int] | None:
        """The shot of each class, and the number of queries that every class gets."""
        shape, way = self._shape, len(sizes)
        shot = int(rng.integers(shape.shot[0], shape.shot[1] + 1)) if shape.shot else None
        query = shape.query or min(MAX_QUERY, int(sizes.min() - shot if shot else sizes.min() // 2))
        while (room := _room(sizes, groups, query)).min() < (shot or 1):
            if query == (shape.query or 1):
                return None
            query -= 1  # whole groups take more than their share
        if shot:
            return np.full(way, shot), query
        wanted = np.floor(rng.random() * np.minimum(room, MAX_CONTRIBUTION) + 1).sum()
        budget = min(shape.max_support, wanted)
        shares = sizes * np.exp(rng.uniform(np.log(0.5), np.log(2), way))
        return np.minimum(room, np.floor(shares / shares.sum() * (budget - way)).astype(int) + 1), query

    def _find_pools(self) -> list[np.ndarray]:
        """The sets of classes from which an episode takes all of its own."""
        count, least = len(self._entries), self._ways[0]
        if count < least:
            how = "; its classes were split 60/20/20 by a seed" if self._dataset.split_is_seeded else ""
            classes = counted(count, "class", "classes")
            raise DataError(f"{self._title} has {classes}, and {least}-way episodes need {least}{how}")
        if self._hierarchy == "flat":
            return [np.arange(count)]
        below = defaultdict(list)
        for class_id, entry in enumerate(self._entries):
            for ancestor in entry.ancestors:
                below[ancestor].append(class_id)
        most = MAX_LEAVES if self._hierarchy == "dag" else count
        pools = [np.array(ids) for ids in below.values() if least <= len(ids) <= most]
        if not pools:
            raise DataError(
                f"{self._title}: variable episodes stay within a superclass of {least} to {most} classes, "
                f"and the largest has {max(map(len, below.values()), default=0)}; give a way to ignore them"
            )
        return pools

    def _check_sizes(self) -> None:
        shot, query = self._shape.shot[1] if self._shape.shot else 1, self._shape.query or 1
        names, sizes = self._dataset.classes, self._sizes
        need = f"{shot} support and {query} query images"
        if small := [f"{names[c]!r} has {sizes[c]}" for c in np.flatnonzero(sizes < shot + query)]:
            raise DataError(
                f"{self._title}: {len(small)} of {len(names)} classes have too few images for {need}: "
                f"{some_of(small)}. Ask for fewer, or leave them out with min_images={shot + query}"
            )
        room = _room(sizes, [entry.groups for entry in self._entries], query)
        if stuck := [
            f"{entry.name!r} has {len(entry.keys)} images in {len(set(entry.groups))} groups"
            for entry, left in zip(self._entries, room, strict=True)
            if entry.groups is not None and left < shot
        ]:
            raise DataError(
                f"{self._title}: {len(stuck)} of {len(names)} classes can't give {need} from separate "
                f"groups: {some_of(stuck)}"
            )


def _room(sizes: np.ndarray, groups: Groups, query: int) -> np.ndarray:
    """How many support images each class can give beside `query` queries."""
    pairs = zip(sizes, groups, strict=True)
    return np.array([size - query if codes is None else support_room(codes, query) for size, codes in pairs])
