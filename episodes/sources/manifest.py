"""Label files as sources: each row's image is found, and the rows are sorted into classes."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from episodes.catalog import Catalog, ClassKey
from episodes.errors import DataError, counted, log, some_of
from episodes.finding import JSON_SUFFIXES, find_images, suffix_of
from episodes.hints import Hints
from episodes.images import LazyImage
from episodes.labels.columns import as_written, read_columns
from episodes.labels.delimited import read_delimited
from episodes.labels.locating import Locator
from episodes.labels.names import class_names
from episodes.labels.structured import read_structured
from episodes.labels.table import NoLabels, Table
from episodes.naming import as_seen, check_distinct, is_no_class, split_named, splits_among
from episodes.sources.files import FileStore, catalog_of_files
from episodes.sources.packed import PACKED_IMAGE

_VIDEOS = (".avi", ".mp4", ".mov", ".asf", ".mkv", ".wmv")  # camera traps take them between photos


class Row(NamedTuple):
    path: str
    label: str
    split: str | None
    group: str
    position: int  # in its table


@dataclass(frozen=True, eq=False)
class Listing:
    """A table's labelled rows, with their files found."""

    table: Table
    rows: list[Row]
    layout: str
    numbered: bool
    unlabelled: list[str]  # the lines whose label is empty
    name_files: list[Path]  # that list names for numbered classes
    is_named: bool  # its numbers were replaced by those names
    unused_splits: str

    @property
    def file(self) -> Path:
        return Path(self.table.where)


def read_table(file: Path, hints: Hints, locator: Locator) -> Table:
    is_json = file.suffix.lower() in JSON_SUFFIXES
    return read_structured(file) if is_json else read_delimited(file, hints, locator.exists)


def read_manifest(file: Path, hints: Hints, as_examples: bool) -> Catalog:
    locator = Locator(file.parent)
    table = read_table(file, hints, locator)
    beside = splits_among(path.stem for path in file.parent.glob(f"*{file.suffix}"))
    split = beside.get(file.stem) or split_named(file.stem) or split_named(file.parent.name)
    if table.is_manifest and split_named(file.stem) not in ("valid", "test"):
        split = None  # stored runs use a seeded split of a manifest named train.csv, which leaks nothing
    return catalog_of(file.stem, [list_rows(table, hints, locator, split)], hints, as_examples)


def catalog_of(name: str, listings: Sequence[Listing], hints: Hints, as_examples: bool) -> Catalog:
    first = listings[0]
    if not as_examples and not any(listing.rows for listing in listings):
        raise NoLabels(f"{first.table.place(0)}: the label is empty, as it is in every row")
    layout = first.layout
    if len(listings) > 1 or first.file.stem != name:
        layout = f"{', '.join(dict.fromkeys(listing.file.name for listing in listings))} ({layout})"
    catalog = catalog_of_files(name, gather(listings, hints), layout, hints)
    return replace(catalog, numbered=first.numbered, unused_splits=first.unused_splits)


def gather(listings: Sequence[Listing], hints: Hints) -> list[tuple[ClassKey, list[tuple[str, str]]]]:
    """Paths and groups, class by class. An image that is listed twice could be both support and query."""
    seen: dict[str, tuple[Table, Row]] = {}
    classes: dict[ClassKey, list[tuple[str, str]]] = defaultdict(list)
    for listing in listings:
        table, repeats = listing.table, 0
        for row in listing.rows:
            earlier_table, earlier = seen.setdefault(os.path.normpath(row.path), (table, row))
            if earlier is row:
                classes[row.label, row.split, ()].append((row.path, row.group))
            elif earlier[1:4] == row[1:4]:
                repeats += 1
            else:
                both = f"{earlier_table.place(earlier.position)} and {table.place(row.position)}"
                if earlier_table is table:
                    lines = f"{table.numbers[earlier.position]} and {table.numbers[row.position]}"
                    both = f"{table.where}, {table.unit}s {lines}"
                raise DataError(f"{both}: {row.path} is listed with two different labels, splits or groups")
        if repeats:
            repeated = counted(repeats, "row that repeats", "rows that repeat")
            log.warning(f"{table.where}: left out {repeated} an earlier one")
        if empty := listing.unlabelled:
            count, lines = counted(len(empty), "row"), f"{table.unit} {some_of(empty)}"
            log.warning(f"{table.where}: left out {count} whose label is empty ({lines})")
    if files := [each.table.where for each in listings if "memory" not in each.table.kind]:
        check_distinct((label for label, _, _ in classes), hints, some_of(files))
    return sorted(classes.items(), key=lambda item: (item[0][0], item[0][1] or ""))


def list_rows(table: Table, hints: Hints, locator: Locator, split: str | None) -> Listing:
    """`split` is that of the whole table, unless it has a column for it."""
    columns, cells = read_columns(table, hints, has_folders=True), locator.cells(table, hints)
    bare, in_memory = columns.from_folders, "memory" in table.kind
    roots = list(map(Path, locator.roots))
    names, name_files = class_names(
        set(columns.labels) - {""}, [] if in_memory or hints.task != "classes" else roots
    )
    rows, missing, unlabelled, videos = [], [], [], []
    for position, cell in enumerate(cells):
        label, own = columns.labels[position], columns.splits[position] or split
        label, group = names.get(label, label), columns.groups[position]
        if suffix_of(cell) in _VIDEOS:
            videos.append(cell)
        elif not label and not bare:
            unlabelled.append(str(table.numbers[position]))
        elif path := _find(table, position, locator, cell, own, label):
            rows.append(Row(path, label or _folder_label(table, path, roots), own, group, position))
        elif bare and (found := locator.class_folder(cell)):
            rows += [Row(str(path), as_seen(cell), own, group, position) for path in find_images(found)]
        elif hints.missing_ok and label:
            rows.append(Row(locator.expected(cell), label, own, "", position))
        else:
            missing.append(f"{locator.expected(cell)} ({table.unit} {table.numbers[position]})")
    if missing:
        raise (DataError if rows or not bare else NoLabels)(
            f"{table.where}: {len(missing)} of {len(cells) - len(unlabelled)} listed images don't exist: "
            f"{some_of(missing, 3)}. They were looked for in and below {locator.folder.absolute()}, "
            "in any letter case"
        )
    _check_one_start(table, {cells[row.position]: row for row in rows}, locator)
    if videos:
        log.warning(f"{table.where}: left out {counted(len(videos), 'video')}: {some_of(videos, 3)}")
    layout = f"{table.kind}, {columns.note}" + (f", names from {name_files[0].name}" if names else "")
    unused = "" if split or any(columns.splits) else _take_folder_splits(table, rows, locator.folder)
    numbered = columns.numbered and in_memory
    return Listing(table, rows, layout, numbered, unlabelled, name_files, bool(names), unused)


def _check_one_start(table: Table, rows: dict[str, Row], locator: Locator) -> None:
    """The working directory serves for all paths or for none, or a namesake would hide a lost file."""
    outside = [cell for cell in rows if cell in locator.from_outside]
    if outside and not all(
        Path(as_written(cell).replace("\\", "/")).expanduser().exists() or not Path(row.path).exists()
        for cell, row in rows.items()
    ):
        raise DataError(
            f"{table.place(rows[outside[0]].position)}: {locator.expected(outside[0])} doesn't exist, though "
            "other rows' images are beside the label file. For the one in the working directory, write its "
            "whole path"
        )


def listed_images(table: Table, hints: Hints, locator: Locator, split: str | None) -> Iterator[LazyImage]:
    """Every row's image, whatever its label. One that isn't found comes with its `problem`."""
    for position, cell in enumerate(locator.cells(table, hints)):
        name = locator.expected(cell) if cell else table.place(position)
        try:
            path = _find(table, position, locator, cell, split, "")
            yield FileStore([path], hints).lazy(0) if path else LazyImage(name, hints, problem="no such file")
        except DataError as error:
            yield LazyImage(name, hints, problem=str(error) if cell else "the path is empty")


def _find(table: Table, row: int, locator: Locator, cell: str, split: str | None, label: str) -> str | None:
    try:
        if not cell:
            raise DataError("the path is empty")
        if (inside := PACKED_IMAGE.fullmatch(cell)) and (file := locator.find(inside[1])):
            return file + cell[len(inside[1]) :]
        return locator.find(cell, split, label)
    except DataError as error:
        raise DataError(f"{table.place(row)}: {error}") from None


def _folder_label(table: Table, path: str, roots: list[Path]) -> str:
    parent = Path(path).parent
    if parent in roots or is_no_class(parent.name) and parent.parent in roots:
        raise NoLabels(f"{table.where} lists images without labels: write each one's label after its path")
    return as_seen(parent.name)


def _take_folder_splits(table: Table, rows: list[Row], folder: Path) -> str:
    """Give each row the split of its image's folder, as Hugging Face does. Returns a doubt if it can't."""
    start = str(folder) + os.sep
    places = [row.path.removeprefix(start).split(os.sep)[:-1][:2] for row in rows]  # noqa: PTH206
    splits = splits_among({name for place in places for name in place} - {row.label for row in rows})
    own = [next((splits[name] for name in place if name in splits), None) for place in places]
    if set(own) <= {None, "train"}:
        return ""
    if table.is_manifest or None in own:
        return f"its images lie in {some_of(sorted(splits))}"
    rows[:] = [row._replace(split=split) for row, split in zip(rows, own, strict=True)]
    return ""
