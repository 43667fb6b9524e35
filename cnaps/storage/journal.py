"""A file of finished work that survives a kill, so that a command can go on from where it stopped.

Each line is a CRC-32 in hex, a space, and JSON. The first is a header, and each of the others is an entry.
In version 1 of `cnaps predict`'s journal the lines have no checksum, and the header has no identity.
"""

import json
import os
import time
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from episodes.files import atomic_path, writing

FORMAT_VERSION = 2

_SECONDS_BETWEEN_SYNCS = 10


class Journal:
    """Entries that are appended in order. The file is first touched by `add`, which drops whatever an
    earlier run left and `replay` didn't take.

    Args:
        kind: What the entries are, such as "evaluation".
        identity: All that decides the entries, as JSON values by name.

    Attributes:
        is_verified: False if the journal being resumed is too old to have an identity.
    """

    def __init__(self, path: Path, kind: str, identity: dict[str, Any]) -> None:
        self.path, self.is_verified = path, True
        self._header = {"format": kind, "format_version": FORMAT_VERSION, "identity": identity}
        self._length, self._is_replaying, self._synced = 0, False, time.monotonic()

    def resume(self) -> None:
        """Let `replay` give an earlier run's entries, or raise ValueError if its identity differs."""
        with closing(_read(self.path)) as lines:
            header, length = next(lines, (None, 0))
            if header and header["format_version"] > FORMAT_VERSION:
                raise ValueError(f"{self.path} was written by a newer release: upgrade cnaps")
            if not header or next(lines, None) is None:
                return
        self.is_verified = "identity" in header
        if self.is_verified:
            before, now = header["identity"], json.loads(json.dumps(self._header["identity"]))
            if changed := [name for name in now | before if now.get(name) != before.get(name)]:
                raise ValueError(
                    f"can't resume the {self._header['format']}, since this has changed: "
                    f"{', '.join(changed)}. Give the earlier settings again, or start afresh without --resume"
                )
        self._length, self._is_replaying = length, True

    def replay(self, count: int | None = None, accept: Callable[[list], bool] = bool) -> list:
        """Keep the earlier run's next `count` entries, or all of them, and return them.

        If `accept` refuses them, they and all after them are dropped. So is a line that a kill cut short.
        """
        with closing(_read(self.path, self._length)) as lines:
            found = list(islice(lines, count)) if self._is_replaying else []
        entries = [entry for entry, _ in found]
        self._is_replaying = bool(entries) and accept(entries)
        if not self._is_replaying:
            return []
        self._length = found[-1][1]
        return entries

    def add(self, entries: Iterable[Any]) -> None:
        """Append JSON values."""
        self._is_replaying, data = False, b"".join(map(_line, entries))
        if not self._length:
            with atomic_path(self.path) as partial:
                length = partial.write_bytes(_line(self._header) + data)
            self._length = length
            return
        with writing(self.path), self.path.open("ab") as file:
            file.truncate(self._length)
            file.write(data)
            if time.monotonic() > self._synced + _SECONDS_BETWEEN_SYNCS:
                file.flush()
                os.fsync(file.fileno())
                self._synced = time.monotonic()
        self._length += len(data)

    def __iter__(self) -> Iterator[Any]:
        """The entries that were replayed or added, read from the disk one at a time."""
        kept = takewhile(lambda line: line[1] <= self._length, _read(self.path))
        return (entry for entry, _ in islice(kept, 1, None))

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)


def journal_header(path: Path) -> dict[str, Any]:
    """A journal's "format", "format_version" and "identity". Empty if the file is missing or no journal."""
    with closing(_read(path)) as lines:
        header, _ = next(lines, (None, 0))
    return header if isinstance(header, dict) and "format_version" in header else {}


def _line(value: Any) -> bytes:
    text = json.dumps(value).encode()
    return b"%08x %b\n" % (zlib.crc32(text), text)


def _read(path: Path, start: int = 0) -> Generator[tuple[Any, int], None, None]:
    """Yield each value and the offset of its line's end, up to the first damaged line."""
    with suppress(FileNotFoundError, ValueError), path.open("rb") as file:
        file.seek(start)
        for line in file:
            has_checksum = not line.startswith((b"[", b"{"))
            text = line[9:-1] if has_checksum else line
            if not line.endswith(b"\n") or (has_checksum and line[:8] != b"%08x" % zlib.crc32(text)):
                return
            start += len(line)
            yield json.loads(text), start
