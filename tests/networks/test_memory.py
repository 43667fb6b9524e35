"""Recomputing gives plain autograd's gradient, and LITE gives it on average."""

import itertools

import pytest
import torch

from cnaps.compute.chunks import Chunks
from cnaps.compute.sharing import view_of
from tests.networks.helpers import LABELS, VARIANTS, close, differ, images, normal, variant


def gradient(model, chunks, labels=LABELS, samples=1):
    model = view_of(model)
    model.chunk_size = chunks.size
    memory = {"lite": chunks.lite, "recompute": chunks.recompute}
    logits = model(images(len(labels)), labels, images(3, 1), samples, seed=0, **memory)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(logits, trained, normal(*logits.shape))
    return torch.cat([values.flatten() for values in (logits.detach(), *gradients)])


def lite(kept, size=32):
    return Chunks(size, lite=kept)


@pytest.mark.parametrize("name", [name for name in VARIANTS if name != "frozen"])
def test_exact_modes_equal_plain_autograd(request, name):
    model = variant(request, name)
    plain = gradient(model, Chunks())
    close(gradient(model, Chunks(4, recompute=True)), plain)
    close(gradient(model, lite(len(LABELS), size=4)), plain)


@pytest.mark.parametrize("name", ["default", "ar-tasknorm", "dinov2"])
def test_recomputing_repeats_the_same_noise(request, name):
    model = variant(request, name)
    close(gradient(model, Chunks(2, recompute=True), samples=2), gradient(model, Chunks(), samples=2))


def with_orders(monkeypatch, model, orders, chunks, labels):
    """The gradient when LITE's draws come out as `orders`."""
    draws = iter(orders)
    monkeypatch.setattr(torch, "randperm", lambda count: torch.tensor(next(draws)))
    return gradient(model, chunks, labels)


@pytest.mark.parametrize("name", ["default", "original", "dinov2"])
def test_lite_is_unbiased(request, monkeypatch, name):
    model, labels = variant(request, name), [0, 1, 0]
    exact = gradient(model, Chunks(), labels)
    estimates = [
        with_orders(monkeypatch, model, itertools.repeat(order), lite(2, size=1), labels)
        for order in ([0, 1, 2], [1, 2, 0], [2, 0, 1])
    ]
    assert differ(estimates[0], exact)
    close(sum(estimates) / 3, exact)


def test_lite_is_unbiased_through_every_autoregressive_stage(request, monkeypatch):
    model, labels = variant(request, "ar"), [0, 1]
    exact = gradient(model, Chunks(), labels)
    # The first stage's draw carries no gradient. Three stages and the features remain.
    estimates = [
        with_orders(monkeypatch, model, [[0, 1], *orders], lite(1), labels)
        for orders in itertools.product([[0, 1], [1, 0]], repeat=4)
    ]
    assert differ(estimates[0], exact)
    close(sum(estimates) / len(estimates), exact)


def test_lite_stays_exact_where_task_norm_couples_the_images(request):
    model = variant(request, "tasknorm")
    close(gradient(model, lite(2)), gradient(model, Chunks()))


@pytest.mark.parametrize("name", ["default", "dinov2"])
def test_both_modes_keep_less_for_the_backward_pass(request, name):
    model = variant(request, name)

    def kept(chunks):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda x: x):
            embedder = model.condition(images(2), [0, 1]).embedder
            sizes.clear()
            chunks.map(embedder, images(32))
        return sum(sizes)

    assert max(kept(Chunks(recompute=True)), kept(lite(2))) < kept(Chunks()) / 4


@pytest.mark.parametrize("settings", [{"size": 0}, {"lite": 0}])
def test_bad_settings(settings):
    with pytest.raises(ValueError, match="at least 1"):
        Chunks(**settings)
