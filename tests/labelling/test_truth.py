import math
import shutil
from pathlib import Path

import numpy as np
import pytest

from cnaps.labelling.check import wilson_interval
from cnaps.labelling.rows import Row
from cnaps.labelling.truth import Comparison, least_confidence


def test_the_report():
    true, given = list("aaaabbx"), list("aaabbba")
    confidence, unknown = [0.9, 0.9, 0.7, 0.7, 0.9, 0.5, 0.5], [False] * 5 + [True] * 2
    rows = [
        Row("", label, sure, prediction_set=[label, *"b" * (sure < 0.6 and label == "a")], unknown=odd)
        for label, sure, odd in zip(given, confidence, unknown, strict=True)
    ]
    assert str(Comparison(list("abc"), true, rows)).splitlines() == [
        "Accuracy: 71.4% (5 of 7), 95% interval 35.9% to 91.8%",
        "Classes that only the truth has: x. Their 1 image counts as wrong",
        "Accuracy without them: 83.3% (5 of 6), 95% interval 43.6% to 97.0%",
        "Classes that only the classifier has: c",
        "Called unknown, of known classes: 16.7% (1 of 6)",
        "Called unknown, of other classes: 100.0% (1 of 1)",
        "Recall:",
        "  x: 0.0% (0 of 1)",
        "  a: 75.0% (3 of 4)",
        "  b: 100.0% (2 of 2)",
        "Confusions:",
        "  a taken for b: 1",
        "  x taken for a: 1",
        "Calibration: mean confidence 72.9%, expected calibration error (ECE) 10.0%",
        "Prediction sets hold the truth for 71.4% (5 of 7), with 1.14 labels each",
        "  least for a: 75.0% (3 of 4)",
        "Can be accepted at 95% precision in each class: 0.0% (0 of 7)",
        "  a: 0.0% (0 of 4), since that takes 19 answers",
        "  b: 0.0% (0 of 3), since that takes 19 answers",
        "Can be accepted at 99% precision in each class: 0.0% (0 of 7)",
    ]


def test_a_common_class_hides_no_mistakes_of_a_rare_one():
    rows = [Row("", "ok", 0.9)] * 400 + [Row("", "crack", 0.95)] * 20
    report = str(Comparison(["crack", "ok"], ["ok"] * 410 + ["crack"] * 10, rows))
    assert (
        "  crack: 0.0% (0 of 20)\n  ok: 100.0% (400 of 400), with a confidence of 0.900000 or more" in report
    )


@pytest.mark.parametrize("right, total", [(0, 5), (7, 20), (20, 20)])
def test_the_intervals_ends_are_where_the_score_test_starts_to_reject(right, total):
    for end in wilson_interval(right, total):
        assert (right - total * end) ** 2 == pytest.approx(1.96**2 * total * end * (1 - end), abs=1e-3)


@pytest.mark.parametrize("seed", range(10))
def test_the_least_confidence_is_the_lowest_cut_that_is_precise_enough(seed):
    rng = np.random.default_rng(seed)
    confidence = rng.integers(1, 10, 40) / 10
    correct = rng.random(40) < confidence
    cuts = [cut for cut in confidence if np.r_[correct[confidence >= cut], False].mean() >= 0.8]
    assert least_confidence(confidence, correct, 0.8) == min(cuts, default=math.inf)


@pytest.mark.parametrize("checked", [30, 100])
@pytest.mark.parametrize("hardness", [0.15, 1])
def test_fresh_answers_are_accepted_at_the_precision_on_average(checked, hardness):
    rng, errors = np.random.default_rng(0), []
    for _ in range(500):
        confidence = 1 - rng.beta(hardness, 1, checked + 500) / 2
        correct = rng.random(len(confidence)) < confidence
        accepted = confidence[checked:] >= least_confidence(confidence[:checked], correct[:checked], 0.95)
        errors.append((accepted & ~correct[checked:]).sum() / max(accepted.sum(), 1))
    assert 0 < np.mean(errors) <= 0.05


def test_images_that_only_one_side_has_are_counted(cnaps):
    Path("photos/broken.png").write_text("no image")
    rows = [f"photos/{name}/{number}.png,{name}" for name in ("cat", "fox") for number in range(4)]
    rows += ["photos/broken.png,cat", "examples/dog/4.png,dog", "spare/fox/4.png,fox", "gone.png,cat"]
    Path("truth.csv").write_text("\n".join(["path,label", *rows]))
    printed = cnaps("predict --support examples --query photos --truth truth.csv")
    assert "Accuracy: 50.0% (4 of 8)" in printed and "only the classifier has: dog, emu" in printed
    assert printed.split("Not scored:\n")[1].splitlines() == [
        "  images of the truth that are labelled already: 1",
        "  images of the truth that are missing: 1",
        "  images of the truth that are no queries: 1",
        "  queries with no true label: 8",
        "  unreadable queries: 1",
    ]


def test_copies_of_examples_among_the_queries_are_pointed_out(cnaps):
    line = "predict --support examples --query photos --truth photos"
    assert "flatters" not in cnaps(line)
    shutil.copy("examples/cat/4.png", "photos/cat/copy.png")
    assert "Of these, 1 is an example or a copy of one, which flatters" in cnaps(line)


def test_a_truth_of_sorted_copies_is_matched_by_content(cnaps):
    shutil.copytree("photos", "checked")
    Path("checked/fox").rename("checked/_unknown")
    shutil.copy("photos/cat/0.png", "checked/dog/also.png")
    printed = cnaps("predict --support examples --query photos --truth checked")
    assert "Accuracy without them: 100.0% (11 of 11)" in printed and "several true labels: 1" in printed
    assert "no query has a true label" in cnaps("predict --support examples --query photos --truth spare")
