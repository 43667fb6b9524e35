import errno
import os
import signal
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

import pytest

from episodes.files import atomic_path
from episodes.outputs import Outputs, locked

OLD, NEW = '{"step": 1}', '{"step": 2}'  # as in a run's log
NAMES = ["a.txt", "b.txt", "c.txt"]


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, text):
    with atomic_path(path) as partial:
        partial.write_text(text)


def write_set(text, names=NAMES):
    with Outputs(NAMES, True, folder=Path("out"), kind="run").together():
        for name in names:
            write(f"out/{name}", text)


def contents():
    return {path.name: path.read_text() for path in Path("out").iterdir()}


def forked(work):
    process = get_context("fork").Process(target=work)
    process.start()
    process.join(60)
    return process.exitcode


@pytest.mark.parametrize("source", ["out/a.txt", "out/../out/a.txt", "hard", "soft", "out", ".", "links"])
def test_an_input_is_never_an_output_under_any_name(source):
    write("out/a.txt", "the user's")
    os.link("out/a.txt", "hard")
    Path("soft").symlink_to("out/a.txt")
    Path("links/deep").mkdir(parents=True)
    Path("links/deep/loop").symlink_to("..")
    Path("links/deep/weights").symlink_to("../../out/a.txt")
    with pytest.raises(ValueError, match="a.txt is also an input"):
        Outputs(["out/a.txt"], True, inputs=[None, "timm/no-path", object(), source], kind="run")


def test_an_earlier_output_in_an_input_folder_is_no_input_unless_it_is_named():
    write("out/a.txt", OLD)
    Outputs(["out/a.txt"], True, inputs=["out"], kind="run")
    with pytest.raises(ValueError, match="also an input"):
        Outputs(["out/a.txt"], True, inputs=["out/a.txt"], kind="run")


def test_a_set_replaces_only_its_own_files_and_takes_the_outdated_ones_along():
    write_set(OLD)
    write("out/notes.txt", "the user's")
    write_set(NEW, NAMES[:1])
    assert contents() == {"a.txt": NEW, "notes.txt": "the user's"}
    write("out/c.txt", "the user's")
    with pytest.raises(FileExistsError, match="c.txt .* not even --overwrite"):
        write_set(NEW)


def test_a_file_that_appears_during_the_work_is_kept():
    with pytest.raises(FileExistsError), Outputs(["out/a.txt"], False).together():
        write("out/a.txt", OLD)
        Path("out/a.txt").write_text("the user's")
    assert contents() == {"a.txt": "the user's"}


@pytest.mark.parametrize("fails_at", NAMES)
@pytest.mark.parametrize("call", ["write_text", "replace"])
def test_a_full_disk_names_the_file_and_leaves_the_whole_old_set(monkeypatch, call, fails_at):
    def fills(*arguments):
        if next(names) == fails_at:
            raise OSError(errno.ENOSPC, "full")
        return real(*arguments)

    write_set(OLD, NAMES[1:])
    before, names, real = contents(), iter(NAMES), getattr(Path, call)
    monkeypatch.setattr(Path, call, fills)
    with pytest.raises(OSError, match=f"No space left on device: 'out/{fails_at}'"):
        write_set(NEW)
    assert contents() == before


@pytest.mark.parametrize(("call", "survivor"), [("write_text", OLD), ("replace", NEW)])
def test_sigterm_ends_the_process_and_leaves_one_whole_set(call, survivor):
    def work():
        real = getattr(Path, call)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        setattr(Path, call, lambda *given: (real(*given), signal.raise_signal(signal.SIGTERM)))
        write_set(NEW)

    write_set(OLD)
    assert forked(work) == -signal.SIGTERM
    assert contents() == dict.fromkeys(NAMES, survivor)


def test_a_failure_leaves_no_new_folder_and_a_success_keeps_a_file_private():
    with pytest.raises(KeyError), atomic_path("new/deep/a.txt"):
        raise KeyError
    assert not Path("new").exists()
    write("a.txt", "first")
    Path("a.txt").chmod(0o600)
    write("a.txt", "second")
    assert Path("a.txt").stat().st_mode & 0o777 == 0o600


def test_a_folder_has_one_user_and_a_kill_frees_it():
    def killed():
        with locked(Path("out")):
            os.kill(os.getpid(), signal.SIGKILL)

    assert forked(killed) == -signal.SIGKILL
    with locked(Path("out")), pytest.raises(OSError, match="out is in use"), locked(Path("out")):
        pass
    assert contents() == {}


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS])
def test_a_drive_without_locks_works(number):
    with patch("fcntl.flock", side_effect=OSError(number, os.strerror(number))):
        for text in (OLD, NEW):
            with locked(Path("out")):
                write_set(text)
    assert contents() == dict.fromkeys(NAMES, NEW)


@pytest.mark.parametrize("opened_early", [True, False])
@pytest.mark.parametrize("names", [NAMES[:1], NAMES])
def test_a_file_that_is_open_in_excel_is_named_and_kept(names, opened_early):
    def as_on_windows(old, new):
        if is_open and "a.txt" in (old.name, new.name):
            raise PermissionError(errno.EACCES, "Access is denied", str(old))
        os.replace(old, new)  # noqa: PTH105

    write_set(OLD, names)
    is_open, worked = opened_early, False
    with (
        patch.multiple(Path, rename=as_on_windows, replace=as_on_windows),
        pytest.raises(PermissionError, match="out/a.txt .* open in Excel .* close it"),
        Outputs(names, True, folder=Path("out"), kind="run").together(),
    ):
        is_open = worked = True
        for name in names:
            write(f"out/{name}", NEW)
    assert worked != opened_early and contents() == dict.fromkeys(names, OLD)


def test_the_target_changes_only_on_success(tmp_path):
    target = tmp_path / "new" / "a.txt"
    with atomic_path(target) as partial:
        partial.write_text("first")
        assert not target.exists()
    with pytest.raises(KeyboardInterrupt), atomic_path(target) as partial:
        partial.write_text("second")
        raise KeyboardInterrupt
    assert target.read_text() == "first"
    assert list(target.parent.iterdir()) == [target]


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_suggestions_become_the_users_own_once_a_label_is_filled_in(end):
    Path("ask.csv").write_bytes(f"path,label{end}a.png,{end}b.png,{end}".encode("utf-8-sig"))
    Outputs(["ask.csv"], True, inputs=["."], kind="labels")
    Path("ask.csv").write_bytes(f"path,label{end}a.png,{end}b.png,cat{end}".encode())
    with pytest.raises(ValueError, match="also an input"):
        Outputs(["ask.csv"], True, inputs=["."], kind="labels")
