"""One class, several labels, numbers and finding, in Python."""

import math

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from sklearn.model_selection import cross_val_score

from cnaps import Classifier, CNAPs, Ensemble
from cnaps.heads import patches
from cnaps.sklearn import FewShotRegressor


def picture(seed, red=0, blue=0):
    """Blotches, with so many red and blue squares."""
    rng = np.random.default_rng(seed)
    image = Image.fromarray(rng.integers(90, 160, (6, 6), "uint8")).resize((48, 48), 3).convert("RGB")
    for cell, colour in zip(rng.permutation(16), ["red"] * red + ["blue"] * blue, strict=False):
        x, y = 12 * (cell % 4), 12 * (cell // 4)
        ImageDraw.Draw(image).rectangle((x + 1, y + 1, x + 10, y + 10), colour)
    return image


def tagged(seeds):
    names = [["blue"] * (seed % 3 == 0) + ["red"] * (seed % 2) for seed in seeds]
    return [picture(s, 2 * ("red" in n), 2 * ("blue" in n)) for s, n in zip(seeds, names, strict=True)], names


def counted(seeds):
    return [picture(seed, seed % 9) for seed in seeds], [seed % 9 for seed in seeds]


GOOD, FAULTY = [picture(seed) for seed in range(70)], [picture(seed, 1) for seed in range(100, 110)]
EXAMPLES = {
    "one class": lambda seeds: ([picture(seed) for seed in seeds], ["good"] * len(seeds)),
    "labels": tagged,
    "numbers": counted,
}


@pytest.fixture(scope="module")
def model(tiny_resnet):
    return CNAPs([tiny_resnet, "colour"], set_encoder="labelled", generator="shared", image_size=48)


def learn(model, kind, seeds, **options):
    return (model.regress if kind == "numbers" else model.adapt)(*EXAMPLES[kind](seeds), **options)


def test_the_default_model_answers_every_kind():
    model = CNAPs.pretrained()
    model.image_size = 56
    inspector = model.adapt(GOOD[:10], ["good"] * 10)
    assert (
        inspector.predict(FAULTY[:4]).unknown().all() and not inspector.predict(GOOD[10:14]).unknown().all()
    )
    for image, heat in zip(FAULTY, inspector.explain(FAULTY[:3]), strict=False):
        row, column = divmod(int(heat.argmax()), 48)
        red = np.argwhere(np.asarray(image)[..., 1] == 0).mean(0)
        assert math.dist((row, column), red) < 10
    images, labels = tagged(range(30, 36))
    assert learn(model, "labels", range(18)).predict(images).labels == labels
    images, values = counted(range(30, 36))
    assert (learn(model, "numbers", range(18)).predict(images).mean - torch.tensor(values)).abs().mean() < 1
    assert set(model.find(FAULTY[:3], [*GOOD[:12], *FAULTY[3:6]]).topk(3).indices.tolist()) == {12, 13, 14}


def test_one_class_follows_the_plain_formula_and_keeps_its_rate(model):
    inspector = model.adapt(GOOD[:20], ["good"] * 20)
    known, new = (inspector.embed(each).view(len(each), -1, 16) for each in (GOOD[:20], FAULTY))

    def score(image, others):
        return (1 - image @ others.flatten(0, 1).T).amin(1).topk(3).values.mean()

    expected = torch.stack([score(image, known) for image in new])
    torch.testing.assert_close(inspector.predict(FAULTY).novelty, expected)
    held_out = [score(known[i], known[torch.arange(20) != i]) for i in range(20)]
    torch.testing.assert_close(inspector.held_out.novelty, torch.stack(held_out))
    others = [picture(seed) for seed in range(1000, 1100)]
    draws = (model.adapt(*EXAMPLES["one class"](range(n, n + 20))) for n in range(0, 300, 20))
    assert 0.05 < np.mean([each.predict(others).unknown(0.1).double().mean() for each in draws]) < 0.15


def test_the_stored_patches_are_bounded_and_cover_the_rest_as_a_plain_greedy_choice_does(model, monkeypatch):
    monkeypatch.setattr(patches, "MEMORY", 256)
    inspector = model.adapt(GOOD[:30], ["good"] * 30)
    every, nearest = inspector.embed(GOOD[:30]).view(-1, 16), torch.tensor([-1.0])
    for _ in range(256):
        nearest = nearest.maximum(every @ every[nearest.argmin()])
    radius = 1 - (every @ inspector.task.layer.values["memory"].T).amax(1).min()
    assert radius < 1.2 * (1 - nearest.min())
    assert len(inspector.update(GOOD[30:], ["good"] * 40).task.layer.values["memory"].unique(dim=0)) == 256


def test_good_parts_that_all_look_alike_still_get_a_threshold(model):
    rng = np.random.default_rng(0)
    same = [(np.asarray(GOOD[0]) + rng.integers(0, 3, (48, 48, 3))).astype("uint8") for _ in range(30)]
    inspector = model.adapt(same[:20], ["good"] * 20)
    assert inspector.predict(same[20:]).unknown().sum() < 4 and inspector.predict(FAULTY).unknown().all()


def test_labels_have_their_own_probabilities(model):
    images, labels = tagged(range(100, 130))
    tags = learn(model, "labels", range(30)).predict(images)
    assert tags.classes == ["blue", "red"] and tags.labels == labels and [] in labels
    sums = tags.probs.sum(1)
    assert sums.max() > 1.5 and sums.min() < 0.5 and tags.to_pandas()["label"].tolist() == labels


def test_intervals_cover_and_follow_the_values_unit(model):
    (images, values), (queries, truth) = counted(range(30)), counted(range(100, 200))
    estimate = model.regress(images, values).predict(queries)
    low, high = estimate.interval(0.9)
    assert 0.8 <= ((low <= torch.tensor(truth)) & (torch.tensor(truth) <= high)).double().mean() < 1
    moved = model.regress(images, 1e9 - 1e-3 * np.array(values)).predict(queries)
    torch.testing.assert_close((1e9 - moved.mean) * 1e3, estimate.mean, atol=0.01, rtol=0)
    with pytest.warns(UserWarning, match="from 99 separate examples"):
        assert (estimate.interval(0.99)[1] > high).all()
    assert cross_val_score(FewShotRegressor(model), images, values, cv=3).min() > 0.8


def test_a_group_leaves_as_a_whole(model):
    images, values = counted(range(12))
    twins = [image.point(lambda level: level + 1) for image in images]
    noise = np.random.default_rng(0).normal(size=12).tolist()
    held_out = model.regress(images + twins, noise * 2, groups=[*range(12)] * 2).held_out
    assert held_out.shots == 12 and (held_out.logits - held_out.targets).square().mean() > 0.7


@pytest.mark.parametrize("kind", EXAMPLES)
def test_a_saved_one_answers_and_learns_on_as_before(model, kind, tmp_path):
    first, more = learn(model, kind, range(12)), EXAMPLES[kind](range(10, 20))
    first.save(tmp_path / "whole"), first.save(tmp_path / "bare", examples=False)
    expected = first.predict(FAULTY).to_pandas()
    assert Classifier.load(tmp_path / "bare").predict(FAULTY).to_pandas().equals(expected)
    learned = Classifier.load(tmp_path / "whole").update(*more)
    assert learned.copies == 2 and len(learned.held_out.examples) == 20
    assert learned.predict(FAULTY).to_pandas().equals(first.update(*more).predict(FAULTY).to_pandas())
    whole = learn(model, kind, range(20)).predict(FAULTY)
    torch.testing.assert_close(learned.predict(FAULTY).novelty, whole.novelty, atol=1e-4, rtol=1e-3)


def test_finding_ranks_and_negatives_push_their_like_down(model, monkeypatch):
    pile = [*GOOD[:20], *(picture(s, 2) for s in range(5)), *(picture(s, 2, 2) for s in range(5, 10))]
    examples = [picture(seed, 2) for seed in range(50, 53)]
    scores = model.find(examples, pile)
    assert scores[20:25].min() > scores[:20].max()
    sharper = model.find(examples, pile, negatives=[picture(seed, 2, 2) for seed in range(60, 66)])
    assert sharper[20:25].mean() - sharper[25:].mean() > scores[20:25].mean() - scores[25:].mean()
    monkeypatch.setattr("cnaps.finding.BACKGROUND", 12)
    assert model.find(examples, pile * 2).view(2, -1).diff(dim=0).abs().max() < 1e-5  # in the sample or not
    assert len(model.find(examples, [])) == 0


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda m: m.regress(GOOD[:3], [1, math.nan, 2]), "image 1 has nan"),
        (lambda m: m.regress(GOOD[:3], [1, "2", 3]), "finite number"),
        (lambda m: m.regress(GOOD[:3], [1, 1, 1]), "two different"),
        (lambda m: m.regress(GOOD[:3], [1, 2]), "3 support images but 2"),
        (lambda m: m.adapt(GOOD[:3], [["a"], "b", []]), "each image needs a list"),
        (lambda m: m.adapt(GOOD[:2], [["a"], [1]]), "all integers or all strings"),
        (lambda m: m.adapt(GOOD[:2], [[0, 1, 0], [1, 0, 0]]), "repeats a label"),
        (lambda m: m.adapt(GOOD[:2], [[], []]), "same labels"),
        (lambda m: m.adapt(GOOD[:1], ["a"]), "at least two examples"),
        (lambda m: m.adapt(GOOD[:3], ["a"] * 3, steps=2), "steps has no use"),
        (lambda m: m.adapt(GOOD[:3], ["a"] * 3).update(FAULTY[:1], ["b"]), "has one class"),
        (lambda m: learn(m, "labels", range(4)).update(FAULTY[:1], ["red"]), "needs a list"),
        (lambda m: learn(m, "numbers", range(4)).predict(GOOD, 5), "only a task of classes"),
        (lambda m: learn(m, "numbers", range(4)).export("no.onnx"), "only a task of classes"),
        (lambda m: Ensemble([m, m]).adapt(*tagged(range(4))), "only a task of classes"),
        (lambda m: m.condition(GOOD[:3], ["a"] * 3), "at least two classes"),
        (lambda m: m.find([], GOOD), "at least one example"),
    ],
)
def test_bad_input_is_refused(model, call, words):
    with pytest.raises(ValueError, match=words):
        call(model)
