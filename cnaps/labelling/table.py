"""Rows as a file: CSV for spreadsheets, and JSON Lines for programs."""

import csv
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from cnaps.labelling.rows import Row
from cnaps.storage.spreadsheet import as_text, open_csv
from episodes.files import atomic_path

_DECIMALS = 6


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Row]) -> None:
    """Write the rows as they come, in the format that the suffix names. The file appears when it is whole."""
    records = ([getattr(row, name) for name in columns] for row in rows)
    with atomic_path(path) as partial:
        if path.suffix.lower() == ".jsonl":
            with partial.open("w", encoding="ascii", newline="\n") as lines:
                for record in records:
                    lines.write(json.dumps(dict(zip(columns, map(_rounded, record), strict=True))) + "\n")
        else:
            with open_csv(partial) as file:
                writer = csv.writer(file)
                writer.writerow(columns)
                writer.writerows(map(_cell, record) for record in records)


def _rounded(value: Any) -> Any:
    return round(value, _DECIMALS) if isinstance(value, float) else value


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.{_DECIMALS}f}"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):
        value = " | ".join(map(str, value))
    return as_text(value) if isinstance(value, str) else value
