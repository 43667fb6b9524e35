"""A run folder: the model, the checkpoint and the log. Only rank 0 touches it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from cnaps.config import CONFIG_FILE
from cnaps.storage import container
from cnaps.storage.container import Tensors
from cnaps.storage.models import MODEL_FILE
from episodes.files import atomic_path, writing

CHECKPOINT_FILE = "checkpoint.safetensors"
LOG_FILE = "log.jsonl"
SPLITS_FILE = "splits.json"
_FILES = (MODEL_FILE, CHECKPOINT_FILE, LOG_FILE, CONFIG_FILE, SPLITS_FILE)


@dataclass
class Progress:
    """How far a run has come."""

    step: int = 0
    best_accuracy: float | None = None
    finished: bool = False


def check_unused(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file, and a run needs a folder")
    if any((folder / name).exists() for name in _FILES):
        raise FileExistsError(
            f"{folder} already holds a run: choose another folder, or add --resume or --overwrite"
        )


class RunFolder:
    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        """`settings` are those that must not change when the run is resumed."""
        self.folder = folder
        self._settings = json.loads(json.dumps(settings))

    def start(self, resume: bool, overwrite: bool, notes: dict[str, str]) -> tuple[Progress, Tensors]:
        """The progress and tensors of the checkpoint, if there is one to resume. `notes` are text files."""
        path = self.folder / CHECKPOINT_FILE
        if resume and path.exists():
            return self._resume(path)
        if resume and (self.folder / MODEL_FILE).exists():
            raise FileNotFoundError(f"{self.folder} has a model but no {CHECKPOINT_FILE} to resume from")
        if not (resume or overwrite):
            check_unused(self.folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        for name in _FILES:
            if overwrite:
                (self.folder / name).unlink(missing_ok=True)
        for name, text in (notes | {LOG_FILE: ""}).items():
            with atomic_path(self.folder / name) as partial:
                partial.write_text(text, encoding="utf-8")
        return Progress(), {}

    def _resume(self, path: Path) -> tuple[Progress, Tensors]:
        header, tensors = container.read(path, "checkpoint")
        with container.damage_blamed_on(path):
            for name, value in header["settings"].items():
                if self._settings.get(name) != value:
                    raise ValueError(
                        f"{self.folder} was started with {name} = {value}, not {self._settings.get(name)}. "
                        "To train on with other settings, start a new run from this run's model"
                    )
            # Lines from after the checkpoint will be written again.
            with (self.folder / LOG_FILE).open("ab") as log:
                log.truncate(min(header["log_bytes"], log.tell()))
            for leftover in self.folder.glob(".partial-*"):
                leftover.unlink()
            return Progress(**header["progress"]), tensors

    def log(self, **entry: Any) -> None:
        path = self.folder / LOG_FILE
        with writing(path), path.open("a", encoding="utf-8") as log:
            log.write(json.dumps(entry) + "\n")

    def checkpoint(self, progress: Progress, tensors: Tensors) -> None:
        log_bytes = (self.folder / LOG_FILE).stat().st_size
        header = {"progress": asdict(progress), "settings": self._settings, "log_bytes": log_bytes}
        container.write(self.folder / CHECKPOINT_FILE, "checkpoint", header, tensors)
