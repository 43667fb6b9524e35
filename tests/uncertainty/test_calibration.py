import json
import math
from dataclasses import asdict

import pytest
import torch
from torch.nn import functional as F

from cnaps.heads.ridge import RidgeHead
from cnaps.training.calibration import Trial, fit_calibration
from cnaps.uncertainty.calibration import Calibration, best_log_temperature
from cnaps.uncertainty.held_out import HeldOut
from cnaps.uncertainty.regression import fit_regression


def drawn(log_temperature, count, way, generator):
    """Logits, and labels for which this is the right temperature."""
    logits = 2 * torch.randn(count, way, generator=generator, dtype=torch.float64)
    return logits * math.exp(log_temperature), logits.softmax(1).multinomial(1, generator=generator)[:, 0]


def clusters(noise, generator, way=8, shot=4, query=6):
    columns = torch.arange(way * (shot + query)) % way
    centres = 1 + torch.randn(way, 48, generator=generator)
    features = centres[columns] + noise * torch.randn(len(columns), 48, generator=generator)
    return features, columns, way * shot


def temperature(calibration, head, features, targets):
    return calibration.temperature(features, HeldOut.of(head, features, targets))


@torch.no_grad()
def trial(features, columns, size):
    head, support = RidgeHead(48), (features[:size], F.one_hot(columns[:size]).float())
    logits = head.logits(head.fit(*support), features[size:])
    return Trial(support[0], HeldOut.of(head, *support), logits.double(), columns[size:])


@pytest.mark.parametrize("true", [-3.0, -0.4, 0.0, 1.3, 5.0])
def test_the_temperature_is_the_best_on_a_fine_grid_and_never_worse_than_none(true):
    logits, columns = drawn(true, 300, 5, torch.Generator().manual_seed(0))
    found = best_log_temperature([logits], [columns])
    grid = torch.arange(-700, 700) / 100
    losses = torch.stack([F.cross_entropy(logits / t.exp(), columns) for t in grid])
    assert abs(found - grid[losses.argmin()]) < 0.015
    assert F.cross_entropy(logits / found.exp(), columns) <= F.cross_entropy(logits, columns)


def test_the_regression_finds_a_known_law_and_is_clamped_outside_what_it_saw():
    generator = torch.Generator().manual_seed(0)
    descriptors = torch.rand(300, 2, generator=generator, dtype=torch.float64)
    tasks = [drawn(1.5 * float(d[0]) - 0.5, 60, 3 + i % 4, generator) for i, d in enumerate(descriptors)]
    fit = fit_regression(descriptors, *zip(*tasks, strict=True))
    assert fit["weights"] + fit["bias"] == pytest.approx([1.5, 0, -0.5], abs=0.12)
    far = Calibration(0.0, {"kind": fit}).temperature_of("kind", torch.tensor([50.0, 0.5]))
    assert math.log(far) == pytest.approx(1, abs=0.12)


@pytest.mark.parametrize("shot", [1, 4])
def test_tasks_without_mistakes_sharpen_nothing_and_say_so(shot, caplog):
    generator = torch.Generator().manual_seed(0)
    trials = [trial(*clusters(0.1, generator, way=2, shot=shot)) for _ in range(110)]
    assert fit_calibration(trials, trials, 48) == Calibration(backbone_width=48)
    assert "more or harder" in caplog.text


@pytest.fixture(scope="module")
def fitted():
    generator = torch.Generator().manual_seed(0)
    noises = torch.linspace(1, 3.5, 110)
    shapes = [(noise, (3, 5, 8, 8)[n % 4], shot) for shot in (4, 1) for n, noise in enumerate(noises)]
    trials = [trial(*clusters(noise, generator, way, shot)) for noise, way, shot in shapes]
    return {"global": fit_calibration(trials, [], 48), "task": fit_calibration(trials, trials, 48)}


@pytest.mark.parametrize("shot", [1, 4])
@torch.no_grad()
def test_a_temperature_for_each_task_beats_one_for_all_on_new_tasks(fitted, shot):
    generator, head = torch.Generator().manual_seed(1), RidgeHead(48)
    losses = dict.fromkeys(fitted, 0.0)
    for noise in [1.1, 3.2] * 15:
        features, columns, size = clusters(noise, generator, shot=shot)
        support = features[:size], F.one_hot(columns[:size]).float()
        logits = head.logits(head.fit(*support), features[size:])
        for kind, calibration in fitted.items():
            losses[kind] += F.cross_entropy(logits / temperature(calibration, head, *support), columns[size:])
    assert losses["task"] < 0.98 * losses["global"]


@pytest.mark.parametrize(("slope", "continued"), [(-0.2, -0.2), (-2.0, -0.3), (0.5, 0.0)])
def test_only_a_gentle_fall_with_the_way_is_followed_past_the_fitted_range(slope, continued):
    fit = {"weights": [slope, 1.0], "bias": [0.0], "low": [1.0, 0.0], "high": [2.0, 1.0]}
    temperature = Calibration(0.0, {"kind": fit}).temperature_of("kind", torch.tensor([4.0, 9.0]))
    assert math.log(temperature) == pytest.approx(2 * slope + 1 + 2 * continued)


@pytest.mark.parametrize("shot", [1, 4])
@torch.no_grad()
def test_tasks_with_more_classes_than_any_in_fitting_get_nearly_their_best_temperature(fitted, shot):
    generator, head, calibration = torch.Generator().manual_seed(2), RidgeHead(48), fitted["task"]
    features, columns, size = clusters(1.5, generator, way=60, shot=shot)
    support = features[:size], F.one_hot(columns[:size]).float()
    logits = head.logits(head.fit(*support), features[size:])
    best = best_log_temperature([logits.double()], [columns[size:]])
    assert math.log(temperature(calibration, head, *support)) == pytest.approx(best, abs=0.25)


@pytest.mark.parametrize("columns", [[0, 1], [0, 0, 1], [0, 1] * 4])
@pytest.mark.parametrize("spread", [0, 1])
def test_odd_support_sets_get_a_usable_temperature_that_survives_json(fitted, columns, spread):
    features = 1 + spread * torch.randn(len(columns), 48, generator=torch.Generator().manual_seed(0))
    task = RidgeHead(48), features, F.one_hot(torch.tensor(columns)).float()
    reread = Calibration(**json.loads(json.dumps(asdict(fitted["task"]))))
    assert 0.05 < temperature(reread, *task) == temperature(fitted["task"], *task) < 20


def test_the_length_that_describes_a_task_leaves_out_the_taps():
    features, targets = torch.tensor([[3.0, 4, 100], [0, 5, 7]]), torch.eye(2)
    held_out = HeldOut.of(RidgeHead(3), features, targets)
    kind, descriptors = Calibration(backbone_width=2).describe(features, held_out)
    assert kind == "one_shot" and descriptors[:2].exp().tolist() == pytest.approx([2, 5])


@torch.no_grad()
def test_easier_training_domains_leave_new_ones_no_more_confident_than_right():
    generator, head = torch.Generator().manual_seed(3), RidgeHead(48)

    def trials(noise):
        """The queries vary more or less than the support set can show."""
        for _ in range(120):
            features, columns, size = clusters(1, generator, shot=1)
            features[size:] += noise * torch.randn(features[size:].shape, generator=generator)
            yield trial(features, columns, size)

    new = list(trials(3))
    calibration = fit_calibration(new, new, 48, familiar=[*trials(0), *trials(0.5)])
    fresh = list(trials(3))
    best = [
        (t.logits / temperature(calibration, head, t.features, torch.eye(8))).softmax(1).max(1) for t in fresh
    ]
    gaps = [(p - (label == t.columns).double()).mean() for (p, label), t in zip(best, fresh, strict=True)]
    assert -0.05 < sum(gaps) / len(gaps) < 0.01
