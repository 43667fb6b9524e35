"""The course of a run: its steps, its validations and its end."""

import logging
import os
import signal
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from cnaps.compute import ranks
from cnaps.compute.runtime import without_runtime
from cnaps.compute.sharing import view_of
from cnaps.config.limits import check_limits
from cnaps.config.parts import part_name
from cnaps.config.recipe import Recipe
from cnaps.features.cache import FeatureCache
from cnaps.model import CNAPs
from cnaps.networks.compact_film import SharedFilm
from cnaps.storage.models import MODEL_FILE
from cnaps.training.calibration import calibrate
from cnaps.training.callbacks import Callback
from cnaps.training.episodic_step import episodic_step
from cnaps.training.run import claimed
from cnaps.training.stages import PriorStage, Stage
from cnaps.training.state import RunState
from cnaps.training.stream import Preparation
from cnaps.training.unfreezing import batch_statistics, unfrozen
from cnaps.training.validation import Diverged, DivergenceCheck, usual_shrinkage, validate
from episodes import DataError, Episode, Episodes
from episodes.files import STOP_SIGNALS, handling

logger = logging.getLogger("cnaps")

_READY_HEADS = ("linear", "ridge", "evidence", "gp")  # they answer well untrained


class _OutOfTasks(Exception):
    pass


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, SIGTERM or SIGHUP stopped a run, after its checkpoint was saved."""

    def __init__(self, run: RunState) -> None:
        super().__init__(f"stopped and saved at step {run.step}: resume to go on")
        self.signal_number = run.signals[0] if run.signals else signal.SIGTERM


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
    settings: Mapping[str, Any] | None = None,
    notes: Mapping[str, str] | None = None,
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
        settings: Further JSON values, such as how the data was opened, that a resume must give again.
        notes: The texts of the run folder's config.yaml and splits.json, by those names.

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
    recipe, device = recipe or Recipe(), next(model.parameters()).device
    with (
        without_runtime(),
        ranks.joined(device),
        claimed(Path(out).expanduser(), resume, overwrite) as folder,
    ):
        folder.restore_preprocessing(model)
        with unfrozen(model, recipe.unfreeze if recipe.steps else 0) as unfrozen_names:
            run = RunState(model, episodes, valid, folder, recipe, callbacks)
            repairs = run.begin(unfrozen_names, settings or {}, notes or {})
            if run.checkpoint.progress.finished:
                model.load_weights(folder.place / MODEL_FILE)
            else:
                _train(run, repairs, workers)
        ranks.from_first(folder.finish)
    return model.eval()


def _train(run: RunState, repairs: list[str], workers: int) -> None:
    model, own_cache = run.model, run.model.cache
    _empty_cache(run)
    try:
        run.tell("on_start")
        if not run.step:
            _validate(run)  # the starting weights compete too
        # From here on, the trained parts answer every task.
        model.architecture = model.architecture.with_fallback(False)
        if repairs:
            _accept_repairs(run, repairs)
        for stage in run.stages:
            if run.step < stage.steps.stop and not run.checkpoint.progress.stopped:
                _train_stage(run, stage, workers)
        _finish(run)
    except Exception as error:
        if run.is_first and (isinstance(error, Diverged) or not run.step):
            run.files.discard_replacement()  # there is nothing worth resuming
        if run.is_first and isinstance(error, DataError) and run.files.allow_repair():
            advice = "If an image is at fault, repair or delete it and resume, or resume with --skip_corrupt"
            raise DataError(f"{error}. The run is saved. {advice}") from None
        raise
    finally:
        model.eval().cache = own_cache


def _empty_cache(run: RunState) -> None:
    """A feature's last digits depend on its batch, so a resumed run must end from a whole one's cache."""
    if run.recipe.cache_gb:
        run.model.cache = FeatureCache(int(run.recipe.cache_gb * 1e9))


def _train_stage(run: RunState, stage: Stage, workers: int) -> None:
    recipe, progress, end = run.recipe, run.checkpoint.progress, stage.steps.stop
    stage.begin()
    bar = tqdm(total=end, initial=run.step, desc="training", unit="step", disable=not run.is_first)
    check = DivergenceCheck(run.model, run.updaters[stage.steps], len(stage.steps))
    tasks = stage.tasks(range(run.step * recipe.tasks_per_step, end * recipe.tasks_per_step), workers)
    with handling(STOP_SIGNALS, lambda number, _: run.signals.append(number)), closing(tasks), bar:
        while run.step < end and not progress.stopped:
            if entry := _step(run, stage, tasks, check):
                run.log(**entry)
                bar.set_postfix(loss=entry["loss"], refresh=False)
                bar.update()
                check.after_step(run.step, entry["loss"])
                run.tell("on_step", entry)
                if run.step == end:
                    _empty_cache(run)
                    stage.end()
                if run.step % recipe.validate_every == 0 and run.step < run.steps:
                    _validate(run)
            # A signal or a callback may have reached one process only.
            asked = ranks.summed(torch.tensor([len(run.signals), progress.stopped or not entry]))
            interrupted, progress.stopped = asked.bool().tolist()
            if is_last := progress.stopped or run.step == end:
                check.at_end(run.step)
            is_due = progress.validated == run.step or run.step % recipe.checkpoint_every == 0
            # Weights that have just failed aren't worth keeping over the last ones.
            if interrupted or is_last or (is_due and entry["loss"] is not None):
                run.save()
            if interrupted:
                raise Interrupted(run)
    if run.signals:
        raise Interrupted(run)


def _step(run: RunState, stage: Stage, tasks: Iterator[Any], check: DivergenceCheck) -> dict[str, Any]:
    """Take the next step, and give its line of the log. That is empty if the tasks ran out."""
    started, waits, progress = time.perf_counter(), [0.0], run.checkpoint.progress
    factor = float(run.parts.schedule(run.step - stage.steps.start, len(stage.steps)))
    given = _next_tasks(run, tasks, waits), partial(stage.loss, loss=run.parts.loss)
    try:
        with batch_statistics(run.model.train()):
            entry, finite_task = episodic_step(run.model, *given, run.updaters[stage.steps], run.step, factor)
    except (DataError, Interrupted):
        if run.step:
            run.save()
        raise
    except _OutOfTasks:
        if not run.step:
            raise ValueError("there are too few episodes for one step") from None
        logger.warning("the episodes ended after %d of %d steps", run.step, run.steps)
        return {}
    if isinstance(finite_task, Episode):
        check.finite_task = finite_task
    progress.step += 1
    progress.skipped_tasks += entry["skipped_tasks"]
    return entry | {"seconds": round(time.perf_counter() - started, 4), "data_seconds": round(sum(waits), 4)}


def _next_tasks(run: RunState, tasks: Iterator[Any], waits: list[float]) -> Iterator[tuple[int, Any]]:
    """This process's tasks of the next step, numbered. If any process lacks one, all raise the same error."""
    per_step, failures = run.recipe.tasks_per_step, list[Exception | None]()
    try:
        for offset in filter(ranks.is_mine, range(per_step)):
            started, task = time.perf_counter(), next(tasks, None)
            waits.append(time.perf_counter() - started)
            if task is None:
                raise _OutOfTasks
            if isinstance(task, Episode) and not isinstance(run.episodes, Episodes):
                run.seen.update((task.dataset, name) for name in task.classes)
            yield run.step * per_step + offset, task
    except (DataError, _OutOfTasks) as error:
        failures.append(error)
    except Exception:
        if not run.signals:  # a signal also kills workers that are still starting
            raise
        failures.append(None)
    for failure in ranks.gathered(failures):
        raise failure or Interrupted(run)


def _accept_repairs(run: RunState, repairs: list[str]) -> None:
    logger.warning("going on with the repaired data (%s)", "; ".join(repairs))
    # Later scores must compete with one on the same images.
    if run.step and run.valid is not None and any(each.startswith("validation") for each in repairs):
        best, progress = view_of(run.model), run.checkpoint.progress
        best.architecture = best.architecture.with_fallback(run.had_fallback and not progress.best_step)
        with run.best_weights():
            progress.best_accuracy, progress.best_nll = validate(best, run.valid)
    run.save()


def _validate(run: RunState) -> None:
    progress = run.checkpoint.progress
    run.model.eval()
    if run.valid is None or progress.validated == run.step:
        return
    accuracy, nll = validate(run.model, run.valid)
    entry = {"valid_accuracy": accuracy, "valid_nll": nll}
    run.log(**entry)
    if nll is None and run.step:
        raise Diverged(run.step, "the model's answers to the validation tasks are not finite")
    if progress.record(accuracy, nll):
        run.checkpoint.best = run.weights()
    if 0 < run.recipe.patience <= progress.stale and run.step < run.steps:
        logger.warning("stopping at step %d: %d validations brought no gain", run.step, progress.stale)
        run.stop()
    run.tell("on_validation", entry)


def _finish(run: RunState) -> None:
    model, recipe, saved = run.model, run.recipe, run.checkpoint
    _validate(run)
    if skipped := saved.progress.skipped_tasks:
        logger.warning("%d tasks were skipped, as their loss or gradient was not finite", skipped)
    model.load_state_dict(saved.best, strict=False)
    run.tell("on_end")
    validated, saved.best = saved.best, run.weights()
    # A callback may just have changed the weights.
    is_start = saved.progress.best_step == 0 and all(v.equal(saved.best[k]) for k, v in validated.items())
    if is_start and run.steps:
        logger.warning("training brought no gain in validation, so the starting weights are kept")
        model.calibration = run.first_calibration
    # A run of no steps is there to calibrate, so only there does "none" remove a calibration.
    if run.valid is not None and (recipe.calibration != "none" or not run.steps):
        shifted = replace(Preparation.of(model, recipe), new_domains=1.0) if recipe.new_domains else None
        if run.stages and isinstance(run.stages[-1], PriorStage):
            model.calibration = run.stages[-1].calibration()
        else:
            model.calibration = calibrate(model, run.valid, recipe.calibration, shifted)
    suits = run.had_fallback if is_start or not run.step else _can_fall_back(model, recipe)
    if recipe.fallback and suits and run.step and not is_start:
        own = run.episodes if isinstance(run.episodes, Episodes) else run.valid or []
        model.usual_shrinkage = usual_shrinkage(model, own, run.step)
    model.architecture = model.architecture.with_fallback(recipe.fallback and suits)
    saved.progress.finished = True
    run.save()


def _can_fall_back(model: CNAPs, recipe: Recipe) -> bool:
    """Whether the model started as the frozen backbone. Published methods don't, and never decline."""
    generator = model.feature_adaptation_network
    starts_frozen = isinstance(generator, SharedFilm) or not getattr(generator, "adapts", True)
    suits = model.set_encoder is not None and part_name(type(model.head)) in _READY_HEADS
    return starts_frozen and suits and not recipe.unfreeze
