"""A resume ends in the unbroken run's model, or in a refusal that loses nothing."""

import json
import random
import shutil
import signal
import socket
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from cnaps import CNAPs
from cnaps.evaluation import load_tasks, save_tasks
from cnaps.heads import LinearClassifierAdaptationNetwork
from cnaps.training import Callback, Recipe, train
from cnaps.training.checkpoint import Progress
from episodes import DataError, Episodes, open_dataset, pack
from episodes.identity import dataset_identity, differences, marked_classes

RECIPE = Recipe(steps=6, resplits=0, validate_every=4, calibration="none")


def draw(path, seed):
    """A BMP, so that all images have one size in bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    coarse = np.random.default_rng(seed).integers(256, size=(3, 3, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize((24, 24)).save(path)


def make_data(root, seed=0):
    for number, split in enumerate(["train"] * 4 + ["valid"] * 2 + ["test"] * 2):
        for image in range(8):
            draw(root / split / f"c{number}" / f"{image}.bmp", [seed, number, image])
    return root


@pytest.fixture
def data(tmp_path):
    return make_data(tmp_path / "data")


class StopAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_step(self, run, entry):
        if run.step == self.step:
            signal.raise_signal(signal.SIGINT)


def episodes(data, split, skip_corrupt=False, value_range=None, **options):
    dataset = open_dataset(data, split, skip_corrupt=skip_corrupt, value_range=value_range)
    return Episodes(dataset, **{"way": 2, "shot": 1, "query": 1, "image_size": 24} | options)


def run(model, data, out, stop=None, valid_tasks=2, skip_corrupt=False, **options):
    tasks = episodes(data, "train", skip_corrupt, **options)
    valid = episodes(data, "valid", skip_corrupt, length=valid_tasks)
    return train(model, tasks, out, RECIPE, valid=valid, resume=True, callbacks=[StopAt(stop)])


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def losses(out):
    lines = map(json.loads, (out / "log.jsonl").read_text().splitlines())
    return [line["loss"] for line in lines if "loss" in line]


def nudge(model):
    model.backbone = deepcopy(model.backbone)
    next(model.backbone.parameters()).data[0] += 1


# By a word of the refusal. Each changes the model or a copy of the data, or gives other arguments.
CHANGES = {
    "training.*other images.*c1": lambda model, data: draw(data / "train/c1/3.bmp", 99),
    "validation.*other images.*c4": lambda model, data: draw(data / "valid/c4/8.bmp", 99),
    "other images.*c2": lambda model, data: (data / "train/c2/0.bmp").unlink(),
    "lacks.*c3.*gained.*c9": lambda model, data: shutil.move(data / "train/c3", data / "train/c9"),
    "backbone": lambda model, data: nudge(model),
    "shot": lambda *_: {"shot": 2},
    "seed": lambda *_: {"seed": 1},
    "augment": lambda *_: {"augment": True},
    "value_range": lambda *_: {"value_range": (0, 127)},
    "number of tasks": lambda *_: {"valid_tasks": 3},
}


@pytest.mark.parametrize("seed", range(2))
def test_random_stops_changes_and_resumes(new_model, data, tmp_path, seed):
    rng, out = random.Random(seed), tmp_path / "run"
    run(new_model(), data, tmp_path / "whole")
    for stop in sorted(rng.sample(range(1, 7), 3)):
        with pytest.raises(KeyboardInterrupt):
            run(new_model(), data, out, stop)
        assert CNAPs.load(out).trained_on["finished"] is False
        before = files(out)
        for clue in rng.sample(list(CHANGES), 7):
            model, copy = new_model(), shutil.copytree(data, tmp_path / "changed")
            options = CHANGES[clue](model, copy)
            with pytest.raises(ValueError, match=clue):
                run(model, copy, out, **options if isinstance(options, dict) else {})
            assert files(out) == before
            shutil.rmtree(copy)
        data = data.rename(tmp_path / f"moved{stop}")
        draw(data / f"test/c6/new{stop}.bmp", stop)
    assert run(new_model(), data, out).trained_on["finished"]
    assert files(out)["model.safetensors"] == files(tmp_path / "whole")["model.safetensors"]
    assert losses(out) == losses(tmp_path / "whole")


def test_other_listed_tasks_are_refused(new_model, data, tmp_path):
    first, second = (list(episodes(data, "train", length=6, seed=seed)) for seed in range(2))
    model = train(new_model(), first, tmp_path / "run", RECIPE, valid=first[:1])
    assert marked_classes(open_dataset(data), model.trained_on["train"]) == ["c0", "c1", "c2", "c3"]
    for tasks, valid, clue in ((second, first[:1], "training"), (first, second[:1], "validation")):
        with pytest.raises(ValueError, match=clue):
            train(new_model(), tasks, tmp_path / "run", RECIPE, valid=valid, resume=True)


@pytest.mark.parametrize("remedy", ["repair", "delete", "skip"])
def test_an_unreadable_image_loses_no_step(new_model, data, tmp_path, remedy):
    tasks, out = episodes(data, "train"), tmp_path / "run"
    drawn = [{*plan.support_ids, *plan.query_ids} for plan in map(tasks.plan, range(4))]
    broken = Path(tasks.datasets[0].locate(min(drawn[3].difference(*drawn[:3]))))
    whole = broken.read_bytes()
    broken.write_bytes(whole[:200])
    with pytest.raises(DataError, match=f"{broken.name}.*--skip_corrupt"):
        run(new_model(), data, out)
    taken = losses(out)
    assert len(taken) == CNAPs.load(out).trained_on["step"] == 3
    with pytest.raises(ValueError, match="shot"):
        run(new_model(), data, out, shot=2)
    with pytest.raises(ValueError, match="other images"):  # a repair replaces no whole class
        run(new_model(), make_data(tmp_path / "swapped", seed=2), out)
    if remedy == "repair":
        broken.write_bytes(whole)
    elif remedy == "delete":
        broken.unlink()
    else:
        (data / "valid/c4/0.bmp").write_bytes(whole[:200])
    with pytest.raises(KeyboardInterrupt):
        run(new_model(), data, out, stop=5, skip_corrupt=remedy == "skip")
    with pytest.raises(ValueError, match="other images"):  # the next stop excuses nothing
        run(new_model(), make_data(tmp_path / "other", seed=1), out)
    run(new_model(), data, out, skip_corrupt=remedy == "skip")
    assert losses(out)[:3] == taken and len(losses(out)) == 6
    if remedy == "repair":
        run(new_model(), data, tmp_path / "whole")
        assert losses(out) == losses(tmp_path / "whole")


def test_a_model_knows_its_classes_after_packing_and_more_training(new_model, data, tmp_path):
    other = make_data(tmp_path / "other", seed=1)
    run(new_model(), data, tmp_path / "first")
    seen = CNAPs.load(tmp_path / "first").trained_on
    packed = open_dataset(pack(data.rename(tmp_path / "moved"), tmp_path / "packed.h5", image_size=16))
    assert marked_classes(packed, seen["train"]) == ["c0", "c1", "c2", "c3"]
    assert marked_classes(packed, seen["valid"]) == ["c4", "c5"]
    assert marked_classes(open_dataset(other), seen["train"]) == []
    seen = run(CNAPs.load(tmp_path / "first"), other, tmp_path / "second").trained_on
    assert [len(marked_classes(each, seen["train"])) for each in (packed, open_dataset(other))] == [4, 4]


def test_a_packed_split_is_known_by_content_and_not_by_position(data, tmp_path):
    def identities():
        packed = pack(data, tmp_path / "data.h5", image_size=8, overwrite=True)
        return [dataset_identity(open_dataset(packed, split)) for split in ("train", "test")]

    before = identities()
    draw(data / "train/c0/00.bmp", 99)
    assert list(map(differences, before, identities())) == [["data has other images in 1 class (c0)"], []]


def test_a_part_that_could_not_be_loaded_is_refused_untrained(new_model, data, tmp_path):
    class Activated(LinearClassifierAdaptationNetwork):
        def __init__(self, width, activation):
            super().__init__(width)

    grown = new_model()
    grown.head.extra = torch.nn.Linear(1, 1)
    for model in (new_model(head=Activated(grown.backbone.width, torch.tanh)), grown):
        with pytest.raises(ValueError, match="couldn't be loaded.*head"):
            run(model, data, tmp_path / "run")
        assert not list(tmp_path.glob("run/*.safetensors"))


def test_saved_tasks_serve_for_validation(new_model, data, tmp_path):
    def saved(seed):
        save_tasks(episodes(data, "valid", length=2, seed=seed), tmp_path / f"{seed}.json")
        return load_tasks(tmp_path / f"{seed}.json", open_dataset(data, "valid"), image_size=24)

    train(new_model(), episodes(data, "train"), tmp_path / "run", RECIPE, valid=saved(0))
    with pytest.raises(ValueError, match="validation"):
        train(new_model(), episodes(data, "train"), tmp_path / "run", RECIPE, valid=saved(1), resume=True)


def test_a_perfect_nll_stays_the_best():
    progress = Progress()
    progress.record(1.0, 0.0)
    progress.step = 1
    assert not progress.record(1.0, 0.5)


def test_a_signal_that_kills_the_workers_still_saves(new_model, data, tmp_path):
    def dying():
        yield from episodes(data, "train", length=2)
        signal.raise_signal(signal.SIGTERM)
        raise RuntimeError("DataLoader worker exited unexpectedly")

    with pytest.raises(KeyboardInterrupt, match="saved at step 2"):
        train(new_model(), dying(), tmp_path / "run", RECIPE)
    assert CNAPs.load(tmp_path / "run").trained_on["step"] == 2


TWO_RUNS = """
from cnaps import CNAPs
from cnaps.training import Recipe, train
from episodes import Episodes, open_dataset

tasks = Episodes(open_dataset("data", "train"), 2, 1, 1, image_size=24)
for out in ("first", "second"):
    train(CNAPs.load("start"), tasks, out, Recipe(steps=2, resplits=0, tasks_per_step=2))
"""


def test_python_joins_torchruns_processes_for_each_run(new_model, data, tmp_path):
    new_model().save(tmp_path / "start")
    (tmp_path / "two_runs.py").write_text(TWO_RUNS)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
    subprocess.run([sys.executable, *torchrun, "two_runs.py"], cwd=tmp_path, check=True, timeout=200)
    recipe = Recipe(steps=2, resplits=0, tasks_per_step=2)
    train(new_model(), episodes(data, "train"), tmp_path / "alone", recipe)
    for out in ("first", "second"):
        assert losses(tmp_path / out) == pytest.approx(losses(tmp_path / "alone"), abs=1e-4)
