"""A source as a plain list of images, labelled or not: a support set, the truth, or a pile to label."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from episodes.catalog import Catalog
from episodes.errors import DataError, counted, log
from episodes.finding import LABEL_SUFFIXES, PassedOver, is_image, search
from episodes.hints import Hints
from episodes.images import LazyImage
from episodes.labels.columns import asked_for
from episodes.labels.locating import Locator
from episodes.naming import split_named
from episodes.opening import check_not_archive, read_catalog, whole_of, without_corrupt
from episodes.sources.manifest import listed_images, read_table
from episodes.sources.memory import images_of
from episodes.sources.records import SPEC
from episodes.sources.roots import PACKED_SUFFIXES


class Labelled(NamedTuple):
    """Images class by class, the class name of each, and a line on what was understood."""

    images: list[LazyImage]
    labels: list[str]
    description: str
    numbered: bool = False  # the labels were integers or Booleans in a Python object
    groups: list[str] | None = None  # an image that is in no group has its own name here


def read_labelled(
    source: Any,
    hints: Hints | None = None,
    skip_corrupt: bool = False,
    *,
    missing_ok: bool = False,
    to_learn_from: bool = False,
) -> Labelled:
    """All labelled images of anything that `open_dataset` opens, whatever their splits.

    Rows with an empty label are left out, and it is no error if one class or none remains. Each folder
    directly in a plain folder is a class, whatever lies below it.

    Args:
        missing_ok: A row whose file doesn't exist is no error, and its image comes with a `problem`.
        to_learn_from: Leave out the test images of classes that have images in another split.
    """
    catalog = read_catalog(source, replace(hints or Hints(), missing_ok=missing_ok), as_examples=True)
    if to_learn_from:
        catalog = _without_test_images(catalog)
    if skip_corrupt:
        catalog = catalog.with_entries([e for e in without_corrupt(catalog, catalog.entries) if len(e.keys)])
    whole = whole_of(catalog)
    images = list(map(catalog.store.lazy, whole.catalog.all_keys()))
    if missing_ok:
        images = [replace(i, problem="no such file") if i.path and not i.path.exists() else i for i in images]
    labels = [entry.name for entry in whole.catalog.entries for _ in entry.keys]
    return Labelled(images, labels, whole.describe(), catalog.numbered, _group_names(whole.catalog))


def _group_names(catalog: Catalog) -> list[str] | None:
    names = catalog.groups_by_key()
    return [names.get(key) or catalog.store.locate(key) for key in catalog.all_keys()] if names else None


def _without_test_images(catalog: Catalog) -> Catalog:
    elsewhere = {entry.name for entry in catalog.entries if entry.split != "test"}
    kept = catalog.with_entries([e for e in catalog.entries if e.split != "test" or e.name not in elsewhere])
    if count := len(catalog.all_keys()) - len(kept.all_keys()):
        log.warning(f"{catalog.name}: left its {counted(count, 'test image')} out of the examples")
    return kept


def find_unlabelled(
    source: str | os.PathLike[str], hints: Hints | None = None, ordered: bool = False
) -> Iterator[LazyImage]:
    """The images of a folder, a label file, a packed file or records, or one image. Labels play no part.

    Unless `ordered`, a folder is searched in constant memory and in no order. What can't be searched comes
    with its `problem`.
    """
    hints, path = hints or Hints(), Path(source).expanduser()
    if not path.exists():
        raise DataError(f"{path}: no such file or folder")
    if path.name == SPEC or (path / SPEC).is_file() or _has_suffix(path, PACKED_SUFFIXES):
        catalog = read_catalog(path, hints)
        yield from map(catalog.store.lazy, catalog.all_keys())
    elif _has_suffix(path, LABEL_SUFFIXES):
        locator = Locator(path.parent)
        yield from listed_images(read_table(path, hints, locator), hints, locator, split_named(path.stem))
    elif path.is_dir():
        unread = PassedOver()
        for file, problem in search(path, unread, ordered):
            yield LazyImage(str(file), hints, problem=problem)
        if others := unread.other_formats():
            log.warning(f"{path}: left out {others}")
    else:
        check_not_archive(path)
        yield LazyImage(str(path), hints)


def column_by_image(source: Path, column: str, hints: Hints) -> Iterator[tuple[LazyImage, str]]:
    """Each image that a label file lists, with its cell in this column."""
    if not _has_suffix(source, LABEL_SUFFIXES):
        raise DataError(f"{source} is no table, and so has no column {column!r}")
    table = read_table(source, hints, locator := Locator(source.parent))
    cells = table.texts(asked_for(table, column, "count_by"))
    return zip(listed_images(table, hints, locator, split_named(source.stem)), cells, strict=True)


def list_images(source: Any) -> list[Any]:
    """The images of a path, a dataset or a data frame, in its own order. A folder's is that of the paths."""
    if not isinstance(source, str | os.PathLike):
        return images_of(source, Hints())
    if not Path(source).expanduser().exists():
        return [source]  # reading it will say what is wrong
    if not (images := list(find_unlabelled(source, ordered=True))):
        raise DataError(f"{source} holds no images")
    return images


def _has_suffix(path: Path, suffixes: tuple[str, ...]) -> bool:
    return path.suffix.lower() in suffixes and path.is_file() and not is_image(path)
