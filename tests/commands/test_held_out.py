"""An evaluation tests only what a model hasn't seen, and goes on only with what it began with."""

import json
import shutil
import time
from itertools import cycle

import numpy as np
import pytest
import torch
from PIL import Image

from cnaps import CNAPs
from cnaps.baselines import SimpleShot
from cnaps.commands.main import main
from cnaps.ensemble import Ensemble
from cnaps.evaluation import evaluate, load_tasks, save_tasks
from cnaps.training.checkpoint import Checkpoint
from episodes import Episodes, open_dataset, pack
from episodes.identity import class_marks

SHAPE = ["--way", 2, "--shot", 1, "--query", 2, "--tasks", 4]


@pytest.fixture(autouse=True)
def in_a_folder_without_charts(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("cnaps.evaluation.charts.svg", lambda *_: b"")


@pytest.fixture(scope="module")
def runs(tmp_path_factory, write_classes, tiny_resnet):
    """Two folders without splits, and runs on them under two seeds and under the transfer recipe."""
    root = tmp_path_factory.mktemp("runs")
    a, b = (write_classes(root / n, [f"{n}{k}" for k in range(15)], 12, s) for s, n in enumerate("ab"))
    plain = ["--data", a, "--way", 2, "--shot", 1, "--valid_tasks", 1]
    transfer = ["--recipe", "transfer", "--data", a, b, "--valid_tasks", 0]
    small = ["--backbone", tiny_resnet, "--image_size", 24, "--steps", 1, "--workers", 0]
    for name, flags in {"zero": plain, "one": [*plain, "--split_seed", 1], "transfer": transfer}.items():
        words = ["train", *flags, *small, "--calibration", "none", "--out", root / name]
        assert main(list(map(str, words))) == 0
    return root


@pytest.fixture
def tested(command, tmp_path):
    def run(*flags, fails=None):
        command("evaluate", *SHAPE, "--out", "report", "--overwrite", *flags, fails=fails)
        return fails or json.loads((tmp_path / "report/summary.json").read_text())

    return run


def classes_in(summary):
    return {name for m in summary["models"].values() for d in m["datasets"].values() for name in d["classes"]}


def as_an_older_run(run, copy):
    model = CNAPs.load(shutil.copytree(run, copy))
    model.trained_on = {}
    model.save(copy / "model.safetensors")
    return copy


@pytest.mark.parametrize("form", ["as it was", "renamed", "packed", "older run"])
def test_the_runs_own_split_is_tested(runs, tested, tmp_path, form):
    model, data = shutil.copy(runs / "one/model.safetensors", "copied.safetensors"), runs / "a"
    if form == "packed":
        pack(data, data := tmp_path / "other.h5", image_size=16)
    elif form != "as it was":
        data = shutil.copytree(data, tmp_path / "other")
    if form == "older run":
        model = as_an_older_run(runs / "one", tmp_path / "older")
    summary = tested("--model", model, "--data", data)
    assert classes_in(summary) <= set(open_dataset(runs / "a", "test", split_seed=1).classes)
    tested("--model", model, "--data", data, "--split_seed", 0, fails="was trained on")


def test_seen_classes_are_tested_only_when_asked_for(runs, tested):
    data = ["--data", runs / "a"]
    tested("--model", runs / "zero", runs / "one", *data, fails="different splits")
    for split in ("test", "valid"):
        tested("--model", runs / "transfer", *data, "--split", split, fails="was trained on")
    for run, *flags in (
        ["transfer", "--split", "all"],
        ["transfer", "--allow_seen"],
        ["one", "--split", "valid"],
    ):
        assert "on tested classes of a" in tested("--model", runs / run, *data, *flags)["notes"][-1]
    assert tested("--model", runs / "one", "--data", runs / "b")["settings"]["split_seed"] == 0


def test_python_refuses_seen_classes_too(runs):
    model = CNAPs.load(runs / "transfer")
    tasks = Episodes(open_dataset(runs / "a", "test"), 2, 1, 1, length=1)
    for method, given in (model, tasks), (model, list(tasks)), (Ensemble([model, model]), tasks):
        with pytest.raises(ValueError, match="was trained on"):
            evaluate(method, given)
    assert "was trained on" in evaluate(model, tasks, allow_seen=True)["notes"][-1]


def test_an_unfinished_run_is_refused(runs, tested, tmp_path):
    model = CNAPs.load(runs / "zero")
    model.trained_on["finished"] = False
    model.save("stopped.safetensors")
    file = as_an_older_run(runs / "zero", tmp_path / "older") / "checkpoint.safetensors"
    checkpoint = Checkpoint.read(file)
    checkpoint.progress.finished = False
    checkpoint.write(file)
    for name in ("stopped.safetensors", "older"):
        tested("--model", name, "--data", runs / "a", fails="--allow_unfinished")
    assert "unfinished" in tested("--model", "older", "--data", runs / "a", "--allow_unfinished")["notes"][-1]


def test_the_variable_protocol_takes_its_limits(command, birds, tiny_resnet, tmp_path):
    line = ["evaluate", "--frozen", "ridge", "--backbone", tiny_resnet, "--image_size", 24, "--data", birds]
    line += ["--tasks", 3, "--max_way", 6, "--max_support", 9, "--out", "report"]
    command(*line, "--way", 3, fails="--max_way limits the variable protocol")
    command(*line)
    rows = [row.split(",") for row in (tmp_path / "report/tasks.csv").read_text().splitlines()[1:]]
    assert len(rows) == 3 and all(int(row[3]) <= 6 and int(row[5]) <= 9 for row in rows)


def test_a_resume_needs_the_same_pixels_wherever_they_are(write_classes, tiny_resnet, tmp_path):
    data, budget = write_classes(tmp_path / "d", "abc", 4), [0]
    model = CNAPs(tiny_resnet, "none", "ridge", image_size=24)

    def guess(support, labels, query):
        budget.pop()
        return torch.full((len(query), 3), 1 / 3)

    def run(data, out="out", form=lambda tasks: tasks, **hints):
        tasks = Episodes(open_dataset(data, **hints), 3, 2, 2, length=2)
        return evaluate({"guess": guess, "model": SimpleShot(model)}, form(tasks), out, resume=True)

    for out, form in ("out", lambda tasks: tasks), ("loaded", list):
        budget[:] = [0]
        with pytest.raises(IndexError):
            run(data, out, form)
    with pytest.raises(ValueError, match="value_range was None"):
        run(data, value_range=(0, 127))
    model.fast = True
    with pytest.raises(ValueError, match="fast was False"):
        run(data)
    model.fast, moved = False, shutil.copytree(data, tmp_path / "moved/d")
    Image.fromarray(np.asarray(Image.open(data / "b/1.png")) // 2).save(data / "b/1.png")
    with pytest.raises(ValueError, match="other images in 1 class"):
        run(data)
    with pytest.raises(ValueError, match="isn't the one"):
        run(data, "loaded", list)
    budget.append(0)
    assert run(moved)["models"]["guess"]["mean"]["tasks"] == 2


def test_a_replay_gives_the_same_images_or_is_refused(write_classes, tmp_path, caplog):
    def packed():
        pack(tmp_path / "d", "d.h5", image_size=16, overwrite=True)
        return open_dataset("d.h5")

    def queries(tasks):
        return torch.cat([task.query for task in tasks])

    data = write_classes(tmp_path / "d", "abc", 4)
    tasks = Episodes(packed(), 3, 2, 2, image_size=16, length=2)
    save_tasks(tasks, "tasks.json")
    before, older = queries(tasks), json.loads((tmp_path / "tasks.json").read_text()) | {"format_version": 1}
    del older["datasets"][0]["signs"]
    (tmp_path / "older.json").write_text(json.dumps(older))
    assert queries(load_tasks("older.json", packed(), image_size=16)).equal(before)
    assert "positions" in caplog.text
    Image.open(data / "a/0.png").rotate(90).save(data / "a/00.png")
    assert queries(load_tasks("tasks.json", packed(), image_size=16)).equal(before)
    (data / "b/1.png").unlink()
    with pytest.raises(ValueError, match="is gone from the class 'b'"):
        load_tasks("tasks.json", packed())


def test_arrays_that_both_count_their_labels_from_zero_are_told_by_their_images(tiny_resnet):
    pixels = np.random.default_rng(0).integers(256, size=(2, 4, 8, 8), dtype="uint8")
    seen, new = (open_dataset((each, [0, 1] * 2)) for each in pixels)
    model = CNAPs(tiny_resnet, "none", "ridge", image_size=24)
    model.trained_on = {"train": [class_marks(seen)]}
    tasks = Episodes(new, 2, 1, 1, length=1)
    assert evaluate(model, tasks)["notes"] == evaluate(model, list(tasks))["notes"] == []
    with pytest.raises(ValueError, match="was trained on"):
        evaluate(model, Episodes(seen, 2, 1, 1, length=1))
    with pytest.raises(ValueError, match="num_tasks"):
        evaluate(model, cycle(tasks))


def test_every_frozen_method_is_charged_for_the_features_that_they_share(birds, tiny_resnet):
    model = CNAPs(tiny_resnet, "none", "ridge", image_size=24)
    next(model.backbone.net.children()).register_forward_hook(lambda *_: time.sleep(0.1))
    tasks = Episodes(open_dataset(birds, "test"), 2, 1, 1, length=1)
    other = CNAPs(model.backbone, "none", "prototype", image_size=24)
    summary = evaluate({"head": model, "other": other, "simpleshot": SimpleShot(model)}, tasks)
    assert all(entry["mean"]["seconds"] > 0.099 for entry in summary["models"].values())
