"""Several backbones under one head."""

import shutil

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from cnaps import Backbone, Classifier, CNAPs, FeatureCache, Preprocessing
from cnaps.commands.main import main
from tests.networks.helpers import close, differ, images

SUPPORT, LABELS, QUERY = images(12), [0, 1, 2] * 4, images(3, 1)


@pytest.fixture
def model(tiny_dinov2, tiny_resnet):
    return CNAPs([tiny_dinov2, tiny_resnet], head="gp", set_encoder="labelled", generator="shared")


@pytest.mark.parametrize("side", [20, 84])
def test_a_companions_views_are_those_of_its_own_size_and_normalisation(tiny_dinov2, tiny_resnet, side):
    companion = CNAPs(tiny_resnet).backbone
    companion.preprocessing = own = Preprocessing(side, [0.5] * 3, [0.5] * 3)
    model, alone = (CNAPs(each, "none", "evidence") for each in ([tiny_dinov2, companion], companion))
    pixels = torch.randint(256, (2, 3, 32, 32), generator=torch.Generator().manual_seed(0)).byte()
    resized = F.interpolate(pixels / 255, side, mode="bilinear", antialias=True)
    wanted = alone.frozen_embedder()(own.normalise(resized))
    close(model.frozen_embedder().embed(pixels)[:, -wanted.shape[1] :], wanted, atol=2e-3, rtol=0)
    assert not companion.companions and model.embed(pixels).shape == (2, 16)


@pytest.mark.parametrize("steps", [0, 2])
def test_companions_go_through_steps_the_cache_files_and_sampling(model, tmp_path, steps):
    classifier = model.adapt(SUPPORT, LABELS, steps=steps)
    expected = classifier.predict(QUERY).log_probs
    model.save(tmp_path / "model"), classifier.save(tmp_path / "classifier")
    again = CNAPs.load(tmp_path / "model")
    again.cache = FeatureCache()
    for each in (again.adapt(SUPPORT, LABELS, steps=steps), Classifier.load(tmp_path / "classifier")):
        close(each.predict(QUERY).log_probs, expected, atol=1e-4, rtol=0)
    assert classifier.predict(QUERY, samples=4).mutual_information.min() > 0


def test_a_file_holds_a_companion_of_your_own_and_checks_one_that_moved(tiny_dinov2, tiny_resnet, tmp_path):
    def own():
        return Backbone(nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1)), 4)

    classifier = CNAPs([tiny_dinov2, tiny_resnet, own()]).adapt(SUPPORT, LABELS)
    classifier.save(tmp_path / "file")
    again = Classifier.load(tmp_path / "file", backbone=[tiny_dinov2, tiny_resnet, own()])
    close(again.predict(QUERY).log_probs, classifier.predict(QUERY).log_probs)
    with pytest.raises(ValueError, match="weights differ"):
        Classifier.load(tmp_path / "file", backbone=[tiny_dinov2, tiny_dinov2, own()])


def test_a_shared_folder_holds_every_local_backbone_and_no_path(tiny_dinov2, tiny_resnet, tmp_path):
    moved = shutil.copytree(tiny_resnet, tmp_path / "private")
    classifier = CNAPs([tiny_dinov2, "colour", moved]).adapt(SUPPORT, LABELS)
    classifier.save_pretrained(tmp_path / "shared")
    shutil.rmtree(moved)
    assert not any(b"private" in file.read_bytes() for file in (tmp_path / "shared").glob("*.*"))
    close(
        Classifier.from_pretrained(tmp_path / "shared").predict(QUERY).probs, classifier.predict(QUERY).probs
    )


def test_the_cache_tells_a_backbone_from_the_same_with_a_companion(tiny_dinov2, tiny_resnet):
    cache, pixels = FeatureCache(), (images(2).sigmoid() * 255).byte()
    widths = set()
    for backbone in (tiny_dinov2, [tiny_dinov2, tiny_resnet]):
        model = CNAPs(backbone, "none", "evidence")
        model.cache = cache
        widths.add(model.adapt(pixels, [0, 1]).embed(pixels).shape[1])
    assert len(widths) == 2


def test_a_head_that_would_ignore_companions_is_refused(tiny_dinov2, tiny_resnet):
    with pytest.raises(ValueError, match="evidence or gp"):
        CNAPs([tiny_dinov2, tiny_resnet], head="ridge")


def test_the_command_trains_on_several_backbones(tiny_dinov2, tiny_resnet, birds, tmp_path):
    flags = ["--backbone", f"{tiny_dinov2}+{tiny_resnet}", "--data", birds, "--out", tmp_path / "run"]
    flags += ["--recipe", "transfer", "--steps", 4, "--valid_tasks", 0, "--workers", 0]
    assert not main(["train", *map(str, flags)])
    trained = CNAPs.load(tmp_path / "run")
    assert len(trained.backbone.companions) == 1 and differ(trained.head.prior[1], 0 * trained.head.prior[1])
