"""Label files as sources: each row's image is found, and the rows are sorted into classes."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from episodes.catalog import Catalog
from episodes.errors import DataError, counted, log, some_of
from episodes.finding import find_images, suffix_of
from episodes.hints import Hints
from episodes.images import LazyImage
from episodes.labels.columns import (
    as_written,
    folder_column,
    image_column,
    names_image,
    read_columns,
    text_of,
)
from episodes.labels.delimited import read_delimited
from episodes.labels.locating import Locator
from episodes.labels.names import class_names
from episodes.labels.structured import read_structured
from episodes.labels.table import NoLabels, Table
from episodes.naming import as_seen, is_no_class, split_named, splits_among
from episodes.sources.files import FileStore, Gathered
from episodes.sources.packed import PACKED_IMAGE

_STRUCTURED = (".json", ".jsonl", ".ndjson")
_VIDEOS = (".avi", ".mp4", ".mov", ".asf", ".mkv", ".wmv")  # camera traps take them between photos
LABEL_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".list", *_STRUCTURED)


class Row(NamedTuple):
    path: str
    label: str
    split: str | None
    group: str
    position: int  # in its table


@dataclass(frozen=True)
class Listing:
    """A table's labelled rows, with their files found."""

    table: Table
    rows: list[Row]
    layout: str
    numbered: bool
    unlabelled: list[int]
    name_files: list[Path]  # that list names for numbered classes
    is_named: bool  # its numbers were replaced by those names
    unused_splits: str = ""


def read_table(file: Path, hints: Hints, locator: Locator) -> Table:
    if file.suffix.lower() in _STRUCTURED:
        return read_structured(file)
    return read_delimited(file, hints, locator.exists)


def read_manifest(file: Path, hints: Hints, as_examples: bool) -> Catalog:
    locator = Locator(file.parent)
    table = read_table(file, hints, locator)
    beside = splits_among(path.stem for path in file.parent.glob(f"*{file.suffix}"))
    split = beside.get(file.stem) or split_named(file.stem)
    if table.is_manifest:
        # Runs have been trained on a seeded split of a manifest named train.csv, which leaks nothing.
        split = split if split_named(file.stem) in ("valid", "test") else None
    else:
        split = split or split_named(file.parent.name)
    listing = list_rows(table, hints, locator, file.parent, split)
    return catalog_of(file.stem, [listing], hints, as_examples)


def catalog_of(name: str, listings: Sequence[Listing], hints: Hints, as_examples: bool) -> Catalog:
    first = listings[0]
    if not as_examples and not any(listing.rows for listing in listings):
        raise NoLabels(f"{first.table.place(0)}: the label is empty, as it is in every row")
    gathered = Gathered()
    gather(gathered, listings)
    layout = first.layout
    if len(listings) > 1 or Path(first.table.where).stem != name:
        files = dict.fromkeys(Path(listing.table.where).name for listing in listings)
        layout = f"{', '.join(files)} ({layout})"
    catalog = gathered.catalog(name, layout, hints)
    return replace(catalog, numbered=first.numbered, unused_splits=first.unused_splits)


def gather(gathered: Gathered, listings: Sequence[Listing]) -> None:
    """Add the rows class by class. An image that is listed twice could be both support and query."""
    seen: dict[str, tuple[Table, Row]] = {}
    classes: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for listing in listings:
        table, repeats = listing.table, 0
        for row in listing.rows:
            earlier_table, earlier = seen.setdefault(os.path.normpath(row.path), (table, row))
            if earlier is row:
                classes[row.label, row.split or ""].append(row)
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
        if listing.unlabelled:
            lines = some_of([str(table.numbers[position]) for position in listing.unlabelled])
            log.warning(
                f"{table.where}: left out {counted(len(listing.unlabelled), 'row')} whose label is empty "
                f"({table.unit} {lines})"
            )
    for (label, split), rows in sorted(classes.items()):
        gathered.add(label, split or None, [row.path for row in rows], [row.group for row in rows])


def list_rows(table: Table, hints: Hints, locator: Locator, folder: Path, split: str | None) -> Listing:
    """`split` is that of the whole table, unless it has a column for it."""
    columns = read_columns(table, hints, has_folders=True)
    bare, in_memory = columns.from_folders, "memory" in table.kind
    names, name_files = class_names(set(columns.labels) - {""}, [] if in_memory else map(Path, locator.roots))
    rows, missing, unlabelled, videos = [], [], [], []
    cells = _path_cells(table, hints, locator)
    for position, cell in enumerate(cells):
        label, own = columns.labels[position], columns.splits[position] or split
        label, group = names.get(label, label), columns.groups[position]
        if suffix_of(cell) in _VIDEOS:
            videos.append(cell)
            continue
        if not label and not bare:
            unlabelled.append(position)
            continue
        if not cell:
            raise DataError(f"{table.place(position)}: the path is empty")
        if path := _find(table, position, locator, cell, own, label):
            label = label or _folder_label(table, path, folder)
            rows.append(Row(path, label, own, group, position))
        elif bare and (found := locator.class_folder(cell)):
            rows += [Row(str(path), as_seen(cell), own, group, position) for path in find_images(found)]
        elif hints.missing_ok and label:
            rows.append(Row(locator.expected(cell), label, own, "", position))
        else:
            missing.append(f"{locator.expected(cell)} ({table.unit} {table.numbers[position]})")
    if missing:
        raise (DataError if rows or not bare else NoLabels)(
            f"{table.where}: {len(missing)} of {len(columns.labels) - len(unlabelled)} listed images "
            f"don't exist: {some_of(missing, 3)}. They were looked for in and below {folder.absolute()}, "
            "in any letter case"
        )
    _check_one_start(table, {cells[row.position]: row for row in rows}, locator)
    if videos:
        log.warning(f"{table.where}: left out {counted(len(videos), 'video')}: {some_of(videos, 3)}")
    layout = f"{table.kind}, {columns.note}" + (f", names from {name_files[0].name}" if names else "")
    listing = Listing(
        table, rows, layout, columns.numbered and in_memory, unlabelled, name_files, bool(names)
    )
    return listing if split or any(columns.splits) else _with_folder_splits(listing, folder)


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


def listed_images(
    table: Table, hints: Hints, locator: Locator, split: str | None = None
) -> Iterator[LazyImage]:
    """Every row's image, whatever its label. One that isn't found comes with its `problem`."""
    for position, text in enumerate(_path_cells(table, hints, locator)):
        try:
            path = text and _find(table, position, locator, text, split, "")
            problem = None if path else "no such file" if text else "the path is empty"
        except DataError as error:
            path, problem = None, str(error)
        if path and PACKED_IMAGE.fullmatch(path):
            yield FileStore([path]).lazy(0)
        else:
            name = path or (locator.expected(text) if text else table.place(position))
            yield LazyImage(name, hints, problem=problem)


def _find(
    table: Table, position: int, locator: Locator, cell: str, split: str | None, label: str
) -> str | None:
    try:
        if "\n" in cell and not names_image(cell):
            raise DataError("a value spans lines; is a quote left open?")
        if (inside := PACKED_IMAGE.fullmatch(cell)) and (file := locator.find(inside[1])):
            return file + cell[len(inside[1]) :]
        return locator.find(cell, split, label)
    except DataError as error:
        raise DataError(f"{table.place(position)}: {error}") from None


def _path_cells(table: Table, hints: Hints, locator: Locator) -> list[str]:
    """Each row's path, with its folder if that is in a column of its own."""
    images = image_column(table, hints)
    cells = [text_of(cell).strip() for cell in table.columns[images]]
    if (column := folder_column(table, images)) is None:
        return cells
    folders = [text_of(cell).strip() for cell in table.columns[column]]
    joined = [
        f"{folder}/{cell}" if folder and cell else cell for folder, cell in zip(folders, cells, strict=True)
    ]
    trials = [path for path, folder in zip(joined, folders, strict=True) if folder][:20]
    return joined if any(map(locator.exists, trials)) else cells


def _folder_label(table: Table, path: str, folder: Path) -> str:
    parent = Path(path).parent
    if parent == folder or is_no_class(parent.name) and parent.parent == folder:
        raise NoLabels(f"{table.where} lists images without labels: write each one's label after its path")
    return as_seen(parent.name)


def _with_folder_splits(listing: Listing, folder: Path) -> Listing:
    """Rows take the split of the folder that their image is in, as under Hugging Face's one metadata file."""
    start = str(folder) + os.sep
    places = [row.path.removeprefix(start).split(os.sep)[:-1][:2] for row in listing.rows]  # noqa: PTH206
    labels = {row.label for row in listing.rows}
    splits = splits_among({name for place in places for name in place} - labels)
    own = [next((splits[name] for name in place if name in splits), None) for place in places]
    if set(own) <= {None, "train"}:
        return listing
    if listing.table.is_manifest or None in own:
        return replace(listing, unused_splits=f"its images lie in {some_of(sorted(splits))}")
    rows = [row._replace(split=split) for row, split in zip(listing.rows, own, strict=True)]
    return replace(listing, rows=rows)
