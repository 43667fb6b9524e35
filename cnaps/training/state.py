"""The state of a run: how it begins, is saved and is resumed."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from cnaps.compute import ranks
from cnaps.compute.sharing import view_of
from cnaps.config.recipe import Recipe
from cnaps.config.settings import CHECKPOINT_FILE
from cnaps.model import CNAPs
from cnaps.storage.container import Tensors, damage_blamed_on
from cnaps.storage.models import MODEL_FILE, trained_state
from cnaps.training import identity
from cnaps.training.callbacks import Callback, Run
from cnaps.training.checkpoint import Checkpoint, Progress
from cnaps.training.recipe_parts import RecipeParts
from cnaps.training.run import LOG_FILE, RunFolder
from cnaps.training.stages import Stage, planned_stages
from cnaps.training.stream import possible_steps, seeded
from cnaps.training.unfreezing import running_statistics
from cnaps.training.updater import Updater, learning_rates
from cnaps.training.validation import finite_tasks
from cnaps.uncertainty.calibration import Calibration
from cnaps.uncertainty.mc_dropout import Dropout
from cnaps.uncertainty.methods import Posterior
from cnaps.uncertainty.posterior import has_posterior
from episodes import Episodes
from episodes.tasks import each_episode

logger = logging.getLogger("cnaps")


class RunState(Run):
    """All that changes during a run is in the model, the recipe's parts and the checkpoint."""

    def __init__(
        self,
        model: CNAPs,
        episodes: Iterable[Any],
        valid: Iterable[Any] | None,
        files: RunFolder,
        recipe: Recipe,
        callbacks: Sequence[Callback],
    ) -> None:
        self.model, self.recipe, self.files = model, recipe, files
        self._seeded = partial(seeded, next(model.parameters()).device, recipe.seed)
        with self._seeded(0, "recipe"):
            self.parts = RecipeParts.of(recipe, callbacks)
        self.parts.loss.to(next(model.parameters()))
        self.episodes = episodes if isinstance(episodes, Episodes) else each_episode(episodes)
        self._given, self.valid = episodes, None if valid is None else finite_tasks(valid)
        if recipe.patience and recipe.steps and valid is None:
            raise ValueError("patience counts validations, and this run has no validation tasks")
        self.steps = possible_steps(episodes, recipe)
        if self.steps and not any(weight.requires_grad for weight in model.parameters()):
            logger.warning("this model has nothing to train, so it is only calibrated")
            self.steps = 0
        for size in recipe.image_sizes:
            view_of(model).image_size = size  # refuses a size that the backbone can't take
        self.stages = planned_stages(model, episodes, recipe, self.steps, self.valid)
        if self.steps and model.swag is not None:  # it describes weights that are about to change
            model.swag = None
            if isinstance(model.noise, Posterior) and not has_posterior(model):
                model.noise = Dropout()
        self.first_calibration, self.had_fallback = model.calibration, model.architecture.has_fallback
        self.seen: set[tuple[str, str]] = set()  # the datasets and classes in a stream of tasks
        self.updaters: dict[range, Updater] = {}
        self.signals: list[int] = []  # those that ask to stop, which wait until the step is saved

    def begin(self, unfrozen: list[str], settings: Mapping[str, Any], notes: Mapping[str, str]) -> list[str]:
        """Load the checkpoint, or write the first one. Returns what was repaired in the data since then."""
        model, files, parts, weights = self.model, self.files, self.parts, self.weights()
        if not files.resumes:
            identity.check_loadable(model)
        given = parts.settings, settings, weights, self._given, self.valid
        now = ranks.from_first(lambda: identity.of_run(model, *given))
        # Every process starts from rank 0's weights, whatever seeded its own.
        first = Checkpoint(Progress(), now, weights, {}, self._part_states())
        saved = self.checkpoint = ranks.from_first(files.read if files.resumes else lambda: first)
        repairs = identity.check_resume(saved, now, self.folder)
        if lacking := saved.states.keys() - {"optimiser", "loss", *parts.callbacks}:
            raise ValueError(f"{self.folder} was started with the callback {min(lacking)}: give it again")
        if "training_noise" not in saved.identity["settings"]:  # an older run goes on as it began
            model.trains_with_noise = False
            model.backbone.pretrained |= bool(running_statistics(model).keys() - saved.weights.keys())
        saved.identity, saved.unreadable = now | {"settings": saved.identity["settings"]}, False
        if not (saved.trained_on and now["training"]):  # a stream may differ from the last one
            tasks = {"train": self.episodes if self.steps else None, "valid": self.valid}
            earlier, seed = saved.trained_on or model.trained_on, settings.get("split_seed")
            saved.trained_on = ranks.from_first(lambda: identity.trained_on(earlier, tasks, seed))
        if self.steps:
            model.calibration = Calibration()

        own_rates = dict.fromkeys(unfrozen, self.recipe.backbone_learning_rate) | saved.rates
        self.updaters = {stage.steps: self._new_updater(stage, own_rates) for stage in self.stages}
        with damage_blamed_on(files.place / CHECKPOINT_FILE):
            model.load_state_dict({name: saved.weights[name] for name in self.weights()}, strict=False)
            parts.loss.load_state_dict(saved.states.get("loss", {}))
            if updater := self._last_updater():
                updater.load_state_dict(saved.states["optimiser"])
        for name, callback in parts.callbacks.items():
            if files.resumes and name in saved.states:
                callback.load_state_dict(saved.states[name])
        ranks.from_first(lambda: files.begin(saved, notes, bool(repairs), self.recipe.tensorboard))
        return repairs

    def tell(self, hook: str, *details: Any) -> None:
        for name, callback in self.parts.callbacks.items():
            with self._seeded(self.step, f"{hook} {ascii(name)}"):
                getattr(callback, hook)(self, *details)

    def weights(self) -> Tensors:
        """A copy of all that training changes in the model."""
        state = trained_state(self.model) | running_statistics(self.model)
        return {name: value.cpu().clone() for name, value in state.items()}

    @contextmanager
    def best_weights(self) -> Iterator[None]:
        """Inside, the model has its best weights. The checkpoint gets the latest."""
        self.checkpoint.weights = self.weights()
        self.model.load_state_dict(self.checkpoint.best, strict=False)
        try:
            yield
        finally:
            self.model.load_state_dict(self.checkpoint.weights, strict=False)

    def save(self) -> None:
        """Write the best model so far, then the checkpoint. After a kill between them, the work is redone."""
        saved, place = self.checkpoint, self.files.place
        seen = identity.with_names(saved.trained_on["train"], ranks.gathered(list(self.seen)))
        progress = {"finished": saved.progress.finished, "step": self.step, "steps": self.steps}
        self.model.trained_on = saved.trained_on = saved.trained_on | {"train": seen} | progress

        def write() -> None:
            saved.states, saved.log_bytes = self._part_states(), (place / LOG_FILE).stat().st_size
            with self.best_weights():
                self.model.save(place / MODEL_FILE)
            saved.write(place / CHECKPOINT_FILE)

        ranks.from_first(write)
        self.tell("on_checkpoint", place / CHECKPOINT_FILE)

    def _new_updater(self, stage: Stage, own_rates: dict[str, float]) -> Updater:
        trained = {}
        for prefix, module in (("", self.model), ("the loss's ", self.parts.loss)):
            for name, rate in learning_rates(module, self.recipe).items():
                if stage.trains(name):
                    trained[prefix + name] = module.get_parameter(name), own_rates.get(prefix + name, rate)
        return Updater(trained, self.parts.optimiser, self.recipe)

    def _last_updater(self) -> Updater | None:
        return next((updater for steps, updater in self.updaters.items() if self.step - 1 in steps), None)

    def _part_states(self) -> dict[str, Any]:
        parts = self.parts.callbacks | {"loss": self.parts.loss, "optimiser": self._last_updater()}
        return {
            name: state for name, part in parts.items() if part is not None and (state := part.state_dict())
        }
