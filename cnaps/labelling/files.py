"""An image's file: which one it is, what it holds, and who may read what is made from it."""

import hashlib
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cnaps.features.cache import digest
from episodes.errors import DataError
from episodes.files import atomic_path
from episodes.images import LazyImage, read_image


def identity(image: LazyImage) -> str:
    """The same text for every path that leads to one image."""
    return image.name if image.path is None else os.path.realpath(image.path)


def content_of(image: LazyImage) -> str | None:
    """A digest of all that decides an image's pixels, or None if it can't be read."""
    with suppress(OSError, DataError):
        if image.path is None:
            pixels = read_image(image)
            return digest(str(pixels.size), hashlib.sha256(pixels.tobytes()).hexdigest())
        if not image.problem and image.path.is_file():  # opening a pipe would wait for ever
            with image.path.open("rb") as file:
                return digest(
                    f"{image.hints.value_range}{image.hints.channels or ''}",
                    hashlib.file_digest(file, "sha256").hexdigest(),
                )
    return None


def absolute_name(image: LazyImage) -> str:
    """A name that holds wherever a table of such names is put."""
    return str(Path(image.name).absolute())


@contextmanager
def private_path(target: Path, images: Iterable[LazyImage]) -> Iterator[Path]:
    """`atomic_path`, without the permissions that any of these images, or a folder above one, withholds."""
    # An image inside a file is named "file, image 7".
    originals = {(image.path or Path(image.name.rpartition(", ")[0])).resolve() for image in images}
    folders = {folder for original in originals for folder in original.parents} - {*target.resolve().parents}
    with atomic_path(target) as partial:
        partial.touch()
        for file in (partial, target):  # an earlier file hands its permissions on
            with suppress(OSError):  # there may be no earlier file, and some drives have no permissions
                _restrict(file, originals | folders)
        yield partial


def _restrict(file: Path, places: set[Path]) -> None:
    own = file.stat()
    mode = stat.S_IMODE(own.st_mode)
    for status in (place.stat() for place in places if place.exists()):
        # Whoever may search a folder may read all that its files allow.
        allowed = (status.st_mode & 0o111) * 0o7 if stat.S_ISDIR(status.st_mode) else status.st_mode
        if status.st_gid != own.st_gid:  # the file's group then gets only what everyone gets
            allowed &= 0o707 | (allowed & 0o7) << 3
        mode &= allowed | stat.S_IRWXU
    file.chmod(mode)
