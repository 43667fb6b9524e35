"""Known shares, a target recall, sets by class, and counts from an audit."""

import json
import math
from itertools import product

import numpy as np
import onnx
import pytest
import torch
from scipy.stats import hypergeom

from cnaps import Classifier, CNAPs, Ensemble
from cnaps.uncertainty.counts import Stratum, total_interval

CLASSES = ["crack", "dent", "ok"]


def points(counts, seed, spreads=(1, 1, 1)):
    rng, columns = np.random.default_rng(seed), np.repeat(range(len(counts)), counts)
    noise = rng.normal(size=(len(columns), 8)) * np.array(spreads)[columns, None]
    return 2 * np.eye(8)[columns] + noise, np.array(CLASSES)[columns].tolist()


@pytest.fixture(scope="module")
def classifier():
    return Classifier.from_features(*points([20] * 3, 0))


PILE, TRUTH = points([20, 20, 460], 1)


def test_shares_follow_bayes_rule_and_gain_on_a_lopsided_pile(classifier):
    plain, known = (classifier.predict(PILE, shares=s) for s in (None, {"ok": 460, "crack": 20, "dent": 20}))
    weighted = plain.probs * torch.tensor([20, 20, 460])
    torch.testing.assert_close(known.probs, weighted / weighted.sum(1, keepdim=True))
    before, after = (np.mean(np.array(each.labels) == TRUTH) for each in (plain, known))
    assert after > before + 0.05 and known.unknown().equal(plain.unknown())
    assert np.mean([true in own for true, own in zip(TRUTH, known.sets(0.9), strict=True)]) > 0.88
    assert known.sets(0.9) != plain.sets(0.9)
    torch.testing.assert_close(known.with_shares(dict.fromkeys(CLASSES, 1)).probs, plain.probs)


@pytest.mark.parametrize(
    ("change", "words"),
    [({"ok": bad}, "above 0") for bad in (0, -1, math.nan, math.inf, "3")] + [({"rust": 1}, "rust")],
)
def test_bad_shares_are_refused(classifier, change, words):
    with pytest.raises(ValueError, match=words):
        classifier.predict(PILE, shares=dict.fromkeys(CLASSES, 1) | change)
    with pytest.raises(ValueError, match="none for crack, dent"):
        classifier.predict(PILE, shares={"ok": 1})


def test_flags_and_sets_keep_their_promise_for_a_hard_class():
    spreads, recalls, covered, flagged = (2, 0.5, 0.5), [], [], []
    pile, truth = points([200] * 3, 100, spreads)
    for seed in range(20):
        prediction = Classifier.from_features(*points([19] * 3, seed, spreads)).predict(pile)
        flags = prediction.flagged("crack", 0.9).double()
        recalls.append(flags[:200].mean()), flagged.append(flags[200:].mean())
        covered.append(np.mean(["crack" in own for own in prediction.sets(0.9)[:200]]))
    assert np.mean(recalls) > 0.87 and np.mean(covered) > 0.87 and np.mean(flagged) < 0.9


def test_too_few_examples_say_how_many_it_takes_and_flag_more(classifier):
    prediction = classifier.predict(PILE)
    with pytest.warns(UserWarning, match="from 99 separate examples of crack, and there are 20"):
        more = prediction.flagged("crack", 0.99)
    assert (more >= prediction.flagged("crack", 0.95)).all() and more[:20].all()
    bursts = Classifier.from_features(*points([20] * 3, 0), groups=[n // 5 for n in range(60)])
    with pytest.warns(UserWarning, match="there are 4"):
        bursts.predict(PILE).flagged("crack", 0.9)
    for wrong in (("rust", 0.9), ("crack", 95)):
        with pytest.raises(ValueError, match="rust|between 0 and 1"):
            prediction.flagged(*wrong)


@pytest.mark.parametrize("sizes", [(12, 188, 3, 27), (100, 100, 15, 15), (6, 194, 0, 30)])
def test_intervals_hold_whatever_the_classifier_does(sizes):
    """Exactly, by summing over every possible audit."""
    first, second, drawn_first, drawn_second = sizes
    audits = list(product(range(drawn_first + 1), range(drawn_second + 1)))
    strata = [(Stratum(first, drawn_first, a), Stratum(second, drawn_second, b)) for a, b in audits]
    low, high = np.array([total_interval(*pair, 0.9) for pair in strata]).T
    a, b = np.array(audits).T
    for hits, missed in product(range(0, first + 1, first // 6), (0, 1, 3, 10, 30, second // 2, second)):
        chances = hypergeom.pmf(a, first, hits, drawn_first) * hypergeom.pmf(b, second, missed, drawn_second)
        assert chances[(low <= hits + missed) & (hits + missed <= high)].sum() >= 0.9


def test_counts_correct_the_answers_and_beat_the_audit_alone():
    classifier = Classifier.from_features(*points([20] * 3, 0, [0.6] * 3))
    pile, truth = points([100, 100, 300], 1, [0.6] * 3)
    prediction, sample = classifier.predict(pile), np.random.default_rng(0).choice(500, 50, replace=False)
    audit = {position: truth[position] for position in sample}
    counts = prediction.counts(0.9, audit=audit, groups=["north", "south"] * 250)
    assert sum(each.estimate for each in counts.values()) == pytest.approx(500)
    for name, (_, low, high) in counts.items():
        alone = total_interval(Stratum(500, 50, list(audit.values()).count(name)), Stratum(0, 0, 0), 0.9)
        assert low <= truth.count(name) <= high and high - low < alone[1] - alone[0]
        assert (
            counts.by_group["north"][name].low
            <= truth[::2].count(name)
            <= counts.by_group["north"][name].high
        )
    whole, right = prediction.counts(audit=dict(enumerate(truth))), np.array(prediction.labels) == truth
    assert whole == {"crack": (100,) * 3, "dent": (100,) * 3, "ok": (300,) * 3}
    assert whole.accuracy == pytest.approx([right.mean()] * 3)
    assert whole.recall["crack"] == pytest.approx([right[:100].mean()] * 3)
    assert whole.precision["ok"] == pytest.approx([right[np.array(prediction.labels) == "ok"].mean()] * 3)


def test_an_audit_of_another_pile_or_of_picked_images_is_refused(classifier):
    prediction = classifier.predict(PILE)
    picked = {position: TRUTH[position] for position in prediction.confidence.argsort()[:50].tolist()}
    for audit, words in [
        ({500: "ok"}, "another pile"),
        ({0: "rust"}, "rust"),
        ({}, "need"),
        (picked, "random"),
    ]:
        with pytest.raises(ValueError, match=words):
            prediction.counts(audit=audit)
    assert prediction.counts(audit={7: "_unknown", 300: "ok"})["_unknown"].low >= 1


@pytest.mark.filterwarnings("ignore:a recall")
def test_thresholds_travel_and_the_table_is_whole(tiny_resnet, birds, tmp_path):
    model, paths = CNAPs(tiny_resnet, image_size=24), sorted(birds.glob("valid/valid_[0-2]/*"))
    classifier = model.adapt(paths, [f"{n // 12}" for n in range(36)])
    photos = sorted(birds.glob("test/*/[0-3].png"))
    prediction = classifier.predict(photos)
    classifier.save(tmp_path / "saved", examples=False), classifier.export(tmp_path / "graph.onnx")
    about = {each.key: json.loads(each.value) for each in onnx.load(tmp_path / "graph.onnx").metadata_props}
    for recall in (0.8, 0.99):
        flags = prediction.flagged("1", recall)
        assert Classifier.load(tmp_path / "saved").predict(photos).flagged("1", recall).equal(flags)
        assert (prediction.probs[:, 1] >= about["recall_thresholds"][str(recall)][1]).equal(flags)
    frame = prediction.to_pandas()
    assert frame["path"].tolist() == list(map(str, photos)) and frame["label"].tolist() == prediction.labels
    np.testing.assert_allclose(frame[["prob_0", "prob_1", "prob_2"]], prediction.probs)
    shares = {"0": 9, "1": 1, "2": 1}
    both = Ensemble([model, model]).adapt(paths, [f"{n // 12}" for n in range(36)])
    torch.testing.assert_close(
        both.predict(photos, shares=shares).probs, prediction.with_shares(shares).probs
    )
