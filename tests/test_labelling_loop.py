"""Suggest, predict, correct and go again, from Python."""

import pytest
import torch

from cnaps import Classifier, CNAPs, Ensemble
from cnaps.storage import container
from cnaps.uncertainty import Dropout


def draw(classes, count, seed):
    """uint8 images of coarse patterns, class by class, and their labels."""
    patterns = torch.rand(8, 3, 2, 2, generator=torch.Generator().manual_seed(0)).round() * 255
    labels = torch.tensor(classes).repeat_interleave(count)
    images = patterns[labels].repeat_interleave(16, 2).repeat_interleave(16, 3)
    # Coarse noise, since images that differ only in their grain would be copies of one scene.
    noise = 55 * torch.randn(len(labels), 1, 8, 8, generator=torch.Generator().manual_seed(seed))
    noise = noise.repeat_interleave(4, 2).repeat_interleave(4, 3)
    return (images + noise).clamp(0, 255).byte(), labels


@pytest.fixture(scope="module")
def model(tiny_resnet):
    model = CNAPs(tiny_resnet, head="ridge", image_size=32)
    generator = torch.Generator().manual_seed(0)
    for parameter in model.feature_adaptation_network.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    return model


@pytest.fixture(scope="module")
def classifier(model):
    return model.adapt(*draw([0, 1, 2], 15, 1))


KNOWN, STRANGERS = draw([0, 1, 2], 30, 2)[0], draw([3, 4], 5, 3)[0]


@pytest.mark.parametrize("options", [{}, {"samples": 2, "noise": Dropout(rate=0.3, placement="all")}])
def test_strangers_are_unknown_and_few_known_images_are(classifier, options):
    assert classifier.predict(STRANGERS, **options).unknown(0.05).float().mean() >= 0.8
    prediction = classifier.predict(KNOWN, **options)
    assert prediction.unknown(0.05).float().mean() < 0.15 < prediction.unknown(0.5).float().mean()


def test_an_ensemble_and_one_shot_have_thresholds_too(model, tiny_resnet):
    ensemble = Ensemble([model, CNAPs(tiny_resnet, "none", "ridge", image_size=32)])
    assert ensemble.adapt(*draw([0, 1, 2], 15, 1)).predict(STRANGERS).unknown().all()
    one_shot = model.adapt(*draw([0, 1, 2], 1, 1))
    assert not one_shot.predict(KNOWN).unknown().any()
    assert one_shot.predict([]).unknown().shape == (0,)


def test_the_threshold_is_saved_and_an_older_file_says_that_it_has_none(classifier, tmp_path):
    file = tmp_path / "saved.safetensors"
    classifier.save(file)
    loaded = Classifier.load(file)
    assert torch.equal(loaded.predict(KNOWN).unknown(0.3), classifier.predict(KNOWN).unknown(0.3))
    assert len(set(loaded.suggest(KNOWN, 3))) == 3

    header, tensors = container.read(file, "classifier")
    del header["crc32"], tensors["held_out.novelty"]
    container.write(file, "classifier", header, tensors)
    with pytest.raises(ValueError, match="earlier release"):
        Classifier.load(file).predict(KNOWN).unknown()


def test_an_update_gains_a_class_and_keeps_the_features_and_the_old_classifier(classifier):
    before = classifier.predict(STRANGERS).probs
    updated = classifier.update(draw([3], 4, 4)[0], [3] * 4).update(*draw([4], 4, 5))
    assert torch.equal(updated.predict(STRANGERS).labels, torch.tensor([3] * 5 + [4] * 5))
    assert torch.equal(updated.embed(KNOWN), classifier.embed(KNOWN))
    assert classifier.classes == [0, 1, 2] and torch.equal(classifier.predict(STRANGERS).probs, before)


def test_a_full_adaptation_is_that_of_all_the_examples(model, classifier):
    more = draw([2, 3], 4, 4)
    expected = model.adapt(*map(torch.cat, zip(draw([0, 1, 2], 15, 1), more, strict=True)))
    found = classifier.update(*more, full_adaptation=True)
    torch.testing.assert_close(found.predict(KNOWN).probs, expected.predict(KNOWN).probs)
    assert not torch.allclose(found.embed(KNOWN), classifier.embed(KNOWN))


def test_an_example_that_comes_again_takes_its_new_label(classifier):
    with pytest.warns(UserWarning, match="2 of these images were examples already"):
        updated = classifier.update(draw([0, 1, 2], 15, 1)[0][classifier.held_out.examples[:2]], [1, 1])
    assert (updated.held_out.shots - classifier.held_out.shots).tolist() == [-2, 2, 0]


@pytest.mark.parametrize(
    "labels, message", [([0], "2 support images but 1 labels"), (["a", "b"], "all integers")]
)
def test_a_bad_update_is_refused(classifier, labels, message):
    with pytest.raises(ValueError, match=message):
        classifier.update(KNOWN[:2], labels)


def test_suggestions_reach_each_class_from_images_or_from_features(model, classifier):
    pile, labels = draw([0, 1, 2, 3], 10, 6)
    first, following = model.suggest(pile, 4), classifier.suggest(pile, 1)
    assert sorted(labels[first].tolist()) == [0, 1, 2, 3] and labels[following].tolist() == [3]
    assert model.suggest(model.embed(pile), 4) == first
    assert classifier.suggest(classifier.embed(pile), 1) == following
    for each in (model, classifier):
        assert each.suggest([], 0) == []
        with pytest.raises(ValueError, match="pile's 1 images"):
            each.suggest(["never read.png"], 2)
        with pytest.raises(ValueError, match="wide, and not 3"):
            each.suggest(torch.ones(5, 3), 2)
