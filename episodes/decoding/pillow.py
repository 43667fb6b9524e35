"""Ordinary images, through Pillow."""

import io
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageChops, JpegImagePlugin

from episodes.decoding.levels import Samples
from episodes.errors import DataError

MAX_PIXELS = 80_000_000
MAX_JPEG_PIXELS = 256_000_000  # past MAX_PIXELS, a JPEG is decoded at a quarter of its side

Image.init()
# A closed list, because Pillow hands some other formats (EPS) to an outside interpreter.
FORMATS: list[str] = [
    name for name in ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF") if name in Image.OPEN
]
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def is_heif(head: bytes) -> bool:
    """Whether a file's first 32 bytes are HEIC's. AVIF may have the same general brand."""
    return head[4:8] == b"ftyp" and head[8:12] in _HEIF_BRANDS and b"avif" not in head


def open_heif(file: IO[bytes]) -> Image.Image:
    try:
        import pillow_heif  # its wheels are under the GPL, so nothing but a HEIC file loads it
    except ImportError:
        raise DataError("reading a HEIC image takes the package pillow-heif, which isn't installed") from None
    return pillow_heif.HeifImageFile(file)


def open_jpeg(file: IO[bytes], at_least: int | None) -> Image.Image:
    image = JpegImagePlugin.JpegImageFile(file)  # Image.open has a lower limit of its own
    check_pixels(*image.size, MAX_JPEG_PIXELS)
    if image.width * image.height > MAX_PIXELS:
        at_least = min(at_least or MAX_PIXELS, min(image.size) // 4)
    if at_least:
        image.draft(None, (at_least, at_least))
    return image


def check_pixels(width: int, height: int, most: int = MAX_PIXELS) -> None:
    if not 0 < width * height <= most:
        raise DataError(f"the image is {width} x {height}; the limit is 1 to {most:,} pixels")


def upright(image: Image.Image, orientation: object) -> Image.Image:
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image  # type: ignore[index]


def as_rgb(image: Image.Image, rotate: bool = True) -> Image.Image | Samples:
    """A new 8-bit RGB image without metadata, so that reading it again changes nothing, or deeper values."""
    check_pixels(*image.size)
    image.load()
    orientation = None
    with suppress(Exception):  # broken EXIF fails in many ways, and none of them touches the pixels
        orientation = image.getexif().get(ExifTags.Base.Orientation) if rotate else None
    given = image
    if image.mode == "F" or image.mode.startswith("I"):
        values, clear = np.asarray(image)[..., None], image.info.get("transparency")
        alpha = None if clear is None else 1.0 * (values != clear)
        return replace(Samples.of(values, is_colour=False), alpha=alpha, orientation=orientation)
    if image.has_transparency_data:
        image = _on_ground(image.convert("RGBA"))
    if image.mode != "RGB" or image is given:
        image = image.convert("RGB")
    image.info = {}
    return upright(image, orientation)


def _on_ground(image: Image.Image) -> Image.Image:
    """Laid on white, or on black if white would hide most of its outline, as that of a white icon."""
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    alpha = image.getchannel("A")
    if alpha.getextrema() == (255, 255):
        return on_white
    darkest = reduce(ImageChops.darker, on_white.split())  # so that yellow counts as seen
    outline, seen = _steps(alpha), _steps(darkest)
    if 8 * np.minimum(seen, outline).sum() >= outline.sum():
        return on_white
    return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)


def _steps(channel: Image.Image) -> np.ndarray:
    """How much each pixel differs from the next one down, and from the next one to the right."""
    values = np.asarray(channel, np.int16)
    return np.concatenate([np.abs(np.diff(values, axis=axis)).ravel() for axis in (0, 1)])


def without_metadata(data: bytes) -> list[IO[bytes]]:
    """Copies of a JPEG or PNG file without its optional blocks: one that keeps EXIF, and one that doesn't."""
    if data.startswith(b"\xff\xd8"):
        blocks, exif = _jpeg_blocks(data), b"\xff\xe1"
    elif data.startswith(b"\x89PNG"):
        blocks, exif = _png_blocks(data), b"eXIf"
    else:
        return []
    copies = (
        b"".join(block for optional, block in blocks if optional in (None, kept)) for kept in (exif, None)
    )
    return [io.BytesIO(copy) for copy in dict.fromkeys(copies) if len(copy) < len(data)]


def _jpeg_blocks(data: bytes) -> list[tuple[bytes | None, bytes]]:
    """The file in pieces, each with its marker if it is optional. Adobe's (EE) says how colours are coded."""
    blocks: list[tuple[bytes | None, bytes]] = [(None, data[:2])]
    start = 2
    while b"\xff\xc0" <= (marker := data[start : start + 2]) != b"\xff\xda":
        stop = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        blocks.append((marker if marker >= b"\xff\xe0" and marker != b"\xff\xee" else None, data[start:stop]))
        start = stop
    return [*blocks, (None, data[start:])]


def _png_blocks(data: bytes) -> list[tuple[bytes | None, bytes]]:
    """The file in pieces, each with its type if it is optional, as a small first letter says."""
    blocks: list[tuple[bytes | None, bytes]] = [(None, data[:8])]
    start = 8
    while (kind := data[start + 4 : start + 8]).isalpha():
        stop = start + 12 + int.from_bytes(data[start : start + 4])
        blocks.append((kind if kind[:1].islower() and kind != b"tRNS" else None, data[start:stop]))
        start = stop
    return [*blocks, (None, data[start:])]
