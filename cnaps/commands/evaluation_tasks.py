"""From the flags of `cnaps evaluate` to its tasks, and the validation data of its baselines."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from cnaps.commands.common import open_data, span
from cnaps.commands.options.evaluate import Evaluate
from cnaps.commands.options.shared import Data
from cnaps.compute import ranks
from cnaps.evaluation.task_list import load_tasks
from episodes import DataError, Dataset, Episodes, FixedTest, MissingSplit
from episodes.benchmarks import fixed_test, opening
from episodes.errors import log
from episodes.naming import split_named

_TASKS = 100
_LIMITS = "max_way", "max_support"

Chosen = tuple[list[Episodes], dict[str, object]]
"""The tasks of each dataset, and how they were chosen, for the summary's settings."""


def tested_tasks(options: Evaluate, data: Data, seed: int) -> Chosen:
    if options.protocol == "fixed-test":
        return _fixed_tests(options, data, seed)
    datasets = open_data(data, None if options.split == "all" else options.split)
    if options.replay:
        return [load_tasks(options.replay, datasets)], {"replay": options.replay}
    shape: tuple = span(options.way), span(options.shot), options.query
    way, shot, query = shape
    count = options.tasks or (opening.TASKS if data.benchmark else _TASKS)
    limits = {name: value for name in _LIMITS if (value := getattr(options, name)) is not None}
    kind = opening.Benchmark if data.benchmark else Episodes
    episodes: list = [kind([each], way, shot, query, seed, length=count, **limits) for each in datasets]
    shape = episodes[0].shape if data.benchmark else shape
    for name, fixed in zip(_LIMITS, shape, strict=False):
        if fixed and name in limits:
            raise ValueError(f"--{name} limits the variable protocol, and these tasks have a given shape")
    settings = {"way": shape[0] or "variable", "shot": shape[1] or "variable", "query": shape[2]}
    return episodes, {**settings, **limits, "tasks": count}


def validation_data(options: Evaluate, data: Data) -> list[Dataset]:
    """The valid split of each dataset that has one, unless the tested images include it."""
    if split_named(options.split) in (None, "valid"):
        return []
    found = []
    for source in data.sources:
        try:
            with quietly():
                if options.protocol == "fixed-test":
                    found += [each["valid"] for each in _image_splits(data, source) if "valid" in each]
                else:
                    found += open_data(data, "valid", [source])
        except MissingSplit:
            continue
        except DataError as error:
            log.warning(f"The baselines go without this validation split. {error}")
    return found


def _fixed_tests(options: Evaluate, data: Data, seed: int) -> Chosen:
    if data.benchmark:
        raise ValueError(f"{data.benchmark}'s splits have different classes, so it has no fixed test")
    if (tested := split_named(options.split)) not in ("valid", "test"):
        raise ValueError(f"a fixed test is scored on the valid or the test split, not on {options.split!r}")
    shots, seeds = options.shot or [], options.tasks or fixed_test.SEEDS
    episodes: list[Episodes] = []
    open_data(data, None)  # says what was understood, with any notices
    for source in data.sources:
        with quietly():  # here, splits are meant to share their classes
            opened = list(_image_splits(data, source))
        for splits in opened:
            if lacking := {"train", tested} - splits.keys():
                raise MissingSplit(f"a fixed test needs a {min(lacking)} split, and {source} has none")
            train, test = splits["train"], splits[tested]
            episodes.append(FixedTest(train, test, shots, seeds, seed, query=options.query))
            if ranks.rank() == 0:
                how = " (seeded: of each class, 50% train, 20% valid, 30% test)" * test.split_is_seeded
                print(f"{test.name}: {len(train):,} train images, {len(test):,} {tested} images{how}")
    sample = {"query": options.query} if options.query else {}
    return episodes, {"protocol": options.protocol, "shot": shots, "tasks": seeds, **sample}


def _image_splits(data: Data, source: str) -> Iterator[dict[str, Dataset]]:
    """Each dataset's own splits or, if it has none, a seeded split of its images."""
    own: dict[str, dict[str, Dataset]] = {}
    for whole in open_data(data, None, [source]):
        for split in whole.splits:
            if split not in own:
                own[split] = {each.name: each for each in open_data(data, split, [source])}
        splits = {split: own[split][whole.name] for split in whole.splits}
        yield splits or fixed_test.split_images(whole, data.split_seed)


@contextmanager
def quietly() -> Iterator[None]:
    """Without the notices that opening the data has given already."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
