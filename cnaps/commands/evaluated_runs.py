"""What `cnaps evaluate` takes from the runs that its models came from."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from cnaps.commands.common import open_data
from cnaps.commands.evaluation_tasks import quietly
from cnaps.commands.options.shared import Data
from cnaps.compute import ranks
from cnaps.config.settings import CHECKPOINT_FILE
from cnaps.model import CNAPs
from cnaps.storage.container import damage_blamed_on
from cnaps.storage.models import MODEL_FILE, model_file
from cnaps.training.checkpoint import Checkpoint
from cnaps.training.run import SPLITS_FILE
from episodes import Dataset
from episodes.identity import marked_classes
from episodes.outputs import is_ours


def with_own_split(data: Data, models: dict[str, CNAPs], is_seed_given: bool) -> Data:
    """The data under the seed that split it for these models. Older models get their run's record."""
    for name, model in models.items():
        if not model.trained_on and (file := model_file(name)).name == MODEL_FILE:
            model.trained_on = _older_record(file.parent, data)
    marks = [(name, mark) for name, model in models.items() for mark in model.trained_on.get("train", [])]
    marks = [(name, mark) for name, mark in marks if mark.get("split_seed") is not None]
    if is_seed_given or all(mark["split_seed"] == data.split_seed for _, mark in marks):
        return data
    unsplit = [dataset for dataset in _whole(data) if not dataset.splits]
    seeds = {
        mark["split_seed"]: name
        for name, mark in marks
        if any(marked_classes(dataset, [mark]) for dataset in unsplit)
    }
    said = ", ".join(f"{name} with --split_seed {seed}" for seed, name in seeds.items())
    if len(seeds) > 1:
        raise ValueError(f"the models were trained on different splits ({said}): evaluate them one at a time")
    if seeds and ranks.rank() == 0:
        print(f"The split is that of {said}", flush=True)
    return replace(data, split_seed=next(iter(seeds), data.split_seed))


def _older_record(run: Path, data: Data) -> dict[str, Any]:
    """What a model now carries. splits.json has only names, so renamed data is known by its classes."""
    record: dict[str, Any] = {"train": [], "valid": []}
    with suppress(OSError, ValueError):  # a model needs no checkpoint
        record["finished"] = Checkpoint.read(run / CHECKPOINT_FILE).progress.finished
    if is_ours(file := run / SPLITS_FILE, "run"):
        datasets = _whole(data)
        with damage_blamed_on(file):
            stored = json.loads(file.read_bytes())
            for name, splits in stored["datasets"].items():
                every = set().union(*splits.values())
                for alias in {name, *(each.name for each in datasets if every <= set(each.classes))}:
                    for use in ("train", "valid"):
                        classes: dict[str, list] = {each: [] for each in splits.get(use, ())}
                        record[use].append(
                            {"name": alias, "classes": classes, "split_seed": stored["split_seed"]}
                        )
    return record


def _whole(data: Data) -> list[Dataset]:
    with quietly():
        return open_data(replace(data, min_images=1, skip_corrupt=False), None, data.sources)
