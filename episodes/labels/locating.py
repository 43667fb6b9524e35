"""Finding the one file that a row of a table means."""

import filecmp
import os
import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from episodes.errors import DataError, some_of
from episodes.finding import has_image_suffix, is_junk
from episodes.hints import Hints
from episodes.labels.columns import as_written, folder_column, image_column
from episodes.labels.table import Table
from episodes.naming import as_seen, is_generic, is_lists, is_masks, split_named, words

_DEPTH = 6  # folders below a label file that are searched
_ELSEWHERE = re.compile(r"/|[A-Za-z]:/|[a-z][a-z0-9]+://")


class _File(NamedTuple):
    path: str
    name: str
    folders: tuple[str, ...]  # below the searched folder


class _Index:
    """The images and folders below a folder, by each tail of their path without case and extension."""

    def __init__(self, root: str) -> None:
        self.files: dict[str, list[_File]] = defaultdict(list)
        self.folders: dict[str, list[str]] = defaultdict(list)
        self.splits: set[str | None] = set()
        for folder, inner, names in os.walk(root or ".", followlinks=True):
            place = Path(folder)
            folders = place.relative_to(root).parts
            if folders and any(map(place.samefile, place.parents[: len(folders)])):
                inner.clear()  # a link back to a parent
                continue
            inner[:] = sorted(name for name in inner if not is_junk(name) and len(folders) < _DEPTH)
            tails = ["".join(f"{_folded(name)}/" for name in folders[n:]) for n in range(len(folders) + 1)]
            self.splits.update(map(split_named, folders))
            for tail in tails[:-1]:
                self.folders[tail].append(str(place))
            for name in sorted(name for name in names if has_image_suffix(name) and not is_junk(name)):
                file, stem = _File(_joined(folder, name), name, folders), _stem(name)
                for tail in tails:
                    self.files[tail + stem].append(file)

    def fitting(self, text: str, split: str | None, label: str) -> list[_File]:
        *folders, name = [part for part in text.split("/") if part not in ("", ".")] or [""]
        keys = [*map(_folded, folders), _stem(name)]
        choices = [self.files.get("/".join(tail), []) for tail in ([_folded(label), *keys], keys)]
        # A dataset that was moved has lost the start of its paths. A bare name may be another class's.
        shortest = 1 if _ELSEWHERE.match(text) or all(map(is_generic, folders)) else 2
        for kept in range(len(keys) - 1, shortest - 1, -1) if not any(choices) else ():
            files = self.files.get("/".join(keys[-kept:]), [])
            choices.append([f for f in files if all(map(is_generic, f.folders[: len(f.folders) - kept + 1]))])
        for files in choices:
            files = [f for f in files if not has_image_suffix(name) or _folded(name) == _folded(f.name)]
            files = [f for f in files if {_folded(label), "mask", *keys} >= _masks_above(f)]
            if split and split in self.splits and not any(map(split_named, folders)):
                files = [f for f in files if {split, None} >= set(map(split_named, f.folders))]
            if len(files) > 1:
                files = [f for f in files if split and split in map(split_named, f.folders)] or files
                files = [f for f in files if not _masks_above(f)] or files
                if len({file.folders for file in files}) == 1:
                    files = [f for f in files if name in (f.name, f.name.rpartition(".")[0])] or files
            if files:
                return files
        return []


class Locator:
    """Looks from `folder` by the exact path first, and only then lists what lies below it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # Lists are often kept beside the images in a folder of their own, such as meta/ or splits/NAME/.
        place = folder.absolute()
        if words(place.parent.name) in (("split",), ("splits",)):
            place = place.parent
        self.roots = ["" if folder == Path() else str(folder), *[str(place.parent)] * is_lists(place.name)]
        self.from_outside: set[str] = set()  # the cells that were found only from the working directory

    @cached_property
    def _indexes(self) -> list[_Index]:
        return list(map(_Index, self.roots))

    def cells(self, table: Table, hints: Hints) -> list[str]:
        """Each row's path, with its folder if that is in a column of its own."""
        images = image_column(table, hints)
        names = table.texts(images)
        if (column := folder_column(table, images)) is None:
            return names
        pairs = list(zip(table.texts(column), names, strict=True))
        if not any(map(self.exists, ["/".join(pair) for pair in pairs if all(pair)][:20])):
            return names
        return ["/".join(pair) if all(pair) else pair[1] for pair in pairs]

    def exists(self, cell: str) -> bool:
        try:
            return bool(cell and (self.find(cell) or self.class_folder(cell)))
        except DataError:
            return True

    def expected(self, cell: str) -> str:
        """Where the file would be, if the cell were exact."""
        return cell if "://" in cell else _joined(self.roots[0], cell.replace("\\", "/"))

    def find(self, cell: str, split: str | None = None, label: str = "") -> str | None:
        """The file's path, or `None`. Raises `DataError` if several fit this row."""
        written = as_written(cell)
        text = written.replace("\\", "/")
        home = os.path.expanduser(text) if "\0" not in text else text  # noqa: PTH111
        spellings = dict.fromkeys((cell.replace("\\", "/"), text, written, home))
        for start in self.roots:
            for spelling in spellings:
                if os.path.isfile(path := _joined(start, spelling)):  # noqa: PTH113
                    return path
        fits = (index.fitting(each, split, label) for index in self._indexes for each in _readings(text))
        paths = [file.path for file in next(filter(None, fits), [])]
        # Our own tables hold paths as they were given, which start from the working directory.
        outside = next(filter(os.path.isfile, spellings), None)
        if outside is None or (paths and "/" not in text):
            if len(paths) > 1:
                raise DataError(
                    f"{cell!r} fits {len(paths)} files ({some_of(paths, 3)}); "
                    "write its folder and extension, in the file's own letter case"
                )
            return paths[0] if paths else None
        if not paths:
            self.from_outside.add(cell)
        elif not any(filecmp.cmp(outside, path, shallow=False) for path in paths):
            raise DataError(
                f"{cell!r} may be {paths[0]}, below the label file, or another image of that name in "
                "the working directory; write its whole path, or work from another folder"
            )
        return _joined("" if "/" in text else str(Path.cwd()), outside)

    def class_folder(self, cell: str) -> str | None:
        tail = "".join(f"{_folded(part)}/" for part in cell.replace("\\", "/").split("/") if part)
        found = next(filter(None, (index.folders.get(tail) for index in self._indexes)), [])
        found = [folder for folder in found if not any(map(is_masks, Path(folder).parts[-3:-1]))]
        return found[0] if len(found) == 1 else None


def _joined(start: str, text: str) -> str:
    path = os.path.join(start, text)  # noqa: PTH118  # pathlib would take most of the time
    return str(Path(path)) if "./" in path or "//" in path or os.sep != "/" else path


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


def _masks_above(file: _File) -> set[str]:
    return {_folded(name) for name in file.folders if is_masks(name)}
