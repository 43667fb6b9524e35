"""Heat maps, on images whose class is the colour of a square."""

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from torch import nn
from torch.nn import functional as F

from cnaps import Backbone, Classifier, CNAPs, Preprocessing, overlay
from cnaps.config.settings import SHIPPED
from scripts.measure.marks import marked

COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}


def squares(count, seed, shape=(96, 128), side=28, margin=0):
    """Noisy images, their labels, and masks of their squares."""
    rng, labels = np.random.default_rng(seed), [list(COLOURS)[i % 3] for i in range(count)]
    images, masks = rng.normal(128, 25, (count, *shape, 3)).clip(0, 255), np.zeros((count, *shape), bool)
    for image, mask, label in zip(images, masks, labels, strict=True):
        top, left = rng.integers(shape[0] - side), rng.integers(margin, shape[1] - side - margin)
        mask[top : top + side, left : left + side] = True
        image[mask] = COLOURS[label]
    return [Image.fromarray(image) for image in images.astype(np.uint8)], labels, masks


def hit_rate(maps, masks):
    return np.mean([mask.flatten()[heat.argmax()] for heat, mask in zip(maps, masks, strict=True)])


@pytest.fixture(scope="module")
def classifier():
    return CNAPs.pretrained("resnet18").adapt(*squares(15, 0)[:2])


def test_the_peak_is_on_the_square_and_hiding_the_hottest_patches_costs_most(classifier):
    images, _, masks = squares(20, 1)
    maps = classifier.explain(images)
    assert maps.shape == (20, 96, 128)
    assert hit_rate(maps, masks) >= 0.9

    pixels, columns = torch.from_numpy(np.stack(images)), classifier.predict(images).probs.argmax(1)

    def score_without(ranks):
        hidden = (ranks >= ranks.flatten(1).topk(6).values[:, -1, None, None]).numpy()
        hidden = torch.from_numpy(hidden.repeat(16, 1).repeat(16, 2))
        return classifier.predict(pixels.masked_fill(hidden[..., None], 128)).log_probs[range(20), columns]

    at_random = score_without(torch.rand(20, 6, 8, generator=torch.Generator().manual_seed(0)))
    assert (score_without(F.avg_pool2d(maps, 16)) < at_random).float().mean() >= 0.9


@pytest.mark.parametrize("name", SHIPPED)
def test_each_shipped_model_sees_a_small_mark_on_photos_and_points_at_it(name):
    rng, labels = np.random.default_rng(0), torch.arange(26) % 2
    whole = [torch.tensor(each).permute(2, 0, 1) for each in load_sample_images().images]
    corners = zip(
        rng.integers(2, size=26), rng.integers(200, size=26), rng.integers(400, size=26), strict=True
    )
    photos = torch.stack([whole[k][:, top : top + 224, left : left + 224] for k, top, left in corners])
    images, masks = marked(
        photos, torch.tensor([[220, 30, 30], [30, 30, 220]]).byte()[labels, :, None, None], rng
    )
    classifier = CNAPs.pretrained(name).adapt(images[:20], labels[:20])
    right = classifier.predict(images[20:]).labels == labels[20:]
    assert right.sum() >= 5
    # Chance is 6%. The paper's design reads only its last maps, of 3×3, so it points less well.
    least = 0.5 if name == "cnaps-resnet18" else 0.8
    assert hit_rate(classifier.explain(images[20:][right]), masks[20:][right].numpy()) >= least


def test_a_named_class_lights_up_its_own_square(classifier):
    images, _, masks = squares(2, 2, shape=(96, 48), side=26)
    both, empty = np.hstack(images), np.zeros_like(masks[0])
    maps = classifier.explain([both, both], ["red", "green"])
    assert hit_rate(maps, [np.hstack([masks[0], empty]), np.hstack([empty, masks[1]])]) == 1
    torch.testing.assert_close(classifier.explain([both], "green")[0], maps[1], atol=1e-3, rtol=1e-3)
    with pytest.raises(ValueError, match="'pink' is none of the classes"):
        classifier.explain([both], "pink")
    with pytest.raises(ValueError, match="1 images but 2 labels"):
        classifier.explain([both], ["red", "green"])


def test_maps_are_in_each_images_own_upright_frame(classifier, tmp_path):
    (image,), _, masks = squares(1, 3)
    exif = Image.Exif()
    exif[0x0112] = 6
    image.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    turned, small = classifier.explain([tmp_path / "turned.png", image.resize((40, 30))])
    assert (turned.shape, small.shape, hit_rate([turned], masks)) == ((96, 128), (30, 40), 1)
    assert classifier.explain(image, size=64).shape == (1, 48, 64)
    assert classifier.explain(torch.randn(2, 3, 40, 56)).shape == (2, 40, 56)
    assert classifier.explain(torch.rand(2, 3, 40, 56)).shape == (2, 40, 56)
    assert len(classifier.explain([])) == 0
    drawn = np.array(overlay(tmp_path / "turned.png", turned)).sum(2)
    assert drawn.flatten()[turned.argmax()] > 1.5 * drawn[~masks[0]].mean()


def test_a_saved_classifier_gives_the_same_maps_in_inference_mode(classifier, tmp_path):
    images = squares(2, 4)[0]
    classifier.save(tmp_path / "saved.safetensors")
    with torch.inference_mode():
        maps = Classifier.load(tmp_path / "saved.safetensors").explain(images)
    torch.testing.assert_close(maps, classifier.explain(images))


def test_a_network_without_stages_that_crops():
    layers = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    nn.init.dirac_(layers[0].weight)
    backbone = Backbone(nn.Sequential(*layers), 3, Preprocessing(32, resize="crop-bilinear"))
    images, labels, masks = squares(18, 5, shape=(64, 128), side=20, margin=32)
    maps = CNAPs(backbone, "none", "prototype").adapt(images[:9], labels[:9]).explain(images[9:])
    assert hit_rate(maps, masks[9:]) == 1
    assert not maps[:, :, :32].any() and not maps[:, :, 96:].any()


@pytest.mark.parametrize(
    "parts", [{"norm": "task"}, {"head": "mahalanobis"}, {"adaptation": "film-ar", "head": "evidence"}]
)
def test_other_parts_give_maps_that_depend_on_their_image_alone(tiny_resnet, parts):
    images, labels, _ = squares(9, 6)
    classifier = CNAPs(tiny_resnet, **parts).adapt(images[:6], labels[:6])
    maps = classifier.explain(images[6:])
    assert (maps.std((1, 2)) > 0).all()
    torch.testing.assert_close(classifier.explain(images[6:7])[0], maps[0], atol=1e-3 * maps.max(), rtol=0)
