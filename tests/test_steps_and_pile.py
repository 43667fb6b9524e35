"""Gradient steps on FiLM, and the unlabelled pile."""

import pytest
import torch

from cnaps import Classifier, CNAPs, FeatureCache
from tests.networks.helpers import VARIANTS, build, close, differ, images, variant
from tests.test_real_support_sets import accuracy, glyphs

SUPPORT, LABELS, QUERY = images(12), [0, 1, 2] * 4, images(3, 1)
GP = {"head": "gp", "set_encoder": "labelled", "generator": "shared", "amounts": (0, 1)}


@pytest.fixture(scope="module")
def resnet():
    model = CNAPs.pretrained("resnet18")
    model.cache = FeatureCache()
    return model


def answers(classifier):
    return classifier.predict(QUERY).log_probs


@pytest.mark.parametrize("name", VARIANTS)
def test_steps_change_the_film_of_every_kind_of_model_and_leave_the_model_alone(request, name):
    model = variant(request, name)
    plain, state = model.adapt(SUPPORT, LABELS), torch.get_rng_state()
    with torch.inference_mode():
        tuned = model.adapt(SUPPORT, LABELS, steps=1)
    assert differ(tuned.task.film[0][0].gamma, plain.task.film[0][0].gamma)
    close(answers(model.adapt(SUPPORT, LABELS)), answers(plain))
    assert all(weight.grad is None for weight in model.parameters()) and torch.get_rng_state().equal(state)


def test_steps_learn_what_the_backbone_misses(tiny_resnet):
    (support, labels), (queries, truth) = glyphs([8] * 3, 0, 4), glyphs([30] * 3, 100, 4)
    model = CNAPs(tiny_resnet, "none", "ridge", image_size=32)
    before, after = (accuracy(model.adapt(support, labels, steps=n).predict(queries), truth) for n in (0, 60))
    assert after > before + 0.05


def test_steps_are_seeded_and_never_flatter_the_held_out_figures(tiny_dinov2, tmp_path):
    model, groups = build(tiny_dinov2, **GP).float(), [n // 2 for n in range(12)]
    plain, tuned, again, other = (
        model.adapt(SUPPORT, LABELS, groups=groups, **options)
        for options in ({}, {"steps": 2}, {"steps": 2}, {"steps": 2, "seed": 1})
    )
    close(answers(tuned), answers(again))
    assert differ(answers(tuned), answers(other)) and differ(answers(tuned), answers(plain))
    close(tuned.held_out.log_probs, plain.held_out.log_probs)
    updated = [each.update(images(2, 5), [3, 3]) for each in (plain, tuned)]
    close(updated[1].held_out.log_probs, updated[0].held_out.log_probs)
    close(updated[1].embed(QUERY), tuned.embed(QUERY))
    tuned.save(tmp_path / "file")
    close(answers(Classifier.load(tmp_path / "file")), answers(tuned))


@pytest.mark.parametrize(("shots", "reason"), [(1, "no class has two"), (4, "told apart already")])
def test_no_steps_are_taken_where_they_could_only_harm(resnet, caplog, shots, reason):
    support, queries = glyphs([shots] * 3, 0, 2), glyphs([2] * 3, 100, 2)[0]
    plain, tuned = (resnet.adapt(*support, steps=steps).predict(queries) for steps in (0, 1000))
    assert tuned.probs.equal(plain.probs) and reason in caplog.text


def test_a_step_takes_a_bounded_batch_and_recomputing_changes_nothing(tiny_resnet, monkeypatch):
    model, with_gradient = build(tiny_resnet, head="evidence", generator="none"), []
    model.backbone.net.conv1.register_forward_hook(
        lambda _, x, y: with_gradient.append(len(y) * torch.is_grad_enabled())
    )
    support, labels = images(150), list(range(30)) * 5
    kept = model.adapt(support, labels, steps=2)
    assert sum(with_gradient) == 1 + 2 * 40
    monkeypatch.setattr("cnaps.adaptation.steps._ACTIVATION_BYTES", 100_000)
    close(answers(model.adapt(support, labels, steps=2)), answers(kept), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("steps", [-1, 2.5, "many"])
def test_bad_steps_are_refused(resnet, steps):
    with pytest.raises(ValueError, match="steps must be"):
        resnet.adapt(SUPPORT, LABELS, steps=steps)


@pytest.mark.parametrize(("sizes", "least"), [([12] * 6, 0.01), ([24, 12, 6, 3, 2, 1], 0.0), ([12], -0.02)])
def test_a_pile_helps_at_one_shot_and_a_lopsided_one_does_no_harm(resnet, sizes, least):
    (pile, truth), gains = glyphs(sizes, 100, 4), []
    for start in range(6):
        plain = resnet.adapt(*glyphs([1] * 6, start, 4))
        gains.append(
            accuracy(plain.predict(pile, transductive=True), truth) - accuracy(plain.predict(pile), truth)
        )
    assert sum(gains) / len(gains) >= least


@pytest.mark.parametrize("parts", [GP, {}, {"head": "mahalanobis"}], ids=["gp", "linear", "mahalanobis"])
def test_a_pile_folds_into_the_head_and_transductive_means_the_same(tiny_resnet, tmp_path, parts):
    model, pile = build(tiny_resnet, **parts), images(20, 2)
    plain, piled = (model.adapt(SUPPORT[:3], LABELS[:3], pile=each) for each in (None, pile))
    assert differ(answers(piled), answers(plain))
    close(piled.predict(pile).log_probs, plain.predict(pile, transductive=True).log_probs)
    close(piled.predict(QUERY).novelty, plain.predict(QUERY).novelty)
    close(piled.predict(QUERY[:1]).log_probs, answers(piled)[:1])
    piled.save(tmp_path / "file")
    close(answers(Classifier.load(tmp_path / "file")), answers(piled))
    more = SUPPORT[3:4], LABELS[3:4]
    assert differ(answers(piled.update(*more)), answers(plain.update(*more)))
    whole = model.adapt(SUPPORT[:4], LABELS[:4], pile=pile)
    close(answers(piled.update(*more, full_adaptation=True)), answers(whole))


def test_a_large_pile_is_sampled_embedded_once_and_not_read_at_five_shots(tiny_resnet):
    model, passed = CNAPs(tiny_resnet, "none", "evidence", image_size=16), []
    model.backbone.net.conv1.register_forward_hook(lambda _, x, y: passed.append(len(y)))
    pile = (images(600, 2, 16).sigmoid() * 255).byte()
    classifier = model.adapt(pile[:2].flip(3), [0, 1], pile=pile)
    assert sum(passed) == 2 + 256
    classifier.predict(pile)
    assert sum(passed) == 2 + 600
    assert model.adapt(pile[:10], [0, 1] * 5, pile=["never read.png"]).classes == [0, 1]


def test_steps_on_a_hard_task_do_not_raise_the_confidence_beyond_the_accuracy(resnet):
    support, (queries, truth) = glyphs([4] * 5, 0, 11), glyphs([20] * 5, 100, 11)
    plain, tuned = (resnet.adapt(*support, steps=n) for n in (0, 15))
    close(tuned.predict(queries).novelty, plain.predict(queries).novelty, atol=1e-4, rtol=0)
    prediction = tuned.predict(queries)
    assert prediction.confidence.mean() < accuracy(prediction, truth) + 0.1
