"""The summary as a table: for the terminal, and in LaTeX and Markdown."""

import re
import unicodedata
from collections.abc import Sequence
from statistics import fmean
from typing import Any, Literal, NamedTuple

from tabulate import tabulate

from episodes.errors import counted

_IN_PAPERS = ("ece", "nll", "novelty_auroc", "seconds", "rank")
_LATEX_ESCAPES = {character: f"\\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    # The default font encoding has other glyphs in these places.
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    # At the start of a row, `\\` and the rules would take these for their own arguments.
    "[": "{[}",
    "*": "{*}",
}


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

    def cell(self, row: dict[str, Any], signed: bool = False) -> str:
        return f"{self.value(row, signed)} {self.interval(row)}".rstrip()


_ACCURACY = Column("accuracy", "Accuracy %", 100, 1)
COLUMNS = (
    _ACCURACY,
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
        rows = [*entry["datasets"].items(), *[("mean", entry["mean"])] * (len(entry["datasets"]) > 1)]
        title, figures = printable(model) + marks(entry), [row for _, row in rows]
        cells = {
            "Dataset": [printable(name) for name, _ in rows],
            "Tasks": [str(r["tasks"]) for r in figures],
        }
        for column in columns(figures):
            cells[column.title] = list(map(column.cell, figures))
            if column is _ACCURACY and "difference" in entry["mean"]:
                cells["Gain"] = [column.cell(row["difference"], signed=True) for row in figures]
                title += f"  (gain: accuracy points over {printable(summary['baseline'])}, paired by task)"
        tables.append(f"{title}\n{_table(list(cells), list(zip(*cells.values(), strict=True)), 'simple')}")
    if published := summary.get("published"):
        names = dict.fromkeys(name for each in published.values() for name in each)
        lines = [
            [name, *(_ACCURACY.cell(each.get(name, {})) for each in published.values())] for name in names
        ]
        table = _table(["Dataset", *published], lines, "simple")
        tables.append(f"Published accuracy %, on the papers' own draws of such tasks\n{table}")
    notes = "\n".join(map(printable, summary.get("notes", ())))
    return "\n\n".join(filter(None, [*tables, notes]))


def results_table(summary: dict[str, Any], format: Literal["latex", "markdown"] = "latex") -> str:
    """The results as a table, with a row for each method and a column for each dataset.

    It has each dataset's accuracy in percent ± its 95% interval, and the other figures' means over datasets.
    Bold marks the most accurate method and those that a paired test can't tell from it. On a benchmark,
    published rows follow.

    Args:
        summary: What `evaluate` returned, or the content of a summary.json.
        format: "latex" for a `tabular` that needs the booktabs package, or "markdown".

    Returns:
        The table's text, with the names escaped.

    Raises:
        ValueError: If the format is unknown.

    Examples:
        >>> from cnaps.evaluation import evaluate, results_table
        >>> from episodes import Episodes, open_dataset
        >>> tasks = Episodes(open_dataset("birds", "test"), way=2, shot=1, query=1, length=2)
        >>> summary = evaluate({"chance": lambda support, labels, query: [[0.5, 0.5]] * 2}, tasks)
        >>> print(results_table(summary, "markdown"))
        | Method   |      birds |   ECE % |   NLL |   s/task |
        |:---------|-----------:|--------:|------:|---------:|
        | chance   | 50.0 ± 0.0 |     0.0 | 0.693 |    ... |
    """
    if format not in ("latex", "markdown"):
        raise ValueError(f"unknown format {format!r}: choose from latex, markdown")
    text, bold, sign = (
        (_latex_text, r"\textbf{%s}", r"$\pm$") if format == "latex" else (markdown_text, "**%s**", "±")
    )
    entries = summary["models"]
    datasets = list(next(iter(entries.values()))["datasets"])
    others = [each for each in columns([e["mean"] for e in entries.values()]) if each.key in _IN_PAPERS]

    def accuracy(row: dict[str, Any]) -> str:
        value = (bold if row.get("best") else "%s") % _ACCURACY.value(row)
        return f"{value} {_ACCURACY.interval(row).replace('±', sign)}".rstrip()

    def line(name: str, rows: dict[str, Any], mean: dict[str, Any]) -> list[str]:
        shown = [rows.get(dataset, {}) for dataset in datasets] + [mean] * (len(datasets) > 1)
        return [text(name), *map(accuracy, shown), *(column.value(mean) for column in others)]

    lines = [line(name + marks(entry), entry["datasets"], entry["mean"]) for name, entry in entries.items()]
    for name, rows in summary.get("published", {}).items():
        mean = {"accuracy": fmean(row["accuracy"] for row in rows.values())}
        lines.append(line(f"Published: {name}", rows, mean if len(rows) == len(datasets) else {}))
    titles = ["Method", *datasets, *["Mean"] * (len(datasets) > 1), *(column.title for column in others)]
    table = _table(list(map(text, titles)), lines, "latex_raw" if format == "latex" else "pipe")
    # tabulate's own booktabs format would escape the bold figures.
    for rule in (r"\toprule", r"\midrule", r"\bottomrule") if format == "latex" else ():
        table = table.replace(r"\hline", rule, 1)
    return f"{table}\n"


def _table(titles: list[str], lines: Sequence[Sequence[str]], style: str) -> str:
    sides = ["left"] + ["right"] * (len(titles) - 1)
    return tabulate(lines, titles, style, disable_numparse=True, colalign=sides)


def printable(name: str) -> str:
    """Escape control characters and the undecodable bytes of file names, which would break the table."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") else c for c in name)


def _latex_text(text: str) -> str:
    escaped = printable(text).translate(str.maketrans(_LATEX_ESCAPES))
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped)  # two of these would join into a dash or a quote


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", printable(text))
