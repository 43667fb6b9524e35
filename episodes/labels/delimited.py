"""CSV, TSV and plain lists, with a header or without."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from episodes.errors import DataError, some_of
from episodes.finding import SUFFIXES
from episodes.hints import Hints
from episodes.labels.columns import are_splits, names_image, usual_names
from episodes.labels.table import NoLabels, Table, read_text

_TITLE_LINES = 50
# In a list with spaces between, both the path and the label may hold spaces.
_PATH_THEN_LABEL = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, SUFFIXES))}))(?:\s+(.*))?", re.IGNORECASE)


class _Line(NamedTuple):
    number: int
    delimiter: str
    cells: list[str]


def read_delimited(file: Path, hints: Hints, exists: Callable[[str], bool]) -> Table:
    """`exists` says whether a text names an image or a class folder, which tells a first row from a title."""
    text = read_text(file)
    top = [line[:100_000].strip(" ") for line in text.split("\n", _TITLE_LINES)[:_TITLE_LINES]]
    # Each of the first lines, cut in every way that may be meant.
    lines = [
        _Line(number, delimiter, cells)
        for number, line in enumerate(top, 1)
        for delimiter in ",;\t| "
        if any(cells := _cells(line, delimiter)) and (len(cells) > 1 or delimiter == " ")
    ]
    first = next((line for line in lines if any(map(names_image, line.cells))), None)
    named = [line for line in lines if _has_usual_name(line, first, hints)]
    named.sort(key=lambda line: (not _is_own_header(line), line.delimiter == " "))
    if header := next((line for line in named if all(usual_names(line.cells, hints))), None):
        return _below_header(file, text, header)
    is_listed = names_image if first else exists
    for line in lines:
        whole = top[line.number - 1].strip('"')
        is_row = any(map(is_listed, line.cells if first else line.cells[:2]))
        is_row = is_row or (line.delimiter == " " and is_listed(whole))
        if is_row and (not whole.startswith("#") or exists(line.cells[0])):
            above = [each for each in lines if each.number < line.number and each.delimiter == line.delimiter]
            if above and _is_header(above[-1], line, hints):
                return _below_header(file, text, above[-1])
            rows = _spaced(text, line.number, exists) if line.delimiter == " " else _rows(file, text, line)
            return replace(_without_header(file, list(rows), is_listed, hints), delimiter=line.delimiter)
    # No image is there, or there are no rows: a later step says which.
    if named := [line for line in named if line.delimiter != " " or len(line.cells) == 1]:
        return _below_header(file, text, named[0])
    raise NoLabels(
        f"{file} has no header with usual names such as path and label, and no line that names an image; "
        f"it starts with {top[0][:80]!r}"
    )


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _is_own_header(line: _Line) -> bool:
    return {"path", "label"} <= set(map(str.lower, line.cells))


def _has_usual_name(line: _Line, first: _Line | None, hints: Hints) -> bool:
    """Whether a line above the first row has a column's usual name, and isn't a sentence with that word."""
    is_sentence = line.delimiter == " " and (len(line.cells) > 3 or "," in "".join(line.cells))
    is_above = first is None or line.number < first.number
    return _is_own_header(line) or (is_above and not is_sentence and any(usual_names(line.cells, hints)))


def _is_header(above: _Line, row: _Line, hints: Hints) -> bool:
    """Whether the line above the first row is a header with unusual names, and not a title."""
    names_images = usual_names(above.cells, hints)[0]
    if row.delimiter == " ":
        return names_images and len(above.cells) == len(row.cells) == 1
    is_as_wide = sum(map(bool, above.cells)) >= max(2, sum(map(bool, row.cells)) - 1)
    return not above.cells[0].startswith("#") and (names_images or is_as_wide)


def _rows(file: Path, text: str, start: _Line) -> Iterator[tuple[int, list[str]]]:
    """Each filled row from `start` on, with the number of its last line."""
    skipped = last = start.number - 1
    body = io.StringIO(text.split("\n", skipped)[-1])
    reader = csv.reader(body, delimiter=start.delimiter, skipinitialspace=True)
    try:
        for raw in reader:
            cells, number = list(map(str.strip, raw)), skipped + reader.line_num
            # A quote that is left open in any column swallows the rows below it.
            spanned = "".join(cell.partition("\n")[2] for cell in cells) if number > last + 1 else ""
            if start.delimiter in spanned and any(map(names_image, re.split(r"[,;\t|\n]", spanned))):
                raise csv.Error("a value spans lines")
            last = number
            if any(cells) and (not cells[0].startswith("#") or any(cells[1:]) or names_image(cells[0])):
                yield number, cells
    except csv.Error as error:
        raise DataError(f"{file}, line {last + 1}: {error}; is a quote left open?") from None


def _spaced(text: str, start: int, exists: Callable[[str], bool]) -> Iterator[tuple[int, list[str]]]:
    """Lines of a path and a label. A number may have a box or a split after it."""
    for number, line in enumerate(map(str.strip, text.split("\n")[start - 1 :]), start):
        if not line or (line.startswith("#") and (line[1:2].isspace() or not exists(line.split()[0]))):
            continue
        if match := re.fullmatch(r'"(.+?)"(?:\s+(.*))?', line) or _PATH_THEN_LABEL.fullmatch(line[:10_000]):
            path, label = match[1], match[2] or ""
        else:
            path, label = (line, "") if " " in line and exists(line) else [*line.split(None, 1), ""][:2]
        has_more = re.fullmatch(r"\S+(\s+\d+){4}|\d+\s+(?i:train|val|test)[a-zA-Z]*", label)
        yield number, [path, *(label.split() if has_more else [re.sub(r'^"([^"]*)"$', r"\1", label)])]


def _below_header(file: Path, text: str, header: _Line) -> Table:
    names, rows = header.cells, []
    is_list = header.delimiter == " " and len(names) <= 2 and not usual_names(names[:1], Hints())[1]
    for number, cells in (
        _spaced(text, header.number, lambda _: False) if is_list else _rows(file, text, header)
    ):
        if all(a.lstrip("\ufeff").lower() == b.lower() for a, b in zip(cells, names, strict=False)):
            continue  # files that were joined repeat their header
        if any(cells[len(names) :]):
            raise DataError(
                f"{file}, line {number}: {len(cells)} cells under {len(names)} columns; an image can have "
                f"only one label, and a value that contains {header.delimiter!r} takes quotes around it"
            )
        rows.append((number, cells))
    return replace(_table(file, "a table", names, rows), delimiter=header.delimiter)


def _without_header(
    file: Path, rows: list[tuple[int, list[str]]], is_listed: Callable[[str], bool], hints: Hints
) -> Table:
    """The flags name these columns by their number. Tiny ImageNet has a box after each label."""
    width = max((len(cells) for _, cells in rows), default=0)
    table = _table(file, "a list", [str(number + 1) for number in range(width)], rows)
    columns = table.columns
    path = hints.path_column or next((name for name in columns if is_listed(columns[name][0])), "1")
    others = [name for name in columns if name != path and any(columns[name])]
    splits = [name for name in others if all(columns[name]) and are_splits(columns[name])]
    if splits != others or any(len(set(columns[name])) > 1 for name in splits):  # else "train" is the class
        others = [name for name in others if name not in splits]
    has_boxes = len(others) == 5 and all(re.fullmatch(r"[\d.]+", columns[name][0]) for name in others[1:])
    for row in range(len(rows)) if len(others) > 1 and not (has_boxes or hints.label_column) else ():
        if len(labels := [columns[name][row] for name in others if columns[name][row]]) > 1:
            raise DataError(
                f"{table.place(row)}: the image has several labels ({some_of(labels)}), and can have only "
                "one; if just one column holds labels, give its number as --label_column"
            )
    names = {} if hints.path_column else {path: "path"}
    names |= {others[0]: "labels"} if others and not hints.label_column else {}
    return replace(table, columns={names.get(n, n): cells for n, cells in columns.items() if any(cells)})


def _table(file: Path, kind: str, names: list[str], rows: list[tuple[int, list[str]]]) -> Table:
    if not rows:
        raise NoLabels(f"{file} lists no images")
    columns: dict[str, Sequence[str]] = {}
    for name, *cells in zip_longest(names, *(cells[: len(names)] for _, cells in rows), fillvalue=""):
        while name in columns:  # two columns of one name both count, so that neither is chosen unseen
            name += " "
        columns[name] = cells
    return Table(str(file), kind, columns, [number for number, _ in rows])
