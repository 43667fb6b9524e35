"""Tables, ranks, seeds, task lists and the other things that a paper needs."""

import csv
import json
import re
import shutil
import sys

import numpy as np
import pytest
import torch
from scipy import stats

from cnaps.evaluation import evaluate, load_tasks, metrics, results_table, save_tasks
from episodes import Episodes, open_dataset
from tests.evaluation.scripted import answers, scripted


def results(rights, dataset="birds"):
    return answers(rights, dataset, queries=10)


@pytest.mark.parametrize("count", [2, 3, 20, 2000])
def test_the_test_on_one_dataset_is_the_paired_t_test(count):
    rng = np.random.default_rng(count)
    first, second = rng.random((2, 1, count))
    expected = stats.ttest_rel(first[0], second[0]).pvalue
    assert metrics.p_value([first], [second]) == pytest.approx(expected, abs=1e-5)


def test_ties_with_the_best_are_bold_and_ranks_are_averaged():
    summary = scripted(
        {
            "behind": results([4, 6, 8, 3]) + results([9, 9, 9, 9], "cars"),
            "tied": results([7, 6, 9, 3]) + results([2, 2, 2, 2], "cars"),
            "best": results([5, 7, 9, 5]) + results([5, 5, 5, 5], "cars"),
        }
    )
    rows = [re.split(r" *\| *", line)[1:-1] for line in results_table(summary, "markdown").splitlines()]
    assert rows[0] == ["Method", "birds", "cars", "Mean", "ECE %", "NLL", "s/task", "Rank"]
    # Its interval overlaps the best one's, but it is behind in every task.
    assert rows[2][1] == "52.5 ± 35.3"
    bold = [[cell.startswith("**") for cell in row[1:4]] for row in rows[2:]]
    assert bold == [[False, True, True], [True, False, False], [True, False, False]]
    assert [row[-1] for row in rows[2:]] == ["2.0", "2.5", "1.5"]


def test_seeds_are_one_row_whose_spread_counts_against_a_win():
    seeds = results([9] * 4), results([3] * 4)
    summary = scripted({"steady": results([5] * 4), "mine": seeds})
    mine = summary["models"]["mine"]
    assert (mine["seeds"], mine["mean"]["tasks"], mine["mean"]["accuracy_by_seed"]) == (2, 4, [0.9, 0.3])
    assert mine["mean"]["difference"]["accuracy"] == pytest.approx(0.1)
    assert mine["mean"]["ece"] == pytest.approx((0.15 + 0.45) / 2)
    assert summary["models"]["steady"]["mean"]["best"]
    assert "mine (2 seeds)" in results_table(summary)


def test_names_stay_text():
    name = "[a_b] 5% & $x^2$ #{\\input}|<b>\n"
    summary = scripted({name: results([5, 6], name)})
    latex, markdown = results_table(summary), results_table(summary, "markdown")
    escaped = r"{[}a\_b] 5\% \& \$x\textasciicircum{}2\$ \#\{\textbackslash{}input\}\textbar{}"
    assert latex.count(escaped) == 2 and len(latex.splitlines()) == 7
    assert [len(re.findall(r"(?<!\\)\|", line)) for line in markdown.splitlines()] == [6] * 3
    assert "<b>" not in markdown


def test_the_further_files_agree_with_the_summary(by_pixels, tasks, birds, tmp_path):
    methods = {"_$x^$ 鳥": [by_pixels, by_pixels]}
    summary = evaluate(methods, tasks, tmp_path, paper=True, probabilities=True)
    assert summary["command"] == sys.argv and summary["versions"]["torch"] in torch.__version__
    assert (tmp_path / "table.tex").read_text("utf-8").endswith(results_table(summary))
    pdf = (tmp_path / "charts.pdf").read_bytes()
    assert pdf.startswith(b"%PDF") and b"/Count 3" in pdf and b"/Type3" not in pdf

    lines = list(map(json.loads, (tmp_path / "probabilities.jsonl").read_text().splitlines()))
    with (tmp_path / "tasks.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 12 and rows[0]["nll"] != rows[6]["nll"]
    for line, row in zip(lines, rows, strict=True):
        true = np.array(line["probabilities"])[range(8), line["query_labels"]]
        assert (line["model"], -np.log(true).mean()) == (row["model"], pytest.approx(float(row["nll"])))
        for name, label in zip(line["query"], line["query_labels"], strict=True):
            assert (birds / "test" / name).is_file() and name.startswith(f"{line['classes'][label]}/")


def test_a_task_list_replays_on_data_that_moved_and_grew(birds, tmp_path):
    arrays = open_dataset((np.random.default_rng(0).random((40, 8, 8)), np.arange(40) % 5))
    tasks = Episodes([open_dataset(birds, "test"), arrays], (2, 5), (1, 3), 2, image_size=8, length=8)
    save_tasks(tasks, tmp_path / "tasks.json")
    moved = shutil.copytree(birds, tmp_path / "birds")
    shutil.copy(moved / "test/test_1/0.png", moved / "test/test_0/00.png")
    replayed = load_tasks(tmp_path / "tasks.json", [arrays, open_dataset(moved, "test")], image_size=8)
    for ours, theirs in zip(replayed, sorted(tasks, key=lambda task: task.dataset != "birds"), strict=True):
        assert (ours.dataset, ours.classes) == (theirs.dataset, theirs.classes)
        for part in ("support", "support_labels", "query", "query_labels"):
            assert torch.equal(getattr(ours, part), getattr(theirs, part))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"birds"', '"cars"', "dataset 'cars'"),
        ('.png",', '.jpg",', "no image called"),
        ('"classes": ["', '"classes": ["x', "has the class 'x"),
        ('"support_labels": [', '"support_labels": [0, ', "each with a label"),
        ('"format_version": 2', '"format_version": 3', "upgrade"),
        ('"query"', '"queries"', "not a task list"),
        ("}}]}", "", "not valid JSON"),
    ],
)
def test_a_list_that_does_not_fit_says_why(tasks, tmp_path, old, new, message):
    path = tmp_path / "tasks.json"
    save_tasks(tasks, path)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        load_tasks(path, tasks.datasets)
