"""Parts as objects and classes, sampling in one's own loop, and wrapping one's own network."""

import copy

import pytest
import torch
from torch import nn
from torchvision.models import resnet18

from cnaps import Backbone, CNAPs, FilmAdaptationNetwork, FilmResNet
from cnaps.heads.ridge import RidgeHead
from cnaps.networks import ConstantSetEncoder

IMAGES = torch.randint(256, (7, 3, 24, 24), generator=torch.Generator().manual_seed(0)).byte()
TASK = IMAGES[:4], [0, 1, 0, 1], IMAGES[4:]


@pytest.fixture
def backbone(tiny_resnet):
    return CNAPs(tiny_resnet).backbone


@pytest.mark.parametrize("as_objects", [False, True])
def test_parts_that_are_given_as_classes_or_objects_are_used_and_saved(backbone, tmp_path, as_objects):
    parts = {"generator": FilmAdaptationNetwork, "set_encoder": ConstantSetEncoder, "head": RidgeHead}
    if as_objects:
        layout = [list(map(len, stage)) for stage in backbone.film_weights()]
        objects = FilmAdaptationNetwork(layout), ConstantSetEncoder(), RidgeHead(backbone.width)
        parts = dict(zip(parts, objects, strict=True))
    model = CNAPs(backbone, image_size=24, **parts)
    used = [model.feature_adaptation_network, model.set_encoder, model.head]
    assert (used if as_objects else list(map(type, used))) == list(parts.values())
    model.save(tmp_path / "model")
    assert torch.equal(CNAPs.load(tmp_path / "model")(*TASK), model(*TASK))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"head": RidgeHead(3)}, "reads 3 features"),
        ({"head": nn.Linear(2, 2)}, "subclass of cnaps.Head"),
        ({"generator": FilmAdaptationNetwork([[3]])}, "give the generator as a class"),
        ({"generator": FilmAdaptationNetwork, "adaptation": "none"}, "has no generator"),
        ({"head": RidgeHead(3), "arguments": {"head": {"a": 1}}}, "built already"),
    ],
)
def test_a_part_that_does_not_fit_is_refused(backbone, parts, message):
    with pytest.raises(ValueError, match=message):
        CNAPs(backbone, image_size=24, **parts)(*TASK)


def test_loading_weights_that_had_other_amounts_warns(backbone, tmp_path):
    CNAPs(backbone, amounts=(0, 1)).save(tmp_path / "model")
    with pytest.warns(UserWarning, match="amounts"):
        CNAPs(backbone).load_weights(tmp_path / "model")


def test_each_unseeded_call_draws_new_masks(backbone):
    model = CNAPs(backbone, image_size=24)

    def two_steps(**seed):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return torch.stack([model(*TASK, samples=2, **seed) for _ in range(2)])

    steps = two_steps()
    assert not torch.allclose(*steps) and torch.equal(steps, two_steps())
    assert torch.equal(*two_steps(seed=3))


@pytest.mark.parametrize("wrap", [FilmResNet, lambda net: Backbone(net, 1000)])
def test_a_wrapped_network_stays_as_it_was(wrap):
    def facts(net):
        flags = [(weight.requires_grad, weight.stride(), weight.dtype) for weight in net.parameters()]
        return flags, [(type(module), module.training) for module in net.modules()]

    net = resnet18()
    before = copy.deepcopy(net)
    CNAPs(wrap(net), "none", "ridge", image_size=24).double().adapt(*TASK[:2])
    assert facts(net) == facts(before)
    torch.testing.assert_close(net.state_dict(), before.state_dict(), rtol=0, atol=0)


def test_a_subclass_keeps_hold_of_the_network_that_it_built():
    class _LoadsLate(Backbone):
        def __init__(self):
            net = nn.Sequential(nn.Conv2d(3, 2, 24), nn.Flatten())
            super().__init__(net, 2)
            nn.init.zeros_(net[0].weight)

    assert not _LoadsLate().net[0].weight.any()
