import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn

import cnaps
from cnaps import Backbone, CNAPs
from cnaps.commands.main import main


@pytest.fixture
def examples(tmp_path, write_classes):
    return write_classes(tmp_path / "examples", ["cat", "dog", "犬"], 3)


def adapted(model, examples):
    paths = sorted(examples.glob("*/*"))[:-2]
    return model.adapt(paths, [path.parent.name for path in paths])


def stirred(model):
    """Away from the initial weights, at which adaptation does next to nothing."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    return model


def small_backbone(*last):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        return Backbone(nn.Sequential(*layers, *last), 16)


def assert_matches(file, classifier, birds, batches=(1, 3)):
    """Use the file as its metadata says, with Pillow and ONNX Runtime alone."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    runtime = onnxruntime.InferenceSession(file.read_bytes(), options)
    metadata = {key: json.loads(text) for key, text in runtime.get_modelmeta().custom_metadata_map.items()}
    assert (metadata["format_version"], metadata["classes"]) == (1, classifier.classes)
    threshold = metadata["unknown_thresholds"]["0.05"]
    size = (metadata["preprocessing"]["image_size"],) * 2
    resampling = Image.Resampling[
        "BICUBIC" if "bicubic" in metadata["preprocessing"]["resize"].lower() else "BILINEAR"
    ]
    for batch in batches:
        paths = sorted(birds.glob("test/*/*"), key=lambda path: (path.name, path))[:batch]
        images = np.stack([Image.open(path).resize(size, resampling) for path in paths])
        probs, novelty = runtime.run(["probs", "novelty"], {"images": images.transpose(0, 3, 1, 2)})
        expected = classifier.predict(paths)
        np.testing.assert_allclose(probs, expected.probs, atol=1e-4, rtol=0)
        assert (novelty > threshold).tolist() == expected.unknown(0.05).tolist()
        np.testing.assert_allclose(novelty, expected.plain_novelty, atol=1e-4, rtol=0)


def test_the_command_writes_one_quiet_file(tmp_path, tiny_resnet, examples, birds, capfd, caplog):
    model = stirred(CNAPs(tiny_resnet, "film-ar", "prototype", image_size=32))
    model.calibration = type(model.calibration)(log_temperature=0.7)
    classifier, out = adapted(model, examples), tmp_path / "new" / "pets.onnx"
    classifier.save(tmp_path / "pets.safetensors")
    assert main(["export", "--classifier", str(tmp_path / "pets.safetensors"), "--out", str(out)]) == 0
    printed = capfd.readouterr()
    assert not printed.err and "torch" not in printed.out
    assert all(record.levelname == "DEBUG" for record in caplog.records)
    assert list(out.parent.iterdir()) == [out]
    assert bytes(Path(cnaps.__file__).parent) not in out.read_bytes()
    assert_matches(out, classifier, birds)


def test_a_transformer_off_its_own_size(tmp_path, tiny_dinov2, examples, birds):
    classifier = adapted(stirred(CNAPs(tiny_dinov2, image_size=24)), examples)
    classifier.export(tmp_path / "pets.onnx")
    assert_matches(tmp_path / "pets.onnx", classifier, birds)


def test_task_norm_at_a_batch_that_it_would_split(tmp_path, examples, birds):
    model = stirred(CNAPs(small_backbone(), "none", "mahalanobis", "task", image_size=64))
    classifier = adapted(model, examples)
    classifier.export(tmp_path / "pets.onnx")
    assert_matches(tmp_path / "pets.onnx", classifier, birds, (1, 3, 40))


@pytest.mark.parametrize("name", ["resnet18", "dinov2-small"])  # test_runtime.py exports a small SigLIP
def test_shipped_models(tmp_path, examples, birds, name):
    classifier = adapted(CNAPs.pretrained(name), examples)
    classifier.export(tmp_path / "pets.onnx")
    assert_matches(tmp_path / "pets.onnx", classifier, birds)


class Transposing(nn.Module):
    def forward(self, features):
        return features[:, None].mT[..., 0]


def test_an_operator_that_only_the_newer_exporter_knows(tmp_path, examples, birds):
    classifier = adapted(CNAPs(small_backbone(Transposing()), "none", "ridge"), examples)
    classifier.export(tmp_path / "pets.onnx")
    assert_matches(tmp_path / "pets.onnx", classifier, birds)
    assert __file__.encode() not in (tmp_path / "pets.onnx").read_bytes()


class InParts(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.size = size

    def forward(self, features):
        return torch.cat([part + 1 for part in features.split(self.size)])


@pytest.mark.parametrize("size", [1, 8])
def test_a_graph_that_holds_for_some_batch_sizes_only_is_refused(tmp_path, examples, size):
    classifier = adapted(CNAPs(small_backbone(InParts(size)), "none", "ridge"), examples)
    with pytest.raises(ValueError, match="can't be written as ONNX"):
        classifier.export(tmp_path / "pets.onnx")
    assert not (tmp_path / "pets.onnx").exists()


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--out new.onnx --model first second", "ensemble can't be exported"),
        ("--out new.pt", "ends in .onnx"),
        ("--out old.onnx", "already exists"),
        ("--out old.onnx --model old.onnx --overwrite", "also an input"),
    ],
)
def test_a_bad_request_is_refused(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    Path("old.onnx").write_text("old")
    assert main(["export", "--support", "examples", *flags.split()]) == 1
    assert message in capsys.readouterr().err
