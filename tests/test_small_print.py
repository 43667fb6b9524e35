"""Promises that must hold for every class, and after every way of making a head."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from cnaps import Classifier, CNAPs, Prediction
from cnaps.adaptation.names import prompt
from cnaps.sampling import sampled_logits
from cnaps.storage import container
from cnaps.uncertainty import Dropout, Exits, Posterior
from tests.test_real_support_sets import glyphs


def blobs(shots, spreads, seed):
    """Features of classes that lie far apart, each with its own spread."""
    labels = np.repeat(np.arange(len(shots)), shots)
    random, means = np.random.default_rng(seed), np.random.default_rng(0).normal(0, 2, (len(shots), 48))
    sizes = np.array(spreads)[labels, None] * random.lognormal(0, 0.15, (len(labels), 1))
    return means[labels] + sizes * random.normal(size=(len(labels), 48)), labels


@pytest.fixture(scope="module")
def model():
    model = CNAPs.pretrained("resnet18")
    model.image_size = 32
    return model


@pytest.mark.parametrize("shots", [[2] * 5, [5] * 5, [30] * 5, [5] + [30] * 4, [1] + [30] * 4], ids=str)
def test_a_varied_class_is_seldom_called_unknown_and_strangers_still_are(shots):
    spreads, rates, found = [1, 0.3, 0.3, 0.3, 0.3], [], []
    for seed in range(1, 13):
        classifier = Classifier.from_features(*blobs(shots, spreads, seed))
        flagged = classifier.predict(blobs([100] * 5, spreads, 100 + seed)[0]).unknown(0.05)
        rates.append(flagged.view(5, 100).float().mean(1))
        strangers = classifier.predict(np.random.default_rng(seed).normal(0, 3, (50, 48)))
        # A class of one reaches as far as the other classes lie, and so do some of these.
        found.append(strangers.unknown(0.05)[np.array(shots)[strangers.labels] > 1])
    assert torch.stack(rates).mean(0).max() < 0.1 and torch.cat(found).float().mean() > 0.9


def test_files_and_mixtures_flag_the_same_images_and_an_older_file_pools_its_classes(tmp_path):
    spreads = [1, 0.3, 0.3, 1]
    classifier = Classifier.from_features(*blobs([20, 30, 30, 1], spreads, 1))
    queries = blobs([100] * 4, spreads, 2)[0]
    prediction = classifier.predict(queries)
    classifier.save(tmp_path / "file")
    assert Classifier.load(tmp_path / "file").predict(queries).unknown().equal(prediction.unknown())
    assert Prediction.mean([prediction] * 2).unknown().equal(prediction.unknown())

    header, tensors = container.read(tmp_path / "file", "classifier")
    del tensors["held_out.example_columns"]
    container.write(tmp_path / "file", "classifier", header, tensors)
    older = Classifier.load(tmp_path / "file")
    pooled = np.quantile(older.held_out.novelty, 0.95, method="weibull")
    assert older.held_out.unknown_threshold(0.05) == pytest.approx(pooled)
    assert older.predict(queries).unknown().sum() > 2 * prediction.unknown().sum()


def test_an_export_makes_the_same_allowance_for_a_class_of_one(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    torch.manual_seed(0)
    levels = torch.tensor([[200, 0, 0]] * 15 + [[0, 200, 0]] * 15 + [[0, 0, 200]] * 5)[:, :, None, None]
    images = (levels + torch.randint(50, (35, 3, 32, 32))).byte()
    classifier = CNAPs("conv4", image_size=32).adapt(images[:31], [0] * 15 + [1] * 15 + [2])
    assert classifier.held_out.allowances[2] > 1
    classifier.export(tmp_path / "file.onnx")
    session = runtime.InferenceSession(tmp_path / "file.onnx")
    threshold = json.loads(session.get_modelmeta().custom_metadata_map["unknown_thresholds"])["0.05"]
    novelty, prediction = session.run(None, {"images": images.numpy()})[1], classifier.predict(images)
    np.testing.assert_allclose(novelty, prediction.plain_novelty, atol=1e-5)
    assert (novelty > threshold).tolist() == prediction.unknown().tolist()


@pytest.fixture(scope="module")
def fast():
    model = CNAPs.pretrained("resnet18")
    model.image_size, model.fast, model.precision = 128, True, "float32"
    return model


@pytest.mark.parametrize("shot", [1, 2, 5])
def test_the_early_exit_keeps_a_rare_class_that_it_cannot_see(fast, shot):
    def striped(images, depth):
        stripes = depth * (np.arange(128) % 2 * 2 - 1)[:, None, None]
        levels = (0.6 * np.asarray(each.convert("RGB").resize((128, 128))) + 40 + stripes for each in images)
        return [Image.fromarray(each.astype(np.uint8)) for each in levels]

    (common, labels), rare = glyphs([8, 8], 0, 1), striped(glyphs([shot + 8], 100, 1)[0], 40)
    classifier = fast.adapt([*striped(common, 0), *rare[:shot]], [*labels.tolist(), *[2] * shot])
    assert list(classifier.predict(rare[shot:]).labels) == [2] * 8


def test_an_update_brings_an_exit_unless_it_was_dropped(fast):
    classifier, more = fast.adapt(*glyphs([2] * 3, 0, 2)), glyphs([4] * 3, 50, 2)
    assert classifier.early_exit is None and classifier.update(*more).early_exit
    classifier.early_exit = None
    assert classifier.update(*more).update(*glyphs([1], 90, 1)).early_exit is None


@pytest.mark.parametrize("noise", [Exits(), Exits(placement="last")], ids=["default", "last"])
def test_exits_make_no_known_image_look_novel(model, noise):
    classifier, queries = model.adapt(*glyphs([3] * 3, 0, 1)), glyphs([2] * 3, 100, 1)[0]
    torch.testing.assert_close(
        classifier.predict(queries, 2, noise=noise).novelty, classifier.predict(queries).novelty
    )


@pytest.mark.parametrize("way", ["pile", "groups", "steps"])
def test_readapting_without_noise_gives_the_plain_answer(model, way):
    images, labels = glyphs([1 if way == "pile" else 4] * 3)
    options = {
        "pile": {"pile": glyphs([30] * 3, 100)[0]},
        "groups": {"groups": [n // 2 for n in range(12)]},
        "steps": {"steps": 2},
    }[way]
    classifier = model.adapt(images, labels.roll(2) if way == "steps" else labels, **options)
    assert {"pile": classifier.task.fitted.examples.pile, "steps": classifier.task.embedder.untuned}.get(
        way, True
    ) is not None
    queries = glyphs([1] * 3, 200)[0]
    again, plain = (
        classifier.predict(queries, 2, noise=Dropout(rate=0.0), readapt=True),
        classifier.predict(queries),
    )
    torch.testing.assert_close((again.probs, again.novelty), (plain.probs, plain.novelty), atol=1e-3, rtol=0)


def test_samples_read_an_image_whose_normalised_values_look_like_pixels():
    torch.manual_seed(0)
    images, labels = torch.randint(128, 170, (4, 3, 32, 32), dtype=torch.uint8), [0, 0, 1, 1]
    model = CNAPs.pretrained("resnet18")
    model.image_size, model.noise = 32, Dropout(rate=0.0)
    task = model.condition(images, labels)
    torch.testing.assert_close(sampled_logits(task, images, 2)[1], task.logits(images), atol=1e-3, rtol=0)


def test_a_posterior_keeps_a_pile_of_features():
    torch.manual_seed(0)
    plain = CNAPs("conv4", set_encoder="variational", image_size=32).adapt(*glyphs([1] * 3))
    classifier = plain.with_pile(plain.embed(glyphs([30] * 3, 100)[0]))
    assert classifier.task.fitted.examples.pile is not None
    queries = glyphs([1] * 3, 200)[0]
    drawn = classifier.predict(queries, 2, noise=Posterior(scale=0.0))
    torch.testing.assert_close(drawn.probs, classifier.predict(queries).probs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["n02085620-Chihuahua", "n02085620_chihuahua", "n02085620 Chihuahua"])
def test_a_wordnet_id_stays_out_of_a_prompt(name):
    assert prompt(name) == "a photo of chihuahua"
