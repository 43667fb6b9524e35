"""Merged tokens, which the fast classifiers of file version 2 need, against the plain path."""

import pytest
import torch
from torch.nn import functional as F

from cnaps import Classifier, CNAPs, FeatureCache
from cnaps.backbones.fast import speedups
from cnaps.backbones.fast.kernels import QuickKernels
from cnaps.backbones.fast.merging import merged, use_merging
from cnaps.backbones.opening import open_backbone
from cnaps.storage import container
from tests.backbones.test_speedups import gap
from tests.backbones.test_transformers import LABELS


@pytest.fixture(autouse=True)
def in_floats(monkeypatch):
    monkeypatch.setattr(speedups, "quickest_rounding", lambda channels: None)


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("prefix, count", [(0, 50), (0, 41), (1, 20), (5, 25)])
def test_groups_are_the_means_of_their_tokens_whatever_the_batch(prefix, count):
    tokens = randn(3, 50, 8)
    groups = merged(tokens, count, prefix)
    for own, means, sizes, places in zip(tokens, *groups, strict=True):
        assert places.bincount().tolist() == sizes.tolist() and len(sizes) == count
        torch.testing.assert_close(means, torch.stack([own[places == k].mean(0) for k in range(count)]))
    assert torch.equal(groups.tokens[:, :prefix], tokens[:, :prefix])
    assert torch.equal(merged(tokens[1:2], count, prefix).places, groups.places[1:2])


def test_a_huge_token_stays_alone_although_it_points_the_same_way():
    tokens = randn(1, 40, 8)
    tokens[0, 7] = 100 * tokens[0, 6]
    groups = merged(tokens, 12, 0)
    assert groups.sizes[0, groups.places[0, 7]] == 1


@pytest.mark.parametrize("half", [False, True])
def test_a_group_draws_the_attention_of_its_copies(half):
    (query, *others), sizes = randn(3, 1, 2, 5, 16), torch.tensor([1, 4, 1, 2, 9])
    expected = F.scaled_dot_product_attention(query, *(each.repeat_interleave(sizes, 2) for each in others))
    inputs = [each.bfloat16() if half else each for each in (query, *others)]
    with QuickKernels(sizes[None].float()):
        assert gap(F.scaled_dot_product_attention(*inputs), expected) < (0.03 if half else 1e-5)


@pytest.mark.parametrize("name", ["dinov2", "siglip", "clip", "vit"])
def test_merging_copies_changes_nothing(family, name):
    plain = open_backbone(family(name)[0])
    fast, width, lengths = speedups.fast_version(plain), plain.map_widths[-1], []
    use_merging(fast)
    block = fast.net.get_submodule(fast.block_names(3)[0])
    block.register_forward_pre_hook(lambda _, given: lengths.append(given[0].shape[1]))
    copies = (torch.arange(196) // 4) ** 2 // 100  # runs of different lengths
    tokens = torch.cat([-randn(2, plain.prefix_tokens, width), randn(2, 24, width)[:, copies]], 1)
    torch.testing.assert_close(fast.stage(3, tokens), plain.stage(3, tokens), atol=2e-3, rtol=0)
    fast.stage(3, tokens[:, : plain.prefix_tokens + 64])
    assert lengths == [plain.prefix_tokens + 118, plain.prefix_tokens + 64]


def test_only_an_old_fast_classifier_merges_and_it_goes_on_when_saved_or_exported(tiny_dinov2, tmp_path):
    model, images = CNAPs(tiny_dinov2, "none", "ridge", image_size=56), randn(6, 3, 56, 56).sigmoid()
    plain, model.fast = model.adapt(images, LABELS).embed(images), True
    model.adapt(images, LABELS).save(tmp_path / "new")
    header, tensors = container.read(tmp_path / "new", "classifier")
    del header["merges_tokens"]
    container.write(tmp_path / "old", "classifier", header, tensors)
    new, old = Classifier.load(tmp_path / "new"), Classifier.load(tmp_path / "old")
    new.task.embedder.cache = old.task.embedder.cache = FeatureCache()
    assert gap(new.embed(images), plain) < 1e-5 < gap(old.embed(images), plain) < 0.1

    old.save(tmp_path / "again")
    for samples in (1, 3):
        answers = (each.predict(images, samples).probs for each in (old, Classifier.load(tmp_path / "again")))
        torch.testing.assert_close(*answers)
    pytest.importorskip("onnxruntime")
    old.export(tmp_path / "it.onnx")
    assert b"TopK" in (tmp_path / "it.onnx").read_bytes()
