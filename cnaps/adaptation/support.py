"""The labelled images: which of them count once, and which are held out together.

Only identical pixels under one label count once. Examples are held out together if they share a declared
group, their pixels, or a scene.
"""

import warnings
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from os import PathLike
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from cnaps.adaptation.look_alikes import components, find_scenes, thumbnails
from cnaps.compute.chunks import Chunks, outside_transforms
from cnaps.features.cache import digest
from cnaps.features.given import Rows
from cnaps.features.pixels import Pixels
from episodes.classes import Classes, Label, Labels, is_ordered
from episodes.errors import log, some_of
from episodes.images import LazyImage

Groups = Tensor | np.ndarray | Iterable[Hashable]

# Two values of a one-hot category differ in two columns, so this allows for two categories.
_NEARLY_EQUAL = 4


@dataclass(frozen=True, eq=False)
class Support:
    """N labelled images, or N rows of another model's features.

    Attributes:
        pixels: None in a saved classifier. Only what runs the backbone again needs them.
        keys: A digest of each example, which only its copies share.
        thumbnails: Grey [N, 48, 48], in which look-alikes are found. None for features.
        declared: Digests of the groups that each was declared to be in, which its copies share.
        positions: [N], among all the images that were given.
        given: How many those were.
        copies: How many of them were left out as copies.
        by_class: Whether the labels are classes, within which look-alikes stand out.
    """

    pixels: Pixels | None
    labels: list[Any]
    keys: list[str]
    thumbnails: Tensor | None
    declared: list[frozenset[str]]
    positions: Tensor
    given: int
    copies: int = 0
    by_class: bool = True

    @classmethod
    @torch.no_grad()
    @outside_transforms()
    def of(cls, pixels: Pixels, labels: Labels, groups: Groups | None, sources: Any = ()) -> Self:
        """`sources` are the images as they were given, for naming one that has several labels."""
        classes = Classes.of(labels)
        plain = [classes.names[column] for column in classes.columns(labels).tolist()]
        if len(pixels) != len(plain):
            raise ValueError(f"there are {len(pixels)} support images but {len(plain)} labels")
        if isinstance(pixels, Rows):
            keys, small = _row_keys(pixels[:].numpy()), None
        else:
            parts = list(Chunks().slices(len(pixels)))
            keys = [digest(image) for part in parts for image in pixels.raw(part)]
            small = torch.cat([thumbnails(pixels[part]) for part in parts]) if parts else None
            _name_contradictions(keys, plain, sources)
        declared = _shared_among_copies(keys, _declared(groups, len(keys)))
        return cls(pixels, plain, keys, small, declared, torch.arange(len(keys)), len(keys))

    def select(self, rows: list[int]) -> Self:
        if len(rows) == len(self.keys):
            return self
        return replace(
            self,
            pixels=self.pixels and self.pixels.select(torch.tensor(rows)),
            labels=[self.labels[row] for row in rows],
            keys=[self.keys[row] for row in rows],
            thumbnails=None if self.thumbnails is None else self.thumbnails[rows],
            declared=[self.declared[row] for row in rows],
            positions=self.positions[rows],
        )

    def distinct(self) -> Self:
        """With one of each set of copies that have the same label."""
        rows = self._first_copies()
        return replace(self.select(rows), copies=self.copies + len(self.keys) - len(rows))

    def joined(self, new: "Support", sources: Any = ()) -> "Support":
        """These examples and the new ones. One that comes again with another label takes that label."""
        assert new.pixels is not None
        pixels, old = self.pixels and self.pixels.joined(new.pixels), len(self.keys)
        keys = _row_keys(pixels[:].numpy()) if isinstance(pixels, Rows) else self.keys + new.keys
        small = [each for each in (self.thumbnails, new.thumbnails) if each is not None]
        both = Support(
            pixels,
            self.labels + new.labels,
            keys,
            torch.cat(small) if small else None,
            _shared_among_copies(keys, self.declared + new.declared),
            torch.cat([self.positions, self.given + new.positions]),
            self.given + new.given,
            self.copies,
            self.by_class,
        )
        # A row of features that many examples have is a common value, and no one item to correct.
        common = {key for key, count in Counter(keys[:old]).items() if count > 1 and not small}
        latest = {key: label for key, label in zip(keys[old:], new.labels, strict=True) if key not in common}
        outdated = {i for i, label in enumerate(self.labels) if latest.get(keys[i], label) != label}
        if corrected := {keys[i] for i in outdated}:
            again = [_name(sources, i) for i, key in enumerate(keys[old:]) if key in corrected]
            message = f"{len(again)} of these images were examples already: the new label wins"
            warnings.warn(f"{message} ({some_of(again)})", stacklevel=6)
        return both.select([row for row in range(len(keys)) if row not in outdated])

    def find_groups(self) -> Tensor | None:
        """Each example's group number [N], or None if each stands alone."""
        return self._groups

    @cached_property
    @outside_transforms()
    def _groups(self) -> Tensor | None:
        columns = Classes.of(self.labels).columns(self.labels) * self.by_class
        ties: list[list[Hashable]] = [
            [key, *names] for key, names in zip(self.keys, self.declared, strict=True)
        ]
        if self.thumbnails is not None and not all(self.declared):
            rows, joined = self._first_copies(), set[int]()
            scenes = find_scenes(self.thumbnails[rows], columns[rows])
            # A look that most examples share, as good parts under one camera do, is the queries' too.
            is_usual = (2 * scenes.bincount()[scenes] > len(scenes)) & (not self.by_class)
            for row, scene in compress(zip(rows, scenes.tolist(), strict=True), ~is_usual):
                # A scene may join a declared group, and never joins two.
                if not self.declared[row] or scene not in joined:
                    ties[row].append(scene)
                if self.declared[row]:
                    joined.add(scene)
        firsts = dict[Hashable, int]()
        pairs = [(row, firsts.setdefault(tie, row)) for row, own in enumerate(ties) for tie in own]
        roots = components(torch.tensor(pairs), len(ties))
        # One group for everything would leave nothing to compare an example with, so it is split by class.
        roots = roots if roots.any() else columns
        groups = roots.unique(return_inverse=True)[1]
        return groups if groups.max() + 1 < len(groups) else None

    def _first_copies(self) -> list[int]:
        firsts: dict[tuple[str, Label], int] = {}
        for row, pair in enumerate(zip(self.keys, self.labels, strict=True)):
            firsts.setdefault(pair, row)
        return list(firsts.values())


def _row_keys(features: np.ndarray) -> list[str]:
    """Equal rows [N, d] are copies only if no other row is nearly equal, as with embeddings.

    Where rows are equal by chance, as with yes and no, others are nearly equal, and queries repeat them too.
    """
    distinct, kinds = np.unique(features, axis=0, return_inverse=True)
    # Sorting has put each row beside those that start with the same values.
    apart = np.r_[True, (distinct[1:] != distinct[:-1]).sum(1) > _NEARLY_EQUAL, True]
    stands_alone = apart[1:] & apart[:-1]
    return [str(kind if stands_alone[kind] else -1 - row) for row, kind in enumerate(kinds.ravel().tolist())]


def _declared(groups: Any, count: int) -> list[frozenset[str]]:
    """Digests, so that a file can hold any kind of name, and shows no patient's."""
    if groups is None:
        return [frozenset()] * count
    if not is_ordered(groups):
        raise ValueError(f"groups must be a list with a value for each image, not {type(groups).__name__}")
    names = [each.tolist() if hasattr(each, "tolist") else each for each in groups]
    if len(names) != count:
        raise ValueError(f"there are {count} support images but {len(names)} groups")
    if not all(isinstance(name, Hashable) for name in names):
        raise ValueError("each group must be one value, such as a number or a text")

    def digests(name: Any) -> frozenset[str]:
        # An empty cell of a table is NaN or "", and turns the column's whole numbers into floats.
        if name is None or str(name) in ("", "nan", "<NA>", "NaT"):
            return frozenset()
        name = int(name) if isinstance(name, float) and name.is_integer() else name
        return name if isinstance(name, frozenset) else frozenset([digest("group", repr(name))])

    return list(map(digests, names))


def _shared_among_copies(keys: list[str], declared: list[frozenset[str]]) -> list[frozenset[str]]:
    by_key = defaultdict[str, frozenset[str]](frozenset)
    for key, names in zip(keys, declared, strict=True):
        by_key[key] |= names
    return [by_key[key] for key in keys]


def _name_contradictions(keys: list[str], labels: list[Label], sources: Any) -> None:
    said = defaultdict[str, dict[Label, int]](dict)
    for row, (key, label) in enumerate(zip(keys, labels, strict=True)):
        said[key].setdefault(label, row)
    for rows in (rows for rows in said.values() if len(rows) > 1):
        each = ", ".join(f"{_name(sources, row)} is {label}" for label, row in rows.items())
        log.warning("One picture has %d labels, and only one can be right: %s", len(rows), each)


def _name(sources: Any, row: int) -> str:
    source = sources[row] if isinstance(sources, Sequence) and row < len(sources) else None
    return str(source) if isinstance(source, str | PathLike | LazyImage) else f"image {row}"
