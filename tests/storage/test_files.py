import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from cnaps import Backbone, Classifier, CNAPs
from cnaps.uncertainty import DropConnect
from cnaps.uncertainty.calibration import Calibration
from tests.networks.helpers import LABELS, VARIANTS, backbone, build, close, images, shaken, variant

SUPPORT, QUERY = ((images(count, count, 30).sigmoid() * 255).byte() for count in (6, 3))
kinds = pytest.mark.parametrize("kind", [CNAPs, Classifier])


def saved(model, kind, path):
    (model if kind is CNAPs else model.adapt(SUPPORT, LABELS)).save(path)
    return path


def probs(thing):
    classifier = thing.adapt(SUPPORT, LABELS) if isinstance(thing, CNAPs) else thing
    return classifier.predict(QUERY).log_probs


def contents(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["cnaps"]), {k: file.get_tensor(k).clone() for k in file.keys()}  # noqa: SIM118


@pytest.mark.parametrize("name", VARIANTS)
def test_round_trips(request, tmp_path, name):
    model = variant(request, name).float()
    model.noise, model.calibration = DropConnect(rate=0.3, depth=(0.5, 1)), Calibration(0.4)
    model.save(tmp_path / "run" / "model.safetensors")
    again = CNAPs.load(tmp_path / "run")
    assert (again.noise, again.preprocessing) == (model.noise, model.preprocessing)
    close(probs(again), probs(model))

    classifier = model.adapt(SUPPORT, np.array(["b", "é", "a"])[LABELS])
    classifier.save(tmp_path / "classifier")
    loaded = Classifier.load(tmp_path / "classifier")
    for samples in (1, 2):
        first, second = (each.predict(QUERY, samples) for each in (classifier, loaded))
        close((second.log_probs, second.novelty), (first.log_probs, first.novelty))
        assert second.labels.tolist() == first.labels.tolist() and second.sets(0.5) == first.sets(0.5)
    for path in (tmp_path / "classifier", tmp_path / "run" / "model.safetensors"):
        assert not any(key.startswith("backbone.") for key in contents(path)[1])


def test_a_saved_classifier_has_no_images_to_readapt_to(tiny_resnet, tmp_path):
    classifier = Classifier.load(saved(build(tiny_resnet), Classifier, tmp_path / "file"))
    with pytest.raises(ValueError, match="needs the support images"):
        classifier.predict(QUERY, samples=2, readapt=True)


@kinds
def test_a_moved_backbone_is_found_by_argument_and_checked(tiny_resnet, tiny_dinov2, tmp_path, kind):
    model = shaken(CNAPs(shutil.copytree(tiny_resnet, tmp_path / "here"), image_size=20))
    path = saved(model, kind, tmp_path / "file")
    moved = (tmp_path / "here").rename(tmp_path / "there")
    with pytest.raises(FileNotFoundError, match="here doesn't exist"):
        kind.load(path)
    close(probs(kind.load(path, backbone=moved)), probs(model))
    close(probs(kind.load(path, backbone=model.backbone)), probs(model))

    model.backbone.net.bn1.bias += 1
    save_file(
        model.backbone.net.to(memory_format=torch.contiguous_format).state_dict(), moved / "model.safetensors"
    )
    for other in (moved, tiny_dinov2, model.backbone):
        with pytest.raises(ValueError, match="weights differ"):
            kind.load(path, backbone=other)


@kinds
def test_a_changed_backbone_is_saved_whole_and_a_given_one_is_left_alone(tiny_resnet, tmp_path, kind):
    model = build(tiny_resnet).float()
    model.backbone.net.layer1[0].bn1.weight *= 2
    path = saved(model, kind, tmp_path / "file")
    given = backbone(tiny_resnet)
    for source in (None, given):
        close(probs(kind.load(path, backbone=source)), probs(model))
    close(given.state_dict(), backbone(tiny_resnet).state_dict())


def test_loading_a_classifier_does_not_cast_a_given_backbone(tiny_resnet, tmp_path):
    given = backbone(tiny_resnet)
    loaded = Classifier.load(saved(build(tiny_resnet), Classifier, tmp_path / "file"), backbone=given)
    assert (probs(loaded).dtype, given.net.conv1.weight.dtype) == (torch.float64, torch.float32)


class NeedsWidth(Backbone):
    def __init__(self, width):
        layers = [torch.nn.Conv2d(3, width, 84), torch.nn.Flatten(), torch.nn.LayerNorm(width)]
        super().__init__(torch.nn.Sequential(*layers), width)


@kinds
def test_a_backbone_that_takes_arguments_is_built_again(tmp_path, kind):
    model = shaken(CNAPs(NeedsWidth(4)))
    path = saved(model, kind, tmp_path / "file")
    close(probs(kind.load(path, backbone=NeedsWidth(4))), probs(model))
    close(probs(kind.load(path)), probs(model))
    with pytest.raises(ValueError, match="don't fit the backbone"):
        kind.load(path, backbone=NeedsWidth(5))


@kinds
def test_files_that_cannot_be_opened_say_why(tiny_resnet, tmp_path, kind):
    model, bad = build(tiny_resnet), tmp_path / "bad"
    path = saved(model, kind, tmp_path / "file")
    header, tensors = contents(path)

    def refused(message):
        with pytest.raises(ValueError, match=f"bad .*{message}"):
            kind.load(bad, backbone=model.backbone)

    for content in (b"", b"some text, and no tensors", path.read_bytes()[:100], path.read_bytes()[:-1]):
        bad.write_bytes(content)
        refused("truncated, damaged")
    bad.write_bytes(path.read_bytes()[:-1] + bytes([path.read_bytes()[-1] ^ 1]))
    refused("checksum")
    save_file(tensors, bad)
    refused("is not a cnaps")
    saved(model, Classifier if kind is CNAPs else CNAPs, bad)
    refused("is a cnaps (model|classifier), not a")
    save_file(tensors, bad, {"cnaps": json.dumps(header | {"format_version": 99})})
    refused("version 99.*upgrade")
    for key in {key for key, value in header.items() if value is not None} - {"format", "format_version"}:
        save_file(tensors, bad, {"cnaps": json.dumps(header | {key: None})})
        with pytest.raises(ValueError, match="bad is damaged|unknown head"):
            kind.load(bad, backbone=model.backbone)
    lost = "head.weight" if kind is Classifier else "taps.scalars"
    del header["crc32"]
    save_file({k: v for k, v in tensors.items() if k != lost}, bad, {"cnaps": json.dumps(header)})
    refused("(damaged|doesn't fit)")
    with pytest.raises(FileNotFoundError, match="no such"):
        kind.load(tmp_path / "absent")


def test_a_folder_without_a_model_and_an_unknown_name(tmp_path):
    with pytest.raises(FileNotFoundError, match="has no model.safetensors"):
        CNAPs.load(tmp_path)
    with pytest.raises(ValueError, match="choose from dinov2-small, siglip-base, resnet18"):
        CNAPs.pretrained("vgg")


@kinds
def test_a_failed_write_leaves_the_old_file(tiny_resnet, tmp_path, monkeypatch, kind):
    def fill_the_disk(path, data):
        with path.open("wb") as file:
            file.write(data[:100])
        raise OSError("no space left")

    model = build(tiny_resnet)
    path = saved(model, kind, tmp_path / "file")
    before = path.read_bytes()
    with pytest.raises(ValueError, match="is a folder"):
        saved(model, kind, tmp_path)
    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        saved(shaken(model), kind, path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]
