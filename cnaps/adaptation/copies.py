"""Which examples count once, and which are held out together.

Only identical pixels under one label count once. Examples are held out together if they share a declared
group, their pixels, or a scene.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

from cnaps.adaptation.look_alikes import find_scenes, thumbnails
from cnaps.compute.chunks import Chunks
from cnaps.features.cache import digest
from cnaps.features.given import Rows
from cnaps.features.pixels import Pixels
from episodes.classes import Labels, as_labels, is_ordered
from episodes.errors import log
from episodes.images import LazyImage

Groups = Tensor | np.ndarray | Iterable[Hashable]
Declared = frozenset[Hashable]
"""The groups that an example was declared to be in. It has several if its copies were."""

# Two values of a one-hot category differ in two columns, so this allows for two categories.
_NEARLY_EQUAL = 4


class Contents(NamedTuple):
    """A key for each example, which only its copies share, and the thumbnails [N, 48, 48] of images."""

    keys: Sequence[Hashable]
    thumbnails: Tensor | None

    @classmethod
    @torch.no_grad()
    def of(cls, pixels: Pixels) -> "Contents":
        if isinstance(pixels, Rows):
            return cls(_row_keys(pixels[:].numpy()), None)
        keys, small = list[str](), []
        for part in Chunks().slices(len(pixels)):
            images = pixels[part].cpu()
            keys += map(digest, images)
            small.append(thumbnails(images))
        return cls(keys, torch.cat(small))


def _row_keys(features: np.ndarray) -> list[Hashable]:
    """Equal rows [N, d] are copies only if no other row is nearly equal, as with embeddings.

    Where rows are equal by chance, as with yes and no, others are nearly equal, and queries repeat them too.
    """
    distinct, kinds = np.unique(features, axis=0, return_inverse=True)
    # Sorting has put each row beside those that start with the same values.
    apart = np.r_[True, (distinct[1:] != distinct[:-1]).sum(1) > _NEARLY_EQUAL, True]
    stands_alone = apart[1:] & apart[:-1]
    return [kind if stands_alone[kind] else -1 - row for row, kind in enumerate(kinds.ravel().tolist())]


class Origins(NamedTuple):
    """How the N examples relate to the images that were given.

    Attributes:
        positions: [N], among those images.
        given: How many there were.
        copies: How many were left out as copies.
        declared: Each example's declared groups.
        contradictions: The positions of each picture that was given under several labels.
    """

    positions: Tensor
    given: int
    copies: int
    declared: Sequence[Declared]
    contradictions: Sequence[list[int]] = ()


def declared_groups(groups: Groups | None, count: int) -> list[Declared]:
    """The group of each of `count` images, which may have none."""
    if groups is None:
        return [frozenset()] * count
    if not is_ordered(groups):
        raise ValueError(f"groups must be a list with a value for each image, not {type(groups).__name__}")
    names: list[Any] = [each.tolist() if hasattr(each, "tolist") else each for each in groups]
    if len(names) != count:
        raise ValueError(f"there are {count} support images but {len(names)} groups")
    if not all(isinstance(name, Hashable) for name in names):
        raise ValueError("each group must be one value, such as a number or a text")
    # An empty cell of a table is NaN or "", and must not tie its images together.
    is_empty = [name is None or str(name) in ("", "nan", "<NA>", "NaT") for name in names]
    return [
        name if isinstance(name, frozenset) else frozenset([] if empty else [name])
        for name, empty in zip(names, is_empty, strict=True)
    ]


def shared_among_copies(keys: Sequence[Hashable], declared: Sequence[Declared]) -> list[Declared]:
    """What was declared of an image holds for its copies."""
    by_key = defaultdict[Hashable, Declared](frozenset)
    for key, names in zip(keys, declared, strict=True):
        by_key[key] |= names
    return [by_key[key] for key in keys]


def distinct_examples(
    contents: Contents, columns: Tensor, declared: Sequence[Declared], merge: bool
) -> tuple[Origins, Tensor | None]:
    """The examples that count, and their group numbers [n], or None if each stands alone.

    Args:
        columns: The examples' classes [N].
        merge: Keep one of the copies that have the same label.
    """
    keys, columns, declared = contents.keys, columns.cpu(), shared_among_copies(contents.keys, declared)
    firsts = defaultdict[Hashable, dict[int, int]](dict)
    for position, (key, column) in enumerate(zip(keys, columns.tolist(), strict=True)):
        firsts[key].setdefault(column, position)
    distinct = sorted(position for each in firsts.values() for position in each.values())
    kept = distinct if merge else list(range(len(keys)))

    ties = [[("copy", key), *(("group", name) for name in declared[i])] for i, key in enumerate(keys)]
    if contents.thumbnails is not None and not all(declared):
        scenes, anchored = find_scenes(contents.thumbnails[distinct], columns[distinct]).tolist(), set()
        for position, scene in zip(distinct, scenes, strict=True):
            # A scene may join a declared group, and never joins two.
            if not declared[position] or scene not in anchored:
                ties[position].append(("scene", scene))
            anchored |= {scene} if declared[position] else set()
    contradictions = [list(each.values()) for each in firsts.values() if len(each) > 1]
    origins = Origins(
        torch.tensor(kept), len(keys), len(keys) - len(kept), [declared[i] for i in kept], contradictions
    )
    return origins, _group_numbers(_connected(ties)[kept], columns[kept])


def name_contradictions(contradictions: Iterable[list[int]], images: Any, labels: Labels) -> None:
    """Say which of these images are one picture under several labels."""
    for positions in contradictions:
        each = [f"{name_of(images, i)} is {as_labels(labels)[i]}" for i in positions]
        log.warning("One picture has %d labels, and only one can be right: %s", len(each), ", ".join(each))


def name_of(images: Any, position: int) -> str:
    is_file = isinstance(images, Sequence) and isinstance(images[position], str | PathLike | LazyImage)
    return str(images[position]) if is_file else f"image {position}"


def _connected(ties: Sequence[Sequence[Hashable]]) -> Tensor:
    """A number [N] for each example, shared by those that have a tie in common."""
    sets, firsts = DisjointSet(range(len(ties))), dict[Hashable, int]()
    for position, own in enumerate(ties):
        for tie in own:
            sets.merge(position, firsts.setdefault(tie, position))
    return torch.tensor([sets[position] for position in range(len(ties))])


def _group_numbers(components: Tensor, columns: Tensor) -> Tensor | None:
    # One group for everything would leave nothing to compare an example with, so it is split by class.
    groups = (columns if len(components.unique()) == 1 else components).unique(return_inverse=True)[1]
    return groups if groups.max() + 1 < len(groups) else None
