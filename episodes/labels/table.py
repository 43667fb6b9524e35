"""What every label file and data frame is read into."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from episodes.errors import DataError

MAX_BYTES = 1 << 30
EXPORTS = LABEL_STUDIO, FIFTYONE, COCO = "a Label Studio export", "FiftyOne's labels", "COCO annotations"


class NoLabels(DataError):
    """A file that isn't a table of images and labels at all, as opposed to one with a mistake."""


@dataclass(frozen=True, eq=False)
class Table:
    """Cells by column.

    Attributes:
        where: The file, for messages.
        kind: The format, for the line on what was understood.
        numbers: Each row's line, or its position if `unit` is another word.
        labels_among: The only columns that may hold the labels, where the format says so.
        delimiter: What parts a text file's cells.
    """

    where: str
    kind: str
    columns: dict[str, Sequence[Any]]
    numbers: Sequence[int]
    unit: str = "line"
    labels_among: list[str] | None = None
    delimiter: str = ""

    @property
    def is_manifest(self) -> bool:
        """Whether this is our own format, in which only the column `split` declares splits."""
        return self.kind == "a table" and {"path", "label"} <= set(map(str.lower, self.columns))

    @property
    def is_export(self) -> bool:
        """Whether a labelling tool wrote this, so that it holds the labels whatever the file's name."""
        return self.kind in EXPORTS or {"File", "RelativePath"} <= set(self.columns)  # Timelapse's

    def texts(self, name: str) -> list[str]:
        return [text_of(cell).strip() for cell in self.columns[name]]

    def place(self, row: int) -> str:
        return f"{self.where}, {self.unit} {self.numbers[row]}"


def columns_of(where: object, records: Sequence[Any]) -> dict[str, Sequence[Any]]:
    """The columns of dictionaries, in which a missing key is an empty cell."""
    if not records:
        raise NoLabels(f"{where} lists no images")
    names = dict.fromkeys(name for record in records for name in record)
    if len(names) > 1000 and len(names) * len(records) > 100 * sum(map(len, records)):
        raise NoLabels(f"{where}: its rows have {len(names):,} different keys; give each a path and a label")
    return {str(name): [record.get(name) for record in records] for name in names}


def text_of(cell: Any) -> str:
    """A cell as text. None and NaN are empty, and 3.0 is "3", since a NaN turns a column to floats."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, float | np.floating):
        return "" if np.isnan(cell) else str(int(cell)) if cell.is_integer() else str(cell)
    return "" if cell is None or type(cell).__name__ in ("NAType", "NaTType") else str(cell)


def read_text(file: Path) -> str:
    try:
        if not file.is_file() or file.stat().st_size > MAX_BYTES:
            raise DataError(f"{file}: a label file must be an ordinary file of up to {MAX_BYTES:,} bytes")
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise DataError(f"{file} isn't UTF-8 text; save it as 'CSV UTF-8' in a spreadsheet") from None
    except OSError as error:
        raise DataError(f"{file} can't be opened ({error.strerror})") from None
    if "\0" in text:
        raise DataError(f"{file} holds a NUL character, and so isn't text; save it as 'CSV UTF-8'")
    return text
