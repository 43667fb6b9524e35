"""The forms in which benchmarks keep their images."""

import os
import pickle
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from episodes.catalog import Store
from episodes.errors import DataError
from episodes.hints import Hints
from episodes.images import decode

_ARRAY_PARTS = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("numpy._core.numeric", "_frombuffer"),
    ("_codecs", "encode"),
    ("collections", "OrderedDict"),
}


class File(NamedTuple):
    """An image file, cut to `box` (left, top, right, bottom) and turned anticlockwise by `degrees`."""

    path: str | Path
    box: Sequence[int] = (0, 0, 0, 0)
    degrees: int = 0


class EditedFiles(Store):
    """Files that are cropped, turned or inverted as they are read. A box of zeros is the whole image."""

    def __init__(self, files: Sequence[File], invert: bool = False) -> None:
        # Arrays, because forked workers end up copying a list of objects as they touch it.
        self._paths = np.array([os.fsencode(file.path) for file in files])
        self._edits = np.array([(*file.box, file.degrees) for file in files], np.int32)
        self._invert = invert

    def image(self, key: int) -> Image.Image:
        path, (*box, degrees) = os.fsdecode(self._paths[key]), self._edits[key].tolist()
        try:
            data = Path(path).read_bytes()
        except OSError as error:
            raise DataError(f"{path}: can't be opened ({error.strerror})") from None
        # Published results are on pixels without EXIF rotation, and the boxes refer to those too.
        image = decode(data, path, Hints(), rotate=False)
        if any(box):
            left, top = min(max(box[0], 0), image.width - 1), min(max(box[1], 0), image.height - 1)
            image = image.crop((left, top, min(box[2], image.width), min(box[3], image.height)))
        image = image.rotate(degrees, expand=True) if degrees else image
        return ImageOps.invert(image) if self._invert else image

    def locate(self, key: int) -> str:
        box = self._edits[key, :4]
        return os.fsdecode(self._paths[key]) + any(box) * f" [{' '.join(map(str, box))}]"

    def files(self) -> Iterable[str]:
        return map(os.fsdecode, self._paths)


class OneFile(Store):
    """The images of one file: pixels [N, H, W, 3], or each one's encoded bytes as a flat array."""

    def __init__(self, file: Path, images: Any = None) -> None:
        self._images, self._file = images, file

    def image(self, key: int) -> Image.Image:
        values = self._images[key]
        if getattr(values, "ndim", 1) == 3:
            return Image.fromarray(values)
        return decode(bytes(values), self.locate(key), Hints())

    def locate(self, key: int) -> str:
        return f"{self._file}#{key}"

    def files(self) -> Iterable[str]:
        return [str(self._file)]


class Bitmaps(OneFile):
    """A file of square grey images [N, side²], which is mapped and never loaded whole."""

    def image(self, key: int) -> Image.Image:
        values = np.array(_mapped(self._file)[key])
        return Image.fromarray(values.reshape(round(values.size**0.5), -1)).convert("RGB")


@lru_cache(64)  # each map holds a file open
def _mapped(path: Path) -> np.ndarray:
    return np.load(path, mmap_mode="r")


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module.replace("numpy.core", "numpy._core"), name) not in _ARRAY_PARTS:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only arrays are read")
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


def read_pickle(path: Path) -> Any:
    """Plain values and NumPy arrays from a pickle, without running any other code that it names."""
    with path.open("rb") as file:
        try:
            content = _ArraysOnly(file, encoding="latin1").load()
        except (pickle.UnpicklingError, EOFError) as error:
            raise DataError(f"{path} is cut short or is no dataset's pickle: {error}") from None
    return {as_text(key): value for key, value in content.items()} if isinstance(content, dict) else content


def as_text(value: Any) -> str:
    """Python 2's strings may come back as bytes."""
    return value.decode("latin1") if isinstance(value, bytes) else str(value)
