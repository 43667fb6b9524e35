"""The networks alone, against plain versions."""

import copy
import gc
import weakref

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.nn import functional as F

from cnaps import (
    Backbone,
    FilmAdaptationNetwork,
    FilmArAdaptationNetwork,
    FilmResNet,
    NullFeatureAdaptationNetwork,
    Preprocessing,
    SetEncoder,
)
from cnaps.backbones.base import Film
from cnaps.compute.chunks import Chunks
from cnaps.embedder import Embedder
from cnaps.networks import CompactFilmNetwork
from cnaps.networks.task_norm import TaskNorm
from tests.networks.helpers import backbone, close, images, normal, shaken


def slow_task_norm(maps, support, alpha, weight, bias):
    mean_b, variance_b = support.mean((0, 2, 3), keepdim=True), support.var((0, 2, 3), keepdim=True)
    mean_i = maps.mean((2, 3), keepdim=True)
    variance_i = maps.var((2, 3), keepdim=True) if maps[0, 0].numel() > 1 else 0
    mean = alpha * mean_b + (1 - alpha) * mean_i
    variance = alpha * (variance_b + (mean_b - mean) ** 2) + (1 - alpha) * (variance_i + (mean_i - mean) ** 2)
    return (maps - mean) / (variance + 1e-5).sqrt() * weight[:, None, None] + bias[:, None, None]


@pytest.mark.parametrize("side", [1, 3])
def test_task_norm(side):
    norm, alpha = shaken(nn.BatchNorm2d(3).double(), 1), torch.tensor([0.3], dtype=torch.float64)
    support, query = images(4, side=side).requires_grad_(), images(2, 1, side)
    recording = TaskNorm(norm, alpha)
    close(recording(support), slow_task_norm(support, support, alpha, norm.weight, norm.bias))
    ours = TaskNorm(norm, alpha, *recording.hand_over())(query)
    theirs = slow_task_norm(query, support, alpha, norm.weight, norm.bias)
    close(ours, theirs)
    close(torch.autograd.grad(ours, support, query), torch.autograd.grad(theirs, support, query))


def test_task_norm_takes_norms_without_weights_and_norms_that_never_run():
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, affine=False), nn.Flatten()).double()
    net[2].unused = nn.BatchNorm2d(2).double()
    embedder, alpha = Embedder(Backbone(net, 16), Preprocessing()), torch.tensor([0.5], dtype=torch.float64)
    embedder.use_task_norm([alpha, alpha])
    maps = net[0](support := images(3, side=4))
    expected = slow_task_norm(maps, maps, alpha, torch.ones(4), torch.zeros(4)).flatten(1)
    close(embedder.adapt(support, lambda _: ()), expected)
    close(embedder.with_values(embedder.task_values())(support), expected)


def test_a_task_norm_graph_is_freed_without_a_backward_pass(tiny_resnet):
    embedder = Embedder(backbone(tiny_resnet).double(), Preprocessing(), Chunks(recompute=True))
    alpha = torch.tensor([0.5], dtype=torch.float64, requires_grad=True)
    embedder.use_task_norm([alpha] * sum(isinstance(m, nn.BatchNorm2d) for m in embedder.modules()))
    support = images(3)
    embedder.adapt(support, lambda _: ())
    alive = weakref.ref(alpha)
    del embedder, alpha
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("norm", ["batch", "task"])
@pytest.mark.parametrize("chunks", [Chunks(), Chunks(2, recompute=True)])
def test_the_original_set_encoder(norm, chunks):
    encoder = shaken(SetEncoder(norm).double())
    with torch.no_grad():
        for layer in encoder.layers:
            layer.weight[::3] *= -1  # where pooling before the norm would go wrong
    maps = support = images(3, side=33)
    for layer in encoder.layers:
        maps = layer.conv(maps)
        if norm == "batch":
            maps = F.batch_norm(maps, None, None, layer.weight, layer.bias, training=True)
        else:
            alpha = torch.sigmoid(layer.blend.a * 3 + layer.blend.b)
            maps = slow_task_norm(maps, maps, alpha, layer.weight, layer.bias)
        maps = F.max_pool2d(maps.relu(), 2)
    ours, theirs = encoder.eval()(support, chunks), maps.mean((0, 2, 3))
    close(ours, theirs)
    close(*(torch.autograd.grad(z, list(encoder.parameters()), normal(64)) for z in (ours, theirs)))


def test_an_unknown_norm_is_an_error():
    with pytest.raises(ValueError, match="unknown norm 'layer'"):
        SetEncoder("layer")


@pytest.mark.parametrize("folder", ["tiny_resnet", "tiny_dinov2"])
def test_folded_film_equals_film_after_each_norm(request, folder):
    frozen = backbone(request.getfixturevalue(folder)).double()
    explicit, film = copy.deepcopy(frozen.net), []
    for names in frozen.film_layers:
        film.append([])
        for seed, name in enumerate(names):
            norm = explicit.get_submodule(name)
            gamma, beta, norm.weight.data, norm.bias.data = normal(4, len(norm.weight), seed=seed)
            frozen.net.get_submodule(name).load_state_dict(norm.state_dict())
            film[-1].append(Film(gamma, beta))
            shape = (-1, 1, 1) if isinstance(norm, nn.BatchNorm2d) else (-1,)
            norm.register_forward_hook(lambda _, __, y, g=gamma.view(shape), b=beta.view(shape): g * y + b)  # noqa: B008
    before, output = frozen(images(2)), explicit(images(2))
    close(frozen(images(2), film), getattr(output, "pooler_output", output))
    close(frozen(images(2)), before)


def test_compact_film_is_a_shared_term_plus_a_network_of_z_with_shifts_in_units_of_the_norm(tiny_resnet):
    frozen, z = backbone(tiny_resnet).double(), normal(64)
    weights = [weight for stage in frozen.film_weights() for weight in stage]
    for seed, weight in enumerate(weights):
        weight.data = normal(len(weight), seed=seed)
    network = shaken(CompactFilmNetwork(frozen).double())
    gamma, beta = (network.offset + network.output.weight @ F.gelu(network.hidden[0](z))).chunk(2)
    units = torch.cat([weight.abs().mean().repeat(len(weight)) for weight in weights])
    films = [film for stage in network(z) for film in stage]
    close([torch.cat(values) for values in zip(*films, strict=True)], [1 + gamma, units * beta])


@pytest.mark.parametrize("name", ["resnet10t", "resnetblur18", "resnetrs50", "resnet50_gn", "silu"])
def test_a_film_resnet_computes_what_its_network_does(name):
    options = {"layers": [1] * 4, "channels": [32] * 4, "num_classes": 0, "zero_init_last": False}
    name, options = ("resnet18", options | {"act_layer": nn.SiLU}) if name == "silu" else (name, options)
    net = timm.create_model(name, **options).double().eval()
    expected = net(images(2, side=40))
    wrapped = FilmResNet(net)
    close(wrapped(images(2, side=40)), expected)
    assert wrapped.width == expected.shape[1]


def test_the_exported_modules_work_together_without_a_model():
    net = torchvision.models.resnet18().eval()
    net.fc = nn.Identity()
    support = images(3, side=32).float()
    plain = net(support)
    resnet, generator, z = FilmResNet(net), FilmAdaptationNetwork(), SetEncoder()(support)
    assert resnet.film_layers[1] == ["layer2.0.bn1", "layer2.0.bn2", "layer2.1.bn1", "layer2.1.bn2"]
    torch.testing.assert_close(resnet(support, NullFeatureAdaptationNetwork()(z)), plain, rtol=0, atol=1e-4)
    features = resnet(support, generator(z))
    assert 0 < (features - plain).norm() < 0.05 * plain.norm()
    features.sum().backward()
    assert all(parameter.grad is not None for parameter in generator.parameters())
    assert generator.penalty().item() == pytest.approx(8 * 960 * 0.001**2, rel=0.1)
    assert NullFeatureAdaptationNetwork().penalty() == 0
    film = FilmArAdaptationNetwork()(z, 2, torch.ones(3, 128))
    assert [len(values) for each in film for values in each] == [256] * 8


def test_norms_over_whole_maps_get_no_film():
    net = nn.Sequential(
        nn.LayerNorm([3, 4, 4]), nn.GroupNorm(1, 3), nn.Flatten(), nn.LayerNorm(48, bias=False)
    )
    assert Backbone(net, 48).film_layers == [["1"]]
