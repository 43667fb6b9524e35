"""Telling a table's columns by their usual names, and reading each row's label, split and group."""

import json
import os
import re
from ast import literal_eval
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from episodes.errors import DataError, log, some_of
from episodes.finding import has_image_suffix
from episodes.hints import Hints
from episodes.labels.table import NoLabels, Table, text_of
from episodes.labels.values import is_number, joined, numbers
from episodes.naming import UNKNOWN, as_seen, is_masks, is_unlabelled, split_named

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
_RECORDS = {"annotator", "annotationid", "createdat", "updatedat", "leadtime", "agreement", "unnamed0", ""}
_RECORDS |= {"index", "date", "datetime", "rootfolder", "deleteflag"}
_OTHERS = _RECORDS | {"text", "caption", "prompt", "description", "note", "notes", "comment", "comments"}
_OTHERS |= {"remarks", "width", "height", "size"}
_FLAGS = {
    **dict.fromkeys(("istrain", "istraining", "istrainingimg", "istrainingimage"), ("test", "train")),
    "istest": ("train", "test"),
}
# How R, pandas, Excel and databases write a missing value.
NO_VALUE = re.compile(r"<?NA>?|(?i:nan|#?n/a|null|\?|#[a-z/0]+[!?])")
_LITERAL = re.compile(r"""\[\s*([]"'{[]|\d+\s*,)|\{\s*["']""")  # how a list or a dictionary starts
_SEVERAL = "To learn several, give `cnaps predict --task multi-label`"
_BITS = {"0": 0, "0.0": 0, "0,0": 0, "false": 0, "": 0, "1": 1, "1.0": 1, "1,0": 1, "true": 1}


class Columns(NamedTuple):
    """A value for each row. An empty label is "", and `note` says where the labels come from."""

    labels: list[str]
    splits: list[str | None]
    groups: list[str]
    note: str
    numbered: bool  # the labels were given as whole numbers or Booleans
    from_folders: bool  # the table has no labels, and lists class folders or the images in them


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def usual_names(names: Iterable[str], hints: Hints) -> tuple[bool, bool]:
    """Whether one of these names is usual for the images' column, and whether one is for the labels'."""
    keys = set(map(_key, names))
    return (
        bool(keys & {*_PATH_RANKS, _key(hints.path_column or "path")}),
        bool(keys & {*_LABEL_RANKS, _key(hints.label_column or "label")}),
    )


def names_image(cell: Any) -> bool:
    """Whether a cell is a path or an address with an image's extension."""
    text = os.fspath(cell).strip() if isinstance(cell, str | os.PathLike) else ""
    return has_image_suffix(text) or has_image_suffix(text.partition("?")[0])


def are_splits(cells: Sequence[Any]) -> bool:
    texts = set(filter(None, cells)) if all(isinstance(cell, str | None) for cell in cells) else ()
    return all(split_named(text, weak=True) for text in texts) and any(map(split_named, texts))


def as_written(cell: str) -> str:
    """Undo what our own tables do to text: an apostrophe before a formula, and escapes for stray bytes."""
    if "\\udc" in cell:
        cell = re.sub(r"\\u(dc[89a-f][0-9a-f])", lambda match: chr(int(match[1], 16)), cell)
    return cell[1:] if cell.startswith(("'=", "'+", "'-", "'@", "'\t", "'\n")) else cell


def image_column(table: Table, hints: Hints) -> str:
    """The column that holds images or their paths, and else the one whose name is the most usual."""
    if hints.path_column:
        return asked_for(table, hints.path_column, "path_column")
    best = _best(table.columns, _PATH_RANKS)
    decoded = any(not isinstance(table.columns[name][0], str | Real | None) for name in best)
    if not table.is_manifest and not decoded:
        paths = [name for name in table.columns if _holds_paths(table, name) and not is_masks(name)]
        best = _best(paths, _PATH_RANKS) or paths or best
    return _only(table, best, "path", "the images")


def folder_column(table: Table, images: str) -> str | None:
    """The column that may hold each file's folder, as Timelapse's RelativePath does."""
    others = [name for name in table.columns if name != images and not _holds_paths(table, name)]
    return next(iter(_best(others, _FOLDER_RANKS)), None)


def read_columns(table: Table, hints: Hints, has_folders: bool = False) -> Columns:
    """With `has_folders`, a table without labels may take them from the folders of its images."""
    images = image_column(table, hints)
    rest = [name for name in table.columns if name != images]
    is_other = hints.task in ("multi-label", "regression")
    chosen = (
        _value_columns(table, rest, hints) if is_other else _label_columns(table, rest, hints, has_folders)
    )
    rest = [name for name in rest if name not in chosen]
    if not chosen:
        labels, note = [""] * len(table.numbers), "labels from the folders"
    elif is_other:
        labels, note = _values(table, chosen, hints), f"labels from {some_of(list(map(repr, chosen)), 12)}"
    elif len(chosen) > 1:
        labels, note = _one_hot(table, chosen), "a column for each class"
    else:
        labels, note = _labels(table, chosen[0], hints), f"labels from {chosen[0]!r}"
    if hints.group_column:
        group: str | None = asked_for(table, hints.group_column, "groups")
    else:
        group = _named(table, rest, "group") or _usual_group(table, rest, labels)
    groups = _group_names(table, group) if group else [""] * len(labels)
    note += f", groups from {group!r}" if any(groups) else ""
    numbered = len(chosen) == 1 and all(
        not label
        or isinstance(cell, bool | np.bool_)
        or (isinstance(cell, int | float | np.number) and label.lstrip("-").isdecimal())
        for label, cell in zip(labels, table.columns[chosen[0]], strict=True)
    )
    splits = _splits(table, [name for name in rest if name != group], labels)
    return Columns(labels, splits, groups, note, numbered, not chosen)


def _holds_paths(table: Table, name: str) -> bool:
    return any(map(names_image, table.columns[name][:20]))


def asked_for(table: Table, asked: str, flag: str) -> str:
    names = list(table.columns)
    found = [n for n in names if n.strip() == asked] or [n for n in names if _key(n) == _key(asked)]
    if len(found) != 1:
        raise (DataError if found else NoLabels)(
            f"{table.where} has {'more than one' if found else 'no'} column {asked!r} for --{flag}; "
            f"its columns are {some_of(names, 12)}"
        )
    return found[0]


def _best(names: Collection[str], ranks: Mapping[str, int]) -> list[str]:
    exact = [name for name in names if ranks.get(name.strip().lower()) == 0]
    ranked = {name: ranks[_key(name)] for name in names if _key(name) in ranks}
    return exact or [name for name, rank in ranked.items() if rank == min(ranked.values())]


def _only(table: Table, found: list[str], what: str, content: str) -> str:
    if len(found) == 1:
        return found[0]
    remedy = f"name it with --{what}_column ({what}_column= in Python)"
    if not found:
        raise NoLabels(
            f"{table.where}: no column has a usual name for {content}, such as {what}; its columns are "
            f"{some_of(list(table.columns), 12) or 'none'}. If one of them holds {content}, {remedy}"
        )
    if len(set(map(_key, found))) == 1:
        raise DataError(f"{table.where}: there is more than one {found[0].lower()} column")
    raise DataError(f"{table.where}: any of {some_of(found, 12)} may be the column of {content}; {remedy}")


def _named(table: Table, among: list[str], wanted: str) -> str | None:
    found = [name for name in among if name.strip().lower() == wanted]
    return _only(table, found, wanted, f"the {wanted}s") if found else None


def _label_columns(table: Table, rest: list[str], hints: Hints, has_folders: bool) -> list[str]:
    """The column of the labels, the columns of a one-hot table, or none if the folders give the labels."""
    if hints.label_column:
        return [asked_for(table, hints.label_column, "label_column")]
    if (among := table.labels_among) is not None:
        if not among:
            raise NoLabels(f"{table.where}: no image has a class; boxes and predictions don't count")
        return [_only(table, _best(among, _LABEL_RANKS) or among, "label", "the labels")]
    if table.where.lower().endswith(f"{os.sep}_classes.csv"):  # Roboflow's, where any name may be a class
        rest = [n for n in rest if _key(n) not in _OTHERS or _are_bits(table, n)]
        if len(marks := [n for n in rest if any(text[:1].isdecimal() for text in table.texts(n))]) > 1:
            return marks
    if best := _best(rest, _LABEL_RANKS):
        return [_only(table, best, "label", "the labels")]
    splits = [n for n in rest if _key(n) in ("split", *_FLAGS) or are_splits(table.columns[n])]
    rest = [name for name in rest if name not in splits]
    left = [name for name in rest if _key(name) not in _OTHERS]
    # A table may say only which split or group each image is in. Who is in a picture may be its class.
    groups = [n for n in left if _key(n) in _GROUP_RANKS and not re.match("subj|indiv|partic", _key(n))]
    if has_folders and left == groups and (splits or groups or table.kind == "a list"):
        return []
    rest = [name for name in rest if _key(name) not in ("", "group") and not is_masks(name)]
    bits = [name for name in rest if _are_bits(table, name)]
    left = [name for name in rest if name in left and _key(name) not in _PATH_RANKS]
    left = [name for name in left if name in bits or _key(name) not in _GROUP_RANKS] or left
    if len(left) > 1 and set(left) <= set(bits):
        return bits  # among which a class may be called "text" or "picture"
    only = _only(table, left if len(left) == 1 else [], "label", "the labels")
    log.warning(f"{table.where}: took the labels from {only!r}, the only column left for them")
    return [only]


def _value_columns(table: Table, rest: list[str], hints: Hints) -> list[str]:
    """The column of numbers or of joined labels, or a column of 0 and 1 for each label."""
    if hints.label_column or table.labels_among is not None:
        return _label_columns(table, rest, hints, False)
    known = {
        *_RECORDS,
        *_FLAGS,
        *_PATH_RANKS,
        *_GROUP_RANKS,
        "split",
        "unknown",
        _key(hints.group_column or ""),
    }
    left = [name for name in rest if _key(name) not in known]

    def mostly(name: str, fits: Callable[[str], bool], share: float) -> bool:
        """A slip in a few cells must be reported, and not lose the column."""
        texts = list(filter(None, table.texts(name)))
        return sum(map(fits, texts)) >= share * len(texts) > 0

    if hints.task == "regression":
        left = [name for name in left if mostly(name, lambda text: is_number(text.replace(",", ".")), 0.5)]
        return [_only(table, _best(left, _LABEL_RANKS | {"value": 0}) or left, "label", "the numbers")]
    named = _best(rest, _LABEL_RANKS)
    bits = [
        name for name in left if name not in named and mostly(name, lambda text: text.lower() in _BITS, 0.8)
    ]
    if named and len(bits) > 1:
        raise DataError(
            f"{table.where}: the labels may be in {named[0]!r}, or in the columns {some_of(bits)}: name the "
            "first with --label_column, or remove it"
        )
    return bits if bits and not named else _label_columns(table, rest, hints, False)


def _values(table: Table, chosen: list[str], hints: Hints) -> list[str]:
    if hints.task == "regression":
        return numbers(table, chosen[0])
    if len(chosen) > 1 or (_key(chosen[0]) not in _LABEL_RANKS and _are_bits(table, chosen[0])):
        return joined(table, _marked(table, chosen), may_split=False)
    cells = [_several(table, row, cell) for row, cell in enumerate(table.columns[chosen[0]])]
    if blanks := [row for row, own in enumerate(cells) if any(map(NO_VALUE.fullmatch, own))]:
        raise DataError(f"{table.place(blanks[0])}: leave the cell empty for no labels, or remove the row")
    return joined(table, cells, may_split=all(len(own) < 2 for own in cells))


def _are_bits(table: Table, name: str) -> bool:
    return all(text_of(cell).lower() in _BITS for cell in table.columns[name])


def _usual_group(table: Table, among: list[str], labels: list[str]) -> str | None:
    """A column such as patient_id, unless it is just another name for the class, or names none twice."""
    for column in sorted((n for n in among if _key(n) in _GROUP_RANKS), key=lambda n: _GROUP_RANKS[_key(n)]):
        pairs = [pair for pair in zip(_group_names(table, column), labels, strict=True) if pair[0]]
        names, classes = {name for name, _ in pairs}, {label for _, label in pairs}
        if len(names) < len(pairs) and not len(names) == len(classes) == len(set(pairs)):
            return column
    return None


def _group_names(table: Table, column: str) -> list[str]:
    cells = list(map(as_seen, table.texts(column)))
    is_own = column.lower() == "group"  # where NA may be North America
    return cells if is_own else ["" if NO_VALUE.fullmatch(cell) else cell for cell in cells]


def _one_hot(table: Table, columns: list[str]) -> list[str]:
    return [_single(table, row, names) for row, names in enumerate(_marked(table, columns))]


def _marked(table: Table, columns: list[str]) -> list[list[str]]:
    marked: list[list[str]] = [[] for _ in table.numbers]
    for name in columns:
        for row, text in enumerate(table.texts(name)):
            if (bit := _BITS.get(text.lower())) is None:
                raise DataError(f"{table.place(row)}: the column {name!r} holds {text!r}, and not 0 or 1")
            if bit and not is_unlabelled(name):
                marked[row].append(name)
    return marked


def _labels(table: Table, column: str, hints: Hints) -> list[str]:
    labels: list[str] = []
    known: dict[str, str] = {}  # each text is read once
    for row, cell in enumerate(table.columns[column]):
        if isinstance(cell, str) and cell not in known:
            known[cell] = _single(table, row, cell)
        labels.append(known[cell] if isinstance(cell, str) else _single(table, row, cell))
    classes = dict.fromkeys(labels)
    for label in () if hints.distinct_labels else classes:
        if parts := _joined_labels(label, classes, _key(column)):
            raise DataError(
                f"{table.place(labels.index(label))}: the image has several labels ({some_of(parts)}), and "
                f"can have only one. If {label!r} is one class, add --distinct_labels (distinct_labels=True)"
                f". {_SEVERAL}"
            )
    if blanks := some_of(list(filter(NO_VALUE.fullmatch, classes))):
        log.warning(f"{table.where}: {blanks} is read as a class; for no label, leave the cell empty")
    if column == "label" and {"runner_up", "prediction_set", "unknown"} <= table.columns.keys():
        rows = zip(
            labels, *(table.columns[name] for name in (column, "prediction_set", "unknown")), strict=True
        )
        return [UNKNOWN if _is_called_unknown(*cells) else label for label, *cells in rows]
    return labels


def _is_called_unknown(label: Any, plausible: Any, unknown: Any) -> bool:
    """For a row of our predictions. Its set starts with the predicted label, which shows a correction."""
    listed = " | ".join(map(text_of, plausible)) if isinstance(plausible, list) else text_of(plausible)
    return text_of(unknown).lower() == "true" and f"{listed} | ".startswith(f"{text_of(label)} | ")


def _joined_labels(label: str, classes: Collection[str], column: str) -> list[str]:
    """The labels in "cat|dog" or "cat dog". That may be one class, but not if its parts are classes too."""
    is_plural = column in ("labels", "classes", "tags", "target")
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


def _single(table: Table, row: int, cell: Any) -> str:
    """The one label in a cell, or "" if it has none."""
    if len(labels := _several(table, row, cell)) > 1:
        cause = f"the image has several labels ({some_of(labels)}), and can have only one"
        raise DataError(f"{table.place(row)}: {cause}. {_SEVERAL}")
    return labels[0] if labels else ""


def _several(table: Table, row: int, cell: Any) -> list[str]:
    try:
        return list(dict.fromkeys(_labels_in(cell)))
    except (DataError, RecursionError) as error:
        raise DataError(f"{table.place(row)}: {error}") from None


def _labels_in(cell: Any) -> list[str]:
    """A cell may be a label, a list, the text of a list, or Label Studio's {"choices": [...]}."""
    if isinstance(cell, str) and _LITERAL.match(cell) and len(cell) < 10_000:
        for parse in (json.loads, literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                cell = parse(cell)
                break
    if isinstance(cell, str):
        if "\n" in cell:
            raise DataError("a value spans lines; is a quote left open?")
    elif isinstance(cell, Mapping):
        if isinstance(ways := cell.get("taxonomy"), list):
            return _labels_in(["/".join(map(str, way)) if isinstance(way, list) else way for way in ways])
        if "bounding_box" in cell or not (keys := [k for k in ("choices", "label", "name") if k in cell]):
            raise DataError("the label is a structure, such as a box, and not a class's name")
        return _labels_in(cell[keys[0]])
    elif isinstance(cell := cell.tolist() if hasattr(cell, "tolist") else cell, list | tuple | set):
        return [label for each in cell for label in _labels_in(each)]
    return [label] if (label := as_seen(as_written(text_of(cell)))) else []


def _splits(table: Table, among: list[str], labels: list[str]) -> list[str | None]:
    column = _named(table, among, "split")
    for name in () if column else among:
        cells = table.columns[name]
        if (sides := _FLAGS.get(_key(name))) and _are_bits(table, name):
            return [sides[_BITS[text.lower()]] for text in table.texts(name)]
        # A manifest's other columns count only if they'd keep test images out of training.
        if are_splits(cells) and (not table.is_manifest or len(set(cells)) > 1):
            column = name
            break
    if column is None or not any(texts := table.texts(column)):
        return [None] * len(labels)
    splits = [split_named(text, weak=True) for text in texts]
    for row, split in enumerate(splits):
        if split is None and (labels[row] or not any(labels) and texts[row]):
            raise DataError(f"{table.place(row)}: the split is {texts[row]!r}; use train, valid or test")
    return splits
