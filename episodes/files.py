"""Writing a file so that readers see the old version or the new one, never a part."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

__all__ = ["atomic_path"]


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary sibling of `path`, and rename it over `path` if the block succeeds.

    The sibling is hidden and keeps the suffix, since some writers choose a format by it. Missing
    parent folders are created. If the block fails, the sibling is removed and `path` is untouched.
    """
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".partial-{uuid.uuid4().hex[:12]}{target.suffix}")
    try:
        yield partial
        _sync(partial, os.O_RDWR)
        partial.replace(target)
        if os.name == "posix":  # the rename lasts through a power cut only once its folder is on disk
            _sync(target.parent, os.O_RDONLY)
    finally:
        partial.unlink(missing_ok=True)


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
