"""A run folder: the model, the checkpoint and the logs. Only rank 0 touches it."""

import io
import json
import logging
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

from cnaps.compute import ranks
from cnaps.config.settings import CHECKPOINT_FILE, CONFIG_FILE, REPLACEMENT_FOLDER
from cnaps.model import CNAPs
from cnaps.storage import container
from cnaps.storage.models import MODEL_FILE
from cnaps.training.checkpoint import Checkpoint
from episodes.files import PARTIAL, atomic_path, writing
from episodes.outputs import Outputs, is_ours, locked

logger = logging.getLogger("cnaps")

SPLITS_FILE, LOG_FILE, EVENTS_FILE = "splits.json", "log.jsonl", "events.out.tfevents.cnaps"
# In the order of writing: the checkpoint marks the folder as a run's.
FILES = (CHECKPOINT_FILE, LOG_FILE, CONFIG_FILE, SPLITS_FILE, EVENTS_FILE, MODEL_FILE)


def _holds_run(folder: Path) -> bool:
    """Anyone may have a config.yaml, so a run's other files count as ours only beside its tensors."""
    return any(is_ours(folder / name, "tensors") for name in (CHECKPOINT_FILE, MODEL_FILE))


@contextmanager
def claimed(out: Path, resume: bool, overwrite: bool, inputs: Iterable[object] = ()) -> Iterator["RunFolder"]:
    """Lock a folder for a run, and refuse at once what would destroy something. Every rank calls it."""
    if resume and overwrite:
        raise ValueError("a run can be resumed or overwritten, not both")
    with ExitStack() as held:

        def claim() -> RunFolder:
            if out.exists() and not out.is_dir():
                raise FileExistsError(f"{out} is a file, and a run needs a folder")
            held.enter_context(locked(out))
            return RunFolder(out, resume, overwrite, inputs)

        yield ranks.from_first(claim)


class RunFolder:
    """A run that replaces another one grows in a hidden subfolder, and takes its place once it is finished.

    Attributes:
        place: Where this run's files are now.
        resumes: Whether it goes on from a checkpoint there.
    """

    def __init__(self, out: Path, resume: bool, overwrite: bool, inputs: Iterable[object] = ()) -> None:
        self.out, replacement = out, out / REPLACEMENT_FOLDER
        waiting = (replacement / CHECKPOINT_FILE).exists()
        taken = waiting or _holds_run(out)
        self.resumes = resume and (waiting or (out / CHECKPOINT_FILE).exists())
        if taken and not (resume or overwrite):
            raise FileExistsError(
                f"{out} already holds a run: choose another folder, or add --resume or --overwrite"
            )
        if taken and resume and not self.resumes:
            raise FileNotFoundError(f"{out} has a model but no {CHECKPOINT_FILE} to resume from")
        self.place = replacement if waiting or (taken and overwrite) else out
        # A damaged checkpoint is better explained by reading it, and a resumed run has no use for the rest.
        in_place = self.resumes and self.place == out
        self._outputs((MODEL_FILE,) if in_place else FILES, () if self.resumes else inputs)
        if waiting and overwrite:
            Outputs([replacement / MODEL_FILE], True, inputs=inputs, kind="run")

    def begin(self, saved: Checkpoint, notes: Mapping[str, str], repaired: bool, tensorboard: bool) -> None:
        """Write a new run's first files, or take away what came after the checkpoint of a resumed one."""
        texts, log = {name: notes[name].encode() for name in FILES if name in notes}, self.place / LOG_FILE
        lines = log.read_bytes()[: saved.log_bytes] if self.resumes and log.exists() else b""
        logs = {LOG_FILE: lines}
        if tensorboard:
            logs[EVENTS_FILE] = _as_events(map(json.loads, lines.splitlines()), first=True)
        if self.resumes:
            for leftover in self.place.glob(f"{PARTIAL}*"):
                if leftover.suffix in {Path(name).suffix for name in FILES}:
                    leftover.unlink()
            self._write(logs | texts if repaired else logs)  # the config may now have skip_corrupt
            return
        if self.place != self.out:
            self.discard_replacement()
            logger.warning(
                "the old run stays in %s until the new one, in %s, is finished", self.out, self.place
            )
        with Outputs(FILES, False, folder=self.place).together():
            saved.write(self.place / CHECKPOINT_FILE)
            self._write(logs | texts)

    def log(self, entry: Mapping[str, Any], tensorboard: bool) -> None:
        """Appends at once and keeps no file open, so that a full disk is reported where it happens."""
        line = json.dumps(entry, default=float) + "\n"  # `default` serves tensors and NumPy scalars
        events = {EVENTS_FILE: _as_events([json.loads(line)])} if tensorboard else {}
        for name, content in ({LOG_FILE: line.encode()} | events).items():
            with writing(self.place / name), (self.place / name).open("ab") as file:
                file.write(content)

    def allow_repair(self) -> bool:
        """Note in the checkpoint, if there is one, that the run stopped at data that it couldn't read."""
        if exists := (self.place / CHECKPOINT_FILE).exists():
            replace(self.read(), unreadable=True).write(self.place / CHECKPOINT_FILE)
        return exists

    def read(self) -> Checkpoint:
        return Checkpoint.read(self.place / CHECKPOINT_FILE)

    def restore_preprocessing(self, model: CNAPs) -> None:
        """A resumed run reads images as it did, even if a default has changed since."""

        def read() -> dict[str, Any]:
            if (self.place / MODEL_FILE).exists():
                return container.read(self.place / MODEL_FILE, "model")[0]["preprocessing"]
            return {"image_size": self.read().identity["settings"]["image_size"]}

        if self.resumes:
            model.preprocessing = replace(model.preprocessing, **ranks.from_first(read))

    def finish(self) -> None:
        """Put a replacement in the old run's place. It is copied, so a kill on the way leaves it whole."""
        if self.place == self.out:
            return
        with self._outputs(FILES).together():
            for name in FILES:
                if (self.place / name).exists():
                    with atomic_path(self.out / name) as partial:
                        shutil.copyfile(self.place / name, partial)
        self.discard_replacement()

    def discard_replacement(self) -> None:
        if self.place != self.out and self.place.exists():
            (self.place / CHECKPOINT_FILE).unlink(missing_ok=True)  # from here on, nothing resumes it
            shutil.rmtree(self.place)

    def _write(self, contents: Mapping[str, bytes]) -> None:
        for name, content in contents.items():
            with atomic_path(self.place / name) as partial:
                partial.write_bytes(content)

    def _outputs(self, names: Iterable[str], inputs: Iterable[object] = ()) -> Outputs:
        kind = "run" if _holds_run(self.out) else None
        return Outputs(names, True, inputs=inputs, kind=kind, folder=self.out)


def _as_events(entries: Iterable[Mapping[str, Any]], first: bool = False) -> bytes:
    """Records of an event file. torch's SummaryWriter would write, and fail, in a thread of its own."""
    try:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter
    except ModuleNotFoundError:
        raise ModuleNotFoundError(
            'TensorBoard logs need: pip install ".[tensorboard]" in the checkout'
        ) from None
    records = io.BytesIO()
    writer = RecordWriter(records)
    if first:
        writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
    for entry in entries:
        event = Event(wall_time=time.time(), step=entry["step"])
        for name, value in entry.items():
            if name != "step" and isinstance(value, Real):
                event.summary.value.add(tag=name, simple_value=value)
        writer.write(event.SerializeToString())
    return records.getvalue()
