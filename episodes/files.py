"""Writing a file so that readers see the old version or the new one, never a part."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

__all__ = ["atomic_path"]

_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name `path` if the disk refuses a write. Such an error otherwise names no file, or a temporary one."""
    try:
        yield
    except OSError as error:
        about_partial = ".partial-" in str(error)
        if error.errno and (about_partial or error.errno in _WRITE_ERRORS and error.filename is None):
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from None
        raise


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
        with writing(target):
            yield partial
            _sync(partial, os.O_RDWR)
            partial.replace(target)
        if os.name == "posix":  # the rename lasts through a power cut only once its folder is on disk
            _sync(target.parent, os.O_RDONLY)
    finally:
        with suppress(OSError):  # on a read-only disk, this would hide the real error
            partial.unlink()


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
