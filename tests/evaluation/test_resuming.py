"""The folder of an evaluation: stopping, going on, and what is replaced."""

import shutil
from pathlib import Path

import pytest

from cnaps import CNAPs
from cnaps.baselines import SimpleShot
from cnaps.evaluation import evaluate, load_tasks
from episodes import Episodes, open_dataset
from episodes.outputs import locked

pytestmark = pytest.mark.usefixtures("no_charts")


@pytest.fixture
def counted(by_pixels):
    """A method that stops the evaluation once its `budget` of tasks is spent."""
    budget = []

    def method(support, labels, query):
        if not budget:
            raise KeyboardInterrupt
        budget.pop()
        return by_pixels(support, labels, query)

    return method, budget


@pytest.fixture
def stopped(counted, tasks, tmp_path):
    method, budget = counted
    budget[:] = range(3)
    with pytest.raises(KeyboardInterrupt):
        evaluate({"mine": method}, tasks, tmp_path)
    return method, budget


@pytest.mark.parametrize(("planned", "torn"), [(True, 0), (True, 40), (False, 0)])
def test_a_resumed_evaluation_does_only_the_rest_and_writes_the_same(
    counted, tiny_resnet, tasks, tmp_path, planned, torn
):
    method, budget = counted
    methods = {"frozen": CNAPs(tiny_resnet, "none", "ridge", image_size=24), "mine": method}
    given = [tasks, tasks] if planned else [*tasks, *tasks]
    budget[:] = range(12 + 8)
    evaluate(methods, given, tmp_path / "whole", probabilities=True)
    with pytest.raises(KeyboardInterrupt):
        evaluate(methods, given, tmp_path / "out")
    (journal,) = (tmp_path / "out").iterdir()
    journal.write_bytes(journal.read_bytes()[: -torn or None])

    budget[:] = range(4 + bool(torn))
    summary = evaluate(methods, given, tmp_path / "out", resume=True, probabilities=True)
    assert not budget and not journal.exists()
    for name in ("tasks.csv", "probabilities.jsonl"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    assert evaluate(methods, given, tmp_path / "out", resume=True) == summary
    with pytest.raises(FileExistsError, match="finished evaluation"):
        evaluate(methods, list(tasks), tmp_path / "out", resume=True)


def test_answers_to_anything_else_are_not_taken_over(stopped, by_pixels, tasks, birds, tmp_path):
    before = (tmp_path / "progress.jsonl").read_bytes()
    with pytest.raises(ValueError, match="changed: seed"):
        evaluate({"mine": stopped[0]}, tasks, tmp_path, resume=True, seed=1)
    with pytest.raises(ValueError, match="changed: the method 'mine'"):
        evaluate({"mine": by_pixels}, tasks, tmp_path, resume=True)
    others = Episodes(open_dataset(birds, "test"), 4, 2, 2, image_size=8, length=6)
    with pytest.raises(ValueError, match="changed: shot was"):
        evaluate({"mine": stopped[0]}, others, tmp_path, resume=True)
    assert (tmp_path / "progress.jsonl").read_bytes() == before


def by_size(support, labels, query):
    return [[0.4, 0.3, 0.3]] * len(query)


def test_a_journal_of_the_last_release_resumes_if_the_methods_answer_as_they_did(
    tiny_resnet, birds, tmp_path
):
    def run(size, out, resume):
        model = CNAPs(tiny_resnet, "none", "ridge", image_size=size)
        methods = {"frozen": model, "simpleshot": SimpleShot(model), "mine": by_size}
        tasks = Episodes(open_dataset(birds, "test"), 3, 3, 2, length=4)
        return evaluate(methods, tasks, out, resume=resume)["models"]

    shutil.copy(Path(__file__).with_name("progress_v1.jsonl"), tmp_path / "progress.jsonl")
    with pytest.raises(ValueError, match="'frozen' answers differently now"):
        run(32, tmp_path, True)
    resumed, fresh = run(24, tmp_path, True), run(24, None, False)
    for name, entry in fresh.items():
        assert resumed[name]["mean"]["tasks"] == 4
        assert resumed[name]["mean"]["nll"] == pytest.approx(entry["mean"]["nll"], abs=1e-3)


def test_a_model_with_other_weights_is_another_method(tiny_resnet, tasks, tmp_path):
    evaluate(CNAPs(tiny_resnet, image_size=24), tasks, tmp_path)
    evaluate(CNAPs(tiny_resnet, image_size=24), tasks, tmp_path, resume=True)
    with pytest.raises(FileExistsError, match="other methods"):
        evaluate(CNAPs(tiny_resnet, image_size=24, seed=1), tasks, tmp_path, resume=True)


def test_a_new_evaluation_takes_the_old_ones_further_files_away_and_no_others(by_pixels, tasks, tmp_path):
    evaluate(by_pixels, tasks, tmp_path, paper=True, probabilities=True)
    (tmp_path / "table.md").write_text("my own table")
    evaluate(by_pixels, tasks, tmp_path)
    left = {path.name for path in tmp_path.iterdir()}
    assert left == {"tasks.csv", "summary.json", "report.html", "table.md"}


@pytest.mark.parametrize("name", ["tasks.csv", "summary.json", "report.html", "table.tex", "progress.jsonl"])
def test_a_users_file_is_never_replaced(by_pixels, tasks, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(FileExistsError, match=name):
        evaluate(by_pixels, tasks, tmp_path, paper=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_python_can_keep_an_earlier_evaluation_and_save_its_tasks(by_pixels, tasks, tmp_path):
    with pytest.raises(ValueError, match="takes Episodes"):
        evaluate(by_pixels, list(tasks), tmp_path, save_tasks=True)
    summary = evaluate(by_pixels, tasks, tmp_path, save_tasks=True, settings={"rate": 3})
    assert summary["settings"]["rate"] == 3
    assert len(load_tasks(tmp_path / "tasks.json", tasks.datasets)) == 6
    with pytest.raises(FileExistsError, match="already exists"):
        evaluate(by_pixels, tasks, tmp_path, overwrite=False)


def test_two_evaluations_do_not_share_a_folder(by_pixels, tasks, tmp_path):
    with locked(tmp_path), pytest.raises(BlockingIOError, match="in use"):
        evaluate(by_pixels, tasks, tmp_path)
