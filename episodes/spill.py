"""Resized images in an anonymous temporary file, for when they are too many to keep in memory."""

import mmap
import tempfile
import weakref
from functools import partial
from typing import Any

from PIL import Image
from torch import Tensor

from episodes.images import LazyImage


class Spill:
    """The file lasts as long as any of its images does. Pickling takes its content along."""

    def __init__(self, content: bytes = b"") -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._write(content)

    def keep(self, image: Tensor) -> LazyImage:
        """Store uint8 [3, S, S]."""
        start = self._write(image.permute(1, 2, 0).cpu().numpy().tobytes())
        return LazyImage("a kept image", load=partial(self._image, start, image.shape[-1]))

    def __reduce__(self) -> tuple[Any, ...]:
        return Spill, (self._read(slice(None)),)

    def _write(self, content: bytes) -> int:
        start = self._file.tell()
        try:
            while content:
                content = content[self._file.write(content) :]
        except OSError as error:
            raise OSError(
                f"the examples can't be kept in {tempfile.gettempdir()} ({error.strerror}): make room there, "
                "or set TMPDIR to another folder"
            ) from None
        return start

    def _read(self, part: slice) -> bytes:
        # A map of its own for each read needs no lock among threads or forks, and leaves nothing resident.
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content[part]

    def _image(self, start: int, side: int) -> Image.Image:
        return Image.frombytes("RGB", (side, side), self._read(slice(start, start + 3 * side**2)))
