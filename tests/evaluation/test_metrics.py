import math

import numpy as np
import pytest
from sklearn.calibration import calibration_curve
from sklearn.metrics import brier_score_loss, log_loss, roc_auc_score

from cnaps.evaluation import metrics


@pytest.fixture
def predictions():
    rng = np.random.default_rng(0)
    probs = rng.dirichlet([0.4] * 5, size=400)
    return probs, np.array([rng.choice(5, p=np.sqrt(p) / np.sqrt(p).sum()) for p in probs])


def test_nll_and_brier_match_scikit_learn(predictions):
    probs, labels = predictions
    assert metrics.nll(np.log(probs), labels) == pytest.approx(log_loss(labels, probs))
    summed = sum(brier_score_loss(labels == k, probs[:, k]) for k in range(5))
    assert metrics.brier(np.log(probs), labels) == pytest.approx(summed)


def test_nll_is_not_clipped():
    assert metrics.nll(np.array([[0, -2000]], dtype=np.float32), np.array([1])) == 2000


def test_reliability_matches_scikit_learn(predictions):
    probs, labels = predictions
    confidence, correct = probs.max(axis=1), probs.argmax(axis=1) == labels
    binned = metrics.reliability(confidence, correct)
    accuracy, mean_confidence = calibration_curve(correct, confidence, n_bins=15)
    np.testing.assert_allclose(binned.accuracy[binned.counts > 0], accuracy)
    np.testing.assert_allclose(binned.confidence[binned.counts > 0], mean_confidence)


def test_ece_matches_the_formula(predictions):
    probs, labels = predictions
    confidence, correct = probs.max(axis=1), probs.argmax(axis=1) == labels
    expected = 0
    for b in range(15):
        inside = (b / 15 < confidence) & (confidence <= (b + 1) / 15)
        if inside.any():
            expected += inside.mean() * abs(confidence[inside].mean() - correct[inside].mean())
    assert metrics.ece(confidence, correct) == pytest.approx(expected)


def test_full_confidence_shares_the_last_bin():
    assert metrics.ece(np.array([0.95, 1.0]), np.array([True, False]), bins=10) == pytest.approx(0.475)


def test_bins_are_closed_on_the_right():
    confidence = np.array([0, 0.1, 0.3, 0.7, 1 + 1e-7])
    counts = metrics.reliability(confidence, np.ones(5, bool), bins=10).counts
    assert counts.tolist() == [2, 0, 1, 0, 0, 0, 1, 0, 0, 1]


def test_interval_is_in_standard_errors_and_needs_two_values():
    assert metrics.interval([0.2, 0.4, 0.9]) == pytest.approx(4.302653 * math.sqrt(0.13 / 3))
    assert math.isnan(metrics.interval([0.5]))


@pytest.mark.parametrize("decimals", [0, 6], ids=["ties", "no ties"])
def test_auroc_matches_scikit_learn(decimals):
    rng = np.random.default_rng(0)
    known, novel = rng.normal(0, 1, 70).round(decimals), rng.normal(1, 1, 30).round(decimals)
    expected = roc_auc_score([0] * 70 + [1] * 30, np.concatenate([known, novel]))
    assert metrics.auroc(known, novel) == pytest.approx(expected)


def test_auroc_does_not_rank_nan():
    assert math.isnan(metrics.auroc(np.array([0.0]), np.array([math.nan])))


def test_risk_is_the_error_of_the_most_confident(predictions):
    probs, labels = predictions
    confidence, correct = probs.max(axis=1), probs.argmax(axis=1) == labels
    ranked = correct[np.argsort(-confidence)]
    expected = [1 - ranked[:n].mean() for n in range(1, 401)]
    risk = metrics.risk_at(np.arange(1, 401) / 400, confidence, correct)
    np.testing.assert_allclose(risk, expected, atol=1e-12)


@pytest.mark.parametrize("correct", [[True, False, True, True], [False, True, True, True]])
def test_risk_shares_errors_among_ties(correct):
    risk = metrics.risk_at(np.array([0.25, 0.5, 1]), np.array([1, 1, 0.6, 0.5]), np.array(correct))
    assert risk.tolist() == [0.5, 0.5, 0.25]
