"""`cnaps train`."""

import json
import logging
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from cnaps.backbones.opening import sources_of
from cnaps.commands import invocation
from cnaps.commands.common import open_data, set_up, span
from cnaps.commands.config_files import as_flags, config_text
from cnaps.commands.options.shared import Data, Machine, Sampling
from cnaps.commands.options.train import Train
from cnaps.compute import ranks
from cnaps.config.parts import part_arguments
from cnaps.config.recipe import Recipe
from cnaps.config.settings import CHECKPOINT_FILE, CONFIG_FILE, SHIPPED, Architecture
from cnaps.model import CNAPs
from cnaps.storage.models import MODEL_FILE, model_file, shipped_path
from cnaps.training import train
from cnaps.training.checkpoint import Checkpoint
from cnaps.training.run import SPLITS_FILE, RunFolder, claimed
from cnaps.training.transfer import fitted_way, split_domains
from cnaps.training.validation import validation_tasks
from episodes import Dataset, Episodes, MissingSplit

logger = logging.getLogger("cnaps")

Splits = dict[str, dict[str, list[str]]]

_TASK_FLAGS = ["way", "shot", "query", "variable", "max_way", "max_support", "weights", "augment"]
_TASK_FLAGS += ["valid_tasks", "split_seed", "benchmark"]


def run(
    options: Train, data: Data, parts: Architecture, recipe: Recipe, sampling: Sampling, machine: Machine
) -> None:
    out, device = Path(options.out).expanduser(), ranks.pick_device(machine.device)
    start = None if options.model is None else model_file(options.model)
    inputs = [*data.sources, parts.backbone, start]
    with ranks.joined(device):
        # Whatever `train` would refuse of the folder is refused before the data is opened.
        with claimed(out, options.resume, options.overwrite, inputs) as folder:
            training, validation, splits = (_domains if options.recipe == "transfer" else _splits)(
                data, options
            )
            if folder.resumes and parts.adaptation == "none" and parts.taps:
                # An earlier release's config says that such a run has taps, and its checkpoint knows better.
                parts = replace(parts, taps=ranks.from_first(folder.read).identity["settings"]["taps"])
            part_flags = as_flags(parts) if start is None else _asked_for(parts)
            model = _new_model(parts, recipe) if start is None else _loaded_model(start, part_flags, folder)
            folder.restore_preprocessing(model)
        set_up(model, machine, device, sampling, options.image_size)
        if options.recipe == "transfer" and "way" not in invocation.current.given:
            options = replace(options, way=fitted_way(options.way, training))
        episodes, valid = _tasks(training, validation, options, recipe, model)

        flags = as_flags(options) | as_flags(data) | part_flags | as_flags(recipe)
        notes = {CONFIG_FILE: _config_text(flags | as_flags(sampling) | as_flags(machine))}
        if splits:
            record = {"format_version": 1, "split_seed": data.split_seed, "datasets": splits}
            notes[SPLITS_FILE] = json.dumps(record, indent=1) + "\n"
        # With these, a refused resume names the flag that changed.
        settings = (
            {name: flags[name] for name in _TASK_FLAGS} | data.hints() | {"image_size": model.image_size}
        )
        how = {name: flags[name] for name in ("resume", "overwrite", "workers")}
        train(model, episodes, out, recipe, valid=valid, settings=settings, notes=notes, **how)
        if ranks.rank() == 0:
            best = Checkpoint.read(out / CHECKPOINT_FILE).progress.best_accuracy
            print(f"The model is in {out}" + ("" if best is None else f" (validation accuracy {best:.1%})"))


def _asked_for(parts: Architecture) -> dict[str, Any]:
    """The flags of the model's parts that the user gave."""
    given, flags = invocation.current.given, as_flags(parts)
    asked = {name: value for name, value in flags.items() if name in given and value is not None}
    # The config files of earlier releases' runs have no recipe, and spell out defaults that had no effect.
    if (old_config := given.get("lite_images")) and given.get("recipe") != old_config:
        for name, default in [*as_flags(Architecture()).items(), ("head", "linear")]:
            if given.get(name) == old_config and asked.get(name) == default:
                del asked[name]
    return asked


def _new_model(parts: Architecture, recipe: Recipe) -> CNAPs:
    model = CNAPs(**asdict(parts), seed=recipe.seed)
    if not (model.backbone.pretrained or recipe.unfreeze):
        logger.warning("this backbone has random weights: --unfreeze %d trains them", model.backbone.stages)
    return model


def _loaded_model(file: Path, asked: dict[str, Any], folder: RunFolder) -> CNAPs:
    # A shipped model may have been another when the run began. The run's own has the parts of that time.
    is_replaceable = folder.resumes and file in list(map(shipped_path, SHIPPED))
    is_replaceable &= (folder.place / MODEL_FILE).exists()
    model = CNAPs.load(folder.place if is_replaceable else file, backbone=asked.get("backbone"))
    arguments = model.architecture.arguments | {"backbone": part_arguments(model.backbone) or {}}
    # A run's config has the amounts from before it added its fallback.
    own = as_flags(
        replace(model.architecture.with_fallback(0 in asked.get("amounts", ())), arguments=arguments)
    )
    for name, value in asked.items():
        if name != "backbone" and value != own.get(name):  # the backbone was checked by its weights
            has = f", which has {own[name]}" if name in own else ""
            raise ValueError(f"--{name} describes a new model, and can't change the one in {file}{has}")
    return model


def _splits(data: Data, options: Train) -> tuple[list[Dataset], list[Dataset], Splits]:
    """The training and validation classes, and a record of the splits that a seed drew."""
    training, validation = open_data(data, "train"), []
    for source in data.sources if options.valid_tasks else ():
        if not (found := _if_any(data, source, "valid")):
            logger.warning("%s has no validation classes", source)
        validation += found
    splits: Splits = {}
    if any(dataset.split_is_seeded for dataset in training):
        every_class = replace(data, min_images=1, skip_corrupt=False)
        for split, source in product(("train", "valid", "test"), data.sources):
            for dataset in _if_any(every_class, source, split):
                if dataset.split_is_seeded:
                    splits.setdefault(dataset.name, {})[split] = dataset.classes
    return training, validation, splits


def _if_any(data: Data, source: str, split: str | None) -> list[Dataset]:
    try:
        return open_data(data, split, [source])
    except MissingSplit:
        return []


def _domains(data: Data, options: Train) -> tuple[list[Dataset], list[Dataset], Splits]:
    """As `_splits`, for the transfer recipe."""
    found = split_domains(data.sources, partial(_if_any, data), options.valid_tasks > 0, data.split_seed)
    splits: Splits = {}
    for split, datasets in zip(("train", "valid"), found, strict=True):
        for dataset in datasets:
            splits.setdefault(dataset.name, {})[split] = dataset.classes
            if ranks.rank() == 0:
                print(f"{split}: {dataset.describe()}", flush=True)
    return *found, splits


def _tasks(
    training: list[Dataset], validation: list[Dataset], options: Train, recipe: Recipe, model: CNAPs
) -> tuple[Episodes, Episodes | None]:
    """Validation tasks have the training's shape, with fewer ways where a dataset has few classes."""
    shape: dict[str, Any] = {"max_way": options.max_way, "max_support": options.max_support}
    if not options.variable:
        shape |= {"way": span(options.way), "shot": span(options.shot), "query": options.query}
    shape["resize"], size = model.preprocessing.resize, None if recipe.image_sizes else model.image_size
    episodes = Episodes(
        training, seed=recipe.seed, weights=options.weights, augment=options.augment, image_size=size, **shape
    )
    if not options.valid_tasks:
        return episodes, None
    if options.recipe == "transfer":
        return episodes, validation_tasks(validation, options.valid_tasks, model)
    for dataset in validation:
        if len(dataset.classes) < 2:
            logger.warning("%s has one validation class, and a task needs two", dataset.name)
    if not (usable := [dataset for dataset in validation if len(dataset.classes) > 1]):
        logger.warning("there are no validation tasks: the last weights are kept, uncalibrated")
        return episodes, None
    fewest = min(len(dataset.classes) for dataset in usable)
    ends = [5, options.max_way] if options.variable else options.way
    if fewest < ends[0]:
        shape["way"] = fewest, ends[-1]
    return episodes, Episodes(usable, image_size=model.image_size, length=options.valid_tasks, **shape)


def _config_text(values: dict[str, Any]) -> str:
    for name in ("out", "resume", "overwrite"):
        del values[name]
    # Absolute, so that the run resumes from any folder.
    for name in values.keys() & {"model", "backbone", "root"}:
        if values[name]:
            paths = {each: Path(str(each)).expanduser() for each in sources_of(values[name])}
            values[name] = "+".join(str(p.absolute() if p.exists() else each) for each, p in paths.items())
    values["data"] = [str(Path(source).expanduser().absolute()) for source in values["data"]]
    return config_text(values)
