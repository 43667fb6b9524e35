"""Writing files so that readers see the old version or the new one, never a part or a mixture."""

import errno
import os
import shutil
import signal
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

PARTIAL = ".partial-"
STOP_SIGNALS = tuple(
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
)

_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


class _Transaction(NamedTuple):
    targets: dict[Path, Path]  # by their absolute paths
    partials: dict[Path, Path]
    cleanup: ExitStack


_open: ContextVar[tuple[_Transaction, ...]] = ContextVar("open_transactions", default=())


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name `path` if the disk refuses a write. Such an error otherwise names no file, or a temporary one."""
    try:
        yield
    except Exception as raised:
        # HDF5, for one, raises a second error while it closes the file.
        error: BaseException | None = raised
        while error is not None:
            if isinstance(error, OSError) and error.errno:
                if PARTIAL in str(error) or (error.errno in _WRITE_ERRORS and error.filename is None):
                    raise OSError(error.errno, os.strerror(error.errno), str(path)) from None
                break
            error = None if error.__suppress_context__ else error.__context__
        raise


@contextmanager
def replacing(path: Path) -> Iterator[None]:
    """Say what to do if a file can't be renamed or replaced. Windows refuses that while it is open."""
    try:
        with writing(path):
            yield
    except PermissionError as error:
        raise PermissionError(
            f"can't replace {path} ({os.strerror(error.errno or errno.EACCES)}): if it is open in Excel or "
            "another program, close it and run the command again"
        ) from None


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary sibling of `path`, and rename it over `path` if the block succeeds.

    The sibling is hidden and keeps the suffix, since some writers choose a format by it. Missing
    parent folders are created. If the block fails, the sibling is removed and `path` is untouched.
    Inside a `transaction` that has `path`, the rename waits for the end of the transaction.
    """
    target = Path(path)
    outer = next((each for each in _open.get() if target.absolute() in each.targets), None)
    with nullcontext(outer) if outer else transaction([target]) as current, writing(target):
        for folder in reversed(list(takewhile(lambda folder: not folder.exists(), target.parents))):
            current.cleanup.callback(_attempt, folder.rmdir)
        partial = _hidden(target, PARTIAL)
        current.cleanup.callback(_attempt, partial.unlink)
        target.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        _sync(partial, os.O_RDWR)
        _attempt(shutil.copymode, target, partial)  # a private file stays private
        current.partials[current.targets[target.absolute()]] = partial


@contextmanager
def transaction(paths: list[Path], outdated: Callable[[], list[Path]] = list) -> Iterator[_Transaction]:
    """What `atomic_path` writes to these paths in the block appears together, once the block has succeeded.

    `outdated` is called just before the renames, and gives files to remove with those that are replaced.
    """
    current, process = _Transaction({path.absolute(): path for path in paths}, {}, ExitStack()), os.getpid()

    def clean_up_and_die(number: int, _: Any) -> None:
        for each in reversed(_open.get()) if os.getpid() == process else ():  # not in a forked worker
            each.cleanup.close()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    current.cleanup.callback(_open.reset, _open.set((*_open.get(), current)))
    fatal = [number for number in STOP_SIGNALS if signal.getsignal(number) is signal.SIG_DFL]
    with handling(fatal, clean_up_and_die), current.cleanup:
        yield current
        if current.partials:
            _commit(current.partials, outdated())


def _commit(partials: dict[Path, Path], outdated: list[Path]) -> None:
    # The old files are moved away first, so that not even a kill leaves old ones beside new ones.
    # One file alone needs only one rename.
    changing = dict.fromkeys([*partials, *outdated])
    old = {
        path: _hidden(path, ".replaced-") for path in changing if os.path.lexists(path) and len(changing) > 1
    }
    with _signals_delayed(), ExitStack() as undo:
        for path, hidden in old.items():
            with replacing(path):
                path.rename(hidden)
            undo.callback(hidden.rename, path)
        for path, partial in partials.items():
            with replacing(path):
                partial.replace(path)
            undo.callback(path.unlink)
        undo.pop_all()
        # A rename lasts through a power cut only once its folder is on disk. Windows can't sync a folder.
        for folder in {path.parent for path in changing}:
            _attempt(_sync, folder, os.O_RDONLY)
        for hidden in old.values():
            hidden.unlink()


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Handle these signals for a while. Python allows that in the main thread only."""
    with ExitStack() as restore:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) not in (None, signal.SIG_IGN):  # as under nohup
                restore.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextmanager
def _signals_delayed() -> Iterator[None]:
    caught: list[int] = []
    try:
        with handling(STOP_SIGNALS, lambda number, _: caught.append(number)):
            yield
    finally:
        for number in caught:
            signal.raise_signal(number)


def _attempt(action: Callable[..., object], *arguments: object) -> None:
    with suppress(OSError):
        action(*arguments)


def _hidden(path: Path, prefix: str) -> Path:
    return path.with_name(f"{prefix}{uuid.uuid4().hex[:12]}{path.suffix[:16]}")


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
