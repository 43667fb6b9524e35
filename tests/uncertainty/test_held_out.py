"""What is read from held-out answers, on numbers that are small enough to work out by hand."""

import math

import pytest
import torch

from cnaps import Classifier, Prediction
from cnaps.cascade import EarlyExit, keeps_every_class, safe_margin
from cnaps.prediction import Answers
from cnaps.uncertainty.calibration import Calibration, best_log_temperature
from cnaps.uncertainty.held_out import HeldOut
from tests.networks.helpers import close, normal


def held_out(logits, columns, **more):
    """Example i is the image at position 100 + i."""
    logits, columns = torch.as_tensor(logits).double(), torch.as_tensor(columns)
    positions = 100 + torch.arange(len(columns))
    return HeldOut(logits, columns, positions, columns.bincount(minlength=logits.shape[1]), positions, **more)


def with_margins(margins, columns=None):
    """Of two classes, where each example's own logit lies this far above the other."""
    columns = torch.arange(len(margins)) % 2 if columns is None else torch.tensor(columns)
    return held_out(torch.eye(2)[columns] * torch.tensor(margins)[:, None], columns)


def test_a_set_threshold_is_a_conformal_quantile_among_classes_of_a_like_size():
    columns = torch.arange(4).repeat_interleave(torch.tensor([20, 12, 4, 1]))
    answers = held_out(normal(37, 4), columns)
    true = answers.log_probs.exp()[range(37), columns]
    common, rare = true[:32].sort().values, true[32:36].sort().values
    # The ranks are ⌊33 · 0.25⌋ and ⌊5 · 0.25⌋. A class of one has only the bound on the probabilities.
    # The two common classes also have ranks of their own, ⌊21 · 0.25⌋ and ⌊13 · 0.25⌋.
    first, second = (
        true[:20].sort().values[4].minimum(common[7]),
        true[20:32].sort().values[2].minimum(common[7]),
    )
    close(answers.set_thresholds(0.75), torch.tensor([first, second, rare[0], 1.5 / 16]))


@pytest.mark.parametrize(
    ("margins", "expected"),
    [
        ([3.0, 3.1, 3.2, 3.3, -2.0, 3.4], [104]),  # far below the others, though not improbable
        ([-3.5, 4.0, -2.0, 2.0, 0.0, -4.0, 1.0], [105, 100]),  # improbable, on a hard task
        ([3.0, 3.1, 3.2, 3.3, -1.0, 3.4], []),  # the rival isn't four times as likely
    ],
)
def test_a_suspect_is_improbable_or_an_outlier_and_has_a_clear_rival(margins, expected):
    assert with_margins(margins).suspects() == expected


def test_the_unknown_threshold_is_that_of_the_most_varied_class():
    shots, columns = [3, 4, 5], torch.arange(3).repeat_interleave(torch.tensor([3, 4, 5]))
    logs = 0.3 * normal(12) - columns
    classes = (logs - logs.mean()).split(shots)
    within = (sum((each - each.mean()).square().sum() for each in classes) + 4 * 0.05) / (12 - 2 * 3 + 4)
    between = sum(each.mean() ** 2 - within / (len(each) - 1) for each in classes) / 3
    trusts = [between / (between + within / (len(each) - 1)) for each in classes]
    pairs = list(zip(trusts, classes, strict=True))
    highest = max(trust * (each.mean() + within.sqrt() / (len(each) - 1)) for trust, each in pairs)
    levels = torch.cat([trust * (each.sum() - each) / (len(each) - 1) for trust, each in pairs])
    answers = held_out(torch.eye(3)[columns], columns, novelty=logs.exp(), example_columns=columns)
    third_largest = (logs - levels + highest).exp().topk(3).values[-1]
    assert answers.unknown_threshold(3 / 13) == pytest.approx(float(third_largest))


def test_a_mixture_averages_the_probabilities_the_entropies_and_the_novelty():
    logits, novelty, columns = normal(3, 6, 2), normal(3, 6, seed=1).exp(), torch.arange(6) % 2
    members = [
        Prediction(Answers.of(own, far), None, held_out(own, columns, novelty=far))
        for own, far in zip(logits, novelty, strict=True)
    ]
    mixture, probs = Prediction.mean(members), logits.softmax(2)
    close((mixture.probs, mixture.held_out.log_probs.exp()), (probs.mean(0), probs.mean(0)))
    close((mixture.novelty, mixture.held_out.novelty), (novelty.mean(0), novelty.mean(0)))
    close(mixture.mutual_information, (probs * (probs / probs.mean(0)).log()).sum(2).mean(0))


def test_the_temperature_of_a_task_with_held_out_answers():
    columns = torch.arange(3).repeat_interleave(torch.tensor([10, 20, 45]))
    answers, features = held_out(normal(75, 3) + 2 * torch.eye(3)[columns], columns), normal(75, 8)
    logits, grid = answers.logits / math.exp(0.2), torch.arange(-300, 300) / 200
    losses = [-(logits / t.exp()).log_softmax(1)[range(75), columns].sum() + 2 * t**2 for t in grid]
    best, right = grid[torch.stack(losses).argmin()], (logits.argmax(1) == columns).sum()
    scarcity, shots = (1 / 10 + 1 / 20 + 1 / 45) / 3, math.log(10 * 20 * 45) / 3
    length, odds = features.norm(dim=1).log().mean(), (right + 1) / (75 - right + 1)
    descriptors = torch.tensor([math.log(3), length, shots, scarcity, best, best * scarcity, odds.log()])
    fit = {"weights": normal(7).tolist(), "bias": [0.1], "low": [-9.0] * 7, "high": [9.0] * 7}
    regression = 0.1 + descriptors.double() @ normal(7)
    # With half of the 150 examples at which the two count the same, the task's own best counts a fifth.
    expected = 0.2 + 0.8 * regression + 0.2 * best
    temperature = Calibration(0.2, {"held_out": fit}).temperature(features, answers)
    assert math.log(temperature) == pytest.approx(float(expected), abs=0.01)


def test_the_prior_keeps_the_temperature_of_answers_that_are_all_right_from_zero():
    logits, columns = torch.eye(2).double(), torch.arange(2)
    at = best_log_temperature([logits], [columns], prior=2.0)
    # The slope of 2 · log(1 + exp(−1 / T)) + 2 · (log T)².
    assert float(2 * (-at).exp() * (-(-at).exp()).sigmoid() + 4 * at) == pytest.approx(0, abs=0.03)


def test_at_one_shot_many_classes_share_the_temperature_with_the_spread_of_their_rivals():
    none, all_ones = torch.empty(0), torch.ones(60)
    answers = HeldOut(torch.empty(0, 60), none, none, all_ones, none, rival_spread=2.7)
    fit = {"weights": [0.1, 0.5], "bias": [0.0], "low": [0.0, 0.0], "high": [9.0, 4.0]}
    temperature = Calibration(0.0, {"one_shot": fit}).temperature(math.e * torch.eye(60), answers)
    # The features' log length is 1, where the middle of the fitted range is 2.
    regression, own = 0.1 * math.log(60) + 0.5, math.log(2.7 / 1.35) + 0.5 * (1 - 2)
    assert math.log(temperature) == pytest.approx(0.2 * regression + 0.8 * own)


def test_an_exit_must_be_surer_than_the_full_network_usually_is_and_spoil_no_answer():
    sure = with_margins([9.0] * 40)
    assert safe_margin(sure, sure) == pytest.approx(math.log(41) + 0.5)
    assert safe_margin(with_margins([-6.0] + [9.0] * 39), sure) == pytest.approx(6)


def test_a_query_stops_early_only_if_it_is_both_sure_and_familiar():
    labels = torch.arange(20) % 2
    small = Classifier.from_features(normal(20, 8) + 2 * torch.eye(2, 8)[labels], labels)
    queries = small.embed(normal(40, 8, seed=1))
    prediction = small.predict_features(queries)
    margins, novelty = prediction.log_probs.diff()[:, 0].abs(), prediction.novelty
    least, most = float(margins.quantile(0.5)), float(novelty.quantile(0.5))
    answers, stops = EarlyExit(small.task, small.directions, least, most, 3.0).answers(queries)
    assert stops.equal((margins > least) & (novelty < most)) and 0 < stops.sum() < 20
    close(answers.novelty, 3 * novelty)


@pytest.mark.parametrize(("found", "kept"), [(2, False), (3, True)])
def test_an_exit_must_find_most_of_a_rare_class(found, kept):
    columns = [0] * 4 + [1] * 10
    small = with_margins([1.0] * found + [-1.0] * (4 - found) + [1.0] * 10, columns)
    assert keeps_every_class(small, with_margins([1.0] * 14, columns)) == kept
