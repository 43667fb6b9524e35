"""Telling what kind a source is, and opening a split of it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from episodes.catalog import Catalog, ClassEntry, Store, select
from episodes.dataset import Dataset
from episodes.decoding.channels import Opened
from episodes.errors import DataError, MissingSplit, counted, log, some_of
from episodes.finding import LABEL_SUFFIXES, expand_wildcards
from episodes.hints import TYPICAL, Hints
from episodes.images import opened
from episodes.naming import check_distinct, split_named, split_word
from episodes.sources.layouts import read_folder
from episodes.sources.manifest import read_manifest
from episodes.sources.memory import is_arrays, is_by_split, is_table, read_object
from episodes.sources.packed import read_packed
from episodes.sources.records import SPEC, read_records
from episodes.sources.roots import PACKED_SUFFIXES, datasets_in, official_choice

_UNREAD = {
    **dict.fromkeys((".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar"), "unpack an archive first"),
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "save a spreadsheet as CSV"),
    **dict.fromkeys((".parquet", ".arrow"), "load it with pandas or datasets, and give that in Python"),
}


def open_dataset(
    source: Any,
    split: str | None = None,
    *,
    split_seed: int = 0,
    min_images: int = 1,
    skip_corrupt: bool = False,
    path_column: str | None = None,
    label_column: str | None = None,
    value_range: Sequence[float] | None = None,
    channels: Sequence[int] | None = None,
    distinct_labels: bool = False,
) -> Dataset:
    """Open one dataset.

    Args:
        source: The path of a dataset's folder, a label file, a packed file or Meta-Dataset records; a
            torch or Hugging Face dataset; a `DataLoader`; a data frame; or a tuple `(images, labels)`.
        split: `"train"`, `"valid"` or `"test"`, or `None` for every image. A source with splits
            that lacks this one raises `MissingSplit`.
        split_seed: Seeds the disjoint 60/20/20 class split of a source that has no splits.
        min_images: Classes with fewer images are left out, with a notice.
        skip_corrupt: Decode every image now, and leave out the unreadable ones with a notice.
            Otherwise such an image raises `DataError` when it is read.
        path_column: The column of a table that holds the images, where its name doesn't tell.
        label_column: The same for the labels.
        value_range: The values of black and of white, in images that aren't plain 8-bit ones. By default
            they come from the images.
        channels: Which of each image's channels to read, in this order. They count from 0.
        distinct_labels: Folders or a table's labels that differ only in letter case, spacing or punctuation
            are different classes, as `a` and `A` may be. Otherwise they raise `DataError`.

    Returns:
        The images of the split, class by class. None is decoded yet, unless `skip_corrupt` is set.

    Raises:
        DataError: If the source can't be read. The message names the cause.

    Examples:
        >>> from episodes import open_dataset
        >>> open_dataset("birds", "test")
        Dataset('birds', split='test', 12 classes, 144 images)
    """
    split = _checked(split)
    catalog = read_catalog(
        source,
        Hints(path_column, label_column, value_range, distinct_labels=distinct_labels, channels=channels),
    )
    if split and catalog.broken_splits:
        raise DataError(f"{catalog.name} has lists of splits that can't be followed: {catalog.broken_splits}")
    entries = select(catalog, split, split_seed)
    if absent := [path for entry in entries if (path := catalog.store.absent(entry.keys[0]))]:
        raise DataError(
            f"{catalog.name}: the files of {len(absent)} classes are missing: {some_of(absent, 3)}"
        )
    if skip_corrupt:
        entries = without_corrupt(catalog, entries)
    least = max(min_images, 1)
    small = [entry.name for entry in entries if len(entry.keys) < least]
    if len(small) == len(entries):
        raise DataError(
            f"{catalog.name}: none of its {len(entries)} classes has {least} readable images; "
            f"the largest has {max(len(entry.keys) for entry in entries)}"
        )
    if small:
        log.warning(
            f"{catalog.name}: left out {len(small)} of {len(entries)} classes with fewer than {least} images "
            f"({some_of(small)})"
        )
    seeded = split is not None and not catalog.splits
    if seeded:
        _doubt_seeding(catalog, split, len(entries))
    if isinstance(source, Dataset) and source.split is not None:
        split, seeded = source.split, source.split_is_seeded
    kept = catalog.with_entries([entry for entry in entries if len(entry.keys) >= least])
    return Dataset(kept, split, seeded, catalog.splits)


def open_datasets(sources: Any, split: str | None = None, **options: Any) -> list[Dataset]:
    """Open a source or a list of them, as `open_dataset` does, and expand folders of several datasets.

    A root of Meta-Dataset's records gives the official list for the split. In any root, datasets
    that lack the split are left out with a notice.

    Args:
        sources: What `open_dataset` takes, a list of such, a folder of datasets, or a pattern with wildcards.
        split: As for `open_dataset`.
        **options: The other arguments of `open_dataset`.

    Returns:
        At least one dataset.

    Raises:
        DataError: If a source can't be read, or `MissingSplit` if none in a folder has the split.

    Examples:
        >>> from episodes import open_datasets
        >>> [dataset.name for dataset in open_datasets(["birds", "examples"])]
        ['birds', 'examples']
    """
    split = _checked(split)
    datasets = []
    for source in expand_wildcards(sources if _is_several(sources) else [sources]):
        inside = datasets_in(as_path(source)) if isinstance(source, str | os.PathLike) else []
        if not inside:
            datasets.append(open_dataset(source, split, **options))
            continue
        opened, lacking = [], []
        for path in official_choice(inside, split):
            try:
                opened.append(open_dataset(path, split, **options))
            except MissingSplit:
                lacking.append(path.name)
        if not opened:
            raise MissingSplit(f"{source}: none of its {len(inside)} datasets has a {split} split to use")
        if lacking:
            log.warning(f"{source}: left out {', '.join(lacking)} for lack of a {split} split")
        datasets += opened
    if not datasets:
        raise DataError("no dataset was given")
    return datasets


def read_catalog(source: Any, hints: Hints, as_examples: bool = False) -> Catalog:
    """The source's catalog. If its images need a range, a few from all over it will set one for all."""
    catalog = _read_catalog(source, hints := replace(hints), as_examples)
    entries = catalog.entries[:: len(catalog.entries) // TYPICAL + 1]
    keys = [int(key) for e in entries for key in e.keys[:: len(e.keys) * len(entries) // TYPICAL + 1]]
    hints.typical.append(partial(_opened_images, catalog.store, keys))
    return catalog


def _opened_images(store: Store, keys: list[int]) -> Iterator[Opened]:
    for image in map(store.lazy, keys):
        with suppress(DataError):  # whoever reads it reports that
            yield opened(image, 1, image.hints)


def _read_catalog(source: Any, hints: Hints, as_examples: bool = False) -> Catalog:
    if isinstance(source, str | os.PathLike):
        return _read_path(as_path(source), hints, as_examples)
    catalog = read_object(source, hints, as_examples)
    if is_table(source) or isinstance(source, Mapping):  # someone typed these, unlike a program's labels
        check_distinct((entry.name for entry in catalog.entries), hints, catalog.name)
    return catalog


def whole_of(catalog: Catalog) -> Dataset:
    """Every image, with each class once."""
    return Dataset(catalog.with_entries(select(catalog, None, 0)), None, False, catalog.splits)


def report_skipped(name: str, problems: list[str]) -> None:
    if problems:
        skipped = counted(len(problems), "unreadable image")
        log.warning(f"{name}: skipped {skipped}:\n  " + "\n  ".join(problems))


def without_corrupt(catalog: Catalog, entries: list[ClassEntry]) -> list[ClassEntry]:
    problems: list[str] = []
    entries = [_readable(entry, catalog.store, problems) for entry in entries]
    report_skipped(catalog.name, problems)
    return entries


def check_not_archive(path: Path) -> None:
    if path.suffix.lower() in _UNREAD:
        raise DataError(f"{path} can't be read as it is: {_UNREAD[path.suffix.lower()]}")


def _read_path(path: Path, hints: Hints, as_examples: bool) -> Catalog:
    if not path.exists():
        raise DataError(f"{path}: no such file or folder")
    if path.name == SPEC:
        return read_records(path.parent, hints)
    if (path / SPEC).is_file():
        return read_records(path, hints)
    if path.is_dir():
        inside = datasets_in(path)
        if len(inside) == 1:
            return _read_path(inside[0], hints, as_examples)
        if inside:
            raise DataError(
                f"{path} is a folder of datasets ({some_of([p.name for p in inside])}); name one of them, "
                "or use open_datasets"
            )
        if any(path.glob("*.tfrecords")):
            raise DataError(f"{path} holds records but no {SPEC}")
        catalog = read_folder(path, hints, as_examples)
        check_distinct((entry.name for entry in catalog.entries), hints, path)
        return catalog
    if path.suffix.lower() in PACKED_SUFFIXES:
        return read_packed(path)
    if path.suffix.lower() in LABEL_SUFFIXES:
        return read_manifest(path, hints, as_examples)
    check_not_archive(path)
    raise DataError(
        f"{path} is not a folder of classes, a packed file (.h5) or a label file "
        f"({', '.join(LABEL_SUFFIXES)})"
    )


def as_path(source: str | os.PathLike[str]) -> Path:
    # Absolute, to outlast a change of directory; not resolved, so a link keeps the name it was given.
    path = Path(source).expanduser().absolute()
    return path.resolve() if path.name == ".." else path


def _is_several(sources: Any) -> bool:
    """Whether this is a list of sources, and not one source whose items are pairs or dictionaries."""
    if not isinstance(sources, list | tuple) or is_arrays(sources):
        return False
    first = next(iter(sources), None)
    if isinstance(first, Mapping):
        return is_by_split(first) or all(isinstance(value, list) for value in first.values())
    return not isinstance(first, tuple) or is_arrays(first)


def _checked(split: str | None) -> str | None:
    if split is not None and split_named(str(split)) is None:
        raise DataError(f"split must be 'train', 'valid' or 'test', not {split!r}")
    return split and split_named(split)


def _doubt_seeding(catalog: Catalog, split: str | None, kept: int) -> None:
    """Say so if a source that gets a seeded split looks as if it had splits, or were one."""
    named = split_word(catalog.name) and (split_named(catalog.name) or not catalog.layout.startswith("class"))
    if sign := catalog.unused_splits or (named and "its name is that of a split"):
        log.warning(
            f"{catalog.name}: {sign}, but it declares no splits, so {split} is a seeded split with {kept} "
            f"of its {len(catalog.entries)} classes. For all of them, ask for no split (--split all), give "
            "the folder that holds the splits, or add a column named split"
        )


def _readable(entry: ClassEntry, store: Store, problems: list[str]) -> ClassEntry:
    kept = np.ones(len(entry.keys), bool)
    for position, key in enumerate(entry.keys):
        try:
            store.image(int(key))
        except DataError as error:
            problems.append(str(error))
            kept[position] = False
    if kept.all():
        return entry
    groups = None if entry.groups is None else entry.groups[kept]
    return replace(entry, keys=np.asarray(entry.keys)[kept], groups=groups)
