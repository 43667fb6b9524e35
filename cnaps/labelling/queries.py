"""The list of images to label, in memory that doesn't grow with the number of files."""

import os
import sqlite3
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import lru_cache
from pathlib import Path

from cnaps.labelling.copies import is_sorted
from cnaps.labelling.files import identity
from episodes.collecting import find_unlabelled
from episodes.errors import DataError, counted, log
from episodes.hints import Hints
from episodes.images import LazyImage

_TABLE = "CREATE TABLE queries (identity BLOB PRIMARY KEY, path BLOB UNIQUE, source INTEGER, problem BLOB)"
# Of two paths to one file the first source's stays. Within a source, which has no order, the lesser does.
_INSERT = """INSERT INTO queries VALUES (?, ?, ?, ?) ON CONFLICT (identity) DO UPDATE SET path = excluded.path
WHERE source = excluded.source AND path > excluded.path"""


class Queries:
    """Images without a label, each once: files in the order of their paths, and then those inside files.

    Attributes:
        labelled: The images that were left out because they have a label, by their `identity`.
    """

    def __init__(self, database: sqlite3.Connection, hints: Hints) -> None:
        self._database, self._hints = database, hints
        self._inside_files: dict[str, LazyImage] = {}
        self.labelled: dict[str, LazyImage] = {}
        database.execute(_TABLE)

    def __len__(self) -> int:
        return self._database.execute("SELECT count(*) FROM queries").fetchone()[0] + len(self._inside_files)

    def __iter__(self) -> Iterator[LazyImage]:
        for path, problem in self._database.execute("SELECT path, problem FROM queries ORDER BY path"):
            yield LazyImage(os.fsdecode(path), self._hints, problem=os.fsdecode(problem) or None)
        yield from self._inside_files.values()

    def add(self, position: int, source: Path, labelled: Container[str], copies: Path | None) -> bool:
        """Take a source's images, but for sorted copies in a folder below it, and say whether it has any."""

        @lru_cache(64)
        def sorted_above(folder: Path) -> Path | None:
            if folder == source or not folder.is_relative_to(source):
                return None
            return folder if folder.resolve() == copies or is_sorted(folder) else sorted_above(folder.parent)

        has_any, skipped = False, Counter[Path]()
        for image in find_unlabelled(source, self._hints):
            if image.path and (folder := sorted_above(image.path.parent)):
                skipped[folder] += 1
                continue
            has_any, key = True, identity(image)
            if key in labelled:
                self.labelled.setdefault(key, image)
            elif image.path is None:
                self._inside_files[image.name] = image
            else:
                row = os.fsencode(key), os.fsencode(image.name), position, os.fsencode(image.problem or "")
                self._database.execute(_INSERT, row)
        for folder, count in skipped.items():
            log.warning("Left out %s in the sorted folder %s", counted(count, "image"), folder)
        return has_any


@contextmanager
def find_queries(
    sources: Sequence[Path], hints: Hints, labelled: Container[str] = (), copies: Path | None = None
) -> Iterator[Queries]:
    """The images of these sources, but for the identities in `labelled` and the folder `copies`."""
    distinct: dict[str, Path] = {}
    for source in sources:
        distinct.setdefault(os.path.realpath(source), source)
    # Sorting even one folder in memory takes all its names. A nameless database sorts on disk.
    with closing(sqlite3.connect("")) as database:
        try:
            queries, skipped = Queries(database, hints), copies and copies.resolve()
            empty = [
                str(s) for i, s in enumerate(distinct.values()) if not queries.add(i, s, labelled, skipped)
            ]
        except sqlite3.OperationalError as error:
            raise OSError(f"can't keep the list of queries in the temporary folder: {error}") from None
        if sources and len(empty) == len(distinct):
            raise DataError(f"there are no images to label in {', '.join(empty)}")
        for name in empty:
            log.warning("%s holds no images", name)
        yield queries
