import csv
import json
import math
import os
import signal
import subprocess
import sys

import pytest

from cnaps import CNAPs
from episodes import Episodes, open_dataset


@pytest.fixture
def evaluate(command, birds, tmp_path, monkeypatch):
    monkeypatch.setattr("cnaps.evaluation.charts.svg", lambda *_: b"")  # they take most of the time

    def run(*flags, out="out", fails=None):
        shape = ["--way", 4, "--shot", 3, "--query", 2, "--tasks", 4]
        command("evaluate", "--data", birds, *shape, "--out", tmp_path / out, *flags, fails=fails)
        if fails is None:
            with (tmp_path / out / "tasks.csv").open(encoding="utf-8-sig") as file:
                return list(csv.DictReader(file))
        return None

    return run


def test_the_table_holds_what_the_model_answers(evaluate, trained_run, birds, tmp_path):
    rows, model = evaluate("--model", trained_run, "--seed", 3), CNAPs.load(trained_run)
    tasks = Episodes(open_dataset(birds, "test"), 4, 3, 2, seed=3, length=4)
    for row, task in zip(rows, tasks, strict=True):
        prediction = model.adapt(task.support, task.support_labels).predict(task.query)
        assert (row["dataset"], row["way"], row["shots"]) == ("birds", "4", "3")
        assert float(row["accuracy"]) == (prediction.labels == task.query_labels).double().mean()
        assert float(row["nll"]) == pytest.approx(
            -prediction.log_probs[range(8), task.query_labels].mean().item(), 1e-4
        )
    assert "split_seed: 0" in (tmp_path / "out" / "report.html").read_text()


def test_models_are_compared_on_the_same_tasks(evaluate, trained_run, tmp_path):
    other = trained_run / "model.safetensors"
    rows = evaluate(
        "--model", trained_run, other, "--ensemble", "--frozen", "ridge", "mahalanobis", "--outsiders", 3
    )
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    assert list(summary["models"]) == [
        "frozen ridge",
        "frozen mahalanobis",
        str(trained_run),
        str(other),
        "ensemble",
    ]
    assert 0 <= summary["models"]["ensemble"]["mean"]["novelty_auroc"] <= 1
    nll = {name: [float(row["nll"]) for row in rows if row["model"] == name] for name in summary["models"]}
    assert nll["ensemble"] == pytest.approx(nll[str(other)], 1e-4)
    assert [float(row["nll"]) for row in evaluate("--model", other, out="alone")] == pytest.approx(
        nll[str(other)], 1e-4
    )


def test_each_way_of_predicting_takes_effect(evaluate, trained_run):
    sampled = ["--samples", 3]
    ways = [
        [],
        ["--pile"],
        [*sampled, "--pile"],
        sampled,
        [*sampled, "--readapt"],
        [*sampled, "--noise.method", "DropConnect"],
    ]
    figures = [evaluate("--model", trained_run, "--overwrite", *flags)[0]["nll"] for flags in ways]
    assert len(set(figures)) == len(ways)
    assert evaluate("--model", trained_run, "--overwrite", "--transductive")[0]["nll"] == figures[1]
    silent = evaluate("--model", trained_run, "--overwrite", *sampled, "--noise.rate", 0)[0]["nll"]
    assert float(silent) == pytest.approx(float(figures[0]), 1e-4)


def test_results_are_not_overwritten_unasked(evaluate, trained_run):
    evaluate("--model", trained_run)
    evaluate("--model", trained_run, fails="--overwrite")


def test_datasets_of_one_name_stay_apart(evaluate, trained_run, birds):
    rows = evaluate("--model", trained_run, "--data", birds, birds)
    assert [row["dataset"] for row in rows] == ["birds"] * 4 + ["birds (2)"] * 4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "absent"], "no such model"),
        (["--model"], "nothing to evaluate"),
        (["--way", 40], "birds"),
        (["--tasks", 0], "tasks must be at least 1"),
        (["--noise.rate", 0.2], "only with --samples"),
        (["--coverage", 90], "coverage"),
        (["--split", "tset"], "tset"),
        (["--ensemble"], "two models"),
        (["--tasks", 10**9], "--tasks must be at most"),
        (["--method", "mine"], "--plugins"),
        (["--baseline", "knn"], "neighbours"),
        (["--baseline", "zero-shot", "--names"], "text tower"),
        (["--names"], "reads class names"),
        (["--titles", "a", "b"], "1 models but 2 titles"),
        (["--titles", "frozen ridge", "--frozen", "ridge"], "two rows"),
        (["--replay", "tasks.json"], "--way has no effect"),
        (["--protocol", "fixed-test"], "leave out --way"),
        (["--benchmark", "cub"], "not both"),
        (["--tune"], "none of these has any"),
    ],
)
def test_bad_settings_get_a_message_and_leave_nothing(evaluate, trained_run, tmp_path, flags, message):
    evaluate("--model", trained_run, *flags, fails=message)
    assert not any(tmp_path.iterdir())


def test_the_demo_trains_and_reports(command, tiny_resnet, tmp_path):
    flags = ["demo", "--out", tmp_path, "--backbone", tiny_resnet, "--steps", 2, "--tasks", 2]
    printed = command(*flags)
    assert "frozen ridge" in printed and str(tmp_path / "report.html") in printed
    train, test = (
        {path.name for path in (tmp_path / "characters" / split).iterdir()} for split in ("train", "test")
    )
    assert len(test) >= 20 and not train & test
    command(*flags, fails="--overwrite")


PLUGIN = """
import os, signal, torch

def bright(support, labels, query, names=None):
    assert support.shape[1:] == (3, 24, 24) and names[0].startswith("test_")
    bright.calls = getattr(bright, "calls", 0) + 1
    if bright.calls == int(os.environ.get("DIES_AT", 0)):
        os.kill(os.getpid(), signal.SIGKILL)
    return torch.rand(len(query), 4).softmax(1)
"""


@pytest.fixture
def plugged(tmp_path, tiny_resnet, monkeypatch):
    (tmp_path / "own_method.py").write_text(PLUGIN)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.delitem(sys.modules, "own_method", raising=False)
    flags = ["--plugins", tmp_path / "own_method.py", "--method", "bright", "--names", "--image_size", 24]
    return [*flags, "--baseline", "simpleshot", "--backbone", tiny_resnet]


def test_a_killed_evaluation_of_a_plugin_resumes_to_the_same_table(evaluate, plugged, birds, tmp_path):
    shape = ["--data", birds, "--way", 4, "--shot", 3, "--query", 2, "--tasks", 4, "--out", tmp_path / "out"]
    line = [sys.executable, "-m", "cnaps", "evaluate", *map(str, shape + plugged)]
    killed = subprocess.run(line, env=os.environ | {"DIES_AT": "3"}, capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert "4 tasks: simpleshot at 24 px, bright at 24 px" in killed.stdout
    evaluate(*plugged, fails="add --resume")
    resumed = evaluate(*plugged, "--resume")
    assert sys.modules["own_method"].bright.calls == 2
    assert resumed == evaluate(*plugged, out="whole")


def test_seeds_share_a_row_and_saved_tasks_are_replayed(evaluate, command, trained_run, birds, tmp_path):
    models = ["--model", trained_run, trained_run / "model.safetensors", "--titles", "ours", "ours"]
    models += ["--frozen", "ridge"]
    evaluate(*models, "--save_tasks", "--paper")
    assert "ours (2 seeds)" in (tmp_path / "out" / "table.tex").read_text()
    line = ["evaluate", *models, "--data", birds, "--replay", tmp_path / "out" / "tasks.json", "--out"]
    command(*line, tmp_path / "again")
    assert (tmp_path / "again" / "tasks.csv").read_bytes() == (tmp_path / "out" / "tasks.csv").read_bytes()
    summary = json.loads((tmp_path / "again" / "summary.json").read_text())
    assert summary["command"] == ["cnaps", *map(str, line), str(tmp_path / "again")]
    assert summary["settings"]["image_size"] == {"frozen ridge": 24, "ours": 24}
    assert summary["fitted"]["frozen ridge"]["birds"]["temperature_from"] == "validation split"
    command(*line, tmp_path / "out", "--overwrite", fails="also an input")


def test_a_benchmark_opens_by_name_with_its_protocol(command, tiny_resnet, write_classes, tmp_path):
    write_classes(tmp_path / "cifar100/data", ["baby", "bed", "fox", "man", "rose", "otter", "motorcycle"], 3)
    flags = [
        "--baseline",
        "simpleshot",
        "--tune",
        "--backbone",
        tiny_resnet,
        "--image_size",
        24,
        "--tasks",
        2,
    ]
    printed = command(
        "evaluate", "--benchmark", "cifar-fs", "--root", tmp_path, *flags, "--out", tmp_path / "out"
    )
    assert "5 classes, 15 images in test" in printed and "not comparable" in printed and "55.5" in printed
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    assert (summary["settings"]["way"], summary["settings"]["shot"]) == (5, 1)
    assert "metric" in summary["fitted"]["simpleshot"]["cifar-fs"]


@pytest.mark.parametrize("has_splits", [True, False])
def test_a_fixed_test_scores_the_whole_test_split(
    command, tiny_resnet, write_classes, tmp_path, caplog, has_splits
):
    source = write_classes(tmp_path / "d", "abc", 10)
    if has_splits:
        rows = {
            split: [[f"{name}/{n}.png", k, name] for k, name in enumerate("abc") for n in numbers]
            for split, numbers in (("train", range(4)), ("val", ()), ("test", range(4, 10)))
        }
        (source := source / "split_zhou_D.json").write_text(json.dumps(rows))
    flags = ["--data", source, "--protocol", "fixed-test", "--frozen", "ridge", "--backbone", tiny_resnet]
    command("evaluate", *flags, "--image_size", 24, "--shot", 1, 2, 4, "--out", tmp_path / "out")
    with (tmp_path / "out" / "tasks.csv").open(encoding="utf-8-sig") as file:
        sizes = [(row["shots"], row["queries"]) for row in csv.DictReader(file)]
    assert sizes == [(shot, "18" if has_splits else "9") for shot in "111222444"]
    assert "not unseen classes" not in caplog.text


def test_a_baseline_takes_its_arguments_as_flags_and_the_models_steps(evaluate, trained_run, tmp_path):
    flags = ["--baseline", "fine-tuning", "--baseline.fine-tuning.temperature", 1e9, "--tasks", 1]
    flat, _ = evaluate(*flags, "--model", trained_run, "--steps", 1)
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    assert summary["settings"]["baseline.fine-tuning"]["steps"] == 1
    assert summary["models"][str(trained_run)]["steps"] == 1
    assert float(flat["nll"]) == pytest.approx(math.log(4))


@pytest.mark.parametrize("head", ["protonet", "anil", "maml"])
def test_the_trained_baselines_train_and_are_evaluated(evaluate, command, train_flags, tmp_path, head):
    if head != "protonet":
        pytest.importorskip("learn2learn")
    flags = ["--adaptation", "none", "--head", head, "--head.scale", 5, "--unfreeze", 1, "--steps", 2]
    flags += ["--valid_tasks", 0]  # or the starting weights, which make no mistake, stay the best
    command("train", *train_flags, *flags, "--out", tmp_path / "run")
    trained = CNAPs.load(tmp_path / "run")
    start = CNAPs(train_flags[train_flags.index("--backbone") + 1]).backbone.state_dict()
    moved = {name for name, value in trained.backbone.state_dict().items() if not value.equal(start[name])}
    assert moved and all("layer4" in name for name in moved)
    assert 0 < abs(trained.head.log_scale.item() - math.log(5)) < 0.1
    assert float(evaluate("--model", tmp_path / "run", "--tasks", 1)[0]["accuracy"]) > 0.25
