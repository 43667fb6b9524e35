"""Each shipped model's answers on a small fixed task. Other weights, or another head, would change them."""

import pytest
import torch

from cnaps import Classifier, CNAPs, FeatureCache
from cnaps.heads import RidgeHead
from tests.test_real_support_sets import glyphs

# The image size, and the centred logits of two queries before the temperature.
EXPECTED = {
    "dinov2-small": (224, [[4.348, -3.32, -1.028], [-4.192, 6.762, -2.57]]),
    "siglip-base": (224, [[4.467, -2.858, -1.609], [-4.374, 7.451, -3.077]]),
    "resnet18": (84, [[2.408, -1.962, -0.445], [-2.532, 3.705, -1.173]]),
    "cnaps-resnet18": (84, [[3.71, -2.906, -0.804], [-4.025, 6.24, -2.215]]),
}
# Of that task, which has held-out answers, and of its first example of each class alone.
TEMPERATURES = {
    "dinov2-small": (1.456, 1.869),
    "siglip-base": (1.397, 1.535),
    "resnet18": (1.334, 2.091),
    "cnaps-resnet18": (1.149, 1.095),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_shipped_model_gives_its_pinned_answers(name, tmp_path):
    model, queries, (size, expected) = CNAPs.pretrained(name), glyphs([1, 1], 100)[0], EXPECTED[name]
    assert model.image_size == model.photo_size == size
    model.cache = FeatureCache()  # the one-shot task then needs no pass of its own
    model.adapt(*glyphs([2, 2, 2])).save(tmp_path / "file")
    classifier = Classifier.load(tmp_path / "file")
    logits = classifier.predict(queries).log_probs * classifier.task.likelihood.temperature
    torch.testing.assert_close(
        logits - logits.mean(1, keepdim=True), torch.tensor(expected), rtol=0, atol=5e-3
    )
    temperatures = (
        classifier.task.likelihood.temperature,
        model.adapt(*glyphs([1, 1, 1])).task.likelihood.temperature,
    )
    assert temperatures == pytest.approx(TEMPERATURES[name], rel=0.01)


def test_a_shipped_model_with_a_head_swapped_in_loads_again(tmp_path):
    model, support, queries = CNAPs.pretrained("resnet18"), glyphs([2, 2]), glyphs([1, 1], 100)[0]
    model.head = RidgeHead(model.backbone.width)
    model.save(tmp_path / "file")
    before, after = (each.adapt(*support).predict(queries) for each in (model, CNAPs.load(tmp_path / "file")))
    assert before.probs.equal(after.probs)
