import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from cnaps import Prediction
from cnaps.labelling.resuming import open_journal

PREDICT = "predict --support examples --query photos --chunk_size 3"
KILLED = """
import os, signal, sys
from cnaps.commands.main import main
from cnaps.features import disk_cache

def dying(database, size=disk_cache._size, writes=[]):
    writes.append(1)
    return os.kill(os.getpid(), signal.SIGKILL) if len(writes) == 3 else size(database)

disk_cache._size = dying
main(sys.argv[1:])
"""


@pytest.fixture
def stop(cnaps, monkeypatch):
    """Runs a command that is interrupted after two batches."""

    def run(line):
        batches, sets = iter(range(3)), Prediction.sets

        def interrupted(prediction, coverage):
            if len(prediction) and next(batches) == 2:
                raise KeyboardInterrupt
            return sets(prediction, coverage)

        with monkeypatch.context() as patch:
            patch.setattr(Prediction, "sets", interrupted)
            assert "add --resume" in cnaps(line, status=130)

    return run


def test_a_kill_in_the_middle_of_a_write_to_the_cache(cnaps, caplog):
    cnaps(f"{PREDICT} --out whole.csv --cache_gb 0")
    before = set(Path().iterdir())
    line = f"{PREDICT} --out labels.csv --model model.safetensors"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    killed = subprocess.run([sys.executable, "-c", KILLED, *line.split()], env=environment, check=False)
    assert killed.returncode == -signal.SIGKILL and set(Path().iterdir()) == before | {Path("cache")}
    assert "Resumed after 6 images" in cnaps(f"{line} --resume")
    assert Path("labels.csv").read_bytes() == Path("whole.csv").read_bytes()
    assert not list(Path("cache").glob("*/*.jsonl")) and "cache" not in caplog.text


@pytest.mark.parametrize("flags, suffix", [("", "csv"), ("--samples 2", "jsonl")])
def test_finished_rows_are_not_computed_again_and_a_torn_one_is(cnaps, stop, embedded, flags, suffix):
    line = f"{PREDICT} --cache_gb 0 {flags} --out"
    cnaps(f"{line} whole.{suffix}")
    unbroken = sum(embedded)
    stop(f"{line} labels.{suffix}")
    (journal,) = Path("cache").glob("*/*.jsonl")
    journal.write_bytes(journal.read_bytes()[:-1])
    embedded.clear()
    assert "Resumed after 3 images" in cnaps(f"{line} labels.{suffix} --resume")
    assert Path(f"labels.{suffix}").read_bytes() == Path(f"whole.{suffix}").read_bytes()
    assert sum(embedded) < unbroken


def test_a_query_that_changed_is_labelled_again(cnaps, stop, table):
    stop(f"{PREDICT} --out labels.csv")
    shutil.copy("examples/emu/4.png", "photos/dog/0.png")
    assert "Resumed after 3 images" in cnaps(f"{PREDICT} --out labels.csv --resume")
    assert table("labels.csv")[4]["label"] == "emu"


def test_other_settings_or_examples_are_refused_and_the_progress_stays(cnaps, stop):
    stop(f"{PREDICT} --out labels.csv")
    assert "changed: --coverage" in cnaps(f"{PREDICT} --out labels.csv --resume --coverage 0.5", status=1)
    Path("examples/cat/4.png").rename("examples/dog/cat.png")
    assert "changed: the examples" in cnaps(f"{PREDICT} --out labels.csv --resume", status=1)
    Path("examples/dog/cat.png").rename("examples/cat/4.png")
    assert "Resumed after 6 images" in cnaps(f"{PREDICT} --out labels.csv --resume")


def test_resuming_a_finished_run_replaces_nothing(cnaps):
    line = f"{PREDICT} --out labels.csv --resume"
    assert "Labelled 16" in cnaps(line) and "finished already" in cnaps(line)
    Path("labels.csv").write_text("edited")
    assert "isn't this command's table" in cnaps(line, status=1)
    assert Path("labels.csv").read_text() == "edited"


def test_resuming_a_finished_table_makes_what_is_missing(cnaps):
    line = f"{PREDICT} --out labels.csv --resume --gallery page.html"
    cnaps(line)
    Path("page.html").write_text("kept")
    cnaps(f"{line} --save saved.safetensors --sort_into sorted")
    assert Path("saved.safetensors").exists() and len(list(Path("sorted").glob("*/*"))) == 16
    assert Path("page.html").read_text() == "kept"


def test_a_table_that_is_opened_in_excel_during_the_run_keeps_the_work(cnaps, monkeypatch):
    def refusing(old, new, replace=os.replace):
        if Path(new).name == "labels.csv":
            raise PermissionError(13, "Access is denied")
        replace(old, new)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", refusing)
        printed = cnaps(f"{PREDICT} --out labels.csv", status=1)
    assert "close it" in printed and "add --resume" in printed
    assert "Resumed after 16 images" in cnaps(f"{PREDICT} --out labels.csv --resume")


def test_two_commands_cannot_write_one_table(cnaps):
    with open_journal(Path("labels.csv"), {}):
        assert "another command is writing" in cnaps(f"{PREDICT} --out labels.csv", status=1)


@pytest.mark.parametrize("shift, message", [(0, "Resumed after 6 images"), (0.01, "labelled again")])
def test_a_journal_of_version_1_is_kept_if_its_answers_still_hold(cnaps, stop, caplog, shift, message):
    cnaps(f"{PREDICT} --out whole.csv")
    stop(f"{PREDICT} --out labels.csv")
    (journal,) = Path("cache").glob("*/*.jsonl")
    rows = [json.loads(line[9:]) for line in journal.read_text().splitlines()[1:]]
    rows[0][2] -= shift
    lines = [{"format_version": 1, "settings": "0" * 64}, *rows]
    journal.write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert message in cnaps(f"{PREDICT} --out labels.csv --resume") + caplog.text
    assert Path("labels.csv").read_bytes() == Path("whole.csv").read_bytes()
