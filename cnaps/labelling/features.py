"""From images on disk to features, without decoding an image whose features the cache has."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from cnaps.embedder import Embedder
from cnaps.features.cache import FeatureCache, digest
from cnaps.features.pixels import Pixels
from cnaps.labelling.files import content_of
from episodes.batches import decode_soon, resized_image
from episodes.errors import DataError
from episodes.hints import Hints
from episodes.images import LazyImage


@dataclass(eq=False)
class Item:
    """An image on its way through a command, with the digest of its content and why it can't be read."""

    image: LazyImage
    content: str | None
    error: str | None = None


Rows = dict[Item, Tensor]


def in_batches(images: Iterable[LazyImage], size: int) -> Iterator[list[Item]]:
    items = (Item(image, content_of(image)) for image in images)
    return iter(lambda: list(islice(items, size)), [])


class FeatureReader:
    """`Embedder.embed` for files. The cache also remembers the key that a file's content led to.

    Attributes:
        known: Features that are at hand already, by the image's content.
    """

    def __init__(self, embedder: Embedder, cache: FeatureCache) -> None:
        preprocessing = embedder.preprocessing
        self._embedder, self._preprocessing, self._cache = embedder.changed(cache=cache), preprocessing, cache
        self._fingerprint = embedder.fingerprint()
        self._hints = Hints(value_range=preprocessing.value_range)
        self._like = next(embedder.frozen.parameters())
        self.known: dict[str | None, Tensor] = {}

    def read(self, items: Sequence[Item]) -> Tensor:
        """Features [n, d] of the readable items. The others get their `error`."""
        return self.stacked(items, self.start(items, {})())

    def stacked(self, items: Sequence[Item], rows: Rows) -> Tensor:
        found = [rows[item] for item in items if not item.error]
        return torch.stack(found).to(self._like) if found else self._like.new_empty(0, 0)

    def start(self, items: Sequence[Item], decoded: dict[Item, Tensor]) -> Callable[[], Rows]:
        """Begin to decode what the cache lacks, and return what gives the readable items' features.

        `decoded` has pixels that are at hand, and gains the new ones.
        """
        rows = {item: row for item in items if (row := self._cached(item)) is not None}
        missing = [item for item in items if item not in rows]
        unread = [item for item in missing if item not in decoded]
        results = decode_soon(self.decode, [item.image for item in unread])

        @torch.no_grad()
        def finish() -> Rows:
            for item, result in zip(unread, results(), strict=True):
                if isinstance(result, str):
                    item.error = result
                else:
                    decoded[item] = result
            if readable := [item for item in missing if item in decoded]:
                for item in readable:
                    self._remember(item, decoded[item])
                pixels = Pixels(
                    torch.stack([decoded[item] for item in readable]), self._preprocessing, self._like
                )
                features = self._embedder.embed(pixels)
                rows.update(zip(readable, features.cpu(), strict=True))
            self._cache.flush()
            return rows

        return finish

    def decode(self, image: LazyImage) -> Tensor | str:
        """uint8 [3, S, S], or why the image can't be read."""
        try:
            return resized_image(image, self._preprocessing, self._hints)
        except DataError as problem:
            return str(problem).removeprefix(f"{image.name}: ")

    def _alias(self, item: Item) -> str:
        return f"key {self._fingerprint} {self._hints.value_range} {item.content}"

    def _cached(self, item: Item) -> Tensor | None:
        if item.content and item.content in self.known:
            return self.known[item.content].cpu()
        key = self._cache.get_bytes(self._alias(item))
        return self._cache.get(key.decode()) if key else None

    def _remember(self, item: Item, pixels: Tensor) -> None:
        # If the file changed while it was read, these pixels don't belong to its old content.
        if self._cache.max_bytes and item.content and item.content == content_of(item.image):
            self._cache.put_bytes(self._alias(item), digest(self._fingerprint, pixels).encode())
