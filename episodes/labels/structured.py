"""JSON and JSON Lines: records, lists of splits, and what Label Studio, FiftyOne and COCO tools write."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from episodes.errors import DataError
from episodes.labels.columns import names_image
from episodes.labels.table import (
    COCO,
    FIFTYONE,
    LABEL_STUDIO,
    NoLabels,
    Table,
    columns_of,
    read_text,
    text_of,
)
from episodes.naming import splits_among

_GAP = re.compile(r"[\s,:\ufeff]*")


def read_structured(file: Path) -> Table:
    text = read_text(file).rstrip()
    values = list(_values(file, text, 0))
    if len(values) != 1 or not isinstance(content := values[0][1], dict):
        is_list = len(values) == 1 and isinstance(values[0][1], list)
        values = list(_values(file, text, text.index("[") + 1)) if is_list else values
        return _records(file, [value for _, value in values], [line for line, _ in values])
    if isinstance(content.get("labels"), dict):
        labels = {name: _fiftyone_label(file, name, content) for name in content["labels"]}
        return _by_name(file, FIFTYONE, labels, text, text.find("{", text.find('"labels"')))
    if _objects(content.get("images")) and _objects(content.get("categories")):
        return _coco(file, content)
    lists = {key: value for key, value in content.items() if isinstance(value, list)}
    if len(splits := splits_among(lists)) > 1:
        rows = [_as_record(item) | {"split": splits[key]} for key in splits for item in lists[key]]
        return _table(file, "lists of splits", rows)
    if any(map(names_image, content)):
        return _by_name(file, "a JSON object", content, text, text.find("{"))
    filled = [key for key in lists if lists[key]]
    is_wrapper = len(filled) == 1 and _objects(lists[filled[0]]) and not isinstance(content.get("data"), dict)
    return _records(file, lists[filled[0]] if is_wrapper else [content])


def _values(file: Path, text: str, start: int) -> Iterator[tuple[int, Any]]:
    """The line and the value of each JSON value from `start` to the end of the text, list or object."""
    decoder, line, counted = json.JSONDecoder(object_pairs_hook=_keeping_repeats), 1, 0
    ends = ("", "]", "}") if start else ("",)
    while text[(start := _GAP.match(text, start).end()) : start + 1] not in ends:  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, start = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            cause = f"not valid JSON ({error.msg}, at column {error.colno})"
            raise DataError(f"{file}, line {error.lineno}: {cause}") from None
        except (RecursionError, ValueError):
            raise DataError(f"{file}, line {line}: nested too deeply, or a number is too long") from None
        yield line, value


def _keeping_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A key that is given twice keeps both values, so that a second label is refused and not just taken."""
    merged = dict(pairs)
    for key, value in pairs if len(merged) < len(pairs) else ():
        if value != merged[key]:
            merged[key] = [value, merged[key]]
    return merged


def _table(
    file: Path, kind: str, rows: list[Any], lines: Sequence[int] = (), fields: list[str] | None = None
) -> Table:
    """Rows are known by their line if each has its own, and else by their position."""
    numbers, unit = (lines, "line") if len(set(lines)) == len(rows) else (range(1, len(rows) + 1), "item")
    return Table(str(file), kind, columns_of(file, rows), numbers, "image" if kind == COCO else unit, fields)


def _records(file: Path, records: list[Any], lines: Sequence[int] = ()) -> Table:
    for number, record in enumerate(records):
        if not isinstance(record, dict):
            kind = DataError if number else NoLabels
            raise kind(f"{file}, item {number + 1}: expected an object with a path and a label")
    if not all(isinstance(record.get("data"), dict) for record in records):
        return _table(file, "JSON records", records, lines)
    answers = list(map(_choices, records))
    fields = dict.fromkeys(name for answer in answers for name in answer)
    rows = [task["data"] | fields | answer for task, answer in zip(records, answers, strict=True)]
    return _table(file, LABEL_STUDIO, rows, lines, list(fields))


def _choices(task: dict[str, Any]) -> dict[str, list[Any]]:
    """What people chose in a Label Studio task, by field. Skipped annotations and predictions don't count."""
    chosen = defaultdict(list)
    for annotation in _objects(task.get("annotations", task.get("completions"))):
        for result in () if annotation.get("was_cancelled") else _objects(annotation.get("result")):
            if result.get("type") in ("choices", "taxonomy"):
                chosen[str(result.get("from_name", "choice"))].append(result.get("value"))
    return chosen


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _coco(file: Path, content: dict[str, Any]) -> Table:
    """An image's class is that of all its annotations. Their boxes play no part."""
    names = {text_of(each.get("id")): each.get("name") for each in _objects(content["categories"])}
    labels = defaultdict(list)
    for annotation in _objects(content.get("annotations")):
        if not (name := names.get(text_of(category := annotation.get("category_id")))):
            raise DataError(f"{file}: annotation {annotation.get('id')} has the unknown category {category}")
        labels[text_of(annotation.get("image_id"))].append(name)
    rows = [image | {"label": labels[text_of(image.get("id"))]} for image in _objects(content["images"])]
    return _table(file, COCO, rows)


def _as_record(item: Any) -> dict[str, Any]:
    """A split lists images, class folders, records, [image, label], or CoOp's [image, number, name]."""
    if isinstance(item, list) and len(item) in (2, 3):
        return {"image": item[0], "label": item[-1]}
    return item if isinstance(item, dict) else {"image": item}


def _fiftyone_label(file: Path, image: str, content: dict[str, Any]) -> list[Any]:
    """A label is a name, or a position in `classes`. It may come in an object with its confidence."""
    targets, classes, labels = content["labels"][image], content.get("classes"), []
    for target in targets if isinstance(targets, list) else [targets]:
        if isinstance(target, dict) and "bounding_box" not in target:
            target = target.get("label")
        if isinstance(classes, list) and classes and re.fullmatch(r"-?\d{1,9}", text := text_of(target)):
            if target not in classes and not 0 <= int(text) < len(classes):
                raise DataError(f"{file}: {image} has the label {text}, with only {len(classes)} classes")
            target = target if target in classes else classes[int(text)]
        labels.append(target)
    return labels


def _by_name(file: Path, kind: str, labels: dict[str, Any], text: str, brace: int) -> Table:
    """An object from images to labels, which opens at `brace`."""
    lines = {str(name): line for line, name in reversed(list(_values(file, text, brace + 1))[::2])}
    rows = [{"image": name, "label": label} for name, label in labels.items()]
    return _table(file, kind, rows, [lines.get(name, 0) for name in labels])
