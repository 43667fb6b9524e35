"""A trained model declines its FiLM where that does harm."""

import pytest
import torch

from cnaps import Classifier, CNAPs
from cnaps.evaluation import evaluate
from cnaps.evaluation.tables import format_table
from cnaps.training import Callback, Recipe, train
from cnaps.uncertainty.calibration import Calibration

RECIPE = Recipe(steps=4, resplits=0, new_domains=0, calibration="none")


class Ruin(Callback):
    """FiLM ends up muting every channel, as if it had overfitted."""

    def on_end(self, run):
        offset = run.model.feature_adaptation_network.offset.data
        gamma, beta = offset.chunk(2)
        gamma.fill_(-0.9)
        beta.fill_(1.0)


def stripes(shots, seed=0, grain=1):
    """Pale, grey gratings of four directions, unlike the training data's coloured blocks."""
    labels, line = torch.arange(4).repeat(shots), torch.arange(24.0)
    angles = labels[:, None, None] * torch.pi / 4
    waves = (2 * (angles.cos() * line + angles.sin() * line[:, None])).sin()
    noise = grain * torch.randn(len(labels), 1, 24, 24, generator=torch.Generator().manual_seed(seed))
    return (243 + 10 * waves[:, None] + noise).clamp(0, 255).to(torch.uint8).expand(-1, 3, -1, -1), labels


@pytest.fixture(scope="module")
def ruined(tiny_resnet, tasks, tmp_path_factory):
    out = tmp_path_factory.mktemp("ruined")
    train(CNAPs(tiny_resnet, image_size=24), tasks(), out, RECIPE, callbacks=[Ruin()])
    return out


@pytest.mark.parametrize("shots", [1, 4])
def test_a_declined_task_gets_the_frozen_backbones_answers(new_model, ruined, shots):
    task, model, fresh = (*stripes(shots), stripes(2, seed=1)[0]), CNAPs.load(ruined), new_model(seed=5)
    assert model.architecture.amounts == (1, 0) and model.condition(*task[:2]).amount == 0
    model.calibration = Calibration(log_temperature=-2.0)  # it was fitted under FiLM
    fresh.load_state_dict(model.state_dict())
    expected = new_model(adaptation="none", head="ridge")(*task)
    assert torch.equal(model(*task), expected) and torch.equal(fresh(*task), expected)


@pytest.mark.parametrize("off", [None, False])
def test_the_fallback_can_be_taken_away_for_good(ruined, tmp_path, off):
    model = CNAPs.load(ruined)
    model.fallback = off
    model.save(tmp_path / "model")
    assert CNAPs.load(tmp_path / "model").condition(*stripes(1)).amount == 1
    model.fallback = True
    assert model.condition(*stripes(1)).amount == 0


def test_a_trained_amount_of_zero_is_taken_away_too(new_model):
    model = new_model(amounts=(0, 1))
    assert model.fallback and model.condition(*stripes(1)).amount == 0
    model.fallback = None
    assert model.fallback is None and model.condition(*stripes(1)).amount == 1


def test_a_declined_classifier_can_be_saved(ruined, tmp_path):
    classifier, queries = CNAPs.load(ruined).adapt(*stripes(1)), stripes(2, seed=1)[0]
    classifier.save(tmp_path / "file")
    assert torch.equal(
        Classifier.load(tmp_path / "file").predict(queries).probs, classifier.predict(queries).probs
    )


@pytest.mark.parametrize("shot", [1, 2])
def test_the_training_domain_keeps_its_film(new_model, tasks, tmp_path, shot):
    model = train(new_model(), tasks(), tmp_path, RECIPE)
    own = tasks("test", shot=shot, length=5)
    assert model.fallback and [model.condition(t.support, t.support_labels).amount for t in own] == [1] * 5


def test_an_evaluation_says_how_often_each_model_declined(new_model, ruined, tmp_path):
    model, always = CNAPs.load(ruined), CNAPs.load(ruined)
    always.fallback = None
    methods = {"ruined": model, "always": always, "harmless": new_model(amounts=(1, 0))}
    summary = evaluate(methods, [(*stripes(1), *stripes(2, seed=1))], tmp_path)
    rows = [next(iter(each["datasets"].values())) for each in summary["models"].values()]
    assert [row.get("declined") for row in rows] == [1, None, 0]
    assert format_table(summary).count("FiLM declined") == 2
    assert "FiLM declined" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("steps", [0, 2])
def test_training_on_keeps_the_fallback(ruined, tasks, tmp_path, steps):
    model = train(CNAPs.load(ruined), tasks(), tmp_path, Recipe(steps=steps, calibration="none"))
    assert model.architecture.amounts == (1, 0)


@pytest.mark.parametrize(
    ("parts", "settings"),
    [
        ({}, {"fallback": False}),
        ({"head": "linear-original"}, {}),
        ({"generator": "original"}, {}),
        ({}, {"unfreeze": 1}),
    ],
)
def test_other_runs_keep_no_fallback(new_model, tasks, tmp_path, parts, settings):
    assert train(new_model(**parts), tasks(), tmp_path, Recipe(steps=1, **settings)).fallback is None


def test_the_start_competes_with_its_fallback(ruined, tmp_path):
    """Its trained parts alone do badly here, so that any later weights would beat those."""
    task, model = (*stripes(6), *stripes(6, seed=1)), CNAPs.load(ruined)
    noise = torch.Generator().manual_seed(0)
    model.head.correction[-1].weight.data.normal_(std=100, generator=noise)
    before = model(*task[:3])
    train(model, [task] * 4, tmp_path, RECIPE, valid=[task])
    assert torch.equal(CNAPs.load(tmp_path)(*task[:3]), before)


def test_film_that_draws_its_own_domain_together_is_kept_there(new_model, tasks, tmp_path):
    class Mute(Callback):
        def on_end(self, run):
            run.model.feature_adaptation_network.offset.data.chunk(2)[0].fill_(-0.4)

    model = train(new_model(), tasks(), tmp_path, RECIPE, callbacks=[Mute()])
    assert 0.4 < CNAPs.load(tmp_path).usual_shrinkage == model.usual_shrinkage < 1
    own = tasks("test", shot=1, length=6)
    assert [model.condition(t.support, t.support_labels).amount for t in own] == [1] * 6
