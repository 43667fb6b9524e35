"""Blocks in bfloat16, fused, against the library's own in float32."""

import pytest
import torch
from torch.profiler import profile

from cnaps import CNAPs
from cnaps.uncertainty import DropConnect, Dropout
from tests.backbones.test_speedups import gap, photos
from tests.backbones.test_transformers import LABELS

FUSED = ["dinov2", "registers", "siglip", "naflex", "vit"]


def fused_blocks(work):
    with profile() as profiled:
        work()
    return sum(event.name == "aten::_addmm_activation" for event in profiled.events())


def adapted(folder):
    """With FiLM that changes every norm."""
    model = CNAPs(folder, head="evidence")
    with torch.no_grad():
        for index, weight in enumerate(model.feature_adaptation_network.parameters()):
            weight += 0.1 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(index))
    return model


@pytest.mark.parametrize("name", [*FUSED, "dinov3", "clip", "timm"])
def test_features_in_bfloat16_are_close_to_those_in_float32(family, name):
    classifier = adapted(family(name)[0]).adapt(photos(), LABELS)
    expected, classifier.task.embedder.half_precision = classifier.embed(photos()), True
    assert 0 < gap(classifier.embed(photos()), expected) < 0.03
    assert bool(fused_blocks(lambda: classifier.embed(photos()))) == (name in FUSED)


def test_hooks_noise_and_gradients_reach_the_separate_layers(family):
    model, seen = adapted(family("dinov2")[0]), []
    model.precision = "bfloat16"
    classifier = model.adapt(photos(), LABELS)
    for noise in (Dropout(rate=0.3, placement="partial", depth=(0.3, 0.6)), DropConnect(rate=0.3)):
        assert classifier.predict(photos(), 4, noise=noise).mutual_information.min() > 1e-6
    model(photos(), LABELS, photos()).square().sum().backward()
    assert any(
        each.grad is not None and each.grad.any() for each in model.feature_adaptation_network.parameters()
    )

    block = model.backbone.net.get_submodule(model.backbone.block_names(1)[0])
    block.mlp.register_forward_hook(lambda *_: seen.append(1))
    assert fused_blocks(lambda: model.embed(photos(1))) == 3 and seen
