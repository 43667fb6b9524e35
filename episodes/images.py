"""Finding image files, and turning any ordinary one into upright 8-bit RGB."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import pillow_heif
import torch
from PIL import Image, ImageOps, UnidentifiedImageError

from episodes.errors import DataError

__all__ = ["MAX_PIXELS", "find_images", "read_image", "resize_image"]

MAX_PIXELS = 80_000_000

pillow_heif.register_heif_opener()
Image.init()
# A closed list, because Pillow hands some other formats (EPS) to an outside interpreter.
_FORMATS: list[str] = [
    name
    for name in ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "HEIF")
    if name in Image.OPEN
]
_SUFFIXES = {suffix for suffix, name in Image.registered_extensions().items() if name in _FORMATS}
_JUNK = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}


def read_image(source: str | os.PathLike[str] | Image.Image) -> Image.Image:
    """Return a file, or an image that is already open, as a new upright RGB image.

    EXIF rotation is applied, 16-bit values are rescaled, and transparency is laid on white. The
    format is told from the content. Raises `DataError`, with the path, if the image is unreadable
    or has more than `MAX_PIXELS` pixels.
    """
    if isinstance(source, Image.Image):
        with _blaming(getattr(source, "filename", "") or "image"):
            return _as_rgb(source, rotate=True)
    return decode(Path(source), os.fspath(source))


def decode(file: Path | IO[bytes], where: str, *, rotate: bool = True) -> Image.Image:
    """`read_image` for a path or a stream, which errors call `where`."""
    with _blaming(where), Image.open(file, formats=_FORMATS) as image:
        return _as_rgb(image, rotate)


@contextmanager
def _blaming(where: str) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"{where}: {error}") from None
    except FileNotFoundError:
        raise DataError(f"{where}: no such file") from None
    except Image.DecompressionBombError:
        raise DataError(f"{where}: the image is past the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise DataError(f"{where}: corrupt, or not an image in one of {', '.join(_FORMATS)}") from None
    except MemoryError:
        raise
    except Exception as error:  # each of Pillow's decoders fails with exception types of its own
        raise DataError(f"{where}: corrupt or unreadable image ({error})") from error


def _as_rgb(image: Image.Image, rotate: bool) -> Image.Image:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise DataError(
            f"the image is {image.width} x {image.height}; the limit is 1 to {MAX_PIXELS:,} pixels"
        )
    image = ImageOps.exif_transpose(image) if rotate else image.copy()
    if image.mode == "F" or image.mode.startswith("I"):
        image = _eight_bit(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    image.info = {}  # with no metadata left, reading the result again changes nothing
    return image


def _eight_bit(image: Image.Image) -> Image.Image:
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    if not (values.min() >= 0 and values.max() <= white):
        raise DataError(f"{values.dtype} pixels must lie in 0...{white}, not {values.min()}...{values.max()}")
    grey = np.rint(values * np.float32(255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def check_resize(size: int | None, resize: str) -> None:
    if resize not in ("antialias", "meta-dataset"):
        raise DataError(f"resize must be 'antialias' or 'meta-dataset', not {resize!r}")
    if size is not None and not (isinstance(size, int | np.integer) and size >= 1):
        raise DataError(f"image_size must be a whole number of at least 1, not {size!r}")


def resize_image(image: Image.Image, size: int, resize: str = "antialias") -> torch.Tensor:
    """Resize to a square and return a uint8 tensor `[3, size, size]`.

    Both methods are bilinear. `"meta-dataset"` aligns the corners and doesn't antialias, as the
    reader that the original models were trained with.
    """
    check_resize(size, resize)
    if image.mode != "RGB":
        image = read_image(image)
    if resize == "antialias":
        image = image.resize((size, size), Image.Resampling.BILINEAR)
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)
    if resize == "meta-dataset":
        batch = torch.nn.functional.interpolate(
            pixels[None].float(), size, mode="bilinear", align_corners=True
        )
        pixels = batch[0].round().to(torch.uint8)
    return pixels.contiguous()


def find_images(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield the images in and below `folder`, sorted by path, one folder's listing at a time.

    Hidden files and what operating systems leave behind are passed over. A file with an image's
    extension always counts, so that a corrupt one is reported. Any other counts if its content is an image.
    """
    return _walk(Path(folder), ())


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    real = folder.resolve()
    if real in above:  # a link back to a parent
        return
    for entry in listing(folder):
        if entry.is_dir():
            yield from _walk(folder / entry.name, (*above, real))
        elif is_image(entry):
            yield folder / entry.name


def listing(folder: Path) -> list[os.DirEntry[str]]:
    """A folder's entries in name order, without the junk."""
    try:
        with os.scandir(folder) as entries:
            kept = [e for e in entries if not e.name.startswith(".") and e.name.lower() not in _JUNK]
    except OSError as error:
        raise DataError(f"{folder}: can't list this folder ({error.strerror})") from None
    return sorted(kept, key=lambda entry: entry.name)


def is_image(entry: os.DirEntry[str]) -> bool:
    if entry.name[entry.name.rfind(".") :].lower() in _SUFFIXES:
        return not entry.is_dir()
    if not entry.is_file():
        return False
    try:
        Image.open(entry.path, formats=_FORMATS).close()
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False
    return True
