"""A run folder: the model, the checkpoint and the logs. Only rank 0 touches it."""

import logging
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from cnaps.compute import ranks
from cnaps.config.settings import CHECKPOINT_FILE, CONFIG_FILE, REPLACEMENT_FOLDER
from cnaps.model import CNAPs
from cnaps.storage import container
from cnaps.storage.models import MODEL_FILE
from cnaps.training.checkpoint import Checkpoint
from cnaps.training.log import EVENTS_FILE, LOG_FILE
from episodes.files import PARTIAL, atomic_path
from episodes.outputs import Outputs, is_ours, locked

logger = logging.getLogger("cnaps")

SPLITS_FILE = "splits.json"
# In the order of writing: the checkpoint vouches for the files that follow it.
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

    def begin(self, checkpoint: Checkpoint, notes: Mapping[str, str]) -> None:
        """Write a new run's first files, together. `notes` are text files."""
        if self.place != self.out:
            self.discard_replacement()
            logger.warning(
                "the old run stays in %s until the new one, in %s, is finished", self.out, self.place
            )
        with Outputs(FILES, False, folder=self.place).together():
            checkpoint.write(self.place / CHECKPOINT_FILE)
            self.write_notes({LOG_FILE: "", **notes})

    def write_notes(self, notes: Mapping[str, str]) -> None:
        for name, text in notes.items():
            with atomic_path(self.place / name) as partial:
                partial.write_text(text, encoding="utf-8")

    def allow_repair(self) -> None:
        """Note in the checkpoint that the run stopped at an unreadable image."""
        replace(self.read(), unreadable=True).write(self.place / CHECKPOINT_FILE)

    def read(self) -> Checkpoint:
        return Checkpoint.read(self.place / CHECKPOINT_FILE)

    def restore_preprocessing(self, model: CNAPs) -> None:
        """A resumed run reads images as it did, even if a default has changed since."""

        def read() -> dict[str, Any]:
            if (self.place / MODEL_FILE).exists():
                return container.read(self.place / MODEL_FILE, "model")[0]["preprocessing"]
            return {"image_size": self.read().settings.get("image_size", model.image_size)}

        if self.resumes:
            model.preprocessing = replace(model.preprocessing, **ranks.from_first(read))

    def tidy(self) -> None:
        """Remove what a kill left half-written."""
        for name in FILES:
            for leftover in self.place.glob(f"{PARTIAL}*{Path(name).suffix}"):
                leftover.unlink()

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

    def _outputs(self, names: Iterable[str], inputs: Iterable[object] = ()) -> Outputs:
        return Outputs(
            names, True, inputs=inputs, kind="run" if _holds_run(self.out) else None, folder=self.out
        )
