import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from cnaps import (
    Backbone,
    CNAPs,
    FilmArAdaptationNetwork,
    Head,
    NullFeatureAdaptationNetwork,
)
from cnaps.backbones.base import Film
from cnaps.uncertainty import Dropout
from tests.networks.helpers import (
    HEADS,
    LABELS,
    ORIGINAL,
    SIDE,
    VARIANTS,
    backbone,
    build,
    close,
    differ,
    images,
    normal,
    variant,
)

SUPPORT, QUERY = images(6), images(3, 1)


def check_works(model):
    logits = model(SUPPORT, LABELS, QUERY)
    assert logits.shape == (1, 3, 3) and logits.isfinite().all()
    if trained := {name: p for name, p in model.named_parameters() if p.requires_grad}:
        (logits * normal(1, 3, 3)).sum().backward()
        assert all(p.grad is not None and p.grad.isfinite().all() for p in trained.values())
        learning = {name.partition(".")[0] for name, p in trained.items() if p.grad.any()}
        assert learning == {name.partition(".")[0] for name in trained} - {"backbone"}
    close(model.adapt(SUPPORT, LABELS).predict(QUERY).log_probs, logits[0].detach().log_softmax(1))


@pytest.mark.parametrize("norm", ["batch", "task"])
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("adaptation", ["none", "film", "film-ar"])
def test_every_combination_on_a_resnet(tiny_resnet, adaptation, head, norm):
    check_works(
        build(tiny_resnet, adaptation=adaptation, head=head, norm=norm, taps=head != "linear-original")
    )


@pytest.mark.parametrize(
    "parts",
    [
        *({"head": head, "taps": head != "linear-original"} for head in HEADS),
        {"adaptation": "film-ar"},
        ORIGINAL,
    ],
    ids=str,
)
def test_every_part_on_dinov2(tiny_dinov2, parts):
    check_works(build(tiny_dinov2, **parts))


@pytest.mark.parametrize("name", ["tasknorm", "original", "ar-tasknorm"])
def test_the_other_set_encoders_and_generators(request, name):
    check_works(variant(request, name))


@pytest.mark.parametrize("folder", ["tiny_resnet", "tiny_dinov2"])
def test_untrained_it_is_frozen_ridge_but_for_faint_taps(request, folder):
    frozen = backbone(request.getfixturevalue(folder)).double()
    support, query = SUPPORT + 2 * images(3, 2)[LABELS], QUERY + 2 * images(3, 2)
    ridge = CNAPs(frozen, "none", "ridge")(support, LABELS, query)
    close(CNAPs(frozen, taps=False)(support, LABELS, query), ridge)
    final, tapped = (
        CNAPs(frozen).adapt(support, LABELS).task.embedder(query).tensor_split([frozen.width], dim=1)
    )
    close(final, frozen(query))
    assert 0 < tapped.square().sum() < 0.04 * final.square().sum()


@pytest.mark.parametrize("name", VARIANTS)
def test_no_use_changes_the_model_or_the_global_generator(request, name):
    variant(request, name)  # opens the fixtures
    state = torch.get_rng_state()
    model = variant(request, name)
    before = copy.deepcopy(model.state_dict())
    logits = model.train()(SUPPORT, LABELS, QUERY, samples=2, seed=0)
    model.adapt(SUPPORT, LABELS).predict(QUERY, samples=2, readapt=True)
    close(model.eval()(SUPPORT, LABELS, QUERY, samples=2, seed=0), logits)
    close(model.state_dict(), before, rtol=0, atol=0)
    assert not any(parameter.requires_grad for parameter in model.backbone.parameters())
    assert torch.equal(torch.get_rng_state(), state)


def test_the_seed_picks_the_initial_weights(tiny_resnet):
    first, again, other = (CNAPs(backbone(tiny_resnet), seed=seed).state_dict() for seed in (1, 1, 2))
    close(first, again)
    assert differ(first["set_encoder.embed.0.weight"], other["set_encoder.embed.0.weight"])


def test_sampled_logits_average_to_the_prediction(tiny_resnet):
    model = build(tiny_resnet, noise=Dropout(rate=0.3))
    logits = model(SUPPORT, LABELS, QUERY, samples=3, seed=5).detach()
    prediction = model.adapt(SUPPORT, LABELS).predict(QUERY, samples=3, seed=5)
    assert differ(logits[0], logits[1])
    close(prediction.probs, logits.softmax(2).mean(0))
    close(prediction.expected_entropy, torch.special.entr(logits.softmax(2)).sum(2).mean(0))


@pytest.mark.parametrize("name", ["default", "ar-tasknorm", "dinov2-ar"])
def test_bfloat16_stays_near_float32(request, name):
    model = variant(request, name).float()
    support = images(6, side=40)
    full = model(support, LABELS, support)
    model.precision = "bfloat16"
    half = model(support, LABELS, support)
    half.sum().backward()
    assert half.dtype == torch.float32 and 0 < (half - full).norm() < 0.2 * full.norm()


def test_dinov2_works_at_any_size(tiny_dinov2):
    model = build(tiny_dinov2)
    pictures = (images(6, side=50).sigmoid() * 255).byte()
    for model.image_size in (16, 30, 48):
        assert model.adapt(pictures, LABELS).predict(pictures).labels == LABELS


class OwnEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 64)

    def forward(self, images):
        return self.linear(images.mean((2, 3))).mean(0, keepdim=True)


class OwnGenerator(nn.Module):
    """Hands out a parameter as it is, adapts the first stage only, and has no penalty."""

    def __init__(self):
        super().__init__()
        self.gamma = nn.Parameter(torch.full((8,), 1.5))

    def forward(self, z):
        return [[Film(self.gamma, z[:8])] * 2]


class CosineHead(Head):
    def fit(self, features, targets):
        return {"weight": F.normalize(targets.T @ features), "bias": targets.new_zeros(targets.shape[1])}


def test_parts_of_ones_own(tiny_resnet, tmp_path):
    def own():
        model = build(tiny_resnet, head="CosineHead")
        model.set_encoder, model.feature_adaptation_network = OwnEncoder(), OwnGenerator()
        return model.double()

    model = own()
    check_works(model)
    assert model.penalty() == 0
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="load_weights"):
        CNAPs.load(tmp_path / "model")
    again = own()
    again.load_weights(tmp_path / "model")
    close(again(SUPPORT, LABELS, QUERY), model(SUPPORT, LABELS, QUERY))

    classifier = model.adapt(SUPPORT, LABELS)
    nn.init.zeros_(model.feature_adaptation_network.gamma)
    classifier.save(tmp_path / "classifier")
    close(classifier.load(tmp_path / "classifier").predict(QUERY).probs, classifier.predict(QUERY).probs)


def test_generators_can_be_swapped_across_kinds(tiny_resnet):
    model, autoregressive = build(tiny_resnet), build(tiny_resnet, adaptation="film-ar")
    model.feature_adaptation_network = FilmArAdaptationNetwork(
        [[8, 8], [8, 8], [16, 16], [32, 32]], [64, 8, 8, 16]
    )
    model.double().load_state_dict(autoregressive.state_dict())
    close(model(SUPPORT, LABELS, QUERY), autoregressive(SUPPORT, LABELS, QUERY))
    autoregressive.feature_adaptation_network = NullFeatureAdaptationNetwork()
    assert differ(model(SUPPORT, LABELS, QUERY), autoregressive(SUPPORT, LABELS, QUERY))

    frozen = build(tiny_resnet, adaptation="none")
    frozen.feature_adaptation_network = OwnGenerator()
    with pytest.raises(ValueError, match="needs a set_encoder"):
        frozen.adapt(SUPPORT, LABELS)


def plain_network(norm=nn.BatchNorm2d):
    return nn.Sequential(
        nn.Conv2d(3, 8, 3), norm(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    ).double()


def test_a_backbone_with_a_single_stage():
    class OneStage(Backbone):
        map_widths = (3, 8)

        def pool(self, activations):
            return activations.mean((2, 3))

    check_works(CNAPs(OneStage(plain_network()[:3], 8), "film-ar", "ridge", set_encoder="original"))
    model = CNAPs(OneStage(plain_network()[:3], 8))
    assert model.adapt(SUPPORT, LABELS).predict(QUERY).probs.dtype == torch.float64


@pytest.mark.parametrize(
    ("norm", "parts", "message"),
    [
        (nn.BatchNorm2d, {"adaptation": "film-ar"}, "stage by stage"),
        (nn.Identity, {}, "FiLM needs batch, layer or group norms"),
        (nn.Identity, {"adaptation": "none", "norm": "task"}, "replaces batch norms"),
        (nn.BatchNorm2d, {"adaptation": "film+ar"}, "choose from none, film, film-ar"),
        (nn.BatchNorm2d, {"head": "svm"}, "unknown head 'svm'"),
        (nn.BatchNorm2d, {"image_size": 4}, "image_size must be"),
        (nn.BatchNorm2d, {"noise": 0.1}, "noise takes a method"),
    ],
)
def test_what_cannot_work_says_why(norm, parts, message):
    with pytest.raises(ValueError, match=message):
        CNAPs(Backbone(plain_network(norm), 8), **parts)


def test_bad_calls(tiny_dinov2):
    model = build(tiny_dinov2)
    with pytest.raises(ValueError, match="no images"):
        model(SUPPORT, LABELS, QUERY[:0])
    with pytest.raises(ValueError, match="square"):
        model(SUPPORT, LABELS, QUERY[..., : SIDE // 2])
    model.precision = "float16"
    with pytest.raises(ValueError, match="unknown precision"):
        model.adapt(SUPPORT, LABELS)
