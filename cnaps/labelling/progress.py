"""Showing how far a long step is."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from torch import Tensor, nn
from tqdm import tqdm

from cnaps.embedder import Embedder

Each = TypeVar("Each")

_LOG_SECONDS = (5, 10)  # before the first line, and between lines


def with_progress(images: Iterable[Each], step: str, total: int) -> Iterator[Each]:
    with _bar(step, total) as bar:
        for image in images:
            yield image
            bar.update()


@contextmanager
def counting_passes(step: str) -> Iterator[None]:
    """Count the images that go through a backbone, for a step that doesn't know how many will."""

    def count(module: nn.Module, _: object, features: Tensor) -> None:
        if isinstance(module, Embedder):
            bar.update(len(features))

    with _bar(step, None) as bar, nn.modules.module.register_module_forward_hook(count):
        yield


def _bar(step: str, total: int | None) -> tqdm:
    """In a log file it appears only once the step proves long, and changes rarely."""
    delay, interval = (0, 0.1) if sys.stderr.isatty() else _LOG_SECONDS
    return tqdm(None, step, total, False, unit=" images", delay=delay, mininterval=interval, miniters=1)
