"""Code of the user's own that follows a run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cnaps.compute import ranks
from cnaps.config.parts import Part
from cnaps.config.recipe import Recipe
from cnaps.model import CNAPs
from cnaps.training.checkpoint import Checkpoint
from cnaps.training.run import RunFolder

Entry = Mapping[str, Any]


class Run:
    """What a callback sees of training.

    Attributes:
        model: The model, with its latest weights.
        recipe: The run's settings.
        steps: The steps of the whole run.

    Examples:
        >>> def on_step(run, entry):
        ...     run.log(done=run.step / run.steps)
    """

    model: CNAPs
    recipe: Recipe
    steps: int
    checkpoint: Checkpoint
    files: RunFolder

    @property
    def folder(self) -> Path:
        """The run folder."""
        return self.files.out

    @property
    def step(self) -> int:
        """The steps taken so far."""
        return self.checkpoint.progress.step

    @property
    def is_first(self) -> bool:
        """Whether this is the process that writes files. Callbacks run in every process."""
        return ranks.rank() == 0

    def log(self, **figures: float | None) -> None:
        """Add a line to the run's log, and so to TensorBoard."""
        if self.is_first:
            self.files.log({"step": self.step, **figures}, self.recipe.tensorboard)

    def stop(self) -> None:
        """End training after this step, as if it were the last."""
        self.checkpoint.progress.stopped = True


class Callback(Part):
    """Subclasses override any of the hooks. One that remembers something also overrides the last two.

    Examples:
        >>> from cnaps.training import Callback, Recipe
        >>> class GoodEnough(Callback):
        ...     def on_validation(self, run, entry):
        ...         if entry["valid_accuracy"] > 0.95:
        ...             run.stop()
        >>> recipe = Recipe(callbacks=(GoodEnough(),))
    """

    role = "callbacks"

    def on_start(self, run: Run) -> None:
        """Before the first step, and again when a run is resumed, after `load_state_dict`."""

    def on_step(self, run: Run, entry: Entry) -> None:
        """After each step, with its line of the log: `loss`, `accuracy`, `learning_rate` and more."""

    def on_validation(self, run: Run, entry: Entry) -> None:
        """After each validation, the first at step 0, with `valid_accuracy` and `valid_nll`."""

    def on_checkpoint(self, run: Run, path: Path) -> None:
        """After a checkpoint was written. What changes here is saved with the next one."""

    def on_end(self, run: Run) -> None:
        """When the model holds its best weights. It is then calibrated and saved as this hook leaves it."""

    def state_dict(self) -> dict[str, Any]:
        """What the checkpoint keeps: tensors, numbers and text, in any nesting of dicts, lists and tuples."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`. Tensors come on the CPU."""
