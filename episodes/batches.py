"""Images as users give them, decoded in threads into batches of resized pixels."""

import os
from ast import literal_eval
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import chain, pairwise
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate
from torch.utils.data import DataLoader, Dataset

from episodes.classes import Labels, as_labels, is_ordered
from episodes.collecting import list_images, read_labelled
from episodes.decoding.arrays import MOST_CHANNELS
from episodes.decoding.channels import Opened, count_of, pictures, ranges_of, shown
from episodes.decoding.levels import Samples
from episodes.errors import DataError, log
from episodes.hints import Hints
from episodes.images import (
    LazyImage,
    is_encoded,
    may_be_deep,
    opened,
    read_image,
    read_with,
    rereadable,
    resize_image,
)
from episodes.naming import UNKNOWN
from episodes.preprocessing import Normalised, Preprocessing, is_eight_bit, is_normalised
from episodes.sources.memory import is_arrays, is_table

Picture = str | os.PathLike[str] | Image.Image | LazyImage | bytes | IO[bytes]
Images = Tensor | np.ndarray | Picture | Iterable[Picture | Tensor | np.ndarray] | Dataset[Any]


class LabelledBatch(NamedTuple):
    """What `as_batch` gives, with each image's label, and its group if the source declares groups."""

    images: Tensor | list[Any]
    labels: Any
    groups: list[str] | None = None


def labelled_batch(images: Any, labels: Labels | None = None) -> LabelledBatch:
    """Without `labels`, the images are a source that brings its own."""
    if labels is None and is_arrays(images):
        images, labels = images
    if labels is not None:
        labels = as_labels(labels)
        return LabelledBatch(as_batch(images, len(labels)), labels)
    found = read_labelled(images, to_learn_from=True)
    is_stored = isinstance(images, str | os.PathLike)
    kept = [index for index, label in enumerate(found.labels) if not (is_stored and label == UNKNOWN)]
    return LabelledBatch(
        [found.images[index] for index in kept],
        [literal_eval(found.labels[index]) if found.numbered else found.labels[index] for index in kept],
        found.groups and [found.groups[index] for index in kept],
    )


def as_batch(images: Images, count: int | None = None) -> Tensor | list[Any]:
    """A tensor [N, 3, H, W], or a list of single images. `count` is N, if labels tell it."""
    if isinstance(images, DataLoader):
        return list_images(images)
    if isinstance(images, Tensor) or (isinstance(images, np.ndarray) and images.dtype.kind not in "OUS"):
        return _from_array(images, count)
    if isinstance(images, Image.Image | LazyImage) or is_encoded(images):
        return [rereadable(images)]
    if isinstance(images, str | os.PathLike) or is_table(images):
        return list_images(images)
    if not is_ordered(images):
        if isinstance(images, Mapping) or not hasattr(images, "__getitem__"):
            raise ValueError(f"images must be paths, PIL images or a tensor, not {type(images).__name__}")
        return list_images(images)
    listed = list(map(rereadable, images))  # type: ignore[arg-type]
    return list_images(listed) if listed and isinstance(listed[0], tuple | Mapping) else listed


def is_features(value: Any) -> bool:
    """Whether this is a float matrix [n, d], as a tensor or as a NumPy array."""
    return isinstance(value, Tensor | np.ndarray) and value.ndim == 2 and "float" in str(value.dtype)


def _from_array(images: Tensor | np.ndarray, count: int | None) -> Tensor | list[Any]:
    shape = list(images.shape)
    if is_features(images) and not (count in (None, 1) and _is_grey_image(_as_tensor(images))):
        raise ValueError(
            f"a float matrix {shape} looks like features, and images are needed here: give features to "
            "predict_features, and a single grey image in a list"
        )
    if len(shape) not in (2, 3, 4) or 0 in shape[1:]:
        raise ValueError(f"a tensor of images must be [N, 3, H, W] or [N, H, W, 3], not {shape}")
    is_grey_stack = len(shape) == 3 and (
        shape[0] == count != 1 or (shape[0] not in (1, 3, 4) and shape[2] > 4)
    )
    if len(shape) == 3 and not is_grey_stack and shape[2] > 4 and count is None:
        remedy = "give grey images as [N, 1, H, W], and one image in a list"
        if shape[0] == 4:
            raise ValueError(f"an array {shape} may be one RGBA image or four grey ones: {remedy}")
        if shape[0] == 3 and isinstance(images, np.ndarray):
            log.warning(f"an array {shape} is read as one colour image, and not as three grey ones: {remedy}")
    if is_grey_stack:
        return list(images)
    batch = images if len(shape) == 4 else images[None]
    if _is_channels_first(batch):
        return _as_tensor(batch).expand(-1, 3, -1, -1)
    if batch.ndim == 4 and min(batch.shape[1], batch.shape[3]) > max(
        4, min(MOST_CHANNELS, batch.shape[2] - 1)
    ):
        raise ValueError(f"a tensor of images must be [N, 3, H, W] or [N, H, W, 3], not {shape}")
    return list(batch)


def _is_grey_image(matrix: Tensor) -> bool:
    """Whether a float matrix holds 8-bit pixels over 255. Features may well lie between 0 and 1 too."""
    return bool(matrix.numel()) and matrix.equal(matrix.clamp(0, 1)) and is_eight_bit(matrix)


def _is_channels_first(batch: Tensor | np.ndarray) -> bool:
    """Whether this is [N, 1 or 3, H, W], of uint8 or of floats."""
    kind = str(batch.dtype).removeprefix("torch.")
    return (
        batch.ndim == 4
        and batch.shape[1] in (1, 3)
        and (kind == "uint8" or "float" in kind)
        and 0 not in batch.shape[2:]
    )


def fitted_to(settings: Preprocessing, images: Tensor | Sequence[Any]) -> Preprocessing:
    """With one range and one choice of channels for a task, from its examples or their source."""
    if settings.channel_count is not None:
        return settings
    listed = () if isinstance(images, Tensor) else images
    sources = [image.hints for image in listed if isinstance(image, LazyImage)]
    given: dict[str, Any] = {
        name: next(filter(None, (getattr(each, name) for each in (*sources, settings))), None)
        for name in ("value_range", "channels")
    }
    hints, counts = Hints(**given), list[int]()

    def deep() -> Iterator[Opened]:
        for image in filter(may_be_deep, listed):
            with suppress(DataError):  # reading it for the task reports that
                counts.append(count_of(found := opened(image, 1, hints)))
                yield found
                # Only decoding tells what a dataset's own reader gives, so its first speaks for all.
                if hints.value_range or (not isinstance(found, Samples) and getattr(image, "load", None)):
                    return

    ranges = ranges_of(deep(), hints)
    return replace(
        settings,
        value_range=hints.value_range or ranges,
        channels=hints.channels,
        channel_count=(counts or [0])[0],
    )


def start_resizing(images: Tensor | Sequence[Any], settings: Preprocessing) -> Callable[[], Tensor]:
    """Start resizing, and return what waits for [N, 3, S, S]: uint8, or `Normalised` if any image is."""
    if isinstance(images, Tensor) and images.is_floating_point():
        if all(is_normalised(image, settings) for image in images):
            return lambda: images.as_subclass(Normalised)
    elif isinstance(images, Tensor) and _is_resized(images, settings):
        return lambda: images
    wait = decode_soon(partial(resized_image, settings=settings), images)
    return lambda: _stacked(wait(), settings)


def _stacked(each: list[Tensor], settings: Preprocessing) -> Tensor:
    if len({image.shape for image in each}) > 1:
        raise ValueError(
            "normalised float images keep their size, while files, uint8 images and floats from 0 to 1 are "
            f"resized: make the normalised ones {settings.image_size} pixels square, or normalise none"
        )
    if floats := [image for image in each if image.is_floating_point()]:
        each = [i if i.is_floating_point() else settings.normalise(i / 255).to(floats[0]) for i in each]
    return torch.stack(each)


def _is_resized(images: Tensor, settings: Preprocessing) -> bool:
    return images.shape[-2:] == (settings.pictures * settings.image_size, settings.image_size)


def resized_image(image: Any, settings: Preprocessing) -> Tensor:
    """One image as [3, pictures · S, S], decoded in this thread."""
    if _is_planes(image):
        image = _as_tensor(image).expand(3, -1, -1)
        if image.is_floating_point():
            if settings.pictures > 1 and not _is_resized(image, settings):
                raise DataError(
                    f"it has grey or colours, and the examples have {settings.channel_count} channels"
                )
            floats = image if is_normalised(image, settings) else _from_unit_range(image, settings)
            return floats.as_subclass(Normalised) if floats.is_floating_point() else floats
        if _is_resized(image, settings):
            return image
    size = settings.image_size

    def resized(found: Opened, hints: Hints, where: str) -> Tensor:
        each = [shown(found, hints, where)] if hints.channel_count is None else pictures(found, hints)
        parts = [resize_image(picture, size, settings.resize).numpy() for picture in each]
        return torch.from_numpy(np.concatenate(parts, 1))

    return read_with(resized, image, size if settings.draft else None, settings.hints)


def _from_unit_range(image: Tensor, settings: Preprocessing) -> Tensor:
    """`ToTensor()`'s output, as the same pixels in a file would come out."""
    pixels = resize_image(read_image(image.detach().clamp(0, 1)), settings.image_size, settings.resize)
    if not image.requires_grad:
        return pixels
    # Rounding has no gradient, so the image gets that of a plain resize.
    smooth = interpolate(image[None], settings.image_size, mode="bilinear", antialias=True)[0]
    return settings.normalise((pixels / 255).to(image) + smooth - smooth.detach())


def _is_planes(image: Any) -> bool:
    return isinstance(image, Tensor | np.ndarray) and _is_channels_first(image[None])


def _as_tensor(values: Tensor | np.ndarray) -> Tensor:
    if isinstance(values, Tensor):
        return values
    # torch shares an array's memory only if it is writable and runs forwards.
    shareable = values.flags.writeable and all(stride >= 0 for stride in values.strides)
    return torch.from_numpy(values if shareable else values.copy())


T = TypeVar("T")

# Each thread may hold a whole photo.
_MAX_THREADS = 16


def decode_soon(decode: Callable[[Any], T], images: Tensor | Sequence[Any]) -> Callable[[], list[T]]:
    """Start decoding, and return what waits for the results, or raises the first image's error.

    Only files go to the threads. Streams, open images and datasets' own readers aren't safe to share.
    """
    threads = _threads(os.getpid(), torch.get_num_threads())
    futures = {index: threads.submit(decode, image) for index, image in enumerate(images) if _is_file(image)}

    def wait() -> list[T]:
        try:
            return [futures[i].result() if i in futures else decode(image) for i, image in enumerate(images)]
        finally:  # or Python would decode the rest before it exits
            for future in futures.values():
                future.cancel()

    return wait


def one_ahead(items: Iterable[T]) -> Iterator[T]:
    """The same items, each handed over only once the next has been made."""
    return (item for item, _ in pairwise(chain(items, [None])))  # type: ignore[misc]


@cache
def _threads(process: int, count: int) -> ThreadPoolExecutor:
    """A pool for each process, since a fork leaves the threads behind."""
    return ThreadPoolExecutor(min(count, _MAX_THREADS), "cnaps-decode")


def _is_file(image: Any) -> bool:
    return isinstance(image, str | os.PathLike) or (isinstance(image, LazyImage) and image.path is not None)
