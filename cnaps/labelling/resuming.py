"""The rows that a run has so far, on disk, so that `--resume` can go on from them."""

import math
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from cnaps.features.cache import digest
from cnaps.labelling.file_cache import File, in_batches
from cnaps.labelling.progress import with_progress
from cnaps.labelling.queries import Queries
from cnaps.labelling.rows import Labeller, Row
from cnaps.storage.cache_folder import cache_folder
from cnaps.storage.journal import Journal
from episodes.errors import log
from episodes.outputs import locked

_KEPT_SECONDS = 30 * 24 * 3600


@contextmanager
def open_journal(output: Path | None, identity: dict[str, Any]) -> Iterator[Journal]:
    """The journal of the run that writes this output. It is removed if the block succeeds.

    It lies in the cache's folder, so that a stopped run leaves nothing among the user's files.
    """
    with ExitStack() as stack:
        path = output and _claim(output, stack)
        path = path or Path(stack.enter_context(tempfile.TemporaryDirectory()), "rows.jsonl")
        journal = Journal(path, "labelling", identity)
        try:
            yield journal
            journal.remove()
        finally:
            if path.exists() and not path.stat().st_size:
                journal.remove()


def label_all(queries: Queries, labeller: Labeller, journal: Journal, has_pile: bool) -> int:
    """Put every query's row in the journal, and return how many an earlier run had done.

    Only whole batches are taken over, so that the rest has the batches, and the rounding, of an unbroken run.
    """
    replayed = 0
    # The journal's identity covers neither the pile nor, in version 1, anything. Then the first batch tells.
    is_trusted, is_outdated = journal.is_verified and not has_pile, False

    def is_current(batch: list[File], entries: list) -> bool:
        nonlocal is_outdated
        rows = [Row(*entry) for entry in entries]
        if [(row.path, row.content) for row in rows] != [(file.name, file.content) for file in batch]:
            return False
        is_outdated = not (is_trusted or replayed or all(map(_agree, rows, *labeller.each_batch([batch]))))
        return not is_outdated

    def remaining() -> Iterator[list[File]]:
        nonlocal replayed
        for batch in in_batches(with_progress(queries, "labelling", len(queries)), labeller.batch_size):
            if journal.replay(len(batch), partial(is_current, batch)):
                replayed += len(batch)
            else:
                yield batch

    for rows in labeller.each_batch(remaining()):
        journal.add(rows)
    if is_outdated:
        log.warning("The queries or the release have changed the earlier answers, so all were labelled again")
    return replayed


def _agree(first: Row, second: Row) -> bool:
    return all(
        math.isclose(a, b, abs_tol=1e-4) if isinstance(a, float) and isinstance(b, float) else a == b
        for a, b in zip(first.cells().values(), second.cells().values(), strict=True)
    )


def _claim(output: Path, stack: ExitStack) -> Path | None:
    folder, name = cache_folder() / "unfinished", digest(os.path.realpath(output))[:32]
    path = folder / f"{name}.jsonl"
    try:
        stack.enter_context(locked(folder, f"{name}.lock"))
        path.touch(0o600)
    except BlockingIOError:
        raise BlockingIOError(f"another command is writing {output}: wait for it to end") from None
    except OSError as error:
        log.warning("This run can't be resumed if it stops: %s. Set CNAPS_CACHE to another folder", error)
        return None
    for abandoned in folder.glob("[0-9a-f]" * 32 + ".jsonl"):
        with suppress(OSError):
            if abandoned.stat().st_mtime < time.time() - _KEPT_SECONDS:
                abandoned.unlink()
    return path
