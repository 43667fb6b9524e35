"""An evaluation's folder, from the checks before the work to the finished set of files."""

import json
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import numpy as np

from cnaps.compute import ranks
from cnaps.evaluation.outputs import FILES, OPTIONAL_FILES
from cnaps.evaluation.results import TaskResult
from cnaps.features.cache import digest
from cnaps.storage.journal import Journal, journal_header
from episodes.identity import differences
from episodes.outputs import Outputs, is_ours, locked

JOURNAL_FILE = "progress.jsonl"

_SAME_PROBABILITY = 1e-3

Answered = tuple[tuple[int, int], str, list[TaskResult]]
"""A task's key, its digest, and each method's result."""


class ReportFolder:
    """A context manager that holds the folder's lock. Every process calls it, and the first does the work.

    Args:
        optional: Which of the further files to write.
        inputs: What the evaluation reads, and so must not replace.

    Attributes:
        reused: The journal's answers to the tasks that `has_answered` was asked about.
        tasks_digest: Stands for those tasks.
    """

    def __init__(
        self, out: Path, overwrite: bool, resume: bool, optional: Iterable[str], inputs: Iterable[object] = ()
    ) -> None:
        self.out, self._overwrite, self._resume, self._inputs = out, overwrite, resume, list(inputs)
        self.files = [*FILES, *optional]
        self.reused: list[Answered] = []
        self.tasks_digest = ""

    def __enter__(self) -> Self:
        with ExitStack() as self._lock:
            self._finished: dict[str, Any] | None = ranks.from_first(self._open)
            self._lock = self._lock.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def start(self, identity: dict[str, Any], built_in: Iterable[str]) -> None:
        """Open the journal. `identity` is all that decides the answers, apart from the tasks.

        The `built_in` methods' digests change with the release, so an old journal's aren't compared.
        """
        header = ranks.from_first(lambda: journal_header(self.out / JOURNAL_FILE) if self._resume else {})
        before = header.get("identity", identity)
        self._is_old, self._titles = "datasets" not in before, identity["the list of methods"]
        ignored = {*built_in, "datasets"} if self._is_old else set()
        now = {name: value for name, value in json.loads(json.dumps(identity)).items() if name not in ignored}
        if header and (changes := differences({"steps": 0, "pile": False} | before, now)):
            raise ValueError(
                f"can't resume the evaluation, since this has changed: {'; '.join(changes)}. Give the "
                "earlier settings and data again, or start afresh with --overwrite"
            )
        self._journal = Journal(self.out / JOURNAL_FILE, "evaluation", before)

        def replayed() -> list[dict[str, Any]]:
            self._journal.resume()
            return self._journal.replay()

        entries = ranks.from_first(replayed) if self._resume else []
        self._earlier = {tuple(entry["key"]): entry for entry in entries}

    def has_answered(self, key: tuple[int, int], sign: str, answer: Callable[[], list[TaskResult]]) -> bool:
        """Whether this task is done already. Call it for each in order, with the task's digest as `sign`.

        An old journal says less about its methods, so their `answer` to each first task must be the same.
        """
        self.tasks_digest = digest(self.tasks_digest, sign)
        if not (entry := self._earlier.pop(key, None)):
            return bool(self._finished)
        results = list(map(TaskResult.from_json, entry["results"]))
        if not sign.startswith(entry["digest"]):  # older releases wrote only its first part
            raise ValueError(
                f"can't resume: task {results[0].index} of {results[0].dataset!r} isn't the one that was "
                "answered before. The data and the tasks' shape must be the same"
            )
        if self._is_old and key[1] == 0:
            for title, before, now in zip(self._titles, results, answer(), strict=True):
                if np.abs(np.exp(before.log_probs) - np.exp(now.log_probs)).max() > _SAME_PROBABILITY:
                    raise ValueError(
                        f"can't resume: an older release began this evaluation, and {title!r} answers "
                        "differently now. Give the data and settings that it had, finish with that release, "
                        "or start afresh with --overwrite"
                    )
        self.reused.append((key, sign, results))
        return True

    def record(self, tasks: Iterable[Answered]) -> None:
        entries = ({"key": k, "digest": d, "results": [r.to_json() for r in own]} for k, d, own in tasks)
        ranks.from_first(lambda: self._journal.add(entries))

    def finish(self, whole: str, write: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Put the files that `write` makes in place as one set, and give its summary.

        Until then the answers stay on record. `whole` is a digest of the methods, settings and the tasks.
        """
        if self._finished:
            if self._finished.get("digest") != whole or not set(self.files) <= set(self._finished["files"]):
                raise FileExistsError(
                    f"{self.out} holds a finished evaluation with other methods, data, tasks or files, so "
                    "there is nothing to resume: choose another folder, or overwrite it"
                )
            return self._finished

        def write_all() -> dict[str, Any]:
            with self._outputs.together():
                summary = write()
            self._journal.remove()
            return summary

        return ranks.from_first(write_all)

    def _open(self) -> dict[str, Any] | None:
        if self.out.exists() and not self.out.is_dir():
            raise NotADirectoryError(f"{self.out} is a file, and the output is a folder")
        self._lock.enter_context(locked(self.out))
        journal = self.out / JOURNAL_FILE
        unfinished = journal.exists()
        if unfinished and journal_header(journal).get("format") != "evaluation":
            raise FileExistsError(
                f"{journal} already exists and is no evaluation's: choose another folder, or move it"
            )
        if unfinished and not (self._resume or self._overwrite):
            raise FileExistsError(
                f"{self.out} holds an evaluation that was stopped: add --resume to go on, or --overwrite"
            )
        earlier: dict[str, Any] = {}
        with suppress(OSError, ValueError):
            if is_ours(self.out / "summary.json", "evaluation"):
                earlier = json.loads((self.out / "summary.json").read_bytes())
        finished = earlier if earlier and self._resume and not unfinished else None
        # What only the earlier evaluation asked for goes with it.
        optional = (name for name in OPTIONAL_FILES if name in earlier.get("files", ()))
        stale = [name for name in optional if is_ours(self.out / name, "evaluation")]
        self._outputs = Outputs(
            dict.fromkeys([*self.files, *stale]),
            self._overwrite or (self._resume and (unfinished or bool(finished))),
            inputs=self._inputs,
            kind="evaluation",
            folder=self.out,
        )
        return finished
