"""How images are normalised for a network, and how to tell whether float images already are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from episodes.errors import DataError
from episodes.hints import Hints


@dataclass(frozen=True)
class Preprocessing:
    """Images are resized to a square, scaled to [0, 1], and normalised by `mean` and `std`.

    Attributes:
        image_size: The side of the square, in pixels.
        mean: What is subtracted from red, green and blue.
        std: What they are then divided by.
        resize: "antialias" (bilinear), "bicubic" or "meta-dataset", which stretch the whole image, or
            "crop-bilinear" or "crop-bicubic", which keep its central square.
        draft: Decode large JPEGs at a reduced scale, which is quicker and changes their pixels a little.
        value_range: The values of black and of white in images that bring none, or such a pair for each
            channel. A task has its examples', like the next two.
        channels: Which of an image's channels are read.
        channel_count: How many an image must have, or 0 for grey or colours. None takes any as one picture.

    Examples:
        >>> from cnaps import Preprocessing
        >>> Preprocessing(224, mean=[0.5] * 3, std=[0.5] * 3, resize="bicubic").mean
        (0.5, 0.5, 0.5)
    """

    image_size: int = 84
    mean: Sequence[float] = (0.485, 0.456, 0.406)
    std: Sequence[float] = (0.229, 0.224, 0.225)
    resize: str = "antialias"
    draft: bool = False
    # Left out of repr, which is the cache key.
    value_range: Any = field(default=None, repr=False)
    channels: Sequence[int] | None = field(default=None, repr=False)
    channel_count: int | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        # JSON gives lists, and a loaded model's preprocessing should equal the one that was saved.
        for name in ("mean", "std"):
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))
        for name in ("value_range", "channels"):
            object.__setattr__(self, name, getattr(self.hints, name))

    @property
    def hints(self) -> Hints:
        return Hints(value_range=self.value_range, channels=self.channels, channel_count=self.channel_count)

    @property
    def pictures(self) -> int:
        """How many RGB pictures an image's channels make. Resized, they lie one below another."""
        count = 0 if self.channel_count is None else len(self.channels or ()) or self.channel_count
        return max(1, math.ceil(count / 3))

    def normalise(self, pixels: Tensor) -> Tensor:
        """Floats [..., 3, H, W] from 0 to 1, as the network reads them."""
        mean, std = self._statistics(pixels)
        return (pixels - mean) / std

    def restore(self, normalised: Tensor) -> Tensor:
        """The inverse of `normalise`."""
        mean, std = self._statistics(normalised)
        return normalised * std + mean

    def _statistics(self, like: Tensor) -> tuple[Tensor, Tensor]:
        both = torch.tensor([self.mean, self.std], dtype=like.dtype)[:, :, None, None]
        both = both.to(like.device, non_blocking=like.is_cuda)  # a plain copy would wait for the GPU's queue
        return both[0], both[1]


# A bicubic or Lanczos resize rings past 0 and 1 at sharp edges, by a share of the image's contrast: the first
# on most images, and the second on the worst. The mean excess of a whole image stays below the third.
_USUAL_RINGING, _MOST_RINGING, _MOST_MEAN_RINGING = 0.25, 0.6, 0.08
_MOST_NORMALISED = 16
_FEW_SHADES = 12


class Normalised(Tensor):
    """Float images [..., 3, H, W] that are declared to be normalised for the model, whatever their values.

    Slices, copies and results of such a tensor are declared so too.

    Examples:
        >>> import torch
        >>> from episodes import Normalised
        >>> images = torch.rand(4, 3, 84, 84).as_subclass(Normalised)
        >>> isinstance(images[:2].flip(-1), Normalised)
        True
    """


def is_normalised(image: Tensor, settings: Preprocessing | None = None) -> bool:
    """Whether a float image is normalised, and not pixels. Raises `DataError` if it is neither or both.

    With a model's `settings`, the image is [3, H, W], and a pale one is known by its 8-bit levels.
    """
    is_declared, values = isinstance(image, Normalised), image.detach().as_subclass(Tensor)
    least, most = map(float, values.aminmax())
    if not (math.isfinite(least) and math.isfinite(most)):
        raise DataError("the image contains NaN or infinite values")
    if is_declared:
        return True
    span = f"float images are normalised or lie in 0...1, and this one runs from {least:.3g} to {most:.3g}"
    limit = max(_MOST_NORMALISED, 2 / min(settings.std) if settings else 0)
    if max(-least, most) > limit or (least >= 0 and most > 1 and values.equal(values.round())):
        raise DataError(f"{span}: if its pixels run from 0 to 255, convert them to uint8")
    excess, contrast = max(-least, most - 1), min(most, 1) - max(least, 0)
    if excess > 0.1 + _MOST_RINGING * contrast:
        return True
    if settings and _has_normalised_levels(values, settings, excess > 0):
        return True
    if excess > _MOST_MEAN_RINGING and (values - values.clamp(0, 1)).abs().mean() > _MOST_MEAN_RINGING:
        return True
    if excess > 0.02 + _USUAL_RINGING * contrast:
        raise DataError(
            f"{span}, which may be either. For pixels, give images.clamp(0, 1). For normalised images, "
            "leave out Normalize, or give the model images.as_subclass(episodes.Normalised)"
        )
    return False


def _has_normalised_levels(image: Tensor, settings: Preprocessing, leaves_unit_range: bool) -> bool:
    """Whether undoing the model's normalisation gives 8-bit levels."""
    values = image.float()
    rounding = torch.finfo(image.dtype).eps / 4 * (1 + (values.abs() > 1))
    if not any(settings.mean) or not is_eight_bit(settings.restore(values), rounding * max(settings.std)):
        return False
    # With a mean and deviation of 0.5, normalised values are 8-bit levels too, but only the odd ones.
    # Pixels of many shades are never all odd, while those of a blank image may be.
    return leaves_unit_range or not is_eight_bit(values, rounding) or len(values.unique()) > _FEW_SHADES


def is_eight_bit(values: Tensor, tolerance: Tensor | float = 0) -> bool:
    """Whether all values are whole numbers over 255."""
    return bool(((values - (values * 255).round() / 255).abs() <= tolerance + 1e-5).all())
