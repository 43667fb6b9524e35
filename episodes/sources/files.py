"""Images that are files of their own, gathered from class folders and label files."""

import os
import zlib
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import numpy as np
from PIL import Image

from episodes.catalog import Catalog, ClassKey, Store
from episodes.hints import Hints
from episodes.images import LazyImage, read_image
from episodes.naming import composed
from episodes.sources.packed import PACKED_IMAGE, read_packed


class FileStore(Store):
    decodes = False

    def __init__(self, paths: Sequence[str | Path], hints: Hints | None = None) -> None:
        self._hints = hints or Hints()
        self._packed: dict[str, Store] = {}
        # One array, because forked workers end up copying a list of objects as they touch it.
        self._paths = np.array([os.fsencode(path) for path in paths])

    def image(self, key: int) -> Image.Image:
        return read_image(self.lazy(key))

    def lazy(self, key: int) -> LazyImage:
        name = self.locate(key)
        if not (name[-1].isdecimal() and (inside := PACKED_IMAGE.fullmatch(name))):
            return LazyImage(name, self._hints)
        if inside[1] not in self._packed:
            self._packed[inside[1]] = read_packed(Path(inside[1])).store
        return self._packed[inside[1]].lazy(int(inside[2]))

    def locate(self, key: int) -> str:
        return os.fsdecode(self._paths[key])

    def fingerprint(self, key: int) -> Hashable:
        """Of a JPEG, the end of its last scan, which an edit of the metadata leaves as it is."""
        path = Path(self.locate(key))
        with suppress(OSError):
            if path.is_file():  # opening a pipe would wait for ever
                with path.open("rb") as file:
                    if file.read(2) == b"\xff\xd8":
                        file.seek(max(0, file.seek(0, os.SEEK_END) - 4096))
                        return zlib.crc32(file.read().rpartition(b"\xff\xda")[2])
        return self.digest(key)

    def sign(self, key: int) -> object:
        """The size, and some bytes from the middle and the end."""
        path = self.lazy(key).path
        with suppress(OSError):
            if path and path.is_file():
                with path.open("rb") as file:
                    size = file.seek(0, os.SEEK_END)
                    file.seek(max(0, size // 2 - 4096))
                    middle = file.read(8192)
                    file.seek(max(0, size - 1024))
                    return size, zlib.crc32(middle + file.read())
        return self.digest(key)

    def listed(self, key: int) -> object:
        path = Path(self.locate(key))
        with suppress(OSError):
            return composed(path.name), path.stat().st_size
        return None

    def files(self) -> Iterable[str]:
        names = map(os.fsdecode, self._paths)
        return (inside[1] if (inside := PACKED_IMAGE.fullmatch(name)) else name for name in names)


def catalog_of_files(
    name: str, classes: Sequence[tuple[ClassKey, list[tuple[str, str]]]], layout: str, hints: Hints
) -> Catalog:
    """Each class comes with the path and the group of each of its images."""
    ends = accumulate(len(files) for _, files in classes)
    members = {key: range(end - len(files), end) for (key, files), end in zip(classes, ends, strict=True)}
    store = FileStore([path for _, files in classes for path, _ in files], hints)
    return Catalog.of(name, members, store, [group for _, files in classes for _, group in files], layout)
