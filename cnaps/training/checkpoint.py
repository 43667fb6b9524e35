"""What a resume needs, and its file."""

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from cnaps.storage import container
from cnaps.storage.container import Tensors, under, with_prefix
from cnaps.storage.nested import flattened, nested

_PLAIN = ("identity", "log_bytes", "trained_on", "unreadable", "rates")


@dataclass
class Progress:
    """How far a run has come.

    Attributes:
        best_step: The step of the best weights. 0 stands for the starting ones.
        stale: Validations since the accuracy last rose.
        validated: The step of the last validation.
        stopped: Training ended before its last step.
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
        identity: The settings, the backbone and the tasks, which must not change when the run is resumed.
        states: Of the optimiser, the loss and each callback.
        log_bytes: The length of the log at this step.
        trained_on: As in the model.
        unreadable: The run stopped at an image that it couldn't read, so that image may be gone.
        rates: Learning rates by parameter name, which take the place of the declared ones.
    """

    progress: Progress
    identity: dict[str, Any]
    weights: Tensors
    best: Tensors
    states: dict[str, Any]
    log_bytes: int = 0
    trained_on: dict[str, Any] = field(default_factory=dict)
    unreadable: bool = False
    rates: dict[str, float] = field(default_factory=dict)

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
            layouts, plain = header["states"].items(), {name: header[name] for name in _PLAIN}
            states = {owner: nested(each, under(f"states.{owner}", tensors)) for owner, each in layouts}
            weights, best = under("weights", tensors), under("best", tensors)
            return cls(Progress(**header["progress"]), weights=weights, best=best, states=states, **plain)
