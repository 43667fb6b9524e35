"""What a resume needs, and its file."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from cnaps.storage import container
from cnaps.storage.container import Tensors, under, with_prefix
from cnaps.storage.nested import flattened, nested

_PLAIN = ("settings", "log_bytes", "made_from", "trained_on", "unreadable")


@dataclass
class Progress:
    """How far a run has come.

    Attributes:
        best_step: The step of the best weights. 0 stands for the starting ones.
        stale: Validations since the accuracy last rose.
        validated: The step of the last validation.
        stopped: Training ended before its last step.
        rates_by_name: The run began when parameters' names decided their learning rates.
    """

    step: int = 0
    best_accuracy: float | None = None
    best_nll: float | None = None
    best_step: int | None = None
    finished: bool = False
    stale: int = 0
    validated: int | None = None
    stopped: bool = False
    skipped_tasks: int = 0
    rates_by_name: bool = False

    def record(self, accuracy: float, nll: float | None) -> bool:
        """Note a validation at this step, and say whether it is the best. The NLL breaks ties."""
        best = -math.inf if self.best_accuracy is None else self.best_accuracy
        self.validated, self.stale = self.step, 0 if accuracy > best else self.stale + 1
        new, old = (math.inf if each is None else each for each in (nll, self.best_nll))
        if accuracy > best or (accuracy == best and new <= old):
            self.best_accuracy, self.best_nll, self.best_step = accuracy, nll, self.step
        return self.best_step == self.step


@dataclass
class Checkpoint:
    """A run at one step.

    Attributes:
        settings: What must not change when the run is resumed.
        states: Of the optimiser, the loss and each callback.
        log_bytes: The length of the log at this step.
        made_from: The identity of the backbone and the tasks. Before version 4 it is empty, as is the next.
        trained_on: As in the model.
        unreadable: The run stopped at an image that it couldn't read, so that image may be gone.
    """

    progress: Progress
    settings: dict[str, Any]
    weights: Tensors
    best: Tensors = field(default_factory=dict)
    states: dict[str, Any] = field(default_factory=dict)
    log_bytes: int = 0
    made_from: dict[str, Any] = field(default_factory=dict)
    trained_on: dict[str, Any] = field(default_factory=dict)
    unreadable: bool = False

    def write(self, path: Path) -> None:
        tensors, layouts = with_prefix("weights", self.weights) | with_prefix("best", self.best), {}
        for owner, state in self.states.items():
            layouts[owner], own = flattened(state, owner)
            tensors |= with_prefix(f"states.{owner}", own)
        header = {"progress": asdict(self.progress)} | {name: getattr(self, name) for name in _PLAIN}
        container.write(path, "checkpoint", header | {"states": layouts}, tensors)

    @classmethod
    def read(cls, path: Path) -> Self:
        header, tensors = container.read(path, "checkpoint")
        with container.damage_blamed_on(path):
            progress = Progress(**header["progress"])
            if "states" in header:
                layouts = header["states"].items()
                states = {owner: nested(each, under(f"states.{owner}", tensors)) for owner, each in layouts}
            else:
                progress.rates_by_name, states = True, {"optimiser": _adam_state(under("adam", tensors))}
            weights, best = under("weights", tensors), under("best", tensors)
            plain = {name: header[name] for name in _PLAIN[: 2 if header["format_version"] < 4 else None]}
            return cls(progress, weights=weights, best=best, states=states, **plain)

    def check_settings(self, settings: dict[str, Any], defaults: dict[str, Any], folder: Path) -> None:
        """`defaults` stand in for settings that are younger than the checkpoint."""
        started, now = json.loads(json.dumps([defaults | self.settings, settings]))
        for name, value in now.items():
            if started.get(name, value) != value:
                raise ValueError(
                    f"{folder} was started with {name} = {started[name]}, not {value}. "
                    "To train on with other settings, start a new run from this run's model"
                )


def _adam_state(tensors: Tensors) -> dict[str, Any]:
    """Version 1 knows only Adam, and names each tensor after its parameter."""
    state: dict[str, Tensors] = {}
    for entry, value in tensors.items():
        name, _, key = entry.rpartition(".")
        state.setdefault(name, {})[key] = value
    return {"state": state}
