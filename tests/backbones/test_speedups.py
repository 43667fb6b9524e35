"""Each speed-up against the plain path. Winograd's and the convolved linears' have files of their own."""

import copy
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

from cnaps import Classifier, CNAPs, FeatureCache
from cnaps.backbones.fast import speedups
from cnaps.backbones.fast.int8 import Int8Product, round_weight
from cnaps.backbones.fast.kernels import QuickKernels
from cnaps.backbones.fast.linears import ConvolvedLinear
from cnaps.backbones.fast.rounded import HalfProduct, RoundedLinear, use_product
from cnaps.backbones.fast.winograd import WinogradConv2d
from cnaps.backbones.opening import open_backbone
from cnaps.backbones.resnet import original_resnet
from cnaps.uncertainty import DropConnect, MonteCarlo
from tests.backbones.conftest import needs_int8
from tests.backbones.test_transformers import LABELS, MAIN, pixels


@pytest.fixture
def product(rounding):
    return Int8Product if rounding == "int8" else HalfProduct


def photos(count=6):
    return (pixels(count=count) * 40 + 128).clamp(0, 255).byte()


def gap(ours, plain):
    """The worst row's error, relative to that row."""
    return float(((ours - plain).norm(dim=-1) / plain.norm(dim=-1)).max())


def rounded_layer(example, product=Int8Product):
    torch.manual_seed(0)
    plain = nn.Linear(example.shape[-1], 40).requires_grad_(False)
    ours = copy.deepcopy(plain)
    use_product(ours, Int8Product(ours, example) if product is Int8Product else HalfProduct(ours))
    return ours, plain


def test_opening_applies_the_exact_speed_ups(tiny_dinov2):
    assert ConvolvedLinear in map(type, open_backbone(tiny_dinov2).modules())
    assert WinogradConv2d in map(type, open_backbone(original_resnet()).modules())


@needs_int8
@pytest.mark.parametrize("width", [64, 65])
@pytest.mark.parametrize("activation", [nn.Identity(), nn.GELU()])
def test_int8_survives_huge_tokens_and_channels(activation, width):
    example, rows = activation(torch.randn(2, 200, width, generator=torch.Generator().manual_seed(0)))
    example[:, 3] *= 30
    rows[:, 3] *= 30
    rows[0] *= 1000
    rows[1] = 0
    ours, plain = rounded_layer(example)
    assert 0 < gap(ours(rows), plain(rows)) < 0.06
    torch.testing.assert_close(ours(rows[5:6]), ours(rows)[5:6])


def test_neighbouring_weights_cannot_overflow_16_bits():
    weight = torch.cat([torch.randn(50, 64), torch.ones(1, 64), torch.zeros(1, 64)])
    integers, scales = round_weight(weight)
    pairs = integers.int().unflatten(1, (-1, 2))
    assert 255 * max(pairs.clamp(min=0).sum(2).max(), -pairs.clamp(max=0).sum(2).min()) < 2**15
    assert ((integers * scales[:, None] - weight).abs() <= scales[:, None] / 2 + 1e-6).all()


@needs_int8
def test_int8_does_not_overflow_without_vnni():
    program = """
import torch
from cnaps.backbones.fast.int8 import Int8Product
layer = torch.nn.Linear(64, 32, bias=False).requires_grad_(False)
layer.weight.fill_(1)
rows = torch.full((4, 64), 9.0)  # every product as large as it can be
product = Int8Product(layer, torch.tensor([[-1.0], [1.0]]).expand(2, 64))
torch.testing.assert_close(product(rows), rows @ layer.weight.T, rtol=0.01, atol=0)
"""
    limits = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
    subprocess.run([sys.executable, "-c", program], env=os.environ | limits, check=True)


def test_rounded_layers_are_close_at_any_number_of_rows(product):
    rows = torch.randn(3000, 64, generator=torch.Generator().manual_seed(0))
    ours, plain = rounded_layer(rows, product)
    for count in (1, 7, 3000):
        assert 0 < gap(ours(rows[:count]), plain(rows[:count])) < 0.03


def test_gradients_and_masked_weights_stay_in_floats(product):
    rows = torch.randn(20, 64)
    layers = rounded_layer(rows, product)
    noise = DropConnect(rate=0.5, exempt_input=False)
    torch.testing.assert_close(*(MonteCarlo(each, noise).sample(rows, samples=2, seed=0) for each in layers))
    rows.requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(each(rows).sum(), rows) for each in layers))


@pytest.mark.parametrize("options", [{}, {"scale": 0.1}, {"is_causal": True}, {"attn_mask": torch.eye(9)}])
def test_quick_kernels(options):
    inputs = torch.randn(3, 2, 4, 9, 16, generator=torch.Generator().manual_seed(0))
    sizes = torch.arange(1.0, 10).expand(2, 9)
    with QuickKernels(sizes):
        attended = F.scaled_dot_product_attention(*inputs, **options)
        activated = nn.GELU("tanh")(inputs)
    copies = inputs[1:].repeat_interleave(sizes[0].long(), 3) if options.keys() <= {"scale"} else inputs[1:]
    torch.testing.assert_close(attended, F.scaled_dot_product_attention(inputs[0], *copies, **options))
    assert 0 < (activated - nn.GELU("tanh")(inputs)).abs().max() < 5e-4


@pytest.mark.parametrize("fused", [False, True])
def test_attention_in_bfloat16_gives_each_image_its_own_sizes(monkeypatch, fused):
    monkeypatch.setattr("cnaps.backbones.fast.kernels._FUSES_BFLOAT16", fused)
    generator = torch.Generator().manual_seed(0)
    inputs, sizes = (
        torch.randn(3, 9, 2, 7, 16, generator=generator),
        9 * torch.rand(9, 7, generator=generator),
    )
    expected = F.scaled_dot_product_attention(*inputs, sizes.log()[:, None, None])
    with QuickKernels(sizes):
        assert gap(F.scaled_dot_product_attention(*inputs.bfloat16()), expected) < 0.03


def test_small_passes_give_the_same_features(tiny_dinov2, monkeypatch):
    model = CNAPs(tiny_dinov2, "none")
    monkeypatch.setattr(speedups, "_TOKENS_PER_THREAD", 0)
    assert speedups.pass_size(model.backbone, pixels()) == 1
    torch.testing.assert_close(model.embed(pixels()), model.backbone(pixels()))


@pytest.mark.parametrize("name", ["dinov2", *MAIN])
def test_fast_features_are_close_and_leave_the_model_alone(family, name, product):
    model = CNAPs(family(name)[0], "none", "ridge")
    model.cache, plain = FeatureCache(), model.embed(photos())
    model.fast = True
    assert 1e-4 < gap(model.embed(photos()), plain) < 0.05
    assert RoundedLinear not in map(type, model.modules())
    model.fast = False
    assert torch.equal(model.embed(photos()), plain)


def test_a_cache_shared_by_two_processors_keeps_their_features_apart(tiny_dinov2, monkeypatch, rounding):
    cache, features = FeatureCache(), []
    for _ in range(2):
        model = CNAPs(tiny_dinov2, "none")
        model.cache, model.fast = cache, True
        features.append(model.embed(photos()))
        monkeypatch.setattr(speedups, "quickest_rounding", lambda channels: None)
    assert gap(*features) > 1e-4


@pytest.mark.parametrize(
    ("vectors", "vnni", "bfloat16", "expected"),
    [
        ("AVX2", False, False, ["int8", "int8"]),
        ("AVX2", True, True, ["int8", "int8"]),  # a newer processor, limited to AVX2
        ("AVX512", False, False, [None, "int8"]),
        ("AVX512", True, False, ["int8", "int8"]),
        ("AVX512", True, True, ["bfloat16", "bfloat16"]),
        ("SVE256", False, True, [None, None]),
        ("DEFAULT", False, False, [None, None]),
    ],
)
def test_each_processor_gets_its_rounding_for_narrow_and_wide_layers(
    monkeypatch, vectors, vnni, bfloat16, expected
):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: vectors)
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: vnni)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: bfloat16)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: bfloat16, raising=False)
    monkeypatch.setattr(speedups, "_HAS_SLOW_INTEGERS", False)
    assert [speedups.quickest_rounding(channels) for channels in (384, 768)] == expected
    monkeypatch.setattr(speedups, "_HAS_SLOW_INTEGERS", True)
    assert speedups.quickest_rounding(768) != "int8"


@pytest.mark.parametrize("name", ["dinov2", *MAIN, "resnet", "conv4"])
def test_a_fast_backbones_gradients_reach_every_film_value(family, tiny_resnet, name, rounding):
    plain = open_backbone({"resnet": tiny_resnet, "conv4": "conv4"}.get(name) or family(name)[0])
    fast, gradients = speedups.fast_version(plain), []
    for backbone in (plain, fast):
        film = [[torch.ones(2, len(w), requires_grad=True) for w in stage] for stage in plain.film_weights()]
        with torch.autocast("cpu", torch.bfloat16, enabled=backbone.prefers_half):
            loss = backbone(pixels(), film).float().sin().sum()
        gradients.append(torch.autograd.grad(loss, [values for stage in film for values in stage]))
    assert all(each.any(1).all() for each in gradients[1])
    assert F.cosine_similarity(*(torch.cat(each, 1).flatten() for each in gradients), dim=0) > 0.9


def test_examples_and_queries_get_the_same_arithmetic(family, tmp_path, product):
    model, images = CNAPs(family("siglip")[0]), photos()
    model.fast = True
    classifier = model.adapt(images, LABELS)
    torch.testing.assert_close(classifier.embed(images), classifier.example_features)
    expected = classifier.predict(images).log_probs
    classifier.save(tmp_path / "classifier")
    for each in (
        Classifier.load(tmp_path / "classifier"),
        pickle.loads(pickle.dumps(model)).adapt(images, LABELS),
    ):
        assert each.task.embedder.preprocessing.draft
        torch.testing.assert_close(each.predict(images).log_probs, expected)
    for noise in (None, DropConnect(rate=0.1)):
        assert classifier.predict(images, samples=2, noise=noise).probs.isfinite().all()
    model.save(tmp_path / "model")
    assert CNAPs.load(tmp_path / "model").preprocessing == model.backbone.preprocessing


@pytest.mark.parametrize("rounding", ["bfloat16"], indirect=True)
def test_a_fast_classifier_exports_in_floats(tiny_dinov2, tmp_path, product):
    runtime = pytest.importorskip("onnxruntime")
    model, images = CNAPs(tiny_dinov2, "none", "ridge"), photos()
    model.fast = True
    classifier = model.adapt(images, LABELS)
    classifier.export(tmp_path / "it.onnx")
    (probs,) = runtime.InferenceSession(tmp_path / "it.onnx").run(["probs"], {"images": images.numpy()})
    np.testing.assert_allclose(probs, classifier.predict(images).probs, atol=0.05)


def test_weights_are_rounded_once_until_they_change(tiny_dinov2, monkeypatch, product):
    model, made, make = CNAPs(tiny_dinov2, "none"), [], product.__init__
    monkeypatch.setattr(product, "__init__", lambda *args: made.append(make(*args)))
    model.fast = True
    model.embed(pixels())
    layers = len(made)
    model.adapt(pixels(), LABELS)
    assert len(made) == layers > 0
    for weight in model.backbone.parameters():
        weight += 0.1 * torch.randn_like(weight)
    assert gap(model.embed(pixels()), model.backbone(pixels())) < 0.05


@pytest.mark.parametrize("has_bfloat16", [True, False])
def test_a_resnet_is_fast_in_bfloat16_where_the_processor_has_it(tiny_resnet, monkeypatch, has_bfloat16):
    monkeypatch.setattr(speedups, "quickest_rounding", lambda: "bfloat16" if has_bfloat16 else None)
    model = CNAPs(tiny_resnet, "none")
    plain = model.embed(pixels())
    model.fast = True
    error = gap(model.embed(pixels()), plain)
    assert 0 < error < 0.05 if has_bfloat16 else error == 0


def test_only_fast_decodes_jpegs_at_a_reduced_scale(tiny_dinov2, tmp_path):
    Image.fromarray(photos()[0].permute(1, 2, 0).numpy()).resize((900, 700)).save(tmp_path / "large.jpg")
    model = CNAPs(tiny_dinov2, "none")
    plain = model.pixels(tmp_path / "large.jpg").raw(slice(1))[0]
    whole = Image.open(tmp_path / "large.jpg").resize((32, 32), Image.Resampling.BILINEAR)
    assert np.array_equal(plain.permute(1, 2, 0), whole)
    model.fast = True
    assert 0 < (model.pixels(tmp_path / "large.jpg").raw(slice(1))[0].float() - plain).abs().mean() < 4
