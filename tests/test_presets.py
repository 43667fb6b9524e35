"""The published models by name, and tasks under a given summary or FiLM."""

import pytest
import torch
import yaml

from cnaps import CNAPs
from cnaps.commands.main import main
from cnaps.training import Recipe, train
from episodes import Episodes, open_dataset
from tests.networks.helpers import LABELS, build, close, differ, images
from tests.test_real_support_sets import glyphs

SUPPORT, OTHER, QUERY = images(6), images(6, 2), images(3, 1)


@pytest.mark.parametrize(
    ("name", "rate"), [("cnaps", 5e-4), ("cnaps-ar", 5e-4), ("cnaps-tasknorm", 1e-3), ("simple-cnaps", 5e-4)]
)
def test_the_command_trains_a_presets_networks_by_its_recipe(tiny_resnet, birds, tmp_path, name, rate):
    small = [
        "--image_size",
        "32",
        "--steps",
        "1",
        "--tasks_per_step",
        "1",
        "--valid_tasks",
        "0",
        "--workers",
        "0",
        "--max_support",
        "12",
    ]
    paths = ["--backbone", str(tiny_resnet), "--data", str(birds), "--out", str(tmp_path / "run")]
    assert not main(["train", "--recipe", name, *small, *paths])
    trained, preset = CNAPs.load(tmp_path / "run"), CNAPs.preset(name, tiny_resnet)
    assert list(map(type, trained.modules())) == list(map(type, preset.modules())) and not trained.fallback
    config = yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())
    assert (config["gate_learning_rate"], config["loss"], config["variable"]) == (rate, "sum", True)


def test_an_unknown_preset_is_refused():
    with pytest.raises(ValueError, match="choose from cnaps, cnaps-ar"):
        CNAPs.preset("cnap")


@pytest.mark.parametrize("parts", [{}, {"adaptation": "film-ar"}, {"norm": "task"}], ids=str)
def test_a_task_is_fitted_under_the_given_values(tiny_resnet, parts):
    model = build(tiny_resnet, **parts)
    own, other = (model.condition(each, LABELS) for each in (SUPPORT, OTHER))
    for values in ({"z": own.z}, {"film": own.film}):
        close(model.condition(SUPPORT, LABELS, **values).logits(QUERY), own.logits(QUERY))
    by_summary, by_film = (
        model.condition(SUPPORT, LABELS, **v) for v in ({"z": other.z}, {"film": other.film})
    )
    close(by_summary.z, other.z)
    close(by_film.film[-1][0].gamma, other.film[-1][0].gamma)
    assert differ(by_summary.logits(QUERY), own.logits(QUERY)) and differ(
        by_film.embed(QUERY), own.embed(QUERY)
    )
    z = own.z.detach().requires_grad_()
    assert torch.autograd.grad(model.condition(SUPPORT, LABELS, z=z).logits(QUERY)[0, 0], z)[0].any()


@pytest.mark.parametrize("amount", [0, 1])
def test_a_shipped_model_takes_its_own_film_back(amount):
    model, (support, labels) = CNAPs.pretrained("resnet18"), glyphs([2, 2])
    with torch.no_grad():
        model.head.prior[1, -1] = 100 * amount - 50  # the score that decides for FiLM or against it
        task = model.condition(support, labels)
        again = model.condition(support, labels, film=task.film)
    assert task.amount == again.amount == amount
    torch.testing.assert_close(again.logits(support), task.logits(support), atol=1e-4, rtol=0)


def test_values_that_would_be_ignored_are_refused(tiny_resnet):
    model = build(tiny_resnet)
    task = model.condition(SUPPORT, LABELS)
    with pytest.raises(TypeError):
        task.film[0] = task.film[1]
    for values, cause in (({"z": torch.zeros(3)}, "64 finite"), ({"film": task.film[:2]}, "each norm layer")):
        with pytest.raises(ValueError, match=cause):
            model.condition(SUPPORT, LABELS, **values)
    with pytest.raises(ValueError, match="no set encoder"):
        build(tiny_resnet, adaptation="none").condition(SUPPORT, LABELS, z=task.z)


def test_autoregressive_film_keeps_its_features_in_range_at_high_rates(birds, tmp_path):
    model, tasks = CNAPs(adaptation="film-ar", image_size=32), Episodes(open_dataset(birds, "train"), 6, 1, 1)
    support, rates = (
        (tasks[0].support, tasks[0].support_labels),
        {"learning_rate": 1e-3, "gate_learning_rate": 0.02},
    )
    before = model.adapt(*support).example_features.norm()
    train(model, tasks, tmp_path, Recipe(steps=14, schedule="constant", resplits=0, fallback=False, **rates))
    assert model.adapt(*support).example_features.norm() < 20 * before


def test_no_adaptation_differs_from_the_default_in_film_alone(tiny_resnet, tmp_path):
    adapted, plain = (CNAPs(tiny_resnet, each, image_size=32) for each in ("film", "none"))
    assert adapted.head.width == plain.head.width > plain.backbone.width
    assert CNAPs(tiny_resnet, "none", "ridge").is_frozen
    tapped = CNAPs(tiny_resnet, "none", "ridge", taps=True, image_size=32)
    tapped.save(tmp_path / "file")
    tasks = [each.condition(SUPPORT, LABELS) for each in (tapped, CNAPs.load(tmp_path / "file"))]
    assert tasks[0].embed(QUERY).shape[1] == plain.head.width and not tapped.is_frozen
    close(*(task.logits(QUERY) for task in tasks))
