"""The transfer recipe, which trains a model for domains that it will never see."""

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from cnaps.backbones.opening import BackboneSource
from cnaps.compute import ranks
from cnaps.config.recipe import Recipe, transfer_settings
from cnaps.config.settings import Architecture
from cnaps.model import CNAPs
from cnaps.training.trainer import train
from cnaps.training.validation import validation_tasks
from episodes import Dataset, Episodes, open_datasets

logger = logging.getLogger("cnaps")


def train_transfer(
    backbone: BackboneSource,
    domains: Sequence[Any],
    out: str | os.PathLike[str],
    *,
    resume: bool = False,
    overwrite: bool = False,
    workers: int = 0,
    device: str = "cpu",
    **changes: Any,
) -> CNAPs:
    """Train a new model for unseen domains, as `cnaps train --recipe transfer` does.

    Args:
        backbone: A hub name, a folder or a `Backbone`.
        domains: Sources for `open_datasets`. If none has a valid split, a fifth of them are left out instead.
        out: The run folder.
        resume: As in `train`, like `overwrite` and `workers`.
        device: Where to train.
        changes: Fields of `Recipe`, the parts that `CNAPs` takes, and `image_size`, `way`, `shot`, `query`
            and `valid_tasks`.

    Returns:
        The trained and calibrated model.

    Raises:
        ValueError: If there is a single domain without a valid split, or a part doesn't suit the recipe.

    Examples:
        >>> from cnaps.training import train_transfer
        >>> small = {"steps": 2, "image_size": 32, "valid_tasks": 1, "calibration": "global"}
        >>> model = train_transfer("timm/resnet18.a1_in1k", ["birds"], "runs/transfer", **small)
        >>> model.architecture.amounts
        (0.0, 1.0)
    """
    settings = transfer_settings(changes) | changes
    arguments = dict(settings.pop("arguments", {}))
    head = {name[5:]: settings.pop(name) for name in list(settings) if name.startswith("head.")}
    arguments["head"] = head | arguments.get("head", {})
    way, shot, query, count = map(settings.pop, ("way", "shot", "query", "valid_tasks"))
    names = ["image_size", *(field.name for field in fields(Architecture))]
    parts = {name: settings.pop(name) for name in names if name in settings}
    parts["arguments"] = {role: arguments.pop(role) for role in Architecture.PARTS if role in arguments}
    recipe = Recipe(**settings, arguments=arguments)
    training, validation = split_domains(domains, open_datasets, hold_out=count > 0)
    model = CNAPs(backbone, **parts, seed=recipe.seed).to(ranks.pick_device(str(device)))
    way, resize = way if "way" in changes else fitted_way(way, training), model.preprocessing.resize
    size = None if recipe.image_sizes else model.image_size
    episodes = Episodes(training, way, shot, query, recipe.seed, image_size=size, resize=resize)
    valid = validation_tasks(validation, count, model) if count else None
    return train(
        model, episodes, out, recipe, valid=valid, resume=resume, overwrite=overwrite, workers=workers
    )


def split_domains(
    sources: Iterable[Any], opened: Callable[[Any, str | None], list[Dataset]], hold_out: bool, seed: int = 0
) -> tuple[list[Dataset], list[Dataset]]:
    """The training and the validation domains. `opened(source, split)` gives a source's datasets."""
    found: dict[str, list[Dataset]] = {"train": [], "valid": []}
    for source in sources:
        whole = opened(source, None)
        found["train"] += [dataset for dataset in whole if not dataset.splits]
        for split in found:
            if any(split in dataset.splits for dataset in whole):
                found[split] += [dataset for dataset in opened(source, split) if not dataset.split_is_seeded]
    training, validation = found.values()
    if not training:
        raise ValueError("no domain has a train split, or comes without splits")
    if validation or not hold_out:
        # A training domain's other classes overrate FiLM, so they serve only where there is nothing else.
        return training, [dataset for dataset in validation if "train" not in dataset.splits] or validation
    if len(training) < 2:
        raise ValueError("the transfer recipe validates on other domains: give two or more, or a valid split")
    left_out = np.random.default_rng(seed).permutation(len(training))[: max(1, round(len(training) / 5))]
    validation = [training[position] for position in sorted(left_out)]
    logger.warning("left out for validation: %s", ", ".join(dataset.name for dataset in validation))
    return [dataset for dataset in training if dataset not in validation], validation


def fitted_way(way: Sequence[int], datasets: Iterable[Dataset]) -> list[int]:
    """A range of ways that starts low enough for the dataset with the fewest classes."""
    return [max(2, min(way[0], *(len(dataset.classes) for dataset in datasets))), way[-1]]
