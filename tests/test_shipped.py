"""Each shipped model's answers on a small fixed task. Other weights, or another head, would change them."""

import pytest
import torch

from cnaps import Classifier, CNAPs, FeatureCache
from cnaps.heads import RidgeHead
from tests.test_real_support_sets import glyphs

# The image size, and the centred logits of two queries before the temperature.
EXPECTED = {
    "dinov2-small": (224, [[2.797, -2.137, -0.66], [-3.026, 4.948, -1.922]]),
    "siglip-base": (224, [[4.167, -2.439, -1.729], [-3.96, 7.052, -3.092]]),
    "resnet18": (84, [[3.638, -2.48, -1.159], [-2.858, 4.655, -1.797]]),
}
# Of that task, which has held-out answers, and of its first example of each class alone.
TEMPERATURES = {"dinov2-small": (1.896, 1.455), "siglip-base": (1.787, 1.614), "resnet18": (1.495, 1.576)}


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
