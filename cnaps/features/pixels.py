"""Images as the network reads them: resized, normalised, and on its device."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from os import PathLike
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cnaps.compute.chunks import Chunks, check_full_precision, outside_transforms, sent
from episodes.batches import Images, as_batch, one_ahead, resized_image, start_resizing
from episodes.images import LazyImage, read_image
from episodes.preprocessing import Preprocessing
from episodes.spill import Spill

_KEPT_BYTES = 64 << 20


class Pixels:
    """Images that are read and preprocessed a slice at a time: `pixels[a:b]` is [n, 3, H, W] on the device.

    Args:
        like: A tensor with the device and dtype that the network wants.
        reused: The images are needed later, so keep a resized copy that the caller can't change or move.
    """

    def __init__(
        self, images: Images, preprocessing: Preprocessing, like: Tensor, reused: bool = False
    ) -> None:
        check_full_precision(like.dtype)
        self.images = as_batch(images)
        self.preprocessing = preprocessing
        self._like, self._hints = like, preprocessing.hints
        moments = torch.tensor([preprocessing.mean, preprocessing.std], dtype=like.dtype)
        self._mean, self._std = sent(moments, like.device)[:, :, None, None]
        if reused and len(self):
            self.images = self._own_copy()

    def _own_copy(self) -> Tensor | list[Any]:
        """In memory if that takes little, or no more than the caller's tensor does. Otherwise on disk."""
        given = self.images.nbytes if isinstance(self.images, Tensor) else 0
        if len(self) * 3 * self.preprocessing.pictures * self.preprocessing.image_size**2 <= max(
            _KEPT_BYTES, given
        ):
            whole = self._resized(self.images)
            return whole.clone() if given else whole
        spill, parts = Spill(), self.raw_parts(Chunks().slices(len(self)))
        # Floats may need their gradients, which a file can't keep.
        return [
            each.clone() if each.is_floating_point() else spill.keep(each) for part in parts for each in part
        ]

    def __len__(self) -> int:
        return len(self.images)

    def paths(self) -> list[str | None]:
        """Each image's file, where it came from one."""
        files = () if isinstance(self.images, Tensor) else self.images
        return [str(each) if isinstance(each, str | PathLike | LazyImage) else None for each in files]

    def select(self, positions: Tensor) -> Self:
        """The images at these positions, without reading any."""
        chosen = copy.copy(self)
        images = self.images
        chosen.images = (
            images[positions] if isinstance(images, Tensor) else [images[i] for i in positions.tolist()]
        )
        return chosen

    def joined(self, other: "Pixels") -> Self:
        both = copy.copy(self)
        both.images = [*self.images, *other.images]
        return both

    def picture(self, position: int) -> tuple[Image.Image, bool]:
        """One image, upright and at its own size, and whether the network reads only its central square."""
        image, is_cropped = self.images[position], self.preprocessing.resize.startswith("crop-")
        is_array = isinstance(image, Tensor | np.ndarray)
        if is_array and (raw := resized_image(image, self.preprocessing)).is_floating_point():
            levels = self.preprocessing.restore(raw.detach().as_subclass(Tensor).to(self._like))
            return read_image((255 * levels.clamp(0, 1)).round().byte().cpu()), False
        if (
            isinstance(image, Tensor) and image.shape == raw.shape
        ):  # a kept copy, whose channels were read already
            return read_image(image[:, : image.shape[2]]), False
        return read_image(image, hints=self._hints), is_cropped

    def raw(self, index: slice | Tensor) -> Tensor:
        """[n, 3, H, W] that can be given as images again: resized uint8, or `Normalised` if any was."""
        return self._resized(self.select(index).images if isinstance(index, Tensor) else self.images[index])

    def _resized(self, images: Tensor | Sequence[Any]) -> Tensor:
        return self._resizing(images)()

    def _resizing(self, images: Tensor | Sequence[Any]) -> Callable[[], Tensor]:
        wait = start_resizing(images, self.preprocessing)
        each = [images] if isinstance(images, Tensor) else images
        needs_gradient = any(isinstance(image, Tensor) and image.requires_grad for image in each)
        return wait if needs_gradient else outside_transforms()(wait)

    def raw_parts(self, parts: Iterable[slice]) -> Iterator[Tensor]:
        """`raw` of each part. The next is decoded while the caller works on this one."""
        return (wait() for wait in one_ahead(self._resizing(self.images[part]) for part in parts))

    def __getitem__(self, index: slice | Tensor) -> Tensor:
        images = self.raw(index)
        if images.is_floating_point():
            return images.as_subclass(Tensor).to(self._like)
        return sent(images, self._like.device).to(self._like.dtype).div_(255).sub_(self._mean).div_(self._std)
