"""Runs that earlier releases stopped at step 4 of 8, and the models that those made when unbroken."""

import shutil
from itertools import count
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml

from cnaps import CNAPs

FOLDER = Path(__file__).parent / "version_1"


def failing_to_save(after):
    """The disk is full after so many checkpoints."""
    save, calls = CNAPs.save, count()

    def fails(model, path):
        if next(calls) == after:
            raise OSError("No space left")
        save(model, path)

    return mock.patch.object(CNAPs, "save", fails)


@pytest.mark.parametrize("folder", [FOLDER, FOLDER.with_name("version_2")], ids=lambda path: path.name)
def test_an_old_run_resumes_to_the_same_model_even_in_two_parts(
    command, birds, tmp_path, folder, monkeypatch
):
    # The ridge head of those releases left each class its share of the examples.
    monkeypatch.setattr("cnaps.heads.ridge.offsets", lambda sizes, _: sizes / sizes.sum())
    run = shutil.copytree(folder / "run", tmp_path / "run")
    flags = ["train", "--plugins", FOLDER / "old_parts.py", "--data", birds, "--out", run, "--resume"]
    command(*flags, "--optimiser", "sgd", fails="started with optimiser = adam, not sgd")
    fewer = shutil.copytree(birds, tmp_path / "fewer", ignore=shutil.ignore_patterns("11.png"))
    command(*flags, "--data", fewer, fails="12 classes and 132 images")
    with failing_to_save(after=1):
        command(*flags, fails="No space")
    command(*flags)
    resumed, unbroken = CNAPs.load(run), CNAPs.load(folder / "finished.safetensors")
    weights = [dict(model.named_parameters()) for model in (resumed, unbroken)]
    torch.testing.assert_close(*weights, rtol=0, atol=2e-5)
    assert abs(resumed.calibration.log_temperature - unbroken.calibration.log_temperature) < 1e-3
    assert resumed.noise == unbroken.noise
    assert (run / "log.jsonl").read_text().startswith((folder / "run" / "log.jsonl").read_text())


def test_an_old_config_may_spell_out_parts_that_its_model_lacks(command, birds, tiny_resnet, tmp_path):
    CNAPs(tiny_resnet, head="ridge", generator="shared").save(tmp_path / "start.safetensors")
    config = yaml.safe_load((FOLDER / "run" / "config.yaml").read_text())
    config |= {
        "backbone": "timm/resnet18.a1_in1k",
        "head": "linear",
        "norm": "batch",
        "set_encoder": "backbone",
    }
    config |= {"model": str(tmp_path / "start.safetensors"), "data": [str(birds)], "steps": 1}
    (tmp_path / "old.yaml").write_text(yaml.safe_dump(config))
    flags = ["train", "--config", tmp_path / "old.yaml", "--out", tmp_path / "run"]
    command(*flags, "--head", "linear", fails="--head")
    command(*flags)
    assert CNAPs.load(tmp_path / "run").architecture.head == "ridge"


def test_an_old_run_can_be_overwritten(command, train_flags, tmp_path):
    run = shutil.copytree(FOLDER / "run", tmp_path / "run")
    command("train", *train_flags, "--steps", 1, "--out", run, "--overwrite")
    assert CNAPs.load(run).architecture.head == "linear"


def test_a_run_outlasts_a_change_of_the_shipped_model_that_it_began_from(
    command, birds, tiny_resnet, tmp_path, monkeypatch
):
    shipped = tmp_path / "shipped.safetensors"
    for module in ("storage.models", "commands.train"):
        monkeypatch.setattr(f"cnaps.{module}.shipped_path", lambda _: shipped)
    CNAPs(tiny_resnet, head="ridge", image_size=24, seed=3).save(shipped)
    flags = ["train", "--model", "resnet18", "--data", birds, "--way", 3, "--steps", 4]
    flags += ["--valid_tasks", 0, "--workers", 0, "--checkpoint_every", 2]
    command(*flags, "--out", tmp_path / "unbroken")
    with failing_to_save(after=1):
        command(*flags, "--out", tmp_path / "run", fails="No space")
    CNAPs(tiny_resnet, head="evidence", set_encoder="labelled", image_size=24).save(shipped)
    command("train", "--out", tmp_path / "run", "--resume")
    resumed, unbroken = (CNAPs.load(tmp_path / name).state_dict() for name in ("run", "unbroken"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def test_an_old_run_without_adaptation_gets_no_taps(command, birds, tmp_path):
    run = shutil.copytree(FOLDER.with_name("version_3") / "run", tmp_path / "run")
    command("train", "--plugins", FOLDER / "old_parts.py", "--data", birds, "--out", run, "--resume")
    assert CNAPs.load(run).is_frozen and CNAPs.load(FOLDER.with_name("version_3") / "run").is_frozen
