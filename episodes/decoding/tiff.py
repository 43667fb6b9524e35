"""TIFF files, by the axes that they declare."""

from contextlib import suppress
from dataclasses import replace
from typing import IO, Any

import numpy as np
from PIL import Image

from episodes.decoding.arrays import MOST_CHANNELS
from episodes.decoding.levels import Samples, means_alpha
from episodes.decoding.pillow import MAX_PIXELS, as_rgb, check_pixels
from episodes.errors import DataError
from episodes.hints import Hints

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _MOSAIC = 0, 1, 2, 32803  # photometric interpretations
_PREMULTIPLIED, _ALPHA = 1, 2  # kinds of extra sample
_NO_DATA, _DNG = 42113, 50706  # tags


def is_tiff(head: bytes) -> bool:
    return head[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def read_tiff(file: IO[bytes], where: str, hints: Hints, rotate: bool) -> Image.Image | Samples:
    """All channels of the first plane of the first image that is no thumbnail."""
    import tifffile

    # A file may point to others, which are never opened.
    tiff = tifffile.TiffFile(file, name="image", _multifile=False)
    first: Any = tiff.pages.first
    if _DNG in first.tags or any(each.photometric == _MOSAIC for each in (first, *(first.pages or ()))):
        raise DataError("this is a camera's raw file, which can't be read: export it as TIFF or JPEG")
    series: Any = next((each for each in tiff.series if not each.keyframe.is_reduced), tiff.series[0])
    page = series.keyframe
    check_pixels(page.imagewidth, page.imagelength)
    axes = _declared(series.axes, series.shape, page.samplesperpixel)
    if (planes := np.prod([n for axis, n in zip(axes, series.shape, strict=True) if axis not in "YXCS"])) > 1:
        hints.tell_once("pages", f"{where}: only the first of its {planes} pages is read")
    is_plain = page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB) and np.max(page.bitspersample) >= 8
    is_photo = page.dtype == np.uint8 and page.samplesperpixel == (3 if page.photometric == _RGB else 1)
    if not is_plain or (is_photo and "C" not in axes and _NO_DATA not in page.tags):
        with suppress(*[Exception] * bool(is_plain)):  # a layout that Pillow lacks
            image = Image.open(file, formats=["TIFF"])
            image.seek(page.index)
            return as_rgb(image, rotate)
    values = _first_plane(series, axes)
    extra = page.extrasamples[0] if len(page.extrasamples) == 1 and "C" not in axes else None
    has_alpha = (
        extra in (_PREMULTIPLIED, _ALPHA) and values.shape[2] in (2, 4) and means_alpha(values[..., -1])
    )
    samples = Samples.of(values, page.photometric == _RGB, has_alpha, int(np.max(page.bitspersample)))
    values = samples.values
    if (missing := page.tags.valueof(_NO_DATA)) is not None:
        values = np.where(values == np.float64(missing).astype(values.dtype), np.nan, values)
    if samples.alpha is not None and extra == _PREMULTIPLIED:
        values = values / np.maximum(samples.alpha, 1 / 255)
    orientation = page.tags.valueof("Orientation") if rotate else None
    return replace(
        samples, values=values, is_inverted=page.photometric == _WHITE_IS_ZERO, orientation=orientation
    )


def _declared(axes: str, shape: tuple[int, ...], samples: int) -> str:
    """A plain array of three axes names none. Its short one is then the channels, so that all count."""
    if axes == "QYX" and samples == 1 and min(shape) <= MOST_CHANNELS and min(shape[::2]) <= shape[1]:
        return "CYX" if shape[0] <= shape[2] else "YXC"
    return axes


def _first_plane(series: Any, axes: str) -> np.ndarray:
    """[H, W, C]."""
    page, is_paged = series.keyframe, len(series) * series.keyframe.size == series.size
    part, axes = (page, page.axes) if "C" not in axes and is_paged else (series, axes)
    if part.size > 4 * MAX_PIXELS:
        raise DataError(f"the image holds {part.size:,} values; the limit is {4 * MAX_PIXELS:,}")
    values = part.asarray(maxworkers=1)
    values = values[tuple(slice(None) if axis in "YXCS" else 0 for axis in axes)]
    kept = [axis for axis in axes if axis in "YXCS"]
    values = np.moveaxis(values, [kept.index("Y"), kept.index("X")], [0, 1])
    return values.reshape(*values.shape[:2], -1)
