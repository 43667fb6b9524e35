"""A classifier answers and updates from what it was given, whatever becomes of the caller's copy."""

import numpy as np
import pytest
import torch

from cnaps import Classifier, CNAPs
from episodes import Normalised, open_dataset

IMAGES = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (12, 3, 32, 32), dtype=np.uint8))
FLAGS = [True, False] * 2


@pytest.fixture(scope="module")
def model(tiny_resnet):
    return CNAPs(str(tiny_resnet), image_size=32)


@pytest.mark.parametrize("kept_bytes", [0, 1 << 20])
def test_update_after_the_array_is_refilled(model, monkeypatch, kept_bytes):
    monkeypatch.setattr("cnaps.features.pixels._KEPT_BYTES", kept_bytes)
    batch = IMAGES[:4].clone()
    found, wanted = model.adapt(list(batch), FLAGS), model.adapt(IMAGES[:4], FLAGS)
    batch.zero_()
    found, wanted = (each.update(IMAGES[4:5], [True], full_adaptation=True) for each in (found, wanted))
    torch.testing.assert_close(found.predict(IMAGES).probs, wanted.predict(IMAGES).probs)


def test_a_saved_classifier_answers_with_booleans(model, tmp_path):
    model.adapt(IMAGES[:4], torch.tensor(FLAGS)).save(tmp_path / "flags.safetensors")
    assert Classifier.load(tmp_path / "flags.safetensors").predict(IMAGES).labels.dtype == torch.bool


def test_declared_images_give_plain_logits_and_gradients(model):
    images = model.preprocessing.normalise(IMAGES / 255).requires_grad_()
    declared = images.as_subclass(Normalised)
    logits = model(declared[:4], FLAGS, declared[4:], samples=2)
    assert type(logits) is torch.Tensor
    assert torch.autograd.grad(logits[..., 0].sum(), images)[0].flatten(1).any(1).all()


def test_update_after_the_pile_is_refilled(model):
    pile = torch.cat([IMAGES.roll(shift, 1).flip(-1 - shift % 2) for shift in range(6)])
    found, wanted = (model.adapt(IMAGES[:2], [0, 1], pile=each) for each in (list(pile), pile.clone()))
    pile.zero_()
    found, wanted = (each.update(IMAGES[2:3], [0], full_adaptation=True) for each in (found, wanted))
    torch.testing.assert_close(found.predict(IMAGES).probs, wanted.predict(IMAGES).probs)


def test_full_adaptation_keeps_the_range_of_the_examples(model):
    deep = IMAGES[:, 0].numpy().astype(np.uint16) * 16
    classifier = model.adapt(open_dataset((deep[:4], [0, 1] * 2), value_range=(0, 4095)))
    assert classifier.update(
        deep[4:5, None], [0], full_adaptation=True
    ).task.embedder.preprocessing.value_range == (
        0,
        4095,
    )
