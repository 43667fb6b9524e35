"""Keeping each group, such as one video or the copies of one image, on one side of an episode."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from episodes.catalog import Store
from episodes.dataset import Dataset


def support_room(groups: np.ndarray, query: int) -> int:
    """The most support images that a class has left once whole groups cover `query` queries."""
    sizes, repeats = np.unique(np.unique(groups, return_counts=True)[1], return_counts=True)
    totals = 1  # bit t is set if some groups hold t images together
    for size, repeat in zip(sizes.tolist(), repeats.tolist(), strict=True):
        for _ in range(min(repeat, query)):
            totals |= totals << size
    enough = totals >> query
    return len(groups) - query - _lowest_bit(enough) if enough else 0


def draw_apart(
    rng: np.random.Generator, groups: np.ndarray, shot: int, query: int, is_query: dict[int, bool]
) -> tuple[np.ndarray, np.ndarray] | None:
    """Draw the positions of one class's support and query images, or `None` if they can't be had.

    A group can span classes, so `is_query` carries the sides of the episode's groups from class to class.
    """
    codes, inverse, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    taken = np.array([is_query.get(code, -1) for code in codes.tolist()], int)  # 1 query, 0 support, -1 free
    need_query, need_support = query - int(sizes[taken == 1].sum()), shot - int(sizes[taken == 0].sum())
    free = np.flatnonzero(taken == -1)
    # Larger groups come up more often, which keeps the images near to equally likely. More
    # groups than there are images to draw are never needed.
    free = free[np.argsort(rng.exponential(size=len(free)) / sizes[free])][: shot + query]
    counts = sizes[free].tolist()
    totals = [1]  # totals[n]: what the last n groups can add up to, as bits
    for count in reversed(counts):
        totals.append(totals[-1] | totals[-1] << count)

    def possible(groups_left: int, queries: int, supports: int) -> bool:
        queries = max(queries, 0)
        enough = totals[groups_left] >> queries
        return (
            bool(enough) and totals[groups_left].bit_length() - 1 - queries - _lowest_bit(enough) >= supports
        )

    if not possible(len(counts), need_query, need_support):
        return None
    for done, (group, count) in enumerate(zip(free, counts, strict=True), 1):
        left = len(counts) - done
        can_query = possible(left, need_query - count, need_support)
        can_support = possible(left, need_query, need_support - count)
        taken[group] = can_query and (not can_support or rng.random() < query / (query + shot))
        if taken[group]:
            need_query -= count
        else:
            need_support -= count
    support_at = rng.choice(np.flatnonzero(taken[inverse] == 0), shot, replace=False)
    query_at = rng.choice(np.flatnonzero(taken[inverse] == 1), query, replace=False)
    is_query.update(dict.fromkeys(groups[support_at].tolist(), False))
    is_query.update(dict.fromkeys(groups[query_at].tolist(), True))
    return support_at, query_at


def _lowest_bit(bits: int) -> int:
    return (bits & -bits).bit_length() - 1


def linked(parts: Sequence[tuple[Dataset, Iterable[int]]]) -> list[np.ndarray]:
    """A code for each image of each (dataset, ids). Copies share one, and so do the images of a group.

    The datasets are splits of one source, or else have no groups.
    """
    listed = [(dataset, np.fromiter(ids, int)) for dataset, ids in parts]
    starts = np.cumsum([0, *(len(ids) for _, ids in listed)])
    codes = np.concatenate([dataset.groups(ids) for dataset, ids in listed])
    codes = np.where(codes < 0, -1 - np.arange(len(codes)), codes)
    images = [
        (dataset.catalog.store, dataset.key(index)) for dataset, ids in listed for index in ids.tolist()
    ]
    return np.split(joined(codes, find_copies(images)), starts[1:-1])


def find_copies(images: Sequence[tuple[Store, int]]) -> list[list[int]]:
    """The positions of each set of copies. Only images whose fingerprints match are decoded to make sure."""
    prints = [store.fingerprint(key) for store, key in images]
    counts = Counter(filter(None, prints))
    is_mixed = len(set(map(type, counts))) > 1  # a JPEG's fingerprint can't be compared with a PNG's
    alike = defaultdict(list)
    for position, ((store, key), mark) in enumerate(zip(images, prints, strict=True)):
        if (is_mixed or counts[mark] > 1) and (digest := store.digest(key)):
            alike[digest].append(position)
    return [positions for positions in alike.values() if len(positions) > 1]


def joined(codes: np.ndarray, copies: Iterable[Sequence[int]]) -> np.ndarray:
    """Group codes in which the groups that hold copies of one image, given by position, have become one."""
    parents: dict[int, int] = {}

    def root(code: int) -> int:
        while code in parents:
            code = parents[code]
        return code

    for positions in copies:
        first, *others = sorted({root(int(codes[position])) for position in positions})
        parents |= dict.fromkeys(others, first)
    codes, moved = codes.copy(), np.isin(codes, list(parents))
    codes[moved] = list(map(root, codes[moved].tolist()))
    return codes
