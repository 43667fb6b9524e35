"""Images that are no plain 8-bit pictures, and the one scale that maps a set of them to 8 bits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from episodes.errors import DataError

Range = tuple[float, float]

_PERCENTILES = (0.1, 99.9)  # which a few hot pixels don't move
_SAMPLED = 1 << 14


@dataclass(frozen=True, eq=False)
class Samples:
    """An image's values as they are stored.

    Attributes:
        values: [H, W, C]. NaN stands for no data.
        is_colour: Whether the first three channels are red, green and blue, and so share one range.
        usual: Black and white for their type.
        alpha: The opacity [H, W, 1] from 0 to 1, if there is any.
        is_inverted: Whether the least value is white.
    """

    values: np.ndarray
    is_colour: bool
    usual: Range
    alpha: np.ndarray | None = None
    is_inverted: bool = False
    orientation: int | None = None

    @classmethod
    def of(cls, values: np.ndarray, is_colour: bool, has_alpha: bool = False, bits: int = 0) -> "Samples":
        """`has_alpha` makes the last channel the opacity. A file may declare fewer `bits`."""
        if values.dtype.kind not in "iuf":
            raise DataError(f"pixels of the type {values.dtype} can't be read")
        usual = _range_of(values.dtype, bits or 8 * values.itemsize)
        alpha = np.nan_to_num(values[..., -1:] / usual[1]).clip(0, 1) if has_alpha else None
        return cls(values[..., : values.shape[2] - has_alpha], is_colour, usual, alpha)

    @property
    def count(self) -> int:
        """The number of channels, or 0 for grey or colours alone, which can stand beside any photo."""
        channels = self.values.shape[2]
        return 0 if channels == (3 if self.is_colour else 1) else channels

    def picked(self, channels: Sequence[int] | None) -> "Samples":
        if channels is None:
            return self
        if max(channels) >= (count := self.values.shape[2]):
            raise DataError(f"there is no channel {max(channels)}: its {count} count from 0")
        is_colour = self.is_colour and sorted(channels[:3]) == [0, 1, 2]
        return replace(self, values=self.values[..., list(channels)], is_colour=is_colour)

    def levels(self, ranges: Sequence[Range]) -> np.ndarray:
        """uint8 [H, W, C], under one range or one for each channel. What lies outside is clipped."""
        if len(ranges) not in (1, count := self.values.shape[2]):
            ranges = ranges[:1] if len(set(ranges)) == 1 else ()
        if not ranges:
            raise DataError(f"its {count} channels don't match those of the images that set the range")
        low, high = np.array(ranges, np.float32 if self.values.itemsize <= 2 else np.float64).T
        levels = np.rint(np.nan_to_num((self.values - low) * (255 / (high - low))).clip(0, 255)).astype(
            np.uint8
        )
        return 255 - levels if self.is_inverted else levels


def means_alpha(last: np.ndarray) -> bool:
    """Whether a channel that may be the opacity is mostly opaque or clear, as no stain or band is."""
    opaque = last == (1 if last.dtype.kind == "f" else np.iinfo(last.dtype).max)
    return bool(opaque.any() and (opaque | (last == 0)).mean() >= 0.5)


def fitted_ranges(images: Iterable[Samples], least_share: float = 0.25) -> tuple[Range, ...]:
    """A range for each channel of images that have the same ones, and one for all where they are colours.

    It is their type's if they lie in that and fill `least_share` of it, and else a robust one of their own.
    """
    pooled, first = [], None
    for each in images:
        first = first or replace(each, values=each.values[:0])
        rows = each.values.reshape(-1, each.values.shape[2])
        rows = (
            rows[np.random.default_rng(0).integers(len(rows), size=_SAMPLED)]
            if len(rows) > _SAMPLED
            else rows
        )
        pooled.append(rows.astype(np.float64) if each.count else rows.astype(np.float64).reshape(-1, 1))
    assert first is not None
    columns = list(np.concatenate(pooled).T)
    if first.count and first.is_colour:
        columns[:3] = [np.concatenate(columns[:3])] * 3
    return tuple(_fitted(column[np.isfinite(column)], first.usual, least_share) for column in columns)


def _fitted(values: np.ndarray, usual: Range, least_share: float) -> Range:
    if not values.size:
        return usual
    low, high = np.percentile(values, _PERCENTILES).tolist()
    low, high = (low, high) if low < high else (float(values.min()), float(values.max()))
    span, slack = usual[1] - usual[0], 0.01 * (usual[1] - usual[0])
    is_inside = usual[0] - slack <= low and high <= usual[1] + slack
    fills = high - (usual[0] if usual[0] == 0 else low) >= least_share * span
    return usual if low == high or (is_inside and fills) else (low, high)


def _range_of(dtype: np.dtype, bits: int) -> Range:
    if dtype.kind == "f":
        return 0, 1
    if bits > 16:  # Pillow and others keep 16-bit data in 32 bits, and no sensor fills those
        return 0, 65535
    return (0, 2**bits - 1) if dtype.kind == "u" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
