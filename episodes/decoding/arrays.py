"""Arrays and tensors that hold one image."""

from typing import Any

import numpy as np
import torch
from PIL import Image

from episodes.decoding.levels import Samples, means_alpha
from episodes.decoding.pillow import as_rgb
from episodes.errors import DataError
from episodes.hints import Hints

MOST_CHANNELS = 16


def from_array(value: Any, hints: Hints) -> Image.Image | Samples:
    """From `[H, W]`, `[C, H, W]` or `[H, W, C]`. The last of two or four channels may be the opacity."""
    is_tensor = isinstance(value, torch.Tensor)
    if is_tensor and value.is_floating_point():
        value = value.detach().float()
    pixels = np.asarray(value.cpu() if is_tensor else value)
    if pixels.dtype.kind not in "biuf":
        raise DataError(f"an image holds numbers, not {pixels.dtype}")
    if pixels.ndim == 3:
        # Where both ends could be the channels, torch's habit is first and numpy's is last.
        first, last = pixels.shape[0] <= 4, pixels.shape[2] <= 4
        if (first and (is_tensor or not last)) or (not last and pixels.shape[0] < pixels.shape[2]):
            pixels = pixels.transpose(1, 2, 0)
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if (
        not pixels.size
        or pixels.ndim != 3
        or pixels.shape[2] > max(4, min(MOST_CHANNELS, min(pixels.shape[:2]) - 1))
    ):
        doubt = "; are these features?" if pixels.ndim == 1 and pixels.dtype.kind == "f" else ""
        raise DataError(
            f"an image is [H, W], [C, H, W] or [H, W, C], with C <= {MOST_CHANNELS}, "
            f"not {np.shape(value)}{doubt}"
        )
    count, kind = pixels.shape[2], pixels.dtype.kind
    has_alpha = count in (2, 4) and kind != "b" and means_alpha(pixels[..., -1])
    is_picture, is_deep = (
        count - has_alpha in (1, 3),
        pixels.dtype.name == "uint16" or (kind in "iu" and pixels.max() > 255),
    )
    if kind != "b" and (not is_picture or is_deep or (hints.value_range and pixels.dtype != np.uint8)):
        return Samples.of(pixels, count - has_alpha == 3, has_alpha)
    pixels = pixels if pixels.dtype == np.uint8 else _as_bytes(pixels)
    return as_rgb(Image.fromarray(pixels[..., 0] if count == 1 else pixels))


def _as_bytes(pixels: np.ndarray) -> np.ndarray:
    # Code has usually scaled an array already, so a wrong range is its mistake, and isn't worked around.
    white = 1 if pixels.dtype.kind in "bf" else 255
    least, most = float(pixels.min()), float(pixels.max())
    if not (least >= -1e-3 and most <= white + 1e-3):  # resizing overshoots a little
        if np.isnan(least):
            remedy = "the image contains NaN"
        elif least >= 0 and 16 < most <= 255:
            remedy = "these seem to run from 0 to 255, so convert them to uint8 or divide them by 255"
        else:
            remedy = "leave out any normalisation, since the model does its own, or give value_range"
        raise DataError(
            f"{pixels.dtype} pixels must lie in 0...{white}, not {least:.3g}...{most:.3g}; {remedy}"
        )
    return np.rint(pixels * np.float32(255 / white)).astype(np.uint8)
