"""Features on disk, shared by every command of one user."""

import logging
import shutil
import sqlite3
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor

from cnaps.features.cache import FeatureCache, digest
from cnaps.storage.cache_folder import library_versions

logger = logging.getLogger("cnaps")

FILE = "features-1.sqlite"  # the number is the format's version

_PENDING_BYTES = 64 << 20
_SPARED_BYTES = 500 << 20  # of the disk, for the command's own outputs
_WAIT_SECONDS = 60
_SCHEMA = """
PRAGMA auto_vacuum = FULL;
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, used REAL, dtype TEXT, crc32 INTEGER, data BLOB);
CREATE INDEX IF NOT EXISTS by_use ON entries (used);
"""


class DiskCache(FeatureCache):
    """Keeps vectors in one SQLite file, whose transactions make it safe under a kill and between processes.

    A cache that fails never fails the work: it says so once, and then holds nothing.

    Args:
        max_bytes: Past this, what was used longest ago is dropped. With 0, the disk is left alone.
    """

    def __init__(self, folder: Path, max_bytes: int) -> None:
        super().__init__(max_bytes)
        self._file = folder / FILE
        self._database: sqlite3.Connection | None = None
        self._pending: dict[str, Tensor] = {}
        self._pending_bytes = 0
        self._used: set[str] = set()
        if max_bytes:
            with self._giving_up_on_failure():
                folder.mkdir(parents=True, exist_ok=True)
                self._file.touch(0o600)  # it holds small copies of the user's photos
                self._database = sqlite3.connect(self._file, _WAIT_SECONDS)
                self._database.executescript(_SCHEMA)

    def get(self, key: str) -> Tensor | None:
        key = digest(library_versions(), key)
        if self._database is None or key in self._pending:
            return self._pending.get(key)
        with self._giving_up_on_failure():
            found = self._database.execute("SELECT dtype, crc32, data FROM entries WHERE key = ?", [key])
            for dtype, checksum, data in found.fetchall():
                if isinstance(data, bytes) and checksum == _checksum(key, dtype, data):
                    self._used.add(key)
                    return torch.frombuffer(bytearray(data), dtype=getattr(torch, dtype))
        return None

    def put(self, key: str, features: Tensor) -> None:
        """Keep a vector. It reaches the disk with the next `flush`."""
        if self._database is not None:
            self._pending[digest(library_versions(), key)] = features.detach().cpu().clone()
            self._pending_bytes += features.nbytes
            if self._pending_bytes > _PENDING_BYTES:
                self.flush()

    def flush(self) -> None:
        """Write what was put, all or nothing, and come back under the size limit."""
        pending, used, now = self._pending, self._used, time.time()
        self._pending, self._used, self._pending_bytes = {}, set(), 0
        if self._database is None:
            return
        with self._giving_up_on_failure(), self._database as database:
            database.executemany("UPDATE entries SET used = ? WHERE key = ?", [(now, key) for key in used])
            for key, vector in pending.items():
                dtype = str(vector.dtype).removeprefix("torch.")
                data = vector.view(torch.uint8).numpy().tobytes()
                entry = (key, now, dtype, _checksum(key, dtype, data), data)
                database.execute("INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?, ?)", entry)
            room = self._file.stat().st_size + shutil.disk_usage(self._file.parent).free - _SPARED_BYTES
            oldest = "DELETE FROM entries WHERE rowid = (SELECT rowid FROM entries ORDER BY used LIMIT 1)"
            while _size(database) > min(self.max_bytes, room) and database.execute(oldest).rowcount:
                pass

    def close(self) -> None:
        self.flush()
        self._disconnect()

    def _disconnect(self) -> None:
        if self._database is not None:
            self._database.close()
        self._database = None

    @contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            logger.warning("Going on without the cache %s: %s", self._file, error)
            self._disconnect()
            if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
                with suppress(OSError):
                    self._file.unlink()


def _checksum(key: str, dtype: str, data: bytes) -> int:
    return zlib.crc32(data, zlib.crc32(f"{key} {dtype}".encode()))


def _size(database: sqlite3.Connection) -> int:
    pages, free, size = (
        database.execute(f"PRAGMA {name}").fetchone()[0]
        for name in ("page_count", "freelist_count", "page_size")
    )
    return (pages - free) * size
