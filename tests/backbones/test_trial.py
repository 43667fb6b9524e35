"""Other people's networks work, or are refused by cause."""

import pytest
import timm
import torch
import torchvision
from timm.models._hub import save_for_hf
from torch import nn

from cnaps import Backbone, CNAPs, FilmResNet
from cnaps.backbones import opening
from cnaps.training import Recipe, train
from tests.test_own_loop import LABELS, TASK


def network(channels=3, norm=nn.BatchNorm2d, **options):
    torch.manual_seed(0)
    layers = nn.Conv2d(channels, 8, 3), norm(8, **options), nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def hooked(change):
    net = network()
    net.register_forward_hook(lambda _, __, output: change(output))
    return net


class Keeping(Backbone):
    def __init__(self, net, kept):
        super().__init__(net, 8)
        self.first, self.kept = net[:kept], kept

    def stage(self, index, activations):
        return self.net[self.kept :](self.first(activations))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Backbone(network(), 5), "width=8"),
        (lambda: Backbone(network()[:-2], 8), "pool and flatten"),
        (lambda: Backbone(hooked(lambda x: (x, x)), 8), "gives a tuple"),
        (lambda: Backbone(network(1), 8), "3 colour channels"),
        (lambda: Backbone(network(track_running_stats=False), 8), "track_running_stats"),
        (lambda: Backbone(hooked(lambda x: x - x.mean(0)), 8), "other images"),
        (lambda: Backbone(network().half(), 8), "precision"),
        (lambda: Backbone(nn.Flatten(), 8), "no weights"),
        (lambda: Keeping(network(), 2), "self.net"),
        (lambda: Keeping(network().eval(), 2), "FiLM.*self.net"),
        (lambda: Keeping(network().eval(), 6), "FiLM.*self.net"),
    ],
)
def test_refusals_name_their_cause(make, cause):
    with pytest.raises(ValueError, match=cause):
        CNAPs(make(), image_size=16)


def test_a_timm_folder_of_one_channel_is_refused(tmp_path):
    net = timm.create_model("test_resnet", in_chans=1)
    save_for_hf(net, tmp_path, model_args={"in_chans": 1}, safe_serialization=True)
    with pytest.raises(ValueError, match="1 channel"):
        CNAPs(tmp_path)


def test_a_cast_to_half_precision_is_refused():
    with pytest.raises(ValueError, match="precision"):
        CNAPs(Backbone(network(), 8)).bfloat16().adapt(*TASK[:2])


@pytest.mark.parametrize("frozen", [torchvision.ops.FrozenBatchNorm2d, timm.layers.FrozenBatchNormAct2d])
def test_pooled_maps_and_frozen_norms_act_as_the_plain_ones(frozen, tmp_path):
    options = {"apply_act": False} if frozen is timm.layers.FrozenBatchNormAct2d else {}
    nets = network(), network(norm=frozen, **options)[:-1]
    plain, model = (CNAPs(Backbone(net, 8), image_size=16) for net in nets)
    for each in (plain, model):
        for weight in each.feature_adaptation_network.parameters():
            nn.init.constant_(weight, 0.1)
    model.save(tmp_path / "file")
    torch.testing.assert_close(CNAPs.load(tmp_path / "file", backbone=model.backbone)(*TASK), plain(*TASK))
    header, weights = opening.reference(model.backbone)
    del header["frozen_norms"]  # as in an older file
    assert opening.reopen(header, weights, model.backbone).film_layers == [["3"]]


def test_a_resnet_of_frozen_norms_gets_film():
    net = torchvision.models.resnet18(norm_layer=torchvision.ops.FrozenBatchNorm2d)
    assert list(map(len, CNAPs(FilmResNet(net), image_size=16).condition(*TASK[:2]).film)) == [4] * 4


@pytest.mark.parametrize("seen", [False, True])
def test_only_norms_that_never_saw_a_batch_learn_statistics(seen, tmp_path):
    net = network()
    if seen:
        net(TASK[0] / 255)
    model = CNAPs(Backbone(net, 8), "none", "prototype", image_size=16)
    train(model, [(*TASK, LABELS)], tmp_path / "run", Recipe(steps=1, unfreeze=1))
    assert model.backbone.net[1].running_mean.equal(net[1].running_mean) == seen
