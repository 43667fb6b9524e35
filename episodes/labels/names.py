"""The names of numbered classes, from a file such as synsets.txt beside the label file."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

from episodes.errors import DataError, log, some_of
from episodes.finding import listing
from episodes.labels.columns import NO_VALUE, names_image
from episodes.labels.table import read_text
from episodes.naming import as_seen, split_word, words

_SUFFIXES = (".txt", ".names", ".csv", ".tsv", ".json")
_WORDS = {"synsets", "synset", "classes", "class", "classnames", "names", "categories", "labelmap"}
_WORDS |= {"labels", "label", "category", "obj"}
_FILLERS = {"map", "mapping", "list", "name", "words", "index", "idx", "id", "to"}
_WHOLE = re.compile(r"\d{1,9}([.]0*)?")  # pandas writes 3.0 in a column that has an empty cell
_LISTS = (".txt", ".lst", ".list", ".csv", ".tsv")
_LAST_NUMBER = re.compile(r"[ \t,;](\d{1,9})[ \t]*$", re.MULTILINE)
_NUMBERED = re.compile(r"""(\d+)\s*[\s,;:]\s*"?(.+?)"?""")


def class_names(labels: Collection[str], folders: Iterable[Path]) -> tuple[dict[str, str], list[Path]]:
    """The name of each label, and the files that say so. Nothing, unless all labels are numbers."""
    numbered = {label: int(float(label)) for label in labels if _WHOLE.fullmatch(label)}
    if not numbered or not all(label in numbered or NO_VALUE.fullmatch(label) for label in labels):
        return {}, []
    numbers = set(numbered.values())
    files = [folder / entry.name for folder in folders for entry in listing(folder) if _is_usual(entry.name)]
    found = {file: names for file in files if (names := _read(file, numbers))}
    chosen = {tuple(names.get(number) for number in numbers) for names in found.values()}
    if len(chosen) != 1 or None in chosen.pop():
        if found:
            why = "disagree or lack some of them" if len(found) > 1 else "has no name for some of them"
            log.warning(f"the classes keep their numbers, as {some_of(list(map(str, found)))} {why}")
        return {}, list(found)
    names = next(iter(found.values()))
    uses = Counter(names.values())  # ImageNet has two classes called "crane"
    unique = {number: name if uses[name] == 1 else f"{name} ({number})" for number, name in names.items()}
    return {label: unique[number] for label, number in numbered.items()}, list(found)


def _is_usual(name: str) -> bool:
    parts = set(words(Path(name).stem))
    return Path(name).suffix.lower() in _SUFFIXES and bool(parts & _WORDS) and parts <= _WORDS | _FILLERS


def _read(file: Path, numbers: set[int]) -> dict[int, str]:
    """Lines that start with their number, or else lines that are counted. Nothing for any other file."""
    try:
        text = read_text(file)
        lines = _json_lines(json.loads(text)) if file.suffix.lower() == ".json" else text.splitlines()
    except (DataError, ValueError, RecursionError):
        return {}
    lines = list(filter(None, map(as_seen, lines)))
    cells = [cell for line in lines[:20] for cell in re.split(r'[\s,;"]', line)]
    if len(lines) < 2 or any(map(names_image, cells)) or all(map(str.isdecimal, lines)):
        return {}
    is_table = file.suffix.lower() in (".csv", ".tsv")
    matches = list(map(_NUMBERED.fullmatch, lines[is_table and not lines[0][0].isdecimal() :]))
    given = {int(match[1]): match[2] for match in matches if match}
    if all(matches) and numbers & given.keys():
        return {} if all(map(str.isdecimal, given.values())) else given
    return {} if is_table else dict(enumerate(lines, _first_number(file, numbers, len(lines))))


def _first_number(file: Path, numbers: set[int], count: int) -> int:
    """Whether the names count from 0 or from 1. Only a use of the first or the last one tells."""
    if not numbers & {0, count}:
        lists = [each for each in file.parent.iterdir() if split_word(each.stem) and each.suffix in _LISTS]
        numbers = numbers | {int(label) for each in lists for label in _LAST_NUMBER.findall(read_text(each))}
    if max(numbers) < count and 0 not in numbers and file.suffix.lower() != ".json":
        raise DataError(
            f"the names in {file} may count from 0 or from 1, as no label is 0 or {count}; start each line "
            "with its number"
        )
    return int(0 not in numbers and max(numbers) == count)


def _json_lines(content: object) -> list[str]:
    """A list of names, or an object from numbers to names or from names to numbers."""
    if isinstance(content, dict) and all(isinstance(value, int) for value in content.values()):
        return [f"{number} {name}" for name, number in content.items()]
    if isinstance(content, dict) and all(map(str.isdecimal, content)):
        return [f"{number} {name}" for number, name in content.items() if isinstance(name, str)]
    return content if isinstance(content, list) and all(isinstance(name, str) for name in content) else []
