"""An image's channels as RGB pictures: one for each three that a network reads, and one for people."""

from collections.abc import Iterable

import numpy as np
from PIL import Image

from episodes.decoding.levels import Range, Samples, fitted_ranges
from episodes.decoding.pillow import as_rgb, upright
from episodes.errors import DataError
from episodes.hints import Hints

Opened = Image.Image | Samples

# Red, green and blue, then yellow, cyan, magenta and grey.
_COLOURS = np.array([[2, 0, 0], [0, 2, 0], [0, 0, 2], [2, 2, 0], [0, 2, 2], [2, 0, 2], [1, 1, 1]]) / 2


def pictures(image: Opened, hints: Hints) -> list[Image.Image]:
    """The channels in threes. The last one is repeated to fill its picture."""
    if (samples := _chosen(image, hints)) is None:
        return [image]  # type: ignore[list-item]
    levels = samples.levels(_ranges(samples, hints))
    filled = np.minimum(np.arange(-(-levels.shape[2] // 3) * 3), levels.shape[2] - 1)
    return [_picture(levels[..., three], samples) for three in filled.reshape(-1, 3)]


def shown(image: Opened, hints: Hints, where: str) -> Image.Image:
    """One picture. Past three channels, each gets a colour, unless the first three are colours."""
    samples = _chosen(image, hints)
    if samples is None or (count := samples.values.shape[2]) <= 3:
        return pictures(image, hints)[0]
    if hints.channel_count is None:
        how = "its colours alone" if samples.is_colour else "a blend"
        hints.tell_once("channels", f"{where}: as one picture, its {count} channels become {how}")
    if samples.is_colour:
        return pictures(image, hints)[0]
    levels, blend = (
        samples.levels(_ranges(samples, hints)),
        np.zeros((*samples.values.shape[:2], 3), np.uint8),
    )
    for channel in range(count):
        blend = np.maximum(
            blend, (levels[..., channel, None] * _COLOURS[channel % len(_COLOURS)]).astype(np.uint8)
        )
    return _picture(blend, samples)


def count_of(image: Opened) -> int:
    return image.count if isinstance(image, Samples) else 0


def ranges_of(images: Iterable[Opened], hints: Hints) -> tuple[Range, ...] | None:
    """The scale of those images that need one, and are of the first one's kind."""
    kinds: list[tuple] = []

    def is_alike(each: Samples) -> bool:
        kinds.append((each.count, each.usual))
        return kinds[-1] == kinds[0]

    alike = filter(is_alike, (each.picked(hints.channels) for each in images if isinstance(each, Samples)))
    first = next(alike, None)
    return None if first is None else fitted_ranges(each for part in ([first], alike) for each in part)


def _chosen(image: Opened, hints: Hints) -> Samples | None:
    """None for a picture that stays as it is."""
    if hints.channel_count not in (None, count := count_of(image)):
        found, wanted = (f"{n} channels" if n else "grey or colours" for n in (count, hints.channel_count))
        raise DataError(f"it has {found}, and the examples have {wanted}")
    if not isinstance(image, Samples):
        if hints.channels is None:
            return None
        image = Samples.of(np.asarray(image), is_colour=True)
        return image.picked(hints.channels)
    return image.picked(hints.channels)


def _ranges(samples: Samples, hints: Hints) -> tuple[Range, ...]:
    if samples.values.dtype == np.uint8 and not samples.count and hints.channel_count in (None, 0):
        return (samples.usual,)
    if hints.value_range:
        return hints.ranges
    if hints.channel_count is not None:  # the examples were ordinary photos
        return (samples.usual,)
    if hints.typical and not hints.fitted:
        hints.fitted.append(ranges_of(hints.typical[0](), hints))
    # An image without a source keeps its type's range if it can, since its own would hide its brightness.
    return (hints.fitted and hints.fitted[0]) or fitted_ranges([samples], least_share=0)


def _picture(levels: np.ndarray, samples: Samples) -> Image.Image:
    if samples.alpha is not None:
        levels = np.concatenate([levels, np.rint(255 * samples.alpha).astype(np.uint8)], 2)
    picture = as_rgb(Image.fromarray(levels))
    assert isinstance(picture, Image.Image)
    return upright(picture, samples.orientation)
