"""Decoding images in threads, so that the network needn't wait for them."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import chain, pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor

from episodes.images import LazyImage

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
