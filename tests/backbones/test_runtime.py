"""ONNX Runtime against torch, and the cache of graphs and outlines."""

import os
import pickle
import shutil
import subprocess
import sys
from collections import Counter, OrderedDict

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from cnaps import Backbone, Classifier, CNAPs, FeatureCache
from cnaps.compute import runtime
from cnaps.features import graphs
from cnaps.storage import container
from cnaps.uncertainty import DropConnect
from tests.backbones.test_transformers import LABELS, MAIN, pixels
from tests.networks.helpers import shaken

PHOTOS = (pixels(count=6) * 40 + 128).clamp(0, 255).byte()


def gap(ours, plain):
    """The worst row's error, relative to that row."""
    return float(((ours - plain).norm(dim=-1) / plain.norm(dim=-1)).max())


@pytest.fixture
def exports(monkeypatch, tmp_path):
    """Every job repays an export, the cache starts empty, and this lists the exports."""
    made, export = [], runtime.exported
    monkeypatch.setenv("CNAPS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("cnaps.backbones.base._FEWEST_WEIGHTS", 0)
    monkeypatch.setattr(graphs, "_REPAYING", {True: 0, False: 0})
    monkeypatch.setattr(
        runtime, "exported", lambda *given, **named: made.append(export(*given, **named)) or made[-1]
    )
    forget(monkeypatch)
    return made


def forget(monkeypatch):
    """As in a new process."""
    monkeypatch.setattr(graphs, "_open", OrderedDict())
    monkeypatch.setattr(graphs, "_pixels", Counter())


@pytest.mark.parametrize("name", ["dinov2", *MAIN, "resnet"])
def test_one_graph_gives_torchs_answers_under_any_film(family, tiny_resnet, exports, name):
    backbone = tiny_resnet if name == "resnet" else family(name)[0]
    model = shaken(CNAPs(backbone, head="evidence", image_size=32))
    for support in (PHOTOS, PHOTOS.flip(1, 2)):
        ours = model.adapt(support, LABELS).predict(PHOTOS.flip(3)).probs
        with runtime.without_runtime():
            torch.testing.assert_close(
                ours, model.adapt(support, LABELS).predict(PHOTOS.flip(3)).probs, atol=1e-4, rtol=0
            )
    assert len(exports) == 1


def test_int8_is_close_ignores_the_batch_and_is_cached_apart(tiny_dinov2, exports):
    model = CNAPs(tiny_dinov2, "none", "ridge")
    model.cache = FeatureCache()
    plain, model.fast = model.embed(PHOTOS), True
    fast, model.cache = model.embed(PHOTOS), None
    assert 1e-4 < gap(fast, plain) < 0.05 and model.embed(PHOTOS[3:4]).equal(fast[3:4])


def test_a_fast_classifier_saves_samples_and_exports(tiny_dinov2, tmp_path, exports):
    model = CNAPs(tiny_dinov2)
    model.fast = True
    classifier = model.adapt(PHOTOS, LABELS)
    expected = classifier.predict(PHOTOS).probs
    classifier.save(tmp_path / "file")
    # A classifier of version 2 that merged tokens runs the full network.
    header, tensors = container.read(tmp_path / "file", "classifier")
    container.write(tmp_path / "file", "classifier", header | {"merges_tokens": True}, tensors)
    for again in (
        Classifier.load(tmp_path / "file"),
        pickle.loads(pickle.dumps(Classifier.load(tmp_path / "file"))),
    ):
        torch.testing.assert_close(again.predict(PHOTOS).probs, expected)
    noisy = classifier.predict(PHOTOS, samples=2, noise=DropConnect(rate=0.1), readapt=True)
    assert noisy.mutual_information.min() > 0
    classifier.export(tmp_path / "it.onnx")
    torch.testing.assert_close(
        runtime.Session(tmp_path / "it.onnx").run(PHOTOS)[0], expected, atol=0.05, rtol=0
    )


def test_a_damaged_graph_is_made_again_and_an_unwritable_cache_only_costs_time(
    tiny_dinov2, exports, monkeypatch, tmp_path
):
    model = CNAPs(tiny_dinov2, "none", "ridge")
    expected = model.embed(PHOTOS)
    (file,) = (tmp_path / "cache").glob("graphs*/*.onnx")
    whole = file.read_bytes()
    flipped = whole[:-2000] + bytes([whole[-2000] ^ 64]) + whole[-1999:]
    for count, content in enumerate((whole, flipped, whole[:100], b""), 1):
        file.write_bytes(content), forget(monkeypatch)
        assert model.embed(PHOTOS).equal(expected) and len(exports) == count
    monkeypatch.setenv("CNAPS_CACHE", str(file)), forget(monkeypatch)
    assert model.embed(PHOTOS).equal(expected)


def test_changed_weights_get_another_graph_that_is_not_kept(tiny_dinov2, exports, tmp_path):
    model = CNAPs(tiny_dinov2, "none", "ridge")
    model.embed(pixels())
    for weight in model.backbone.parameters():
        weight += 0.1 * torch.randn_like(weight)
    assert gap(model.embed(pixels()), model.backbone(pixels())) < 1e-4
    assert len(exports) == 2 and len(list((tmp_path / "cache").glob("graphs*/*"))) == 1


class Unexportable(nn.Module):
    def forward(self, features):
        return torch.fft.fft(features).abs()


class Branching(nn.Module):
    def forward(self, features):
        return torch.from_numpy(features.numpy() * 2)


@pytest.mark.parametrize("last", [Unexportable, Branching])
def test_torch_runs_what_a_graph_would_get_wrong(exports, capfd, last):
    backbone = Backbone(nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), last()), 4)
    assert CNAPs(backbone, "none", "ridge", image_size=32).embed(pixels()).equal(backbone(pixels()))
    assert not exports and not capfd.readouterr().out


def test_a_small_job_is_not_exported(exports, monkeypatch, tiny_dinov2):
    monkeypatch.setattr(graphs, "_REPAYING", {True: 10 * 32**2})
    model = CNAPs(tiny_dinov2, "none", "ridge")
    assert [(model.embed(PHOTOS), len(exports))[1] for _ in range(2)] == [0, 1]


def test_a_saved_classifier_starts_without_the_libraries_and_can_still_do_everything(
    tiny_dinov2, tiny_resnet, tmp_path, exports
):
    folder = shutil.copytree(tiny_dinov2, tmp_path / "backbone")
    classifier = shaken(CNAPs([folder, tiny_resnet], head="gp")).adapt(PHOTOS, LABELS)
    classifier.save(file := tmp_path / "file")
    _, outlined = Classifier.load(file), Classifier.load(file)
    for use in (
        lambda c: c.predict(PHOTOS, samples=2).probs,
        lambda c: c.explain(PHOTOS[:1]),
        lambda c: c.update(PHOTOS[:1].flip(2), LABELS[:1]).predict(PHOTOS).probs,
    ):
        torch.testing.assert_close(use(outlined), use(classifier), atol=1e-4, rtol=1e-3)
    outlined.save(tmp_path / "again"), outlined.export(tmp_path / "it.onnx")
    assert (
        container.read(tmp_path / "again", "classifier")[0]["backbone"]
        == container.read(file, "classifier")[0]["backbone"]
    )
    program = "import sys, cnaps; cnaps.Classifier.load(sys.argv[1]); "
    program += "assert not {'timm', 'transformers'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", program, file], check=True)
    with (folder / "model.safetensors").open("r+b") as weights:
        weights.seek(-4, os.SEEK_END), weights.write(b"\0\0\0\1")
    with pytest.raises(ValueError, match="weights differ"):
        Classifier.load(file)


def test_only_fast_decodes_jpegs_at_a_reduced_scale(tiny_dinov2, tmp_path):
    Image.fromarray(PHOTOS[0].permute(1, 2, 0).numpy()).resize((900, 700)).save(tmp_path / "large.jpg")
    model = CNAPs(tiny_dinov2, "none")
    plain = model.pixels(tmp_path / "large.jpg").raw(slice(1))[0]
    whole = Image.open(tmp_path / "large.jpg").resize((32, 32), Image.Resampling.BILINEAR)
    assert np.array_equal(plain.permute(1, 2, 0), whole)
    model.fast = True
    assert 0 < (model.pixels(tmp_path / "large.jpg").raw(slice(1))[0].float() - plain).abs().mean() < 4
