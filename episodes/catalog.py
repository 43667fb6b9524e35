"""What every kind of source is read into: a store of images, and a list of classes in splits."""

import hashlib
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, Literal, Self

import numpy as np
import torch
from PIL import Image

from episodes.errors import DataError, MissingSplit, log, some_of
from episodes.images import LazyImage, resize_image
from episodes.naming import SPLITS

IN_MEMORY = "images in memory"
Hierarchy = Literal["flat", "two-level", "dag"]
ClassKey = tuple[str, str | None, tuple[str, ...]]  # a class's name, split and ancestors


class Store(ABC):
    """Images by integer key. A store must survive pickling and forking."""

    decodes = True  # whether `sign` has to decode the image

    @abstractmethod
    def image(self, key: int) -> Image.Image:
        """The image as RGB, or a `DataError` that says where it is."""

    @abstractmethod
    def locate(self, key: int) -> str:
        """Where a user would look for the image."""

    def pixels(self, keys: Sequence[int], size: int, resize: str) -> torch.Tensor:
        """The images as a uint8 tensor `[len(keys), 3, size, size]`."""
        batch = torch.empty(len(keys), 3, size, size, dtype=torch.uint8)
        for row, key in enumerate(keys):
            batch[row] = resize_image(self.image(key), size, resize)
        return batch

    def lazy(self, key: int) -> LazyImage:
        return LazyImage(self.locate(key), load=partial(self.image, key))

    def files(self) -> Iterable[str]:
        """The files that the images are read from, which no output may replace."""
        return ()

    def absent(self, key: int) -> str | None:
        """The missing file, if this image's class is known to have none. Reads no image."""
        return None

    def digest(self, key: int) -> bytes | None:
        """A hash of the pixels. None if the image is corrupt, or of one colour and so nobody's copy."""
        if key not in self._digests:
            self._digests[key] = None
            with suppress(DataError):  # whoever reads the image reports that
                image = self.image(key)
                if not image.getcolors(1):
                    self._digests[key] = hashlib.sha256(b"%d " % image.width + image.tobytes()).digest()[:12]
        return self._digests[key]

    def fingerprint(self, key: int) -> Hashable:
        """What copies share and other images rarely do. A store may have one that costs no decoding."""
        return self.digest(key)

    def sign(self, key: int) -> object:
        """A plain value that changes with the image's content, and not with its name or place."""
        return self.fingerprint(key)

    def listed(self, key: int) -> object:
        """What is known of the image without reading it, and stays the same when the source moves."""
        return None

    @cached_property
    def _digests(self) -> dict[int, bytes | None]:
        return {}


def _forwarded(method: str) -> Any:
    """A method of `ChainStore` that asks the store which holds the key."""

    def forward(self: "ChainStore", key: int) -> Any:
        number = bisect_right(self.starts, key) - 1
        return getattr(self._stores[number], method)(key - self.starts[number])

    forward.__name__ = method  # pickle finds a bound method by its name
    return forward


class ChainStore(Store):
    """Several stores of these sizes, one after the other."""

    image, locate, lazy, absent = map(_forwarded, ("image", "locate", "lazy", "absent"))
    fingerprint, sign, listed = map(_forwarded, ("fingerprint", "sign", "listed"))

    def __init__(self, stores: Sequence[Store], sizes: Iterable[int]) -> None:
        self._stores, self.starts = stores, [0, *accumulate(sizes)]
        self.decodes = any(store.decodes for store in stores)

    def files(self) -> Iterable[str]:
        return (file for store in self._stores for file in store.files())


@dataclass(frozen=True, eq=False)
class ClassEntry:
    """The images of one class in one split."""

    name: str
    split: str | None
    keys: range | np.ndarray  # a range where possible, so that memory doesn't grow with the images
    groups: np.ndarray | None = None  # a code for each key, unique to its group in the whole source
    ancestors: tuple[str, ...] = ()  # the superclass, or every inner node above the class in a DAG


@dataclass(frozen=True, eq=False)
class Catalog:
    """A whole source, with all of its splits."""

    name: str
    entries: list[ClassEntry]
    store: Store
    hierarchy: Hierarchy = "flat"
    layout: str = IN_MEMORY  # for the line that tells the user what was understood
    numbered: bool = False  # the labels were integers or Booleans in Python, and the names are their literals
    unused_splits: str = ""  # a sign of splits that doesn't count, for a notice when a split is seeded
    broken_splits: str = ""  # why its lists of splits can't be followed, which rules out a seeded split
    group_names: Sequence[str] = ()  # by key, where the source declares groups; "" for an image in none

    @classmethod
    def of(
        cls, name: str, members: Mapping[ClassKey, Any], store: Store, groups: Sequence[str], layout: str
    ) -> Self:
        """From each class's keys, and each key's group or "". Entries get codes only if a group repeats."""
        groups = groups if any(groups) else ()
        codes: dict[str | int, int] = {}
        coded = np.array([codes.setdefault(group or key, len(codes)) for key, group in enumerate(groups)])
        entries = [
            ClassEntry(label, split, keys, coded[keys] if len(codes) < len(coded) else None, ancestors)
            for (label, split, ancestors), listed in members.items()
            for keys in [listed if isinstance(listed, range) else np.array(listed)]
        ]
        entries.sort(key=lambda entry: SPLITS.index(entry.split or "train"))
        two_level = entries and all(entry.ancestors for entry in entries)
        return cls(name, entries, store, "two-level" if two_level else "flat", layout, group_names=groups)

    @property
    def splits(self) -> list[str]:
        return [name for name in SPLITS if any(entry.split == name for entry in self.entries)]

    def all_keys(self) -> list[int]:
        """The key of each image, class after class."""
        return [int(key) for entry in self.entries for key in entry.keys]

    def groups_by_key(self) -> dict[int, str]:
        """The name of each image's group, where it has one. A packed file has only codes."""
        if self.group_names:
            return {key: name for key in self.all_keys() if (name := self.group_names[key])}
        coded = (zip(e.keys, e.groups, strict=True) for e in self.entries if e.groups is not None)
        return {int(key): f"{self.name}, group {code}" for pairs in coded for key, code in pairs}

    def with_entries(self, entries: list[ClassEntry]) -> "Catalog":
        return replace(self, entries=entries)


def select(catalog: Catalog, split: str | None, seed: int) -> list[ClassEntry]:
    """The classes of `split`, or all classes for `None`, each once."""
    if split is None:
        return _merged(catalog.entries)
    entries = catalog.entries if catalog.splits else _seeded(catalog, seed)
    chosen = [entry for entry in entries if entry.split == split]
    if not chosen:
        raise MissingSplit(f"{catalog.name} has no {split} split, only {' and '.join(catalog.splits)}")
    names = {entry.name for entry in chosen}
    for other in SPLITS:
        shared = [entry.name for entry in entries if entry.split == other != split and entry.name in names]
        if shared:
            log.warning(
                f"{catalog.name}: {split} shares {len(shared)} of its {len(names)} classes with {other} "
                f"({some_of(shared)}), so they are not unseen classes"
            )
    return chosen


def _seeded(catalog: Catalog, seed: int) -> list[ClassEntry]:
    """Give a fifth of the classes to test, a fifth to valid and the rest to train."""
    units = [entry.name for entry in catalog.entries]
    if catalog.hierarchy == "two-level":
        superclasses = [entry.ancestors[0] for entry in catalog.entries]
        if len(set(superclasses)) >= 5:  # whole superclasses are held out, as Omniglot's alphabets are
            units = superclasses
    # A hash of the name gives the same split for every kind of source and every version of numpy.
    order = sorted(set(units), key=lambda unit: hashlib.sha256(ascii((int(seed), unit)).encode()).digest())
    if len(order) < 3:
        raise DataError(
            f"{catalog.name} has no splits, and making them takes at least 3 classes, not {len(order)}"
        )
    held = max(1, round(len(order) / 5))
    splits = dict.fromkeys(order[:held], "test") | dict.fromkeys(order[held : 2 * held], "valid")
    return [
        replace(e, split=splits.get(unit, "train")) for e, unit in zip(catalog.entries, units, strict=True)
    ]


def _merged(entries: list[ClassEntry]) -> list[ClassEntry]:
    merged: dict[str, ClassEntry] = {}
    for entry in entries:
        if first := merged.get(entry.name):
            groups = None
            if first.groups is not None and entry.groups is not None:
                groups = np.concatenate([first.groups, entry.groups])
            entry = replace(first, keys=np.concatenate([first.keys, entry.keys]), groups=groups)
        merged[entry.name] = entry
    return list(merged.values())
