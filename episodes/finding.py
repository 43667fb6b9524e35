"""Finding the image files in folders."""

import glob
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from episodes.decoding.pillow import FORMATS, is_heif
from episodes.decoding.tiff import is_tiff
from episodes.errors import DataError, counted, some_of
from episodes.naming import is_notes

SUFFIXES = {suffix for suffix, name in Image.registered_extensions().items() if name in FORMATS}
SUFFIXES |= {".heic", ".heics", ".heif", ".heifs", ".hif", ".jxl"}
# Most of these begin as a TIFF does, whose first page is only a preview.
_RAW = {
    ".dng",
    ".cr2",
    ".nef",
    ".nrw",
    ".arw",
    ".sr2",
    ".pef",
    ".srw",
    ".erf",
    ".3fr",
    ".iiq",
    ".dcr",
    ".mos",
}
_JUNK = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}
_NOTES = {".md", ".log", ".py", ".html", ".aae"}  # these hold neither images nor labels
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
LABEL_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".list", *JSON_SUFFIXES)
_LABEL_FORMATS = {*LABEL_SUFFIXES, ".xml", ".xmp", ".yaml", ".yml", ".parquet", ".feather", ".mat", ".pkl"}
_LABEL_FORMATS |= {".xlsx", ".xlsm", ".xls", ".ods", ".numbers"}
_LABEL_FORMATS |= {".db", ".ddb", ".sqlite", ".sqlite3", ".mdb", ".accdb"}


class PassedOver:
    """The files among images that aren't read. Each format's are counted, and its first few are named.

    Args:
        known: Files that were read in another way, or that the user has been told of.
    """

    def __init__(self, known: Collection[Path] = ()) -> None:
        self._known = known
        self._counts: Counter[str] = Counter()
        self._names: dict[str, list[str]] = defaultdict(list)

    def add(self, path: Path) -> None:
        suffix = suffix_of(path.name)
        if suffix not in _NOTES and path not in self._known and not is_notes(path.stem):
            self._counts[suffix] += 1
            self._names[suffix] += [str(path)] * (self._counts[suffix] <= 3)

    def other_formats(self) -> str:
        """Words for the files that may be images or hold some, or nothing."""
        count, listed = self._listed(self._counts.keys() - _LABEL_FORMATS)
        files = counted(count, "file in a format", "files in formats")
        return listed and f"{files} that can't be read {listed}"

    def label_files(self) -> str:
        """Words for the files that may hold labels, or nothing."""
        count, listed = self._listed(self._counts.keys() & _LABEL_FORMATS)
        return listed and (
            f"didn't read {counted(count, 'file')} that may hold labels {listed}. To use such labels, give "
            "their file as the source, as CSV with the columns path and label"
        )

    def _listed(self, suffixes: Collection[str]) -> tuple[int, str]:
        kinds = {suffix: count for suffix, count in self._counts.most_common() if suffix in suffixes}
        counts = some_of([f"{count:,} {suffix or 'without extension'}" for suffix, count in kinds.items()])
        names = [name for suffix in kinds for name in self._names[suffix][: 3 if len(kinds) < 3 else 1]]
        more = " and others" * (len(names) < sum(kinds.values()))
        return sum(kinds.values()), counts and f"({counts}): {', '.join(names)}{more}"


def suffix_of(name: str) -> str:
    """The extension in small letters, with its dot."""
    return name[name.rfind(".") :].lower() if "." in name else ""


def has_image_suffix(name: str) -> bool:
    return suffix_of(name) in SUFFIXES


def is_junk(name: str) -> bool:
    """Whether a file or folder is hidden, or something that an operating system left behind."""
    return name.startswith(".") or name.lower() in _JUNK


def is_image(entry: os.DirEntry[str] | Path) -> bool:
    """An image's extension always counts, so that a corrupt file is reported. Others go by content."""
    if has_image_suffix(entry.name):
        return not entry.is_dir()
    if suffix_of(entry.name) in _RAW or not entry.is_file():
        return False
    try:
        with Path(entry).open("rb") as file:
            head = file.read(32)
            return is_heif(head) or is_tiff(head) or bool(Image.open(file, formats=FORMATS))
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False


def listing(folder: Path) -> list[os.DirEntry[str]]:
    """A folder's entries in name order, without the junk."""
    try:
        with os.scandir(folder) as entries:
            kept = [entry for entry in entries if not is_junk(entry.name)]
    except OSError as error:
        raise DataError(f"{folder}: can't list this folder ({error.strerror})") from None
    return sorted(kept, key=lambda entry: entry.name)


def expand_wildcards(names: Iterable[Any]) -> list[Any]:
    """Replace each pattern that a shell left as it is, as Windows's do, by its sorted matches."""
    expanded = []
    for name in names:
        path = str(Path(name).expanduser()) if isinstance(name, str | os.PathLike) else ""
        if os.path.lexists(path) or not re.search(r"[*?[]", path) or "://" in str(name):
            expanded.append(name)
            continue
        # Brackets are more often part of a folder's name than of a pattern, so that reading goes first.
        found = (glob.glob(each, recursive=True) for each in (path.replace("[", "[[]"), path))  # noqa: PTH207
        matches = [match for match in next(filter(None, found), []) if not is_junk(Path(match).name)]
        if not matches:
            raise DataError(f"{name}: no such file or folder, and none matches it as a pattern")
        expanded += sorted(matches)
    return expanded


def find_images(folder: str | os.PathLike[str], unread: PassedOver | None = None) -> Iterator[Path]:
    """Yield the images in and below `folder`, sorted by path, one folder's listing at a time.

    `unread` gets the other files.
    """
    for path, problem in search(Path(folder), unread or PassedOver(), ordered=True):
        if problem:
            raise DataError(f"{path}: {problem}")
        yield path


def search(
    folder: Path, unread: PassedOver, ordered: bool, above: tuple[Path, ...] = ()
) -> Iterator[tuple[Path, str | None]]:
    """Each image, and each place that can't be searched with the reason. Only `ordered` takes memory."""
    real = folder.resolve()
    if real in above:  # a link back to a parent
        return
    try:
        with os.scandir(folder) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name) if ordered else entries:
                try:
                    if is_junk(entry.name):
                        continue
                    if entry.is_dir():
                        yield from search(folder / entry.name, unread, ordered, (*above, real))
                    elif is_image(entry):
                        yield folder / entry.name, None
                    else:
                        unread.add(folder / entry.name)
                except OSError as error:  # a link that can't be followed
                    yield folder / entry.name, error.strerror
    except OSError as error:
        yield folder, f"can't list this folder ({error.strerror})"
