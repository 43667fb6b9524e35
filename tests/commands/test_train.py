import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from cnaps import CNAPs
from cnaps.uncertainty import DropBlock

RECIPES = sorted((Path(__file__).parents[2] / "scripts" / "recipes").glob("*.yaml"))


def test_the_saved_config_repeats_the_run(command, trained_run, tmp_path):
    names = {"model.safetensors", "checkpoint.safetensors", "log.jsonl", "config.yaml"}
    assert {path.name for path in trained_run.iterdir()} == names
    command("train", "--config", trained_run / "config.yaml", "--out", tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == (trained_run / "model.safetensors").read_bytes()


def test_a_run_is_never_replaced_or_changed_unasked(command, train_flags, trained_run, tmp_path):
    run = shutil.copytree(trained_run, tmp_path / "run")
    files = {path: path.read_bytes() for path in run.iterdir()}
    command("train", *train_flags, "--out", run, fails="already holds a run")
    command("train", "--out", run, "--resume", "--shot", 3, fails="started with shot = [2], not [3]")
    command("train", *train_flags, "--out", run, "--overwrite", "--model", run, fails="also an input")
    command("train", *train_flags, "--out", run, "--overwrite", "--way", 99, fails="99")
    command("train", "--out", run, "--resume")
    assert files == {path: path.read_bytes() for path in run.iterdir()}


def test_training_starts_from_a_model_and_saves_its_noise(command, train_flags, trained_run, tmp_path):
    noise = ["--noise.method", "DropBlock", "--noise.rate", 0.2, "--noise.block_size", 2]
    command("train", *train_flags, "--model", trained_run, "--steps", 0, *noise, "--out", tmp_path / "again")
    again = CNAPs.load(tmp_path / "again")
    weights = [dict(model.named_parameters()) for model in (again, CNAPs.load(trained_run))]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert again.noise == DropBlock(rate=0.2, block_size=2)


@pytest.mark.parametrize(
    ("name", "value"),
    [("head", "linear"), ("head", "ridge"), ("generator", "compact"), ("amounts", 1), ("taps", "true")],
)
def test_a_flag_that_the_model_contradicts_is_refused(
    command, train_flags, tiny_resnet, tmp_path, name, value
):
    start = CNAPs(tiny_resnet, head="evidence", generator="shared", amounts=(0, 1), taps=False)
    start.save(tmp_path / "start.safetensors")
    (tmp_path / "parts.yaml").write_text(f"{name}: {value}")
    flags = ["train", *train_flags, "--model", tmp_path / "start.safetensors", "--out", tmp_path / "run"]
    command(*flags, f"--{name}", value, fails=f"--{name} describes a new model")
    command(*flags, "--config", tmp_path / "parts.yaml", fails=f"--{name} describes a new model")
    assert not (tmp_path / "run").exists()


def test_a_models_settings_survive_training_and_its_config_repeats_it(command, birds, tiny_resnet, tmp_path):
    start = CNAPs(tiny_resnet, head="ridge", generator="shared", image_size=24, noise=DropBlock(rate=0.2))
    start.photo_size = 40
    start.save(tmp_path / "start.safetensors")
    flags = ["--data", birds, "--way", 2, "--steps", 1, "--valid_tasks", 1, "--workers", 0]
    flags += ["--image_sizes", 16, "--head", "ridge"]
    command("train", *flags, "--model", tmp_path / "start.safetensors", "--out", tmp_path / "a")
    command("train", "--config", tmp_path / "a" / "config.yaml", "--out", tmp_path / "b")
    before, after = CNAPs.load(tmp_path / "start.safetensors"), CNAPs.load(tmp_path / "b")
    after.fallback = None  # training adds one if its step beats the starting weights
    for name in ("image_size", "photo_size", "noise", "trains_with_noise", "preprocessing", "architecture"):
        assert getattr(after, name) == getattr(before, name)


def test_a_mixture_of_kinds_trains_and_evaluates_and_its_split_is_recorded(
    command, train_flags, birds, write_classes, tmp_path
):
    loose = write_classes(tmp_path / "loose", [f"c{number}" for number in range(25)], 4)
    rows = [f"{path.relative_to(tmp_path)};{path.parent.name}" for path in sorted(loose.glob("*/*"))]
    (tmp_path / "table.csv").write_text("\r\n".join(["Path;Label", *rows]), encoding="utf-8-sig")
    command("pack", birds, tmp_path / "packed.h5", "--image_size", 24)
    data = ["--data", loose, tmp_path / "table.csv", tmp_path / "packed.h5"]
    command(
        "train",
        *train_flags,
        *data,
        "--weights",
        1,
        2,
        1,
        "--augment",
        "--steps",
        4,
        "--out",
        tmp_path / "run",
    )

    splits = json.loads((tmp_path / "run" / "splits.json").read_text())["datasets"]
    assert splits.keys() == {"loose", "table"}
    assert sorted(sum(splits["loose"].values(), [])) == sorted(path.name for path in loose.iterdir())
    table = command(
        "evaluate", "--model", tmp_path / "run", *data, "--tasks", 2, "--out", tmp_path / "report"
    )
    assert all(name in table for name in ("loose", "table", "birds"))


def test_records_train_and_evaluate_on_the_variable_protocol(command, train_flags, shared, tmp_path):
    data = ["--data", shared / "conformance" / "records" / "vgg_flower"]
    command("train", *train_flags, *data, "--variable", "--steps", 2, "--out", tmp_path / "run")
    table = command(
        "evaluate", "--model", tmp_path / "run", *data, "--tasks", 2, "--out", tmp_path / "report"
    )
    assert "vgg_flower" in table


def test_training_without_validation_classes_says_so(command, train_flags, birds, tmp_path, caplog):
    shutil.copytree(birds / "train", tmp_path / "data" / "train")
    command("train", *train_flags, "--data", tmp_path / "data", "--steps", 1, "--out", tmp_path / "run")
    assert "no validation tasks" in caplog.text


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.name)
def test_every_recipe_runs(command, train_flags, recipe, tmp_path):
    small = ["--steps", 1, "--tasks_per_step", 1, "--image_sizes", 24]
    command("train", "--config", recipe, *train_flags, *small, "--out", tmp_path)
    saved, given = (yaml.safe_load(path.read_text()) for path in (tmp_path / "config.yaml", recipe))
    kept = {name for name in given if f"--{name}" not in train_flags + small}
    assert {name: saved[name] for name in kept} == {name: given[name] for name in kept}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--steps", "many"], "steps"),
        (["--steps", -1], "steps must be at least 0"),
        (["--head", "nope"], "unknown head 'nope'"),
        (["--shot", 50], "birds"),
        (["--way", 1], "two"),
        (["--way", 2, 3, 4], "way must be a number or a range"),
        (["--data", "absent"], "no such file"),
        (["--noise.rate", 1.5], "rate must be"),
        (["--noise.block_size", 2], "no setting named block_size"),
        (["--samples", 2, "--noise.placement", "custom", "--noise.layers", 99], "99"),
        (["--device", "tpu"], "unknown device"),
        (["--plugins", "absent_module"], "absent_module"),
        (["--config", "absent.yaml"], "absent.yaml"),
    ],
)
def test_bad_settings_get_a_message_and_leave_no_run(command, train_flags, tmp_path, flags, message):
    command("train", *train_flags, *flags, "--out", tmp_path / "run", fails=message)
    assert not (tmp_path / "run").exists()


def test_a_config_file_runs_no_code(command, train_flags, tmp_path):
    (tmp_path / "evil.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.yaml").write_text(f"plugins: [{tmp_path / 'evil.py'}]")
    command(
        "train",
        "--config",
        tmp_path / "config.yaml",
        *train_flags,
        "--out",
        tmp_path / "run",
        fails="never runs",
    )
    assert not (tmp_path / "ran").exists()
