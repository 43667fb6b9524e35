"""A model keeps the record of what it was trained on."""

from torch import nn

from cnaps import Backbone, CNAPs

RECORD = {"classes": ["wren", "robin"]}


def small():
    return CNAPs(
        Backbone(nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()), 4), "none"
    )


def test_the_record_travels_with_files_and_state_dicts(tmp_path):
    model, other = small(), small()
    model.save(tmp_path / "plain.safetensors")
    model.trained_on = RECORD
    model.save(tmp_path / "trained.safetensors")
    assert CNAPs.load(tmp_path / "trained.safetensors", backbone=model.backbone).trained_on == RECORD
    assert CNAPs.load(tmp_path / "plain.safetensors", backbone=model.backbone).trained_on == {}
    other.load_state_dict(model.state_dict())
    assert other.trained_on == RECORD
