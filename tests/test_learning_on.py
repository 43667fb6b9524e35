"""A saved classifier goes on learning, with the answers that it would have had without saving."""

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open

from cnaps import Classifier, CNAPs, FeatureCache
from tests.test_real_support_sets import glyph, glyphs

pytestmark = pytest.mark.filterwarnings("ignore:the support set is too small", "ignore:.*new label wins")

QUERIES = glyphs([3] * 4, 100, 2)[0]


@pytest.fixture(scope="module")
def shipped():
    model = CNAPs.pretrained("resnet18")
    model.image_size, model.cache = 48, FeatureCache()
    return model


def reloaded(classifier, folder, **options):
    classifier.save(folder / "classifier.safetensors", **options)
    return Classifier.load(folder / "classifier.safetensors")


def assert_same(first, second, queries=QUERIES):
    one, other = first.predict(queries), second.predict(queries)
    torch.testing.assert_close(one.probs, other.probs)
    torch.testing.assert_close(one.novelty, other.novelty)
    assert one.sets(0.8) == other.sets(0.8) and one.unknown(0.3).equal(other.unknown(0.3))
    assert (first.groups, first.copies) == (second.groups, second.copies)


@pytest.mark.parametrize("kind", ["shipped", "gp", "mahalanobis", "sngp", "maml", "steps", "pile", "groups"])
def test_updates_after_loading(shipped, tiny_resnet, tmp_path, kind):
    images, labels = glyphs([3] * 3)
    options = {
        "steps": {"steps": 1},
        "pile": {"pile": glyphs([4] * 3, 30)[0]},
        "groups": {"groups": ["a", "a", *range(7)]},
    }
    is_head = kind not in ("shipped", *options)
    model = CNAPs(tiny_resnet, "none" if kind == "maml" else "film", kind) if is_head else shipped
    kept = model.adapt(images, torch.arange(9) % 3 if kind == "steps" else labels, **options.get(kind, {}))
    assert bool(kept.task.embedder.untuned) == (kind == "steps")
    # A new class, a frame of an old burst, a corrected label and a copy.
    frame = Image.fromarray(np.roll(np.asarray(images[0]), 1, 1))
    rounds = [([glyph(3, 0, 7), frame], [3, 0], [None, None]), (images[3:5], [2, 1], ["a", None])]
    loaded = kept
    for more, their_labels, groups in rounds:
        loaded = reloaded(loaded, tmp_path).update(more, their_labels, groups=groups)
        kept = kept.update(more, their_labels, groups=groups)
        assert_same(loaded, kept)
    assert any({0, 10} <= set(group) for group in loaded.groups) and loaded.classes == [0, 1, 2, 3]


def test_a_fast_classifier_gains_its_exit_after_loading(tmp_path):
    model = CNAPs.pretrained("resnet18")
    model.image_size, model.fast, model.precision = 128, True, "auto"
    kept, more = model.adapt(*glyphs([2] * 3, 0, 2)), glyphs([4] * 3, 50, 2)
    loaded = reloaded(kept, tmp_path).update(*more)
    assert kept.early_exit is None and loaded.early_exit
    assert_same(loaded, kept.update(*more))
    loaded.early_exit = None
    assert reloaded(loaded, tmp_path).update(*glyphs([1], 70, 2)).early_exit is None


def test_a_classifier_of_features_learns_on(tmp_path):
    rows, labels = np.random.default_rng(0).normal(size=(30, 8)), np.arange(30) % 3
    kept = Classifier.from_features(rows[:12], labels[:12])
    each = (one.update(rows[12:20], labels[12:20]) for one in (reloaded(kept, tmp_path), kept))
    assert_same(*each, rows[20:])


def test_a_file_to_share_holds_no_examples(shipped, tmp_path):
    classifier = shipped.adapt(*glyphs([3] * 3), groups=["patient Ada"] * 2 + list(range(7)))
    classifier.save(tmp_path / "whole")
    assert b"Ada" not in (tmp_path / "whole").read_bytes()
    classifier.save_pretrained(tmp_path / "hub")
    for loaded in (reloaded(classifier, tmp_path, examples=False), Classifier.load(tmp_path / "hub")):
        assert loaded.predict(QUERIES).probs.equal(classifier.predict(QUERIES).probs)
        with pytest.raises(ValueError, match="saved without them"):
            loaded.update(QUERIES[:1], [0])
    with safe_open(tmp_path / "classifier.safetensors", "pt") as file:
        assert not [name for name in file.keys() if name.startswith(("examples.", "support."))]  # noqa: SIM118
    with pytest.raises(ValueError, match="needs the model and the images"):
        Classifier.load(tmp_path / "whole").update(QUERIES[:1], [0], full_adaptation=True)
