"""The feature cache for files on disk, which spares decoding those that it has seen."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from cnaps.embedder import Embedder
from cnaps.features.cache import digest
from cnaps.features.disk_cache import DiskCache
from cnaps.labelling.files import content_of
from cnaps.storage.cache_folder import cache_folder
from episodes.batches import decode_soon, one_ahead, resized_image
from episodes.errors import DataError
from episodes.images import LazyImage
from episodes.preprocessing import Preprocessing


@dataclass(frozen=True, slots=True)
class File(LazyImage):
    """An image with the digest of its content, and its resized pixels if they were decoded ahead."""

    content: str | None = None
    pixels: dict[Preprocessing, Tensor] = field(default_factory=dict, compare=False, repr=False)


def in_batches(images: Iterable[LazyImage], size: int) -> Iterator[list[File]]:
    files = (File(each.name, each.hints, each.load, each.problem, content_of(each)) for each in images)
    return iter(lambda: list(islice(files, size)), [])


class FileCache(DiskCache):
    """It also remembers the key that a file's content led to."""

    def __init__(self, gigabytes: float) -> None:
        super().__init__(cache_folder(), int(gigabytes * 1e9))
        self._kept: dict[str, Tensor] = {}

    def decoded(self, batches: Iterable[list[File]], embedders: Sequence[Embedder]) -> Iterator[list[File]]:
        """Each batch, with the pixels or the `problem` of each file that these embedders haven't read before.

        The next batch is decoded while the caller works on this one.
        """
        settings, names = {each.preprocessing for each in embedders}, digest(*map(_name, embedders))

        def decode(seen: set[str | None], file: File) -> File:
            try:
                return (
                    file
                    if file.content in seen
                    else replace(file, pixels={s: resized_image(file, s) for s in settings})
                )
            except DataError as problem:
                return replace(file, problem=str(problem).removeprefix(f"{file.name}: "))

        def start(batch: list[File]) -> Callable[[], list[File]]:
            seen = {file.content for file in batch if self.get_bytes(f"read {names} {file.content}")}
            return decode_soon(partial(decode, seen), batch)

        for wait in one_ahead(map(start, batches)):
            yield (batch := wait())
            for content in filter(None, (file.content for file in batch if file.pixels)):
                self.put_bytes(f"read {names} {content}", b"yes")
            self.flush()

    @torch.no_grad()
    def embed(self, embedder: Embedder, files: Sequence[File], keep: bool = False) -> Tensor:
        """Features [n, d] of readable files. `keep` holds them in memory if the disk is off."""
        name, fingerprint, settings = _name(embedder), embedder.fingerprint(), embedder.preprocessing
        aliases, rows, missing = [f"key {name} {file.content}" for file in files], {}, {}
        for i, (file, alias) in enumerate(zip(files, aliases, strict=True)):
            key = self.get_bytes(alias)
            if (row := self.get(key.decode()) if key else self._kept.get(alias)) is not None:
                rows[i] = row
                continue
            missing[i] = file.pixels[settings] if settings in file.pixels else resized_image(file, settings)
            # If the file changed while it was read, these pixels don't belong to its old content.
            if self.max_bytes and file.content and file.content == content_of(file):
                self.put_bytes(alias, digest(fingerprint, missing[i]).encode())
        if missing:
            rows.update(zip(missing, embedder.embed(torch.stack([*missing.values()])).cpu(), strict=True))
        if keep and not self.max_bytes:
            self._kept |= {aliases[i]: row for i, row in rows.items() if files[i].content}
        return torch.stack([rows[i] for i in range(len(files))]).to(next(embedder.frozen.parameters()))


def _name(embedder: Embedder) -> str:
    return f"{embedder.fingerprint()} {embedder.preprocessing.hints}"
