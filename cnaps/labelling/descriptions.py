"""The file that `--names` takes: a description for each label."""

import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path

import yaml

from episodes.errors import DataError, log, some_of
from episodes.naming import as_seen

MAX_BYTES = 10_000_000

_SHAPE = "a table of label and description (.csv, .tsv), or `label: description` lines (.yaml, .json)"


def read_descriptions(path: str | Path, classes: Sequence[str]) -> dict[str, str]:
    """A description for every class. One that the file lacks goes by its label."""
    if not (file := Path(path).expanduser()).is_file():
        raise DataError(f"--names {file}: no such file")
    if file.stat().st_size > MAX_BYTES:
        raise DataError(f"--names {file} is past the limit of {MAX_BYTES:,} bytes")
    try:
        pairs = _pairs(file.read_text(encoding="utf-8-sig"), file.suffix.lower())
    except UnicodeDecodeError:
        raise DataError(f"--names {file} isn't UTF-8 text: save it as UTF-8") from None
    except (ValueError, yaml.YAMLError, csv.Error, RecursionError) as error:
        raise DataError(f"--names {file} must be {_SHAPE}: {' '.join(str(error).split())}") from None
    given: dict[str, str] = {}
    for label, text in pairs:
        if text.strip() and given.setdefault(as_seen(label), text.strip()) != text.strip():
            raise DataError(f"--names {file} describes {label} twice")
    lacking = [name for name in classes if as_seen(name) not in given]
    if len(lacking) == len(classes):
        raise DataError(
            f"--names {file} describes none of the classes ({some_of(classes)}). It takes {_SHAPE}"
        )
    if lacking:
        log.warning(
            "%s: these classes have no description, and go by their labels: %s", file, some_of(lacking)
        )
    return {name: given.get(as_seen(name), name) for name in classes}


def _pairs(text: str, suffix: str) -> list[tuple[str, str]]:
    if suffix in (".csv", ".tsv"):
        # A header is a row like any other, for a class that doesn't exist.
        first = text.strip().partition("\n")[0]
        delimiter = "\t" if suffix == ".tsv" else min(",;\t", key=(first + ",;\t").index)
        rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
        return [(row[0], ", ".join(filter(None, row[1:]))) for row in rows if row]
    # The base loader keeps labels such as 007 and no as text.
    mapping = json.loads(text) if suffix == ".json" else yaml.load(text, yaml.BaseLoader)
    if not isinstance(mapping, dict) or not all(isinstance(value, str) for value in mapping.values()):
        raise ValueError("it holds something else")
    return list(mapping.items())
