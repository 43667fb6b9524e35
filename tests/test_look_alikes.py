"""Look-alikes all shape the head and are held out together, and a pile makes no answer more certain."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from cnaps import Classifier, CNAPs, FeatureCache, Head
from tests.test_real_support_sets import glyph, glyphs

pytestmark = pytest.mark.filterwarnings("ignore:the support set is too small")


@pytest.fixture(scope="module")
def model():
    model = CNAPs.pretrained("resnet18")
    model.cache = FeatureCache()
    return model


def part(defective, number, face=0, radius=3):
    """A part under a fixed camera, with sensor noise. A defect is a dark pit anywhere on it."""
    rng = np.random.default_rng([defective, number])
    pattern = np.random.default_rng(face).integers(64, 192, (14, 14), dtype=np.uint8)
    image = Image.fromarray(pattern).resize((84, 84), Image.Resampling.BICUBIC)
    if defective:
        ImageDraw.Draw(image).circle(tuple(rng.uniform(20, 64, 2)), radius, 20)
    return Image.fromarray((np.asarray(image) + rng.normal(0, 1, (84, 84))).clip(0, 255).astype(np.uint8))


def shifted(image, pixels):
    return Image.fromarray(np.roll(np.asarray(image), pixels, 1))


@pytest.mark.parametrize(
    ("good", "bad", "radius", "cameras"),
    [(20, 20, 3, 1), (4, 4, 3, 1), (20, 4, 3, 1), (10, 10, 12, 1), (20, 20, 3, 2)],
)
def test_parts_under_a_fixed_camera_all_count(model, good, bad, radius, cameras):
    def parts(counts, start):
        pairs = [(k, start + i) for k in (0, 1) for i in range(counts[k])]
        return [part(k, i, i % cameras, radius) for k, i in pairs], [k for k, _ in pairs]

    classifier, (queries, truth) = model.adapt(*parts((good, bad), 0)), parts((15, 15), 100)
    right = np.mean(np.array(classifier.predict(queries).labels) == truth)
    assert not classifier.copies and len(classifier.held_out.positions) == good + bad
    assert right >= 0.85 and classifier.held_out.accuracy == pytest.approx(right, abs=0.15)


def test_a_part_before_and_after_damage_is_one_group(model):
    images = [part(k, face, face) for face in range(8) for k in (0, 1)]
    assert model.adapt(images, [0, 1] * 8).groups == [[i, i + 1] for i in range(0, 16, 2)]


def test_a_class_that_is_one_burst_has_one_shot(model):
    images = [shifted(glyph(k, 0, 7), n) for k in range(3) for n in range(6)]
    held_out = model.adapt(images, np.arange(18) // 6).held_out
    assert held_out.shots.tolist() == [1, 1, 1] and held_out.accuracy is None


def test_frames_in_which_something_moves_are_one_burst(model):
    def frame(scene, number):
        image = shifted(part(0, number, scene), number % 3)
        ImageDraw.Draw(image).rectangle((10 * number, 30, 10 * number + 16, 46), 255)
        return image

    lengths = (6, 3, 5)
    images = [frame(scene, n) for scene, length in enumerate(lengths) for n in range(length)]
    assert model.adapt(images, np.repeat([0, 1, 2], lengths)).held_out.shots.tolist() == [1, 1, 1]


def test_one_changed_pixel_makes_another_example(model):
    images, labels = glyphs([2, 2])
    changed = images[0].copy()
    changed.putpixel((0, 0), (254, 255, 255))
    classifier = model.adapt([*images, changed, images[3]], [0, 0, 1, 1, 0, 1])
    assert (classifier.copies, classifier.groups, len(classifier.example_features)) == (1, [[0, 4]], 5)


def test_declared_groups_win_over_found_ones(model):
    images, labels = glyphs([3, 3])
    burst, labels = [*images, shifted(images[0], 1), shifted(images[0], 2)], [*labels.tolist(), 0, 0]
    assert model.adapt(burst, labels).groups == [[0, 6, 7]]
    assert model.adapt(burst, labels, groups=range(8)).groups == []
    assert model.adapt(burst, labels, groups=[*range(7), None]).groups == [[0, 7]]


def test_protonet_takes_its_support_set_as_it_is(model):
    images, labels = glyphs([3, 3])
    images, labels = [*images, images[0], shifted(images[3], 1)], torch.tensor([*labels, 0, 1])
    protonet, queries = CNAPs(model.backbone, "none", "protonet"), glyphs([4, 4], 50)[0]
    means = torch.stack([protonet.embed(images)[labels == k].mean(0) for k in (0, 1)])
    formula = (-0.1 * torch.cdist(protonet.embed(queries), means).square()).softmax(1)
    torch.testing.assert_close(
        protonet.adapt(images, labels).predict(queries).probs, formula, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("full_adaptation", [False, True])
def test_groups_survive_every_update(model, full_adaptation):
    images, labels = glyphs([4, 4])
    options = {"full_adaptation": full_adaptation}
    # The groups are told afterwards. A copy ties "b" to "c", and then image 0 gets another label.
    told = model.adapt(images, labels).update(
        [*images, images[2]], [*labels.tolist(), 0], groups=["a", "a", "b", "c", *"defg", "c"], **options
    )
    assert told.groups == [[0, 1], [2, 3]]
    with pytest.warns(UserWarning, match="new label wins"):
        later = told.update([images[0], glyph(0, 77, 7)], [1, 0], groups=[None, "b"], **options)
    assert later.groups == [[1, 17], [2, 3, 18]]


def test_groups_of_features_survive_an_update():
    rows, labels = np.random.default_rng(0).normal(size=(13, 16)), np.arange(13) % 2
    told = Classifier.from_features(rows[:12], labels[:12]).update(rows[:4], labels[:4], groups=list("abab"))
    assert told.update(rows[12:], labels[12:]).groups == [[0, 2, 12, 14], [1, 3, 13, 15]]


def test_an_update_of_yes_and_no_corrects_nothing():
    rows = np.random.default_rng(0).integers(0, 2, (60, 3))
    updated = Classifier.from_features(rows, rows[:, 0]).update(rows[:1], 1 - rows[:1, 0])
    assert len(updated.example_features) == 61


def test_one_picture_under_two_labels_is_named_whatever_its_format(model, tmp_path, caplog):
    images, _ = glyphs([2, 2])
    paths = [tmp_path / name for name in ("0.png", "1.png", "2.png", "3.png", "again.bmp")]
    for image, path in zip([*images, images[0]], paths, strict=True):
        image.save(path)
    model.adapt(paths, list("aabbb"))
    assert f"{paths[0]} is a, {paths[4]} is b" in caplog.text
    model.adapt(paths[1:4], list("abb")).update([images[0], images[0]], ["a", "b"])
    assert "image 0 is a, image 1 is b" in caplog.text


@pytest.mark.parametrize("frames", [1, 8, 60])
def test_a_query_or_a_burst_as_its_own_pile_is_no_more_certain(model, frames):
    examples, burst = glyphs([1] * 5), [shifted(glyph(2, 5, 14), n % 7).rotate(n / 20) for n in range(frames)]
    plain = model.adapt(*examples)
    usual = float(plain.predict(burst).confidence.mean())
    for piled in (plain.predict(burst, transductive=True), model.adapt(*examples, pile=burst).predict(burst)):
        assert float(piled.confidence.mean()) == pytest.approx(usual, abs=1e-3)


class FromTheMeans(Head):
    """Its novelty is the distance from the nearest class mean, which a pile moves."""

    def fit(self, features, targets):
        return {"means": targets.T @ features / targets.sum(0)[:, None]}

    @staticmethod
    def logits(values, features):
        return -torch.cdist(features, values["means"])

    @staticmethod
    def novelty(values, features):
        return torch.cdist(features, values["means"]).amin(1)

    def held_out_novelty(self, features, targets, groups=None):
        return torch.cdist(features, features).topk(2, largest=False).values[:, 1]


@pytest.mark.parametrize("head", [FromTheMeans, "gp", "sngp"])
def test_a_pile_leaves_novelty_as_the_threshold_knows_it(tiny_resnet, head):
    plain, pile = CNAPs(tiny_resnet, "none", head).adapt(*glyphs([2] * 3)), glyphs([4] * 3, 50)[0]
    before, after = plain.predict(pile), plain.with_pile(pile).predict(pile)
    assert not after.probs.allclose(before.probs)
    torch.testing.assert_close(after.novelty, before.novelty)
