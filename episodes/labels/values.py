"""Columns whose cells are several labels, or numbers, where the user says that they are."""

import math
import re
from collections.abc import Sequence

from episodes.errors import DataError
from episodes.labels.table import Table
from episodes.naming import JOINED, UNKNOWN, as_seen

_COMMA_NUMBER = re.compile(r"[-+]?\d+,(\d+)")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?")


def joined(table: Table, rows: Sequence[Sequence[str]], may_split: bool) -> list[str]:
    """Each row's labels as one sorted text, or `UNKNOWN` for none.

    With `may_split`, labels are parted by | or ; or, in a column that has neither, by commas.
    """
    marks = "[|;]" if any(re.search("[|;]", text) for row in rows for text in row) else ","
    parts = [
        {as_seen(p) for text in row for p in (re.split(marks, text) if may_split else [text])} for row in rows
    ]
    names = set().union(*parts) - {"", UNKNOWN}
    for name in sorted(names):
        words = re.split("[ ,]+", name)
        if JOINED in name or (may_split and len(words) > 1 and set(words) <= names):
            place = table.place(next(row for row, own in enumerate(parts) if name in own))
            raise DataError(
                f"{place}: {name!r} may be one label or several: part labels with |, and words with _"
            )
    return [JOINED.join(sorted(own & names)) or UNKNOWN for own in parts]


def numbers(table: Table, column: str) -> list[str]:
    """Each row's number as Python writes it, or "" for an empty cell."""
    texts, found = table.texts(column), []
    # Where semicolons part the cells, a point may mark thousands.
    pointed = [row for row, text in enumerate(texts) if "." in text and table.delimiter == ";"]
    if pointed and all(_THOUSANDS.fullmatch(texts[row]) for row in pointed):
        raise DataError(
            f"{table.place(pointed[0])}: the point in {texts[pointed[0]]!r} may mark decimals or thousands: "
            "save the numbers without thousands marks, or with commas between the cells"
        )
    # 1,234 may have a decimal comma or not, unless another cell shows it.
    if any(len(match[1]) != 3 for text in texts if (match := _COMMA_NUMBER.fullmatch(text))):
        texts = [text.replace(",", ".") if _COMMA_NUMBER.fullmatch(text) else text for text in texts]
    for row, text in enumerate(texts):
        if text and not is_number(text):
            raise DataError(
                f"{table.place(row)}: the column {column!r} holds {text!r}, and not a finite number"
            )
        found.append(text and repr(float(text)))
    return found


def is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text)) and "_" not in text
    except ValueError:
        return False
