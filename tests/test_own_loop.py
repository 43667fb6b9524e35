"""The model in a training loop, ours or the user's: LITE, given noise, and torch.func."""

import json
from itertools import groupby

import pytest
import torch
from torch import nn

from cnaps import Backbone, CNAPs
from cnaps.training import Recipe, train
from cnaps.uncertainty import Dropout

PIXELS = torch.randint(256, (12, 3, 16, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(6) // 2
TASK = PIXELS[:6], LABELS, PIXELS[6:]


def small(kind=CNAPs, **options):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.AdaptiveAvgPool2d(1)
    return kind(Backbone(nn.Sequential(*layers, nn.Flatten()), 8), image_size=16, **options)


def losses(model, folder, task=TASK, **recipe):
    train(model, [(*task, LABELS)] * 2, folder, Recipe(**{"steps": 2, "new_domains": 0} | recipe))
    rows = map(json.loads, (folder / "log.jsonl").read_text().splitlines())
    return [row["loss"] for row in rows if "loss" in row]


def test_lite_keeps_the_logits_and_reaches_few_support_images():
    model, support = small(), (PIXELS[:6] / 255).requires_grad_()
    logits = model(support, LABELS, TASK[2], lite=1)
    torch.testing.assert_close(logits, model(support, LABELS, TASK[2]))
    logits.square().sum().backward()
    assert 1 <= support.grad.flatten(1).any(1).sum() <= 2  # one for the summary, one for the features
    for wrong in (0, 0.5):
        with pytest.raises(ValueError, match="at least 1|whole number"):
            model(*TASK, lite=wrong)


def test_an_override_gets_only_the_options_that_training_needs(tmp_path):
    seen = []

    class Passing(CNAPs):
        def condition(self, support, labels, **options):
            seen.append(options)
            return super().condition(support, labels, **options)

    for memory in ("auto", "lite", "recompute"):
        losses(small(Passing), tmp_path / memory, memory=memory, lite_images=2, resplits=0)
    assert [each for each, _ in groupby(seen)] == [{}, {"lite": 2}, {}, {"recompute": True}, {}]


def test_given_noise_follows_the_mode_and_is_saved():
    plain, noisy, assigned, loaded = small(), small(noise=Dropout()), small(), small()
    assigned.noise = Dropout(rate=0.3)
    loaded.load_state_dict(noisy.state_dict())
    assert plain(*TASK).equal(plain(*TASK))
    for model in (noisy, assigned, loaded):
        assert not all(model(*TASK).equal(model(*TASK)) for _ in range(4))
        assert model(*TASK, seed=1).equal(model(*TASK, seed=1))
        answers = [each.adapt(*TASK[:2]).predict(TASK[2]).probs for each in (model, plain)]
        assert torch.equal(*answers) and model.eval()(*TASK).equal(plain(*TASK))


def test_the_trainer_draws_given_noise_afresh(tmp_path):
    plain = losses(small(), tmp_path / "plain", resplits=0)
    first, again = (losses(small(noise=Dropout(rate=0.5)), tmp_path / name, resplits=0) for name in "ab")
    assert first == again and first[0] != plain[0]
    assert abs(first[1] - first[0]) > 3 * abs(plain[1] - plain[0])


@pytest.mark.parametrize("options", [{}, {"head": "evidence"}, {"set_encoder": "original", "norm": "task"}])
@pytest.mark.parametrize("floats", [False, True])
def test_functional_gradients_are_autograds(options, floats):
    model = small(noise=Dropout() if floats else None, **options)
    task = (TASK[0] / 255, LABELS, TASK[2] / 255) if floats else TASK
    own = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}

    def loss(weights):
        return torch.func.functional_call(model, weights, task, {"seed": 0}).square().sum()

    got = torch.func.grad(loss)({name: weight.detach() for name, weight in own.items()})
    expected = torch.autograd.grad(
        model(*task, seed=0).square().sum(), [*own.values()], materialize_grads=True
    )
    torch.testing.assert_close(tuple(got.values()), expected)
    assert any(each.any() for each in expected)


@pytest.mark.parametrize("new_domains", [0, 1])
def test_floats_are_trained_on_as_bytes_are(tmp_path, new_domains):
    recipe = {"image_sizes": (24,), "new_domains": new_domains}
    floats = TASK[0] / 255, LABELS, TASK[2] / 255
    assert losses(small(), tmp_path / "a", floats, **recipe) == losses(small(), tmp_path / "b", **recipe)
