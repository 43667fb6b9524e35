"""Episodic training."""

import logging
import os
import signal
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from cnaps.compute import ranks
from cnaps.compute.sharing import view_of
from cnaps.config.limits import check_limits
from cnaps.config.parts import Part, part_name
from cnaps.config.recipe import Recipe
from cnaps.config.settings import CHECKPOINT_FILE, Architecture
from cnaps.features.cache import FeatureCache
from cnaps.model import CNAPs
from cnaps.networks.compact_film import SharedFilm
from cnaps.storage import container
from cnaps.storage.container import Tensors
from cnaps.storage.models import MODEL_FILE, stored_state, trained_state
from cnaps.training import inputs
from cnaps.training.calibration import calibrate
from cnaps.training.callbacks import Callback
from cnaps.training.checkpoint import Checkpoint, Progress
from cnaps.training.choices import Choices
from cnaps.training.divergence import Diverged, Watch
from cnaps.training.log import Log, as_events
from cnaps.training.priors import PriorStage
from cnaps.training.rates import learning_rates
from cnaps.training.run import RunFolder, claimed
from cnaps.training.stages import FilmStage, Stage
from cnaps.training.stream import Preparation, possible_steps, seeded
from cnaps.training.unfreezing import batch_statistics, running_statistics, unfrozen
from cnaps.training.updater import Updater
from cnaps.training.validation import finite_tasks, validate
from cnaps.uncertainty.calibration import Calibration
from cnaps.uncertainty.mc_dropout import Dropout
from cnaps.uncertainty.methods import Posterior
from cnaps.uncertainty.posterior import has_posterior
from episodes import DataError, Episode, Episodes
from episodes.files import STOP_SIGNALS, handling
from episodes.tasks import each_episode

logger = logging.getLogger("cnaps")

_FREE_SETTINGS = ("checkpoint_every", "backbone", "tensorboard", "cache_gb")
_READY_HEADS = ("linear", "ridge", "evidence", "gp")  # they answer well untrained


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, SIGTERM or SIGHUP stopped a run, after its checkpoint was saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def train(
    model: CNAPs,
    episodes: Iterable[Any],
    out: str | os.PathLike[str],
    recipe: Recipe | None = None,
    *,
    valid: Iterable[Any] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    workers: int = 0,
    callbacks: Sequence[Callback] = (),
) -> CNAPs:
    """Train `model` in place on the device that it is on, and keep the run in the folder `out`.

    Args:
        model: The starting weights, which are kept if no later ones do better on `valid`.
        episodes: `Episode`s, (support, labels, query, labels) tuples, or other libraries' tasks. Training
            ends early, with a warning, if they do. To resume, they must come in the same order again.
        out: The run folder.
        recipe: The settings. By default `Recipe()`.
        valid: A finite number of episodes of other classes. With them, the model ends with the weights
            that did best on them, and is calibrated. Without, it ends with the last weights.
        resume: Go on from the checkpoint in `out`, if there is one, with its image size.
        overwrite: Replace a run that is already in `out`, once the new one is finished.
        workers: Processes that load the tasks of an `Episodes`.
        callbacks: They follow the recipe's own.

    Returns:
        `model`, in eval mode.

    Raises:
        FileExistsError: If `out` holds a run, and neither `resume` nor `overwrite` is set.
        ValueError: If the run diverges, is resumed with other data, backbone weights or settings, or if
            `CNAPs.load` couldn't build one of the model's parts again.
        KeyboardInterrupt: After Ctrl-C or SIGTERM, once the step is finished and saved.

    Examples:
        >>> from cnaps import CNAPs
        >>> from cnaps.training import Recipe, train
        >>> from episodes import Episodes, open_dataset
        >>> tasks = Episodes(open_dataset("birds", "train"), way=2, shot=1, query=1)
        >>> model = train(CNAPs(image_size=32), tasks, "runs/first", Recipe(steps=1))
        >>> CNAPs.load("runs/first").image_size
        32
    """
    check_limits({"workers": workers})
    device = next(model.parameters()).device
    with ranks.joined(device), claimed(Path(out).expanduser(), resume, overwrite) as folder:
        folder.restore_preprocessing(model)
        Trainer(model, episodes, folder, recipe or Recipe(), valid, callbacks=callbacks).run(workers, {})
    return model


def _check_loadable(model: CNAPs) -> None:
    """Build the parts again as `CNAPs.load` will. Plain modules are left to `load_weights`."""
    parts = model._described()  # noqa: SLF001
    roles = parts.pop("unbuildable")
    modules = {
        "set_encoder": model.set_encoder,
        "generator": model.feature_adaptation_network,
        "head": model.head,
    }
    for role in roles:
        if isinstance(modules[role], Part):
            raise ValueError(
                f"the trained model couldn't be loaded: a file can't describe its {role}, a {parts[role]}. "
                "Give its class a public name, and its constructor only named numbers, strings and lists"
            )
    if not roles:
        built = CNAPs(model.backbone, **parts)
        own, again = ({k: v.shape for k, v in stored_state(each, {}).items()} for each in (model, built))
        names = tuple(f"{name}." for name, part in model.named_children() if part in modules.values())
        if misfits := [name for name, _ in own.items() ^ again.items() if name.startswith(names)]:
            raise ValueError(
                f"the trained model couldn't be loaded: its parts' constructors don't give {min(misfits)} "
                "as it is now. Make each part's layers in its constructor"
            )


class Trainer:
    """One run. Callbacks see it as a `Run`."""

    def __init__(
        self,
        model: CNAPs,
        episodes: Iterable[Any],
        run_folder: RunFolder,
        recipe: Recipe,
        valid: Iterable[Any] | None,
        fixed: Mapping[str, Any] | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        """`fixed` holds further settings that may not change when the run is resumed."""
        self.model, self.recipe, self.progress = model, recipe, Progress()
        self._run_folder = run_folder
        self._device = next(model.parameters()).device
        with seeded(self._device, recipe.seed, 0, "recipe"):
            self._choices = Choices.of(recipe, callbacks)
        self._choices.loss.to(next(model.parameters()))
        self._valid = None if valid is None else finite_tasks(valid)
        if recipe.patience and recipe.steps and valid is None:
            raise ValueError("patience counts validations, and this run has no validation tasks")
        if recipe.tensorboard:
            as_events([])  # the package may be missing
        self.steps = possible_steps(episodes, recipe)
        if self.steps and not (recipe.unfreeze or any(weight.requires_grad for weight in model.parameters())):
            logger.warning("this model has nothing to train, so it is only calibrated")
            self.steps = 0
        for size in recipe.image_sizes:
            view_of(model).image_size = size  # refuses a size that the backbone can't take
        self._episodes = episodes if isinstance(episodes, Episodes) else each_episode(episodes)
        self._given, self._split_seed = episodes, (fixed or {}).get("split_seed")
        self._seen: set[tuple[str, str]] = set()  # the datasets and classes in a stream of tasks
        self._caught: list[int] = []  # stop signals, which wait until the step is saved
        self._stages = self._planned_stages()
        if self.steps and model.swag is not None:  # it describes weights that are about to change
            model.swag = None
            if isinstance(model.noise, Posterior) and not has_posterior(model):
                model.noise = Dropout()
        settings = self._choices.settings | asdict(model.architecture.with_fallback(False))
        settings["image_size"] = model.image_size
        settings |= {"noise": model.noise.to_dict() if recipe.samples > 1 else None, **(fixed or {})}
        settings["training_noise"] = model.noise.to_dict() if model.trains_with_noise else None
        self._settings = {k: v for k, v in settings.items() if k not in _FREE_SETTINGS}
        self._log = Log(run_folder.place, recipe.tensorboard)
        self._best: Tensors = {}
        self._updaters: dict[range, Updater] = {}
        self._first_calibration, self._had_fallback = model.calibration, model.architecture.has_fallback

    def _planned_stages(self) -> list[Stage]:
        given, share = (self.model, self._episodes, self.recipe), self.recipe.prior_share
        stages = [Stage(*given, range(self.steps))]
        if share:
            has_film = self.recipe.unfreeze or list(self.model.feature_adaptation_network.parameters())
            middle = int(self.steps * (1 - share)) if has_film else 0
            stages = [
                FilmStage(*given, range(middle)),
                PriorStage(*given, range(middle, self.steps), self._valid),
            ]
        return [stage for stage in stages if stage.steps]

    @property
    def _updater(self) -> Updater | None:
        """That of the last step taken."""
        return next((updater for steps, updater in self._updaters.items() if self.step - 1 in steps), None)

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def folder(self) -> Path:
        return self._run_folder.out

    @property
    def is_first(self) -> bool:
        return ranks.rank() == 0

    def log(self, **figures: Any) -> None:
        if self.is_first:
            self._log.add({"step": self.step, **figures})

    def stop(self) -> None:
        self.progress.stopped = True

    def run(self, workers: int, notes: Mapping[str, str]) -> None:
        """`notes` are text files for a new run's folder."""
        with unfrozen(self.model, self.recipe.unfreeze if self.steps else 0) as unfrozen_names:
            repaired = self._start(unfrozen_names, notes)
            own_cache = self.model.cache
            try:
                if self.recipe.cache_gb:
                    self.model.cache = FeatureCache(int(self.recipe.cache_gb * 1e9))
                if self.progress.finished:
                    self.model.load_weights(self._run_folder.place / MODEL_FILE)
                else:
                    self._tell("on_start")
                    if not self.step:
                        self._validate()  # the starting weights compete too
                    # From here on, the trained parts answer every task.
                    self.model.architecture = self.model.architecture.with_fallback(False)
                    if repaired:
                        self._take_repair(repaired, notes)
                    for stage in self._stages:
                        if self.step < stage.steps.stop and not self.progress.stopped:
                            self._train(stage, workers)
                    self._finish()
            except Exception as error:
                if self.is_first and (isinstance(error, Diverged) or not self.step):
                    self._run_folder.discard_replacement()  # there is nothing worth resuming
                if isinstance(error, DataError) and inputs.blames_an_image(error, self._given, self._valid):
                    self._advise_repair(error)
                raise
            finally:
                self.model.eval().cache = own_cache
        ranks.from_first(self._run_folder.finish)

    def _start(self, unfrozen_names: list[str], notes: Mapping[str, str]) -> list[str]:
        """Returns what a repair has changed in the data since the checkpoint."""
        folder = self._run_folder
        if not folder.resumes:
            _check_loadable(self.model)
        given = self.model, self._weights(), self._given, self._valid
        self._made_from = ranks.from_first(lambda: inputs.made_from(*given))
        # Every process starts from rank 0's weights, whatever seeded its own.
        saved: Checkpoint = ranks.from_first(folder.read if folder.resumes else self._checkpoint)
        if "training_noise" not in saved.settings:  # an older run goes on as it began
            self.model.trains_with_noise = False
            del self._settings["training_noise"]
            if running_statistics(self.model).keys() - saved.weights.keys():
                self.model.backbone.pretrained = True
        defaults = Choices.of(Recipe()).settings | asdict(Architecture())
        # Checkpoints without a record of their data have only its size.
        datasets = self._given.datasets if isinstance(self._given, Episodes) else ()
        sizes = {"data": [f"{len(each.classes)} classes and {len(each)} images" for each in datasets]}
        saved.check_settings(self._settings | (sizes if datasets else {}), defaults, folder.out)
        changes = inputs.changes(saved.made_from, self._made_from)
        if changes and not (saved.unreadable and inputs.is_repair(saved.made_from, self._made_from)):
            raise ValueError(
                f"{folder.out} was started with other data or weights ({'; '.join(changes)}). "
                "Put back what it had, or start a new run from this run's model"
            )
        self.model.trained_on = saved.trained_on or self.model.trained_on
        if not (saved.trained_on and saved.made_from["training"]):  # nothing vouches that they are the same
            self.model.trained_on = saved.trained_on = ranks.from_first(self._trained_on)
        self.progress, self._best = saved.progress, saved.best
        if self.steps:
            self.model.calibration = Calibration()
        self._updaters = {stage.steps: self._new_updater(stage, unfrozen_names) for stage in self._stages}
        if lacking := saved.states.keys() - {"optimiser", "loss", *self._choices.callbacks}:
            raise ValueError(f"{folder.out} was started with the callback {min(lacking)}: give it again")
        with container.damage_blamed_on(folder.place / CHECKPOINT_FILE):
            weights = {name: saved.weights[name] for name in self._weights()}
            self.model.load_state_dict(weights, strict=False)
            self._choices.loss.load_state_dict(saved.states.get("loss", {}))
            if self._updater and "optimiser" in saved.states:
                self._updater.restore(saved.states["optimiser"])
        for name, callback in self._choices.callbacks.items():
            if folder.resumes and name in saved.states:
                callback.load_state_dict(saved.states[name])
        ranks.from_first(folder.tidy if folder.resumes else lambda: folder.begin(saved, notes))
        ranks.from_first(lambda: self._log.cut_to(saved.log_bytes))
        return changes

    def _trained_on(self) -> dict[str, Any]:
        """The classes that the starting model saw, and those of this run."""
        record: dict[str, Any] = {"finished": False}
        for split, tasks in (("train", self._episodes if self.steps else None), ("valid", self._valid)):
            earlier = self.model.trained_on.get(split, [])
            record[split] = earlier + [
                m for m in inputs.marks_of(tasks, self._split_seed) if m not in earlier
            ]
        return record

    def _advise_repair(self, error: DataError) -> None:
        if self.is_first and (self._run_folder.place / CHECKPOINT_FILE).exists():
            self._run_folder.allow_repair()
            raise DataError(
                f"{error}. The run is saved: repair or delete this image and resume, "
                "or resume with --skip_corrupt"
            ) from None

    def _take_repair(self, changes: list[str], notes: Mapping[str, str]) -> None:
        logger.warning("going on with the repaired data (%s)", "; ".join(changes))
        # Later scores must compete with one on the same images.
        if self.step and self._valid is not None and any(each.startswith("validation") for each in changes):
            model, progress, weights = self.model.eval(), self.progress, self._weights()
            model.architecture = model.architecture.with_fallback(
                self._had_fallback and not progress.best_step
            )
            model.load_state_dict(self._best, strict=False)
            progress.best_accuracy, progress.best_nll = validate(model, self._valid)
            model.load_state_dict(weights, strict=False)
            model.architecture = model.architecture.with_fallback(False)
        ranks.from_first(lambda: self._run_folder.write_notes(notes))  # they may now have skip_corrupt
        self._save()

    def _new_updater(self, stage: Stage, unfrozen_names: list[str]) -> Updater:
        trained = {}
        for prefix, module in (("", self.model), ("the loss's ", self._choices.loss)):
            rates = learning_rates(module, self.recipe, self.progress.rates_by_name)
            rates |= dict.fromkeys(rates.keys() & unfrozen_names, self.recipe.backbone_learning_rate)
            for name in filter(stage.trains, rates):
                trained[prefix + name] = module.get_parameter(name), rates[name]
        return Updater(trained, self._choices.optimiser, self.recipe)

    def _train(self, stage: Stage, workers: int) -> None:
        per_step, progress, end = self.recipe.tasks_per_step, self.progress, stage.steps.stop
        stage.begin()
        bar = tqdm(total=end, initial=self.step, desc="training", unit="step", disable=not self.is_first)
        watch = Watch(self.model, self._updaters[stage.steps], len(stage.steps))
        tasks = stage.tasks(range(self.step * per_step, end * per_step), workers)
        caught = self._caught
        with handling(STOP_SIGNALS, lambda number, _: caught.append(number)), closing(tasks), bar:
            while self.step < end and not progress.stopped:
                statistics = {name: value.clone() for name, value in running_statistics(self.model).items()}
                try:
                    with batch_statistics(self.model):
                        entry = self._step(stage, tasks, watch)
                except (DataError, Interrupted):
                    if self.step:
                        self.model.load_state_dict(statistics, strict=False)
                        self._save()
                    raise
                if entry:
                    self.log(**entry)
                    bar.set_postfix(loss=entry["loss"], refresh=False)
                    bar.update()
                    watch.after_step(self.step, entry["loss"])
                    self._tell("on_step", entry)
                    if self.step == end:
                        stage.end()
                    if self.step % self.recipe.validate_every == 0 and self.step < self.steps:
                        self._validate()
                elif not self.step:
                    raise ValueError("there are too few episodes for one step")
                else:
                    logger.warning("the episodes ended after %d of %d steps", self.step, self.steps)
                # A signal or a callback may have reached one process only.
                stop, ended = ranks.summed(
                    torch.tensor([len(caught), progress.stopped or not entry])
                ).tolist()
                progress.stopped = bool(ended)
                if is_last := progress.stopped or self.step == end:
                    watch.at_end(self.step)
                is_due = progress.validated == self.step or self.step % self.recipe.checkpoint_every == 0
                # Weights that have just failed aren't worth keeping over the last ones.
                if stop or is_last or (is_due and entry and entry["loss"] is not None):
                    self._save()
                if stop:
                    raise self._interruption()
        if caught:
            raise self._interruption()

    def _interruption(self) -> Interrupted:
        number = self._caught[0] if self._caught else signal.SIGTERM
        return Interrupted(f"stopped and saved at step {self.step}: resume to go on", number)

    def _loaded(self, tasks: Iterator[Any], failures: list[str | None]) -> Iterator[Any]:
        """The tasks, up to a failure that all processes must hear of. None stands for a stop signal."""
        try:
            for task in tasks:
                if isinstance(task, Episode) and not isinstance(self._episodes, Episodes):
                    self._seen.update((task.dataset, name) for name in task.classes)
                yield task
        except DataError as error:
            failures.append(str(error))
        except Exception:
            if not self._caught:  # a signal also kills workers that are still starting
                raise
            failures.append(None)

    def _step(self, stage: Stage, tasks: Iterator[Any], watch: Watch) -> dict[str, Any] | None:
        """One optimiser step. Gives its log entry, or None if the tasks ran out."""
        updater = self._updaters[stage.steps]
        per_step, step, started = self.recipe.tasks_per_step, self.step, time.perf_counter()
        mine = [step * per_step + offset for offset in range(per_step) if ranks.is_mine(offset)]
        figures, missing, working = torch.zeros(3, device=self._device), len(mine), 0.0
        self.model.train()
        failures: list[str | None] = []
        for index, task in zip(mine, self._loaded(islice(tasks, len(mine)), failures), strict=False):
            loaded = time.perf_counter()
            # A head's solver raises this error on features that aren't finite.
            with seeded(self._device, self.recipe.seed, index, "global"), suppress(torch.linalg.LinAlgError):
                loss, accuracy = stage.loss(task, index, self._choices.loss)
                finite = updater.add(loss / per_step + self.recipe.penalty * self.model.penalty())
                figures += torch.stack([loss.detach(), accuracy, finite]).masked_fill(~finite, 0)
                if finite and isinstance(task, Episode):
                    watch.sound_task = task
            missing, working = missing - 1, working + time.perf_counter() - loaded
        waited = time.perf_counter() - started - working
        shared = ranks.summed(torch.tensor([*figures.tolist(), missing], dtype=torch.float64))
        losses, accuracies, used, lacking = shared.tolist()
        if lacking:
            for failure in ranks.gathered(failures):
                raise DataError(failure) if failure else self._interruption()
            return None
        factor = float(self._choices.schedule(step - stage.steps.start, len(stage.steps)))
        if used:
            with seeded(self._device, self.recipe.seed, step, "optimiser"):
                updater.step(factor)
        self.progress.step += 1
        self.progress.skipped_tasks += per_step - int(used)
        return {
            "loss": losses / used if used else None,
            "accuracy": accuracies / used if used else None,
            "skipped_tasks": per_step - int(used),
            "learning_rate": self.recipe.learning_rate * factor,
            "seconds": round(time.perf_counter() - started, 4),
            "data_seconds": round(waited, 4),
        }

    def _validate(self) -> None:
        progress = self.progress
        self.model.eval()
        if self._valid is None or progress.validated == self.step:
            return
        accuracy, nll = validate(self.model, self._valid)
        entry = {"valid_accuracy": accuracy, "valid_nll": nll}
        self.log(**entry)
        if nll is None and self.step:
            raise Diverged(self.step, "the model's answers to the validation tasks are not finite")
        if progress.record(accuracy, nll):
            self._best = self._weights()
        if 0 < self.recipe.patience <= progress.stale and self.step < self.steps:
            logger.warning("stopping at step %d: %d validations brought no gain", self.step, progress.stale)
            self.stop()
        self._tell("on_validation", entry)

    def _finish(self) -> None:
        self._validate()
        if skipped := self.progress.skipped_tasks:
            logger.warning("%d tasks were skipped, as their loss or gradient was not finite", skipped)
        self.model.load_state_dict(self._best, strict=False)
        self._tell("on_end")
        validated, self._best = self._best, self._weights()
        # A callback may just have changed the weights.
        is_start = self.progress.best_step == 0 and all(v.equal(self._best[k]) for k, v in validated.items())
        if is_start and self.steps:
            logger.warning("training brought no gain in validation, so the starting weights are kept")
            self.model.calibration = self._first_calibration
        self._calibrate(self.model)
        suits = self._had_fallback if is_start or not self.step else self._can_fall_back()
        self.model.architecture = self.model.architecture.with_fallback(self.recipe.fallback and suits)
        self.progress.finished = True
        self._save()

    def _can_fall_back(self) -> bool:
        """Whether it started as the frozen backbone. Published methods don't, and never decline."""
        model, generator = self.model, self.model.feature_adaptation_network
        starts_frozen = isinstance(generator, SharedFilm) or not getattr(generator, "adapts", True)
        suits = model.set_encoder is not None and part_name(type(model.head)) in _READY_HEADS
        return starts_frozen and suits and not self.recipe.unfreeze

    def _calibrate(self, model: CNAPs) -> None:
        # A run of no steps is there to calibrate, so only there does "none" remove a calibration.
        if self._valid is not None and (self.recipe.calibration != "none" or not self.steps):
            looks = replace(Preparation.of(model, self.recipe), new_domains=1.0)
            shifted = looks if self.recipe.new_domains else None
            model.calibration = calibrate(model.eval(), self._valid, self.recipe.calibration, shifted)

    def _tell(self, hook: str, *details: Any) -> None:
        for name, callback in self._choices.callbacks.items():
            with seeded(self._device, self.recipe.seed, self.step, f"{hook} {ascii(name)}"):
                getattr(callback, hook)(self, *details)

    def _weights(self) -> Tensors:
        state = trained_state(self.model) | running_statistics(self.model)
        return {name: value.cpu().clone() for name, value in state.items()}

    def _checkpoint(self) -> Checkpoint:
        states = {name: callback.state_dict() for name, callback in self._choices.callbacks.items()}
        states |= {"loss": self._choices.loss.state_dict()}
        if self._updater:
            states["optimiser"] = self._updater.state()
        kept = {owner: state for owner, state in states.items() if state}
        return Checkpoint(
            self.progress, self._settings, self._weights(), self._best, kept, made_from=self._made_from
        )

    def _save(self) -> None:
        """Write the best model so far, then the checkpoint. After a kill between them, the work is redone."""
        paths = [self._run_folder.place / name for name in (MODEL_FILE, CHECKPOINT_FILE)]

        seen = inputs.with_names(self.model.trained_on["train"], ranks.gathered(list(self._seen)))
        progress = {"finished": self.progress.finished, "step": self.step, "steps": self.steps}
        self.model.trained_on = self.model.trained_on | {"train": seen} | progress

        def write() -> None:
            checkpoint = replace(
                self._checkpoint(), log_bytes=len(self._log), trained_on=self.model.trained_on
            )
            self.model.load_state_dict(self._best, strict=False)
            try:
                self.model.save(paths[0])
            finally:
                self.model.load_state_dict(checkpoint.weights, strict=False)
            checkpoint.write(paths[1])

        ranks.from_first(write)
        self._tell("on_checkpoint", paths[1])
