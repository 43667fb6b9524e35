"""How figures are shown, and the summary as a table for the terminal."""

import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

from episodes.errors import counted


class Column(NamedTuple):
    """How one figure is shown, in the terminal and in the report."""

    key: str
    title: str
    scale: int
    digits: int

    def value(self, row: dict[str, Any], signed: bool = False) -> str:
        if row.get(self.key) is None:
            return "n/a"
        return f"{row[self.key] * self.scale:{'+' if signed else ''}z.{self.digits}f}"

    def interval(self, row: dict[str, Any]) -> str:
        half = row.get(f"{self.key}_interval")
        return "" if half is None else f"± {half * self.scale:.{self.digits}f}"


COLUMNS = (
    Column("accuracy", "Accuracy %", 100, 1),
    Column("ece", "ECE %", 100, 1),
    Column("nll", "NLL", 1, 3),
    Column("brier", "Brier", 1, 3),
    Column("set_coverage", "Coverage %", 100, 1),
    Column("set_size", "Set size", 1, 2),
    Column("novelty_auroc", "AUROC", 1, 3),
    Column("declined", "FiLM declined %", 100, 0),
    Column("seconds", "s/task", 1, 3),
    Column("rank", "Rank", 1, 1),
)


def columns(rows: Sequence[dict[str, Any]]) -> list[Column]:
    """The columns that at least one of the rows has a figure for."""
    return [column for column in COLUMNS if any(column.key in row for row in rows)]


def marks(entry: dict[str, Any]) -> str:
    """What follows a method's name, as in " (3 seeds, queries as the pile)", or nothing."""
    said = [counted(entry[key], key[:-1]) for key in ("seeds", "steps") if key in entry]
    said += ["queries as the pile"] * ("pile" in entry)
    return f" ({', '.join(said)})" if said else ""


def format_table(summary: dict[str, Any]) -> str:
    """The summary as text: a table for each model, with a row for each dataset."""
    tables = []
    for model, entry in summary["models"].items():
        rows = list(entry["datasets"].items())
        if len(rows) > 1:
            rows.append(("mean", entry["mean"]))
        shown = columns([row for _, row in rows])
        cells = [["Dataset", "Tasks", *(column.title for column in shown)]]
        for name, row in rows:
            cells.append([printable(name), str(row["tasks"]), *(_cell(column, row) for column in shown)])
        title = printable(model) + marks(entry)
        if "difference" in entry["mean"]:
            title += f"  (gain: accuracy points over {printable(summary['baseline'])}, paired by task)"
            cells[0].insert(3, "Gain")
            for line, (_, row) in zip(cells[1:], rows, strict=True):
                line.insert(3, _cell(COLUMNS[0], row["difference"], signed=True))
        tables.append("\n".join([title, *_align(cells)]))
    if published := summary.get("published"):
        names = list(dict.fromkeys(name for rows in published.values() for name in rows))
        cells = [["Dataset", *published]]
        cells += [
            [name, *(_cell(COLUMNS[0], rows.get(name, {})) for rows in published.values())] for name in names
        ]
        tables.append(
            "\n".join(["Published accuracy %, on the papers' own draws of such tasks", *_align(cells)])
        )
    notes = "\n".join(map(printable, summary.get("notes", ())))
    return "\n\n".join(filter(None, [*tables, notes]))


def _cell(column: Column, row: dict[str, Any], signed: bool = False) -> str:
    return f"{column.value(row, signed)} {column.interval(row)}".rstrip()


def printable(name: str) -> str:
    """Escape control characters and the undecodable bytes of file names, which would break the table."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") else c for c in name)


def _width(text: str) -> int:
    """Terminal cells that the text takes: two for a wide character, none for a combining one."""
    spacing = (c for c in text if unicodedata.category(c) not in ("Mn", "Me", "Cf"))
    return sum(2 if unicodedata.east_asian_width(c) in ("W", "F") else 1 for c in spacing)


def _align(cells: list[list[str]]) -> list[str]:
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        pads = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        figures = (pad + cell for pad, cell in zip(pads[1:], row[1:], strict=True))
        lines.append("  ".join([row[0] + pads[0], *figures]))
    lines.insert(1, "  ".join("-" * width for width in widths))
    return lines
