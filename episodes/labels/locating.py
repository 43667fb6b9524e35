"""Finding the one file that a cell of a label file means."""

import filecmp
import os
import re
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from episodes.errors import DataError, some_of
from episodes.finding import has_image_suffix, is_junk
from episodes.labels.columns import as_written
from episodes.naming import as_seen, is_generic, is_lists, is_masks, split_named, words

_DEPTH = 6  # folders below a label file that are searched
_ELSEWHERE = re.compile(r"/|[A-Za-z]:/|[a-z][a-z0-9]+://")


class _File(NamedTuple):
    path: str
    name: str
    folders: tuple[str, ...]  # below the searched folder


class _Index:
    """The images below a folder, by each tail of their path without case and extension."""

    def __init__(self, root: str) -> None:
        self.by_tail: dict[str, list[_File]] = defaultdict(list)
        self.by_whole: dict[str, list[_File]] = defaultdict(list)  # without a leading "images" or its like
        self.folders: dict[str, list[str]] = defaultdict(list)
        self.splits: set[str | None] = set()
        self._add(root, (), set())

    def _add(self, folder: str, folders: tuple[str, ...], above: set[str]) -> None:
        real = os.path.realpath(folder)
        if real in above or len(folders) > _DEPTH:
            return
        try:
            with os.scandir(folder or ".") as listed:
                entries = [(entry.name, entry.is_dir()) for entry in listed if not is_junk(entry.name)]
        except OSError:
            return
        folded = [_folded(name) for name in folders]
        tails = ["".join(f"{name}/" for name in folded[start:]) for start in range(len(folded) + 1)]
        wholes = tails[: len(folders) - len(list(dropwhile(is_generic, folders))) + 1]
        for tail in tails[:-1]:
            self.folders[tail].append(folder)
        self.splits.update(map(split_named, folders))
        for name, is_folder in sorted(entries):
            path = os.path.join(folder, name)  # noqa: PTH118  # pathlib would take most of the time
            if is_folder:
                self._add(path, (*folders, name), above | {real})
            elif has_image_suffix(name):
                file, stem = _File(path, name, folders), _stem(name)
                for tail in tails:
                    self.by_tail[tail + stem].append(file)
                for whole in wholes:
                    self.by_whole[whole + stem].append(file)


class Locator:
    """Looks from `folder` by the exact path first, and only then lists what lies below it."""

    def __init__(self, folder: Path) -> None:
        self._folder = "" if folder == Path() else str(folder)
        # Lists are often kept beside the images in a folder of their own, such as meta/ or splits/NAME/.
        place = folder.absolute()
        if words(place.parent.name) in (("split",), ("splits",)):
            place = place.parent
        self.roots = [self._folder, *[str(place.parent)] * is_lists(place.name)]
        self.from_outside: set[str] = set()  # the cells that were found only from the working directory

    @cached_property
    def _indexes(self) -> list[_Index]:
        return list(map(_Index, self.roots))

    def exists(self, cell: str) -> bool:
        try:
            return bool(self.find(cell) or self.class_folder(cell))
        except DataError:
            return True

    def expected(self, cell: str) -> str:
        """Where the file would be, if the cell were exact."""
        return cell if "://" in cell else _joined(self._folder, cell.replace("\\", "/"))

    def find(self, cell: str, split: str | None = None, label: str = "") -> str | None:
        """The file's path, or `None`. Raises `DataError` if several fit this row."""
        written = as_written(cell)
        text = written.replace("\\", "/")
        spellings = dict.fromkeys((cell.replace("\\", "/"), text, written, os.path.expanduser(text)))  # noqa: PTH111
        for start in self.roots:
            for spelling in spellings:
                if os.path.isfile(path := _joined(start, spelling)):  # noqa: PTH113
                    return path
        fits = (
            (_fitting(index, each, split, label), each) for index in self._indexes for each in _readings(text)
        )
        files, reading = next((fit for fit in fits if fit[0]), ([], text))
        # Our own tables hold paths as they were given, which start from the working directory.
        outside = next(filter(os.path.isfile, spellings), None)
        if outside is None or (files and "/" not in text):
            return _only(files, reading, cell) if files else None
        if not files:
            self.from_outside.add(cell)
        elif not any(filecmp.cmp(outside, file.path, shallow=False) for file in files):
            raise DataError(
                f"{cell!r} may be {files[0].path}, below the label file, or another image of that name in "
                "the working directory; write its whole path, or work from another folder"
            )
        return _joined("" if "/" in text else str(Path.cwd()), outside)

    def class_folder(self, cell: str) -> str | None:
        tail = "".join(f"{_folded(part)}/" for part in cell.replace("\\", "/").split("/") if part)
        found = next(filter(None, (index.folders.get(tail) for index in self._indexes)), [])
        found = [folder for folder in found if not any(map(is_masks, Path(folder).parts[-3:-1]))]
        return found[0] if len(found) == 1 else None


def _joined(start: str, text: str) -> str:
    path = os.path.join(start, text)  # noqa: PTH118
    if "/." in path or "//" in path or os.sep != "/":
        path = str(Path(path))
    return path


def _folded(name: str) -> str:
    return as_seen(name).casefold()


def _stem(name: str) -> str:
    """A spreadsheet drops the zeros that a number starts with, and pandas may add a decimal point."""
    stem = _folded(name.rpartition(".")[0] if has_image_suffix(name) else name)
    number = stem.removesuffix(".0")
    return number.lstrip("0") or "0" if number.isdecimal() else stem


def _readings(text: str) -> list[str]:
    """The paths that a cell may stand for. Label Studio writes addresses, and renames uploads."""
    if not _ELSEWHERE.match(text):
        return [text]
    address, _, query = text.partition("?")
    path = unquote("/" + query[2:] if query.startswith("d=") else address)
    if "/data/upload/" not in path:
        return [text, path]
    name = path.rpartition("/")[2]
    return [path, name, re.sub(r"^[0-9a-f]{8}-", "", name)]


def _fitting(index: _Index, text: str, split: str | None, label: str) -> list[_File]:
    *folders, name = [part for part in text.split("/") if part not in ("", ".")] or [""]
    keys = [*map(_folded, folders), _stem(name)]
    tail = "/".join(keys)
    choices = [index.by_tail.get(f"{_folded(label)}/{tail}"), index.by_tail.get(tail)]
    # The dataset was moved, so the path has lost its start. A bare name alone may be another class's.
    shortest = 1 if _ELSEWHERE.match(text) or all(map(is_generic, folders)) else 2
    choices += [index.by_whole.get("/".join(keys[start:])) for start in range(1, len(keys) - shortest + 1)]
    wanted = _folded(name) if has_image_suffix(name) else None
    for files in filter(None, choices):
        files = [file for file in files if wanted in (None, _folded(file.name))]
        files = [file for file in files if {_folded(label), "mask", *keys} >= _masks_above(file)]
        if split and split in index.splits and not any(map(split_named, folders)):
            files = [file for file in files if {split, None} >= set(map(split_named, file.folders))]
        if files:
            return _narrowed(files, lambda file: split in map(split_named, file.folders) if split else True)
    return []


def _masks_above(file: _File) -> set[str]:
    return {_folded(name) for name in file.folders if is_masks(name)}


def _narrowed(files: list[_File], test: Callable[[_File], bool]) -> list[_File]:
    return files if len(files) == 1 else [file for file in files if test(file)] or files


def _only(files: list[_File], text: str, cell: str) -> str:
    name = text.rpartition("/")[2]
    files = _narrowed(files, lambda file: not _masks_above(file))
    if len({file.folders for file in files}) == 1:
        files = _narrowed(files, lambda file: name in (file.name, file.name.rpartition(".")[0]))
    if len(files) > 1:
        raise DataError(
            f"{cell!r} fits {len(files)} files ({some_of([file.path for file in files], 3)}); "
            "write its folder and extension, in the file's own letter case"
        )
    return files[0].path
