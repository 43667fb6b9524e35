import json
import shutil

import pytest
import torch

from cnaps import CNAPs
from cnaps.commands.main import main
from cnaps.training import Callback, Recipe, train, train_transfer

SMALL = {"steps": 6, "image_size": 24, "valid_tasks": 2, "calibration": "global", "checkpoint_every": 1}
PARTS = {"head": "evidence", "set_encoder": "labelled", "generator": "shared", "amounts": (0, 1)}


@pytest.fixture(scope="module")
def domains(tmp_path_factory, write_classes):
    """Three domains without splits. One has fewer classes than the recipe's way, and very small ones."""
    root = tmp_path_factory.mktemp("domains")
    sizes = {"a": (6, 8), "b": (3, 5), "c": (5, 8)}
    return [
        write_classes(root / name, [f"{name}{k}" for k in range(classes)], images, seed, noise=150)
        for seed, (name, (classes, images)) in enumerate(sizes.items())
    ]


def flags(backbone, domains, out, *more):
    small = [word for name, value in SMALL.items() for word in (f"--{name}", value)]
    words = ["--recipe", "transfer", "--backbone", backbone, "--data", *domains, "--out", out, "--workers", 0]
    return list(map(str, ["train", *words, *small, *more]))


class Watcher(Callback):
    crash_at, moved = None, []

    def on_start(self, run):
        self.before = {name: value.clone() for name, value in run.model.named_parameters()}

    def on_step(self, run, entry):
        assert run.step != Watcher.crash_at, "crash"
        moved = {k.split(".")[0] for k, v in run.model.named_parameters() if not v.equal(self.before[k])}
        Watcher.moved.append(moved)
        self.on_start(run)


def test_the_command_and_python_train_film_and_then_the_priors_and_resume(
    tiny_resnet, domains, tmp_path, monkeypatch
):
    monkeypatch.setattr(Watcher, "moved", [])
    model = train_transfer(tiny_resnet, domains, tmp_path / "whole", callbacks=("Watcher",), **SMALL)
    film = {"feature_adaptation_network"}  # it moves once more between the stages, to its share
    assert Watcher.moved == [film] * 3 + [film | {"head"}] + [{"head", "set_encoder"}] * 2
    assert model.architecture.amounts == (0, 1) and model.calibration.log_temperature != 0

    run = tmp_path / "broken"
    words = flags(tiny_resnet, domains, run, "--callbacks", "Watcher")
    for step in (3, 4, 5):  # inside the first stage, between the two, and inside the second
        monkeypatch.setattr(Watcher, "crash_at", step)
        with pytest.raises(AssertionError, match="crash"):
            main(words)
        words = ["train", "--out", str(run), "--resume"]
    monkeypatch.setattr(Watcher, "crash_at", None)
    assert main(words) == 0
    torch.testing.assert_close(CNAPs.load(run).state_dict(), model.state_dict(), rtol=0, atol=0)
    logs = [(each / "log.jsonl").read_text().splitlines() for each in (tmp_path / "whole", run)]
    whole, broken = ([(e.get("loss"), e.get("valid_nll")) for e in map(json.loads, log)] for log in logs)
    assert whole == broken and len(whole) == 8

    splits = json.loads((run / "splits.json").read_text())["datasets"]
    assert sorted(split for each in splits.values() for split in each) == ["train", "train", "valid"]
    assert [len(classes) for name in "abc" for classes in splits[name].values()] == [6, 3, 5]


def test_only_a_share_of_the_first_stages_film_is_kept(tiny_resnet, domains, tmp_path):
    settings = SMALL | {"valid_tasks": 0, "steps": 4}
    whole, half = (
        train_transfer(tiny_resnet, domains, tmp_path / str(share), film_share=share, **settings)
        for share in (1, 0.5)
    )
    offset = whole.feature_adaptation_network.offset
    assert offset.any() and half.feature_adaptation_network.offset.equal(offset / 2)


def test_domains_with_splits_keep_their_roles(tiny_dinov2, domains, birds, tmp_path):
    for domain, split in zip(domains, ("train", "valid", "test"), strict=True):
        shutil.copytree(domain, tmp_path / "root" / domain.name / split)
    more = ["--generator", "none", "--head", "gp", "--steps", 2]
    assert main(flags(tiny_dinov2, [tmp_path / "root", birds], tmp_path / "run", *more)) == 0
    splits = json.loads((tmp_path / "run" / "splits.json").read_text())["datasets"]
    assert {name: list(each) for name, each in splits.items()} == {
        "a": ["train"],
        "birds": ["train"],
        "b": ["valid"],
    }
    assert CNAPs.load(tmp_path / "run").architecture.amounts == (1,)


def test_what_the_recipe_cannot_use_is_refused_before_a_run_starts(
    tiny_resnet, new_model, domains, tasks, tmp_path, capsys
):
    for given, more, message in (
        (domains[:1], [], "two or more"),
        (domains, ["--head", "ridge"], "evidence"),
    ):
        assert main(flags(tiny_resnet, given, tmp_path / "run", *more)) == 1
        assert message in capsys.readouterr().err
    with pytest.raises(ValueError, match="as Episodes"):
        train(new_model(**PARTS), iter(tasks()), tmp_path / "run", Recipe(prior_share=0.5))
    assert not (tmp_path / "run").exists()
