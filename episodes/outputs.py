"""The files that a command or function is going to write, checked before the work starts."""

import codecs
import errno
import os
import re
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from itertools import chain, pairwise
from pathlib import Path

from filelock import FileLock, Timeout

from episodes.errors import log
from episodes.files import replacing, transaction

LOCK_FILE = ".lock"
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL)

# How the files of each kind begin, in every release so far. This is the one way to know a file for ours.
_TENSORS = rb'.{8}\{"__metadata__":\{"cnaps":"\{\\"format\\": \\"(%b)\\"'
_SIGNATURES = {
    "labels": (
        rb'path,label,confidence,runner_up,|\{"path": ',
        rb"path,label\r?\n([^\n]*,\r?\n)*+\Z",  # suggestions that nobody has filled in yet
        rb'.{,1000}(<meta name="generator" content="cnaps">|<title>Labels by class</title>)',
        rb".{,9}pytorch",  # the producer's name in an ONNX file
        _TENSORS % b"classifier",
    ),
    "evaluation": (
        rb"model,dataset,task,way,shots,support,queries,accuracy,nll,brier,ece",
        rb'\{\s+"format_version": \d+,\s+"settings"|\{"format_version": \d+, "model"|\{"format": "tasks"',
        rb"(%|<!--) From cnaps evaluate\.",
        rb".*?(<title>Few-shot evaluation: |/Creator \(cnaps evaluate\))",
    ),
    "run": (
        _TENSORS % b"model|checkpoint",
        rb'\Z|\{"step": |\{\r?\n "format_version": |.{,40}brain\.Event',
        rb"(?=.*\nsplit_seed:)(?=.*\nlite_images:)(?=.*\ndevice:)",
    ),
    "tensors": (_TENSORS % b"model|checkpoint|classifier",),
    "packed": (rb"\x89HDF.{,1024}images\0+checksums\0",),  # the names of its arrays
    "character": (rb"\x89PNG.{8}IHDR\0\0\0\x40\0\0\0\x40",),  # the demo's, of 64 by 64 pixels
}
_SEARCHED_BYTES = 1 << 24

_common_inputs: ContextVar[tuple[object, ...]] = ContextVar("common_inputs", default=())


def is_ours(path: Path, kind: str | None) -> bool:
    """Whether this file is an earlier output of that kind, even if it has been cut short since."""
    if kind is None or not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        start = file.read(_SEARCHED_BYTES).removeprefix(codecs.BOM_UTF8)
    return any(re.match(signature, start, re.DOTALL) for signature in _SIGNATURES[kind])


class Outputs:
    """Refuses outputs that would destroy something. Write them in the block of `together()`.

    Args:
        paths: The files, or their names in `folder`. `None` stands for one that wasn't asked for.
        overwrite: Whether files that exist may be replaced.
        inputs: Files and folders that the work reads. Whatever is no existing path is passed over.
        kind: As for `is_ours`. An earlier output may lie in an input folder without counting as an input.
        folder: Give it if the user chose only the folder. Then only earlier outputs are ever replaced,
            and those that the new set lacks are removed with the old set.
    """

    def __init__(
        self,
        paths: Iterable[str | os.PathLike[str] | None],
        overwrite: bool,
        *,
        inputs: Iterable[object] = (),
        kind: str | None = None,
        folder: Path | None = None,
    ) -> None:
        self.paths = [Path(folder or "", path).expanduser() for path in paths if path is not None]
        self._overwrite, self._kind, self._folder = overwrite, kind, folder
        places = sorted((Path(os.path.realpath(path)).parts, path) for path in self.paths)
        for (outer, first), (inner, second) in pairwise(places):
            if inner[: len(outer)] == outer:
                raise ValueError(f"the outputs {first} and {second} collide: give each its own place")
        self.protect(chain(inputs, _common_inputs.get()))
        existing = self._replaceable()
        for place in {path.absolute().parent for path in self.paths}:
            check_writable(place)
        for path in existing:
            with replacing(path):
                path.rename(path)  # changes nothing, but fails on Windows if the file is open

    def together(self) -> AbstractContextManager[object]:
        """The files that the block writes appear together, once it has succeeded."""

        def outdated() -> list[Path]:
            existing = self._replaceable()  # checked again, since the work may have taken hours
            return existing if self._folder else []

        return transaction(self.paths, outdated)

    def protect(self, inputs: Iterable[object]) -> None:
        """Refuse, even with `overwrite`, an output that is one of these inputs or lies in one of them."""
        existing = {_identity(path.stat()): path for path in self.paths if path.is_file()}
        if not existing:
            return
        foreign = {identity: path for identity, path in existing.items() if not is_ours(path, self._kind)}
        for source in inputs:
            clash = None
            with suppress(OSError, TypeError, ValueError):
                name = os.path.expanduser(source)  # type: ignore[call-overload]  # noqa: PTH111
                status = os.stat(name)  # noqa: PTH116
                clash = existing.get(_identity(status))
                if foreign and stat.S_ISDIR(status.st_mode):
                    clash = next((foreign[file] for file in _files_in(name) if file in foreign), None)
            if clash:
                raise ValueError(f"{clash} is also an input of this command: choose another place")

    def _replaceable(self) -> list[Path]:
        """The outputs that exist, if all of them may be replaced."""
        existing = list(filter(Path.exists, self.paths))
        for path in existing:
            if path.is_dir():
                raise IsADirectoryError(f"{path} is a folder, and the output is a file")
            if not path.is_file():
                raise FileExistsError(f"{path} is a device or a pipe, and the output is a file")
            if self._folder and not is_ours(path, self._kind):
                raise FileExistsError(
                    f"{path} already exists and is no output of this command, so not even --overwrite "
                    "replaces it: choose another folder, or move the file"
                )
            if not self._overwrite:
                raise FileExistsError(f"{path} already exists: choose another place, or add --overwrite")
        return existing


@contextmanager
def protected(inputs: Iterable[object]) -> Iterator[None]:
    """Inside, these are inputs of every `Outputs`, as a command's config files and plugins are."""
    token = _common_inputs.set((*_common_inputs.get(), *inputs))
    try:
        yield
    finally:
        _common_inputs.reset(token)


def check_writable(folder: Path) -> None:
    """Find out before the work, and not after it, that a result has no place to go."""
    nearest = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise OSError(f"can't write in {nearest}: {os.strerror(error.errno or 0)}") from None


@contextmanager
def locked(folder: Path, name: str = LOCK_FILE) -> Iterator[None]:
    """Keep other processes from working in a folder. The system frees the lock of one that is killed.

    On a drive without locks, as some network drives are, the work goes on with a notice.
    """
    check_writable(folder)
    created = [place for place in (folder, *folder.parents) if not place.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / name, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise BlockingIOError(
            f"{folder} is in use by another process: wait for it to end, or choose another folder"
        ) from None
    except (OSError, NotImplementedError) as error:  # the second is filelock's word for ENOSYS
        if getattr(error, "errno", errno.ENOSYS) not in _NO_LOCKS:
            raise
        log.warning(f"{folder} is on a drive without locks: run only one command in it at a time")
    try:
        yield
    finally:
        with suppress(OSError):
            (folder / name).unlink()
        lock.release()
        with suppress(OSError):
            for place in created:
                place.rmdir()


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _files_in(folder: str) -> Iterator[tuple[int, int]]:
    """Every file below a folder, through links too."""
    seen: set[tuple[int, int]] = set()
    waiting = [Path(folder)]
    while waiting:
        with suppress(OSError):
            place = waiting.pop()
            status = place.stat()
            if stat.S_ISREG(status.st_mode):
                yield _identity(status)
            elif _identity(status) not in seen:
                seen.add(_identity(status))
                waiting += place.iterdir()
