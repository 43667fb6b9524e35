"""The formulas of training, each against a slow and plain version."""

import json
import math
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from cnaps import CNAPs
from cnaps.features.views import split_views
from cnaps.heads.ridge import RidgeHead
from cnaps.training import Recipe, train
from cnaps.training.calibration import Trial, fit_calibration
from cnaps.training.grams import Batch, Domain, Embedded, draw
from cnaps.training.priors import find_nuisances, fitted_shape, prior_loss, temper
from cnaps.training.resplit import resplit
from cnaps.training.stream import task_rng
from cnaps.uncertainty.calibration import Calibration
from cnaps.uncertainty.held_out import HeldOut
from episodes import open_dataset
from tests.networks.helpers import close, normal, shaken

PARTS = {"head": "evidence", "set_encoder": "labelled", "generator": "shared", "amounts": (0, 1)}
ONE_STEP = Recipe(steps=1, resplits=0, new_domains=0, calibration="none", fallback=False)


@pytest.fixture
def logged_loss(tmp_path):
    def first_step(model, tasks, **changes):
        train(model, tasks, tmp_path, replace(ONE_STEP, **changes), overwrite=True)
        return json.loads((tmp_path / "log.jsonl").read_text())["loss"]

    return first_step


def test_the_loss_is_the_cross_entropy_of_the_samples_mean_probabilities(new_model, tasks, logged_loss):
    task, model, seen = tasks()[0], new_model(), []
    seed = int(task_rng(0, 0, "loss").integers(2**62))
    probs = model(task.support, task.support_labels, task.query, 3, seed).softmax(2).mean(0).detach()
    summed = -probs[range(8), task.query_labels].log().sum()
    assert logged_loss(model, [task], samples=3, resplits=2, loss="sum") == pytest.approx(float(summed))
    logged_loss(new_model(), [task], samples=3, loss=lambda logits, _: seen.append(logits) or logits.sum())
    torch.testing.assert_close(seen[0].exp(), probs)


def test_the_loss_is_the_mean_over_a_task_and_its_resplits(new_model, tasks, logged_loss):
    task, model, rng = tasks()[0], new_model(adaptation="none", head="ridge"), task_rng(0, 0, "loss")
    images, labels = (
        torch.cat([task.support, task.query]),
        torch.cat([task.support_labels, task.query_labels]),
    )
    rng.integers(2**62)
    losses = []
    for support, query in [torch.arange(16).chunk(2), resplit(labels, rng), resplit(labels, rng)]:
        log_probs = model(images[support], labels[support], images[query])[0].log_softmax(1).detach()
        losses.append(
            float(-0.8 * log_probs[range(len(query)), labels[query]].mean() - 0.2 * log_probs.mean())
        )
    recipe = {"resplits": 2, "arguments": {"loss": {"label_smoothing": 0.2}}, "scalar_learning_rate": 0}
    assert logged_loss(model, [task], **recipe) == pytest.approx(np.mean(losses), rel=1e-4)
    assert logged_loss(model, [task], memory="lite", **recipe) == pytest.approx(losses[0], rel=1e-4)


def test_a_step_follows_the_tasks_mean_gradient_and_the_penalty(new_model, tasks, logged_loss):
    ours, plain, pair = shaken(new_model().double()), shaken(new_model().double()), list(tasks(length=2))
    rates = dict.fromkeys(["learning_rate", "gate_learning_rate", "scalar_learning_rate"], 0.1)
    recipe = {"optimiser": "sgd", "schedule": "constant", "clip": 0, "penalty": 0.3, "tasks_per_step": 2}
    each = (F.cross_entropy(plain(t.support, t.support_labels, t.query)[0], t.query_labels) for t in pair)
    mean = sum(each) / 2
    assert plain.penalty() > 0 and logged_loss(ours, pair, **recipe | rates) == pytest.approx(mean.item())
    (mean + 2 * 0.3 * plain.penalty()).backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    close(dict(ours.named_parameters()), dict(plain.named_parameters()))


def test_calibration_finds_the_best_temperature_whatever_the_last_one_was(new_model, tasks, tmp_path):
    model, valid = new_model(adaptation="none", head="ridge"), list(tasks("valid", length=3))
    logits = torch.cat([model(t.support, t.support_labels, t.query)[0] for t in valid]).detach()
    labels, grid = torch.cat([t.query_labels for t in valid]), torch.arange(-300, 300) / 100
    best = min(grid.tolist(), key=lambda at: F.cross_entropy(logits / math.exp(at), labels))
    model.calibration = Calibration(log_temperature=1.5)
    train(model, [], tmp_path, Recipe(steps=0, calibration="global"), valid=valid)
    assert abs(best) > 0.1 and model.calibration.log_temperature == pytest.approx(best, abs=0.02)


def test_each_tasks_correction_comes_on_top_of_the_shared_temperature():
    features, generator = normal(4, 6).float(), torch.Generator().manual_seed(0)
    held_out = HeldOut.of(RidgeHead(6), features, torch.eye(4))
    logits = 2 * normal(100, 30, 4)
    labels = [each.softmax(1).multinomial(1, generator=generator)[:, 0] for each in logits]
    trials = [Trial(features, held_out, 5 * each, true) for each, true in zip(logits, labels, strict=True)]
    calibration = fit_calibration(trials, trials, 6)
    assert calibration.regressions
    assert calibration.temperature_of(*calibration.describe(features, held_out)) == pytest.approx(5, rel=0.1)


@pytest.fixture(scope="module")
def transfer_model(tiny_resnet):
    return shaken(
        CNAPs(tiny_resnet, **PARTS, arguments={"head": {"nuisances": 3}}, image_size=24).double(), 0.1
    )


@pytest.mark.parametrize(("shot", "names"), [(1, False), (3, False), (2, True)])
def test_tasks_cut_from_gram_matrices_get_the_models_own_answers(transfer_model, birds, shot, names):
    model, dataset = transfer_model, open_dataset(birds, "train")
    model.head.gain_by_share.data.zero_()
    model.head.name_prior.log_deviation.data.fill_(-5)
    model.head.name_prior.log_odds.data.fill_(100)  # it trusts even these names
    # A text tower that reads the number in a name such as "train_7".
    directions = F.normalize(normal(12, model.backbone.width))
    numbers = (
        (lambda texts: directions[[int(each.split()[-1][-2:]) % 12 for each in texts]]) if names else None
    )
    model.backbone.text = numbers
    sample = Embedded.of(model, dataset, np.random.default_rng(0))
    find_nuisances(model.head, [sample])
    domain = Domain.of(model, sample)
    batch = draw([domain], 4, shot, 2, np.random.default_rng(1))
    logits, film_scores = batch.answer(model)

    # The same draws again, to find the images.
    rng = np.random.default_rng(0)
    ids = np.concatenate([rng.permutation(dataset.members(c)) for c in rng.permutation(12).tolist()])
    rng = np.random.default_rng(1)
    classes = rng.choice(12, 4, replace=False)
    rows = np.stack([rng.permutation(domain.members[c]) for c in classes])
    support, query = (
        dataset.pixels(ids[part].ravel(), 24) for part in np.split(rows, [shot, shot + 2], 1)[:2]
    )
    described = {column: sample.classes[c] for column, c in enumerate(classes)} if names else None
    for amount in (0, 1):
        model.architecture = replace(model.architecture, amounts=(amount,))
        task = model.condition(support, torch.arange(4).repeat_interleave(shot), names=described)
        model.architecture = replace(model.architecture, amounts=(0, 1))
        # The sample's features are kept in half precision.
        expected = task.logits(query).log_softmax(1)
        torch.testing.assert_close(logits[amount, 0].log_softmax(1), expected, rtol=0, atol=0.05)
        assert film_scores[amount, 0].item() == pytest.approx(task.fitted.film_score(), abs=0.02)
    assert (logits[0] - logits[1]).abs().max() > 0.5
    if names:
        assert (logits - batch._replace(scores=None).answer(model)[0]).abs().max() > 0.2


def test_the_nuisances_shrink_the_widest_directions_within_classes(transfer_model):
    head, labels = transfer_model.head, torch.arange(12) % 3
    width = sum(view.width for view in head.views)
    features = [size * (normal(12, width, seed=size) + 5 * normal(3, width)[labels]) for size in (1, 20)]
    find_nuisances(head, [Embedded({0: each}, labels, []) for each in features])
    for number, (view, directions) in enumerate(zip(head.views, head.nuisances.buffers(), strict=True)):
        covariance = eye = torch.eye(view.channels, dtype=torch.float64)
        for each in features:
            own = split_views(each, head.views)[number]
            cells = torch.cat([own[labels == c] - own[labels == c].mean(0) for c in range(3)]).view(
                -1, len(eye)
            )
            covariance = covariance + len(eye) / 2 * cells.T @ cells / cells.square().sum()
        damping, values = eye - directions.T @ directions, torch.linalg.eigvalsh(covariance)
        after = torch.linalg.eigvalsh(damping @ covariance @ damping)
        torch.testing.assert_close(after, values.clamp(max=values[-3]), rtol=1e-4, atol=0)


def test_films_scores_learn_five_times_the_difference_of_the_losses():
    logits, true = normal(2, 3, 4, 5).requires_grad_(), torch.tensor([0, 4, 2, 2])
    losses = torch.stack([torch.stack([F.cross_entropy(task, true) for task in each]) for each in logits])
    scores = normal(2, 3, seed=1)
    misses = ((scores[1] - scores[0]) / 5 - (losses[0] - losses[1]).detach()).abs()
    ours, plain = prior_loss(logits, scores, true), losses.mean() + misses.mean() / 2
    close(ours, plain)
    close(*(torch.autograd.grad(each, logits) for each in (ours, plain)))


def test_a_task_is_scored_under_the_amount_that_it_prefers():
    batch = Batch(None, [], [], torch.tensor([0, 1]), None)
    logits = torch.stack([torch.eye(2), torch.eye(2).flip(0)])[:, None].expand(2, 2, 2, 2)
    assert batch.chosen_accuracy(logits, torch.tensor([[1.0, 0], [0, 3]])).tolist() == [1, 0]


def test_tempering_takes_the_best_boost_and_penalty_and_minds_the_worst_domain(new_model, monkeypatch):
    """The domains stand in for batches, with accuracies that are known functions of the priors."""
    model = new_model(**PARTS)
    prior, by_size = model.head.prior, model.head.by_size
    start = prior.detach().clone()

    class Known:
        def __init__(self, domain, shot):
            self.best, self.weight, self.shot = *domain, shot

        def answer(self, model):
            return ()

        def chosen_accuracy(self):
            boost, penalty = by_size[1, 0], start[1, -1] - prior[1, -1]
            return known(self.best, self.weight, self.shot, boost, penalty)

    def known(best, weight, shot, boost, penalty):
        return -weight * (boost - best / shot) ** 2 - (penalty - shot / 6) ** 2

    monkeypatch.setattr("cnaps.training.priors.fitted_shape", lambda domain, *shape: shape)
    monkeypatch.setattr("cnaps.training.priors.draw", lambda each, way, shot, *_: Known(each[0], shot))
    # On the mean alone, a boost of 0.8 would win. The last domain loses too much by it.
    temper(model, [(0.4, 1), (0.4, 1), (2.05, 1)], None)
    assert float(by_size[1, 0].detach()) == pytest.approx(1.2)
    assert float((start - prior.detach())[1, -1]) == 0.5
    for shot in (1, 4):
        gain = (prior - start)[0, 0] + by_size[1, 0] * (1 / math.sqrt(shot) - 0.5)
        assert gain.item() == pytest.approx(1.2 / math.sqrt(shot))


def test_a_shape_is_cut_down_to_what_the_domain_has():
    domain = Domain(None, [], [np.arange(size) for size in (9, 2, 6, 12)], None)
    for way, shot in product((2, 3, 8), (1, 10)):
        fitted = fitted_shape(domain, way, shot, 4)
        images = {2: 9, 3: 6, 8: 2}[way]
        most = {9: 6, 6: 3, 2: 1}[images]
        assert fitted == (min(way, 4), min(shot, most), min(4, images - min(shot, most)))
