"""Telling a table's columns by their usual names, and reading each row's label, split and group."""

import json
import os
import re
from ast import literal_eval
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from episodes.errors import DataError, log, some_of
from episodes.finding import has_image_suffix
from episodes.hints import Hints
from episodes.labels.table import NoLabels, Table
from episodes.naming import as_seen, is_masks, is_unlabelled, split_named

# Names without case or punctuation. An earlier line wins, and two of one line are ambiguous.
_PATHS = [
    "path",
    "filepath filepaths imagepath imagepaths imgpath paths relativepath relpath fullpath",
    "filename filenames fname file files imagefile imagefilename imgfile imagename imgname",
    "image images img photo picture pixelvalues",
    "imageurl url imageid imgid photoid fileid idcode imageindex",
    "id uuid",
    "name",
]
_LABELS = [
    "label",
    "labels labelname class classes classname classlabel category categoryname choice choices target "
    "tag tags finelabel species breed diagnosis dx groundtruth truelabel",
    "labelid labelidx labelindex classid classidx classindex categoryid y",
]
_PATH_RANKS, _LABEL_RANKS = (
    {name: rank for rank, line in enumerate(lines) for name in line.split()} for lines in (_PATHS, _LABELS)
)
_FOLDER_RANKS = {"relativepath": 0} | dict.fromkeys(("folder", "subfolder", "directory", "dir", "dirname"), 1)
# What images may have in common, the widest first. Those with a star are ambiguous without "id".
_GROUPS = (
    "group patient subject participant individual donor case* study* lesion specimen slide video clip "
    "episode* event* sequence* seq* burst"
)
_GROUP_RANKS = {
    name.rstrip("*") + ending: rank
    for rank, name in enumerate(_GROUPS.split())
    for ending in (("id",) if "*" in name else ("", "id", "no", "number"))
}
# What tools write beside the labels.
_OTHERS = {"annotator", "annotationid", "createdat", "updatedat", "leadtime", "agreement", "unnamed0"}
_OTHERS |= {"text", "caption", "prompt", "description", "note", "notes", "comment", "comments"}
_OTHERS |= {"index", "remarks", "width", "height", "size", "date", "datetime", "rootfolder", "deleteflag"}
_FLAGS = {
    **dict.fromkeys(("istrain", "istraining", "istrainingimg", "istrainingimage"), ("test", "train")),
    "istest": ("train", "test"),
}
# How R, pandas, Excel and databases write a missing value.
NO_VALUE = re.compile(r"<?NA>?|(?i:nan|#?n/a|null|\?|#[a-z/0]+[!?])")
_LITERAL = re.compile(r"""\[\s*([]"'{[]|\d+\s*,)|\{\s*["']""")  # how a list or a dictionary starts
_BITS = {"0": 0, "0.0": 0, "0,0": 0, "false": 0, "": 0, "1": 1, "1.0": 1, "1,0": 1, "true": 1}


class Columns(NamedTuple):
    """A value for each row. An empty label is "", and `note` says where the labels come from."""

    images: Sequence[Any]
    labels: list[str]
    splits: list[str | None]
    groups: list[str]
    note: str
    numbered: bool = False  # the labels were given as whole numbers or Booleans
    from_folders: bool = False  # the table has no labels, and lists class folders or the images in them


def key_of(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def is_header(names: Iterable[str], hints: Hints) -> tuple[bool, bool]:
    """Whether one of these names is usual for the images' column, and whether one is for the labels'."""
    keys = set(map(key_of, names))
    return (
        any(key in _PATH_RANKS or key == key_of(hints.path_column or "path") for key in keys),
        any(key in _LABEL_RANKS or key == key_of(hints.label_column or "label") for key in keys),
    )


def names_image(cell: Any) -> bool:
    """Whether a cell is a path or an address with an image's extension."""
    text = os.fspath(cell).strip() if isinstance(cell, str | os.PathLike) else ""
    return has_image_suffix(text) or has_image_suffix(text.partition("?")[0])


def image_column(table: Table, hints: Hints) -> int:
    if name := hints.path_column or table.paths_in:
        return _asked_for(table, name, "path_column")
    everything = range(len(table.names))
    usual = [n for n in everything if key_of(table.names[n]) in _PATH_RANKS]
    evident = [
        n for n in everything if any(map(names_image, table.columns[n][:20])) and not is_masks(table.names[n])
    ]
    best = _best(table, usual, _PATH_RANKS)
    decoded = any(not isinstance(cell, str | Real | None) for n in best for cell in table.columns[n][:1])
    if not table.is_manifest and not decoded:
        best = _best(table, evident, _PATH_RANKS) or evident or best
    return _only(table, best, "path", "the images")


def folder_column(table: Table, images: int) -> int | None:
    """The column that may hold each file's folder, as Timelapse's RelativePath does."""
    others = [
        n for n in range(len(table.names)) if n != images and not any(map(names_image, table.columns[n][:20]))
    ]
    return next(iter(_best(table, others, _FOLDER_RANKS)), None)


def read_columns(table: Table, hints: Hints, has_folders: bool = False) -> Columns:
    images = image_column(table, hints)
    rest = [n for n in range(len(table.names)) if n != images]
    is_fixed = table.is_one_hot and not hints.label_column  # "split" and "group" may be classes there
    split, group = (None if is_fixed else _named(table, rest, name) for name in ("split", "group"))
    if hints.group_column:
        group = _asked_for(table, hints.group_column, "groups")
    if hints.label_column:
        chosen = [_asked_for(table, hints.label_column, "label_column")]
        split, group = (None if n in chosen else n for n in (split, group))
    elif has_folders and _lacks_labels(table, rest):
        chosen = []
    else:
        chosen = _label_columns(table, [n for n in rest if n not in (split, group)])
    if not chosen:
        labels, note = [""] * len(table.numbers), "labels from the folders"
    elif len(chosen) > 1:
        labels, note = _one_hot(table, chosen), "a column for each class"
    else:
        labels, note = _labels(table, chosen[0], hints), f"labels from {table.names[chosen[0]]!r}"
    rest = [n for n in rest if n not in chosen and n != group]
    group = _usual_group(table, rest, labels) if group is None else group
    groups = [""] * len(labels) if group is None else _group_names(table, group)
    if group is not None and any(groups):
        note += f", groups from {table.names[group]!r}"
    splits = _splits(table, split, rest, labels)
    numbered = len(chosen) == 1 and all(
        not label
        or isinstance(cell, bool | np.bool_)
        or (isinstance(cell, int | float | np.number) and label.lstrip("-").isdecimal())
        for label, cell in zip(labels, table.columns[chosen[0]], strict=True)
    )
    return Columns(table.columns[images], labels, splits, groups, note, numbered, not chosen)


def text_of(cell: Any) -> str:
    """A cell as text. None and NaN are empty, and 3.0 is "3", since a NaN turns a column to floats."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, float | np.floating):
        return "" if np.isnan(cell) else str(int(cell)) if cell.is_integer() else str(cell)
    return "" if cell is None or type(cell).__name__ in ("NAType", "NaTType") else str(cell)


def as_written(cell: str) -> str:
    """Undo what our own tables do to text: an apostrophe before a formula, and escapes for stray bytes."""
    if "\\udc" in cell:
        cell = re.sub(r"\\u(dc[89a-f][0-9a-f])", lambda match: chr(int(match[1], 16)), cell)
    return cell[1:] if cell.startswith(("'=", "'+", "'-", "'@", "'\t", "'\n")) else cell


def _asked_for(table: Table, name: str, flag: str) -> int:
    found = [n for n, each in enumerate(table.names) if each == name] or [
        n for n, each in enumerate(table.names) if key_of(each) == key_of(name)
    ]
    if len(found) != 1:
        raise (DataError if found else NoLabels)(
            f"{table.where} has {'more than one' if found else 'no'} column {name!r} for --{flag}; "
            f"its columns are {some_of(table.names, 12)}"
        )
    return found[0]


def _best(table: Table, among: list[int], ranks: Mapping[str, int]) -> list[int]:
    exact = [n for n in among if ranks.get(table.names[n].lower()) == 0]
    ranked = {n: ranks[key] for n in among if (key := key_of(table.names[n])) in ranks}
    first = min(ranked.values(), default=0)
    return exact or [n for n, rank in ranked.items() if rank == first]


def _only(table: Table, found: list[int], what: str, content: str) -> int:
    if len(found) == 1:
        return found[0]
    names = [table.names[n] for n in found]
    remedy = f"name it with --{what}_column ({what}_column= in Python)"
    if not found:
        raise NoLabels(
            f"{table.where}: no column has a usual name for {content}, such as {what}; "
            f"its columns are {some_of(table.names, 12) or 'none'}. If one of them holds {content}, {remedy}"
        )
    if len(set(map(key_of, names))) == 1:
        raise DataError(f"{table.where}: there is more than one {names[0].lower()} column")
    raise DataError(f"{table.where}: any of {some_of(names, 12)} may be the column of {content}; {remedy}")


def _named(table: Table, among: list[int], name: str) -> int | None:
    found = [n for n in among if table.names[n].lower() == name]
    return _only(table, found, name, f"the {name}s") if found else None


def _lacks_labels(table: Table, rest: list[int]) -> bool:
    """Whether this is a plain list, or says only which split or group each image is in."""
    if table.labels_among is not None:
        return table.kind == "a list" and not table.labels_among
    if _best(table, rest, _LABEL_RANKS):  # even if its classes are called "test" and "train"
        return False
    rest = [n for n in rest if key_of(table.names[n]) not in ("", *_OTHERS) or _are_splits(table.columns[n])]
    keys = [key_of(table.names[n]) for n in rest if not _are_splits(table.columns[n])]
    # Who is in the picture may well be its class.
    groups = [key for key in _GROUP_RANKS if not key.startswith(("subject", "individual", "participant"))]
    return bool(rest) and not table.is_one_hot and set(keys) <= {*groups, *_FLAGS, "split"}


def _usual_group(table: Table, among: list[int], labels: list[str]) -> int | None:
    """A column such as patient_id, unless it is just another name for the class, or names none twice."""
    ranked = sorted((_GROUP_RANKS[key], n) for n in among if (key := key_of(table.names[n])) in _GROUP_RANKS)
    for _, column in ranked:
        pairs = [pair for pair in zip(_group_names(table, column), labels, strict=True) if pair[0]]
        names, classes = {name for name, _ in pairs}, {label for _, label in pairs}
        if len(names) < len(pairs) and not len(names) == len(classes) == len(set(pairs)):
            return column
    return None


def _group_names(table: Table, column: int) -> list[str]:
    cells = [as_seen(text_of(cell)) for cell in table.columns[column]]
    is_own = table.names[column].lower() == "group"  # where NA may be North America
    return cells if is_own else ["" if NO_VALUE.fullmatch(cell) else cell for cell in cells]


def _label_columns(table: Table, rest: list[int]) -> list[int]:
    """The column of the labels, or the columns of a one-hot table."""
    if table.labels_among is not None:
        rest = [n for n in rest if table.names[n] in table.labels_among]
        if not rest:
            raise NoLabels(f"{table.where}: no image has a class; boxes and predictions don't count")
        return [_only(table, _best(table, rest, _LABEL_RANKS) or rest, "label", "the labels")]
    if not table.is_one_hot:
        if best := _best(table, rest, _LABEL_RANKS):
            return [_only(table, best, "label", "the labels")]
        rest = [n for n in rest if not _are_splits(table.columns[n])]
        rest = [n for n in rest if key_of(table.names[n]) not in _FLAGS and not is_masks(table.names[n])]
    rest = [n for n in rest if table.names[n]]
    bits = {n for n in rest if all(text_of(cell).lower() in _BITS for cell in table.columns[n])}
    plain = [n for n in rest if key_of(table.names[n]) not in _OTHERS | _PATH_RANKS.keys()]
    plain = [n for n in plain if n in bits or key_of(table.names[n]) not in _GROUP_RANKS] or plain
    if table.is_one_hot and bits:  # without a column of remarks that someone added
        plain = [n for n in plain if any(text_of(cell)[:1].isdecimal() for cell in table.columns[n])]
    # A class may be called "text" or "picture", but then it is one of several columns of zeros and ones.
    is_one_hot = table.is_one_hot or (len(plain) > 1 and bits >= set(plain))
    rest = [n for n in rest if n in plain or (is_one_hot and n in bits)]
    if len(rest) > 1 and is_one_hot:
        return rest
    if len(rest) != 1:
        _only(table, [], "label", "the labels")
    log.warning(
        f"{table.where}: took the labels from {table.names[rest[0]]!r}, the only column left for them"
    )
    return rest


def _one_hot(table: Table, columns: list[int]) -> list[str]:
    marked: list[list[str]] = [[] for _ in table.numbers]
    for n in columns:
        name = as_seen(table.names[n])
        for row, cell in enumerate(table.columns[n]):
            if cell == "0":
                continue
            if (bit := _BITS.get(text_of(cell).lower())) is None:
                raise DataError(f"{table.place(row)}: the column {name!r} holds {cell!r}, and not 0 or 1")
            if bit and not is_unlabelled(name):
                marked[row].append(name)
    return [_single(table, row, names) for row, names in enumerate(marked)]


def _labels(table: Table, column: int, hints: Hints) -> list[str]:
    labels, known = [], {}
    for row, cell in enumerate(table.columns[column]):
        if not isinstance(cell, str):
            labels.append(_single(table, row, _parts(cell)))
            continue
        if cell not in known:
            if "\n" in cell and not cell.startswith(("[", "{")):
                raise DataError(f"{table.place(row)}: a value spans lines; is a quote left open?")
            known[cell] = _single(table, row, _parts(cell))
        labels.append(known[cell])
    classes = dict.fromkeys(labels)
    for label in () if hints.distinct_labels else classes:
        if parts := _joined_labels(label, classes, key_of(table.names[column])):
            raise DataError(
                f"{table.place(labels.index(label))}: the image has several labels ({some_of(parts)}), and "
                f"can have only one. If {label!r} is one class, add --distinct_labels (distinct_labels=True)"
            )
    if blanks := some_of(list(filter(NO_VALUE.fullmatch, classes))):
        log.warning(f"{table.where}: {blanks} is read as a class; for no label, leave the cell empty")
    return labels


def _joined_labels(label: str, classes: Collection[str], column: str) -> list[str]:
    """The labels in "cat|dog" or "cat dog". That may be one class, but not if its parts are classes too."""
    is_plural = column in ("labels", "classes", "tags", "target", "2")
    for separator in ("[|;]", ",", *[" "] * is_plural):
        parts = list(dict.fromkeys(filter(None, map(str.strip, re.split(separator, label)))))
        if len(parts) < 2:
            continue
        known = [part in classes for part in parts]
        if all(known) or (separator == "[|;]" and any(known)):
            return parts
        if separator != "," and is_plural and all(map(str.isdecimal, parts)):
            return parts
        # Tags come in all mixes, as "clear primary" and "clear primary water" do, unlike names of two words.
        if column == "tags" and (
            separator != " " or any({*parts} > {*each.split()} for each in classes if each)
        ):
            return parts
    return []


def _parts(cell: Any, depth: int = 0) -> list[str]:
    """The labels in a cell, which may be a list, or the text of one, or Label Studio's {"choices": [...]}."""
    if isinstance(cell, str) and _LITERAL.match(cell) and len(cell) < 10_000:
        for parse in (json.loads, literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                cell = parse(cell)
                break
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, Mapping) and "taxonomy" in cell and isinstance(cell["taxonomy"], list):
        cell = ["/".join(map(str, way)) if isinstance(way, list) else way for way in cell["taxonomy"]]
    elif isinstance(cell, Mapping) and "bounding_box" not in cell:
        cell = next((cell[key] for key in ("choices", "label", "name") if key in cell), cell)
    if isinstance(cell, list | tuple | set) and depth < 4:
        return [part for each in cell for part in _parts(each, depth + 1)]
    if isinstance(cell, Mapping | list):
        return ["\0"]
    return [label] if (label := as_seen(as_written(text_of(cell)))) else []


def _single(table: Table, row: int, labels: list[str]) -> str:
    labels = list(dict.fromkeys(labels))
    if "\0" in labels:
        raise DataError(
            f"{table.place(row)}: the label is a structure, such as a box, and not a class's name"
        )
    if len(labels) > 1:
        raise DataError(
            f"{table.place(row)}: the image has several labels ({some_of(labels)}), and can have only one"
        )
    return labels[0] if labels else ""


def _are_splits(cells: Sequence[Any]) -> bool:
    if not all(isinstance(cell, str | None) for cell in cells):
        return False
    texts = set(filter(None, cells))
    return all(split_named(text, weak=True) for text in texts) and any(map(split_named, texts))


def _splits(table: Table, column: int | None, others: list[int], labels: list[str]) -> list[str | None]:
    for n in others if column is None else ():
        cells = table.columns[n]
        if sides := _FLAGS.get(key_of(table.names[n])):
            bits = [_BITS.get(text_of(cell).lower()) for cell in cells]
            if None not in bits:
                return [sides[bit or 0] for bit in bits]
        # A manifest's other columns count only if they'd keep test images out of training.
        elif _are_splits(cells) and (not table.is_manifest or len(set(cells)) > 1):
            column = n
            break
    texts = [] if column is None else [text_of(cell).strip() for cell in table.columns[column]]
    if not any(texts):
        return [None] * len(labels)
    splits = [split_named(text, weak=True) for text in texts]
    for row, split in enumerate(splits):
        if split is None and (labels[row] or not any(labels) and texts[row]):
            raise DataError(f"{table.place(row)}: the split is {texts[row]!r}; use train, valid or test")
    return splits
