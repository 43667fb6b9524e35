"""Which networks have a graph, in memory and in the cache folder, and when one is worth making."""

import logging
import mmap
import threading
import zlib
from collections import Counter, OrderedDict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from cnaps.compute.runtime import Session
from cnaps.features.cache import digest
from cnaps.storage.cache_folder import cache_folder, library_versions
from episodes.files import atomic_path

logger = logging.getLogger("cnaps")

_FOLDER = "graphs-1"  # the number is the format's version
_MOST_BYTES, _MOST_OPEN = 3 << 30, 6
# The pixels that repay an export: 48 photos if the graph is kept for later commands, and else 300.
_REPAYING = {True: 48 * 224**2, False: 300 * 224**2}

_lock = threading.RLock()
_open: OrderedDict[str, Session | None] = OrderedDict()
_pixels = Counter[str]()


def find(key: str, pixels: float, is_lasting: bool, export: Callable[[], bytes]) -> Session | None:
    """The graph of this key, or None if torch should do the work.

    Args:
        pixels: How large this job is. Small ones add up.
        is_lasting: Whether the key also fixes the network's code, so that the graph can be kept on disk.
        export: Makes the graph, or raises `ValueError`.
    """
    with _lock:
        if key not in _open:
            name = digest(library_versions(), key)[:32]
            _pixels[key] += pixels  # type: ignore[assignment]
            session = _read(name) if is_lasting else None
            if session is None and _pixels[key] < _REPAYING[is_lasting]:
                return None
            _open[key] = session or _made(export, name if is_lasting else None)
            if len(_open) > _MOST_OPEN:
                _open.popitem(last=False)
        _open.move_to_end(key)
        return _open[key]


def _read(name: str) -> Session | None:
    """A file's name ends in its checksum. A damaged one is passed over, and so is made again."""
    for file in (cache_folder() / _FOLDER).glob(f"{name}-*.onnx"):
        with suppress(Exception), file.open("rb") as stream:  # the runtime's errors have no common base
            with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
                if file.stem != f"{name}-{zlib.crc32(content):08x}":
                    continue
            with suppress(OSError):
                file.touch()
            return Session(file)
    return None


def _made(export: Callable[[], bytes], name: str | None) -> Session | None:
    try:
        graph = export()
    except ValueError as error:
        logger.info("torch runs this backbone, as it can't be written as ONNX: %s", error)
        return None
    if name:
        with suppress(OSError):  # a cache that can't be written only costs time
            _keep(graph, cache_folder() / _FOLDER / f"{name}-{zlib.crc32(graph):08x}.onnx")
    return Session(graph)


def _keep(graph: bytes, file: Path) -> None:
    with atomic_path(file) as partial:
        partial.write_bytes(graph)
    total = 0
    for each in sorted(file.parent.glob("*.onnx"), key=lambda each: -each.stat().st_mtime):
        if (total := total + each.stat().st_size) > _MOST_BYTES and each != file:
            each.unlink()
