import csv
import json
import math

import numpy as np
import pytest

from cnaps.evaluation.tables import format_table
from tests.evaluation.scripted import answer, answers, scripted


def row(listed):
    return scripted({"m": listed})["models"]["m"]["datasets"]["birds"]


def test_ece_is_pooled_over_tasks():
    # Each task alone is 25 points off, in opposite directions.
    assert row(answers([2, 4]))["ece"] == pytest.approx(0)


def test_accuracy_weighs_tasks_equally():
    figures = row(answers([4]) + answers([0], queries=12))
    assert (figures["tasks"], figures["queries"], figures["accuracy"]) == (2, 16, 0.5)
    assert figures["accuracy_interval"] == pytest.approx(12.7062 / 2)


def test_the_mean_weighs_datasets_equally():
    mean = scripted({"m": answers([0, 4]) + answers([4] * 6, "cars")})["models"]["m"]["mean"]
    assert (mean["tasks"], mean["accuracy"]) == (8, 0.75)
    assert mean["accuracy_interval"] == pytest.approx(12.7062 / 4)


def test_differences_are_paired_by_task():
    summary = scripted({"old": answers([0, 1, 3]), "new": answers([1, 2, 4])})
    assert summary["baseline"] == "old"
    assert "difference" not in summary["models"]["old"]["mean"]
    new = summary["models"]["new"]
    assert new["mean"]["accuracy_interval"] > 0.4
    for difference in new["mean"]["difference"], new["datasets"]["birds"]["difference"]:
        assert difference["accuracy"] == 0.25
        assert difference["accuracy_interval"] == 0
        assert difference["nll"] == pytest.approx(-np.log(3) / 4)
        assert difference["ece"] == pytest.approx(-0.25)


def test_the_ece_interval_is_that_of_accuracy_when_one_bin_is_overconfident():
    rng = np.random.default_rng(0)
    methods = {name: answers(rng.integers(0, 4, 100), confidence=0.99) for name in ("old", "new")}
    difference = scripted(methods)["models"]["new"]["mean"]["difference"]
    assert difference["ece_interval"] == pytest.approx(difference["accuracy_interval"], rel=0.1)


def test_no_tasks_is_an_error():
    with pytest.raises(ValueError, match="at least one task"):
        scripted({"m": []})


@pytest.mark.filterwarnings("error")
def test_one_task_and_an_infinite_nll_stay_strict_json():
    certain = [answer([0, 0])]
    summary = json.loads(json.dumps(scripted({"old": certain, "new": certain}), allow_nan=False))
    mean = summary["models"]["new"]["mean"]
    assert (mean["accuracy_interval"], mean["nll"], mean["difference"]["ece_interval"]) == (None,) * 3
    assert format_table(summary).splitlines()[3].split()[:6] == ["birds", "1", "0.0", "100.0", "n/a", "2.000"]


def test_the_table_lines_up_wide_characters():
    lines = format_table(scripted({"m": answers([2, 4]) + answers([3, 3], "鳥類")})).splitlines()
    header, _, *rows = lines[1:]
    assert header.split()[:4] == ["Dataset", "Tasks", "Accuracy", "%"]
    assert rows[1].split()[:5] == ["鳥類", "2", "75.0", "±", "0.0"]
    assert [len(header) - len(row) for row in rows] == [0, 2, 0]


def test_the_table_shows_gains_and_escapes_control_characters():
    table = format_table(scripted({"old": answers([1, 2], "a\nb"), "new": answers([2, 3], "a\nb")}))
    assert table.splitlines()[-1].startswith("a\\nb")
    assert "+25.0 ± 0.0" in table.splitlines()[-1]


def test_the_files_hold_the_tasks_and_the_summary_under_any_names(tmp_path, no_charts):
    out = tmp_path / "new" / "folder"
    listed = [answer([0.75, 0.25], dataset="鳥"), answer([0.75, 0.25], (1, 3), "鳥")]
    summary = scripted({"=m": listed, "caf\udce9": listed}, out)

    assert sorted(path.name for path in out.iterdir()) == ["report.html", "summary.json", "tasks.csv"]
    assert json.loads((out / "summary.json").read_text(), parse_constant=pytest.fail) == summary
    assert summary["format_version"] == 1 and "鳥" in (out / "report.html").read_text(encoding="utf-8")
    with (out / "tasks.csv").open(encoding="utf-8-sig") as file:
        even, uneven, *_ = csv.DictReader(file)
    assert float(even.pop("nll")) == pytest.approx(-math.log(0.75 * 0.25) / 2)
    assert ",".join(even) == "model,dataset,task,way,shots,support,queries,accuracy,brier,ece"
    assert ",".join(even.values()) == "'=m,鳥,0,2,5,10,2,0.5,0.625,0.25"
    assert (uneven["shots"], uneven["support"]) == ("1 3", "4")


def test_each_class_has_its_accuracy_and_mistakes_are_counted_by_pair():
    figures = row([answer([0.9, 0.1], classes="ab"), answer([0.1] * 3, classes="cb"), answer([0.9] * 2)])
    assert list(figures["classes"].items()) == [
        ("c", {"accuracy": 0, "answers": 3}),
        ("a", {"accuracy": 0.75, "answers": 4}),
    ]
    assert [tuple(pair.values()) for pair in figures["confused"]] == [("c", "b", 3), ("a", "b", 1)]
