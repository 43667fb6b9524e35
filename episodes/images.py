"""Turning any one image into upright 8-bit RGB, and resizing it."""

import io
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
import torch
from PIL import Image, UnidentifiedImageError

from episodes.decoding.arrays import from_array
from episodes.decoding.channels import Opened, shown
from episodes.decoding.levels import Samples
from episodes.decoding.pillow import (
    FORMATS,
    MAX_PIXELS,
    as_rgb,
    check_pixels,
    is_heif,
    open_heif,
    open_jpeg,
    without_metadata,
)
from episodes.decoding.tiff import is_tiff, read_tiff
from episodes.errors import DataError
from episodes.hints import Hints
from episodes.preprocessing import is_normalised

T = TypeVar("T")

MAX_SIDE = 4096
_JPEG_XL = (b"\xff\x0a", b"\0\0\0\x0cJXL ")
_FILTERS = {
    "antialias": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "crop-bilinear": Image.Resampling.BILINEAR,
    "crop-bicubic": Image.Resampling.BICUBIC,
}
RESIZES = (*_FILTERS, "meta-dataset")


@dataclass(frozen=True, slots=True)
class LazyImage:
    """An image that isn't read yet. `read_image` takes one, and so does all that takes images.

    Attributes:
        name: Its path, or its place in a file or an object that holds many.
        load: Gives anything that `read_image` takes, if it isn't a file of its own.
        problem: Why it can't be read, if that is known already.
    """

    name: str
    hints: Hints = field(default_factory=Hints, repr=False)
    load: Callable[[], Any] | None = field(default=None, repr=False)
    problem: str | None = None

    @property
    def path(self) -> Path | None:
        return None if self.load else Path(self.name)

    def __str__(self) -> str:
        return self.name


def read_image(source: Any, at_least: int | None = None, *, hints: Hints | None = None) -> Image.Image:
    """Return a path, an open image, an array, or a file's bytes or stream, as a new upright RGB image.

    EXIF rotation is applied, values and channels are mapped to 8 bits, and transparency is laid on white,
    or on black if the shape is white. The format is told from the content. Raises `DataError`, with the
    path, if the image is unreadable or has more than `MAX_PIXELS` pixels.

    Args:
        at_least: A JPEG may be decoded at a half, a quarter or an eighth of its size, which is quicker, as
            long as both sides keep this many pixels.
    """
    return read_with(shown, source, at_least, hints)


def read_with(
    finish: Callable[[Opened, Hints, str], T], source: Any, at_least: int | None, hints: Hints | None
) -> T:
    """Decode an image, and hand it to `finish` with the hints that hold for it and its name."""
    where = str(source) if isinstance(source, str | os.PathLike | LazyImage) else "image"
    with _blaming(where):
        hints = source.hints.under(hints) if isinstance(source, LazyImage) else hints or Hints()
    image = opened(source, at_least, hints)
    with _blaming(where):
        return finish(image, hints, where)


def opened(source: Any, at_least: int | None, hints: Hints) -> Opened:
    """An ordinary picture as upright RGB, and anything else as its stored values."""
    if isinstance(source, LazyImage):
        if source.problem:
            raise DataError(f"{source.name}: {source.problem}")
        try:
            return opened(source.load() if source.load else source.name, at_least, hints)
        except (DataError, OSError) as error:
            raise DataError(f"{'' if source.name in str(error) else source.name + ': '}{error}") from error
    if isinstance(source, str | os.PathLike):
        where = os.fspath(source)
        with _blaming(where):
            if not Path(source).is_file() and Path(source).exists():  # opening a pipe would wait for ever
                raise DataError(f"this is a {'folder' if Path(source).is_dir() else 'stream'}, not an image")
            with Path(source).open("rb") as file:
                return _decode(file, where, hints, True, at_least)
    if isinstance(source, Image.Image):
        where = str(getattr(source, "filename", "") or "image")
        with _blaming(where):
            if getattr(source, "tile", None) and getattr(source.fp, "closed", source.fp is None):  # type: ignore[attr-defined]
                raise ValueError("closed file")
            return as_rgb(source)
    if isinstance(source, Mapping) and {"bytes", "path"} & source.keys():  # Hugging Face's, not decoded
        return opened(source.get("bytes") or source.get("path"), at_least, hints)
    if is_encoded(source):
        with _blaming(where := str(getattr(source, "name", "bytes"))):
            return _decode(io.BytesIO(_all_bytes(source)), where, hints, True, at_least)
    if hasattr(source, "__array__") or isinstance(source, list | tuple):
        return from_array(_clipped(source, hints), hints)
    raise DataError(
        f"an image must be a path, a PIL image, an array, bytes or a file object, not {type(source).__name__}"
    )


def _clipped(array: Any, hints: Hints) -> Any:
    """Float pixels without the overshoot of a resize. Any other array stays as it is."""
    if hints.value_range or "float" not in str(getattr(array, "dtype", "")) or np.ndim(array) not in (2, 3):
        return array
    if np.ndim(array) == 3 and not {1, 3} & {array.shape[0], array.shape[2]}:  # stains or bands
        return array
    values = array if isinstance(array, torch.Tensor) else torch.from_numpy(np.array(array, np.float32))
    if values.numel() and is_normalised(values):
        raise DataError(
            "this image is normalised, and float pixels must lie in 0...1 here: leave out any normalisation, "
            "since the model does its own, or give value_range"
        )
    return array.clip(0, 1)


def is_encoded(value: Any) -> bool:
    """Whether this is a file's content, as bytes or as a stream."""
    # A data frame with a column "read" has that attribute too, so it counts only on a wrapper of a file.
    is_stream = isinstance(value, io.IOBase) or hasattr(
        value if hasattr(value, "file") else type(value), "read"
    )
    return is_stream or isinstance(value, bytes | bytearray | memoryview)


def rereadable(value: Any) -> Any:
    """The value itself, or the bytes of a stream that can be read only once, such as a download."""
    is_read_once = isinstance(value, io.IOBase) and not value.closed and not value.seekable()
    return _all_bytes(value) if is_read_once else value


def _all_bytes(source: Any) -> bytes:
    """All the bytes of a stream, wherever it stands."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if getattr(source, "closed", False):
        raise DataError("the file object is closed: give it while it is open, or give its path")
    if isinstance(source, io.TextIOBase):
        raise DataError("the file object is open as text: open it with 'rb'")
    with suppress(AttributeError, OSError):
        source.seek(0)
    return source.read()


def decode(data: Any, where: str, hints: Hints, *, rotate: bool = True) -> Image.Image:
    """`read_image` for a file's bytes or stream, which errors call `where`."""
    with _blaming(where):
        return shown(_decode(io.BytesIO(_all_bytes(data)), where, hints, rotate, None), hints, where)


def may_be_deep(source: Any) -> bool:
    """False if it is an 8-bit picture by its type or its first bytes. Nothing is decoded."""
    if isinstance(source, str | os.PathLike) or (isinstance(source, LazyImage) and source.path):
        with suppress(OSError):
            if (path := Path(str(source))).is_file():
                with path.open("rb") as file:
                    head = file.read(32)
                return is_tiff(head) or _is_deep_png(head) or head.startswith((*_JPEG_XL, b"P"))
        return False
    if isinstance(source, Image.Image):
        return source.mode == "F" or source.mode.startswith("I")
    shape, kind = getattr(source, "shape", ()), str(getattr(source, "dtype", ""))
    return not (("uint8" in kind or "float" in kind) and (len(shape) == 2 or {1, 3} & set(shape[::2])))


def _is_deep_png(head: bytes) -> bool:
    return head.startswith(b"\x89PNG") and head[24:25] == b"\x10"


def _decode(file: IO[bytes], where: str, hints: Hints, rotate: bool, at_least: int | None) -> Opened:
    head = file.read(32)
    file.seek(0)
    if not head:
        raise DataError("corrupt image, as the file is empty")
    if head.startswith(b"version https://git-lfs"):
        raise DataError("this is a Git LFS pointer, not the image: run `git lfs pull`")
    if is_tiff(head):
        return read_tiff(file, where, hints, rotate)

    # Of 16-bit colours, Pillow keeps the upper 8 bits.
    if head.startswith(_JPEG_XL) or (_is_deep_png(head) and head[25]):
        import imagecodecs

        is_png = head.startswith(b"\x89")
        if is_png:
            check_pixels(int.from_bytes(head[16:20]), int.from_bytes(head[20:24]))
        values = np.atleast_3d((imagecodecs.png_decode if is_png else imagecodecs.jpegxl_decode)(file.read()))
        values = values[0] if values.ndim == 4 else values
        check_pixels(*values.shape[:2])
        return Samples.of(values, values.shape[2] in (3, 4), values.shape[2] in (2, 4))

    def read(stream: IO[bytes]) -> Opened:
        if head.startswith(b"\xff\xd8\xff"):
            return as_rgb(open_jpeg(stream, at_least), rotate)
        return as_rgb(open_heif(stream) if is_heif(head) else Image.open(stream, formats=FORMATS), rotate)

    try:
        return read(file)
    except (DataError, MemoryError, Image.DecompressionBombError):
        raise
    except Exception:
        file.seek(0)
        for bare in without_metadata(file.read()):
            with suppress(Exception):
                return read(bare)
        raise


@contextmanager
def _blaming(where: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # each of Pillow's decoders fails with exception types of its own
        raise DataError(f"{where}: {_cause(error, where)}") from error


def _cause(error: Exception, where: str) -> str:
    if isinstance(error, DataError):
        return str(error)
    if isinstance(error, FileNotFoundError):
        return "this is a web address: download the image first" if "://" in where else "no such file"
    if isinstance(error, Image.DecompressionBombError):
        return f"the image is past the limit of {MAX_PIXELS:,} pixels"
    if isinstance(error, UnidentifiedImageError):
        suffix = Path(where).suffix.lower()
        other = Image.registered_extensions().get(suffix, "JPEG") not in (*FORMATS, "HEIF", "MPO")
        other = other or suffix in (".dcm", ".svg", ".nii", ".npy", ".mp4")
        return f"{'' if other else 'corrupt, or '}not an image in one of {', '.join(FORMATS)}, HEIF, JPEG XL"
    if isinstance(error, ValueError) and "closed" in str(error):
        return "the image is closed: call its load() while it is open, or give its path"
    if isinstance(error, OSError) and error.errno and error.filename:
        return f"can't be opened ({error.strerror})"
    return f"corrupt or unreadable image ({error})"


def check_resize(size: int | None, resize: str) -> None:
    if resize not in RESIZES:
        raise DataError(f"resize must be one of {', '.join(RESIZES)}, not {resize!r}")
    if size is not None and not (isinstance(size, int | np.integer) and 1 <= size <= MAX_SIDE):
        raise DataError(f"image_size must be a whole number from 1 to {MAX_SIDE:,}, not {size!r}")


def resize_image(image: Image.Image, size: int, resize: str = "antialias") -> torch.Tensor:
    """Resize to a square and return a uint8 tensor `[3, size, size]`.

    `"antialias"` is Pillow's bilinear filter, and `"bicubic"` its bicubic one. `"crop-bilinear"` and
    `"crop-bicubic"` bring the shorter side to the size and keep the centre, as torchvision does.
    `"meta-dataset"` is bilinear with aligned corners and no antialiasing, as the original models' reader.
    """
    check_resize(size, resize)
    if image.mode != "RGB":
        image = read_image(image)
    if resize.startswith("crop-"):
        image = _centre(image, size, _FILTERS[resize])
    elif resize in _FILTERS:
        image = image.resize((size, size), _FILTERS[resize])
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)
    if resize == "meta-dataset":
        batch = torch.nn.functional.interpolate(
            pixels[None].float(), size, mode="bilinear", align_corners=True
        )
        pixels = batch[0].round().to(torch.uint8)
    # NumPy copies, since torch would start a team of threads inside each decoding thread.
    return torch.from_numpy(np.ascontiguousarray(pixels.numpy()))


def resize_all(images: list[Image.Image], size: int | None, resize: str) -> torch.Tensor | list[Image.Image]:
    """uint8 [N, 3, size, size], or the images as they are if there is no size."""
    return images if size is None else torch.stack([resize_image(image, size, resize) for image in images])


def _centre(image: Image.Image, size: int, resample: Image.Resampling) -> Image.Image:
    width, height = (size * side // min(image.size) for side in image.size)
    left, top = round((width - size) / 2), round((height - size) / 2)
    if max(width, height) <= 16 * size:
        return image.resize((width, height), resample).crop((left, top, left + size, top + size))
    # A long strip, enlarged whole, could fill the memory. This way rounds a few pixels differently.
    x, y = image.width / width, image.height / height
    box = (left * x, top * y, min((left + size) * x, image.width), min((top + size) * y, image.height))
    return image.resize((size, size), resample, box)
