"""Finding the images to label, in memory that doesn't grow with their number."""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from episodes.errors import DataError, log
from episodes.images import _JUNK, is_image


class Query(NamedTuple):
    """An image's path, or that of a folder with the reason that it can't be searched."""

    path: str
    error: str | None = None


class Queries:
    """Queries in the order of their paths, each once."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def __len__(self) -> int:
        return self._database.execute("SELECT count(*) FROM queries").fetchone()[0]

    def __iter__(self) -> Iterator[Query]:
        rows = self._database.execute("SELECT path, error FROM queries ORDER BY path")
        return (Query(os.fsdecode(path), error) for path, error in rows)


@contextmanager
def find_queries(sources: Sequence[Path]) -> Iterator[Queries]:
    """These files, and the images in and below these folders."""
    for source in sources:
        if not source.exists():
            raise DataError(f"{source}: no such file or folder")
    # Sorting even one folder in memory takes all its names. A nameless database sorts on disk.
    with closing(sqlite3.connect("")) as database:
        try:
            database.execute("CREATE TABLE queries (path BLOB PRIMARY KEY, error TEXT) WITHOUT ROWID")
            empty = [str(source) for source in sources if not _add(database, source)]
        except sqlite3.OperationalError as error:
            raise OSError(f"can't keep the list of queries in the temporary folder: {error}") from None
        if len(empty) == len(sources):
            raise DataError(f"there are no images to label in {', '.join(empty)}")
        for name in empty:
            log.warning("%s holds no images", name)
        yield Queries(database)


def _add(database: sqlite3.Connection, source: Path) -> int:
    found = _walk(source, ()) if source.is_dir() else [Query(str(source))]
    rows = ((os.fsencode(path), error) for path, error in found)
    return database.executemany("INSERT OR REPLACE INTO queries VALUES (?, ?)", rows).rowcount


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Query]:
    """What `find_images` finds, but unsorted, and going on past a folder that can't be listed."""
    real = folder.resolve()
    if real in above:
        return
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name.lower() in _JUNK:
                    continue
                try:
                    if entry.is_dir():
                        yield from _walk(folder / entry.name, (*above, real))
                    elif is_image(entry):
                        yield Query(str(folder / entry.name))
                except OSError as error:  # a link that can't be followed
                    yield Query(str(folder / entry.name), error.strerror)
    except OSError as error:
        yield Query(str(folder), f"can't list this folder ({error.strerror})")
