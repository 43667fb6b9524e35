import errno
import os
import random
import shutil
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PureWindowsPath

import pytest

from cnaps.labelling.files import content_of
from cnaps.labelling.sorting import Assignment, Sorter, folder_names
from cnaps.storage.journal import Journal
from episodes.images import LazyImage
from episodes.outputs import LOCK_FILE

SORT = "predict --support examples fixes.csv --query photos --out labels.csv --overwrite --sort_into"


def files(folder):
    found = (path for path in Path(folder).rglob("[!.]*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


def folders_of(photo):
    return [Path(name).parts[0] for name, data in files("sorted").items() if data == Path(photo).read_bytes()]


def place_of(photo):
    (name,) = (name for name, data in files("sorted").items() if data == Path(photo).read_bytes())
    return Path("sorted", name)


def fix(*rows):
    Path("fixes.csv").write_text("\n".join(["path,label", *(f"photos/{row}" for row in rows)]))


def sort(root, labels, kind="copy"):
    sorter = Sorter(root, sorted(set(labels.values())), kind)
    sorter.sort(Assignment(LazyImage(str(path)), None, label) for path, label in labels.items())
    return sorter


def tree(folder):
    """Every file's bytes and every link's target, through no link."""
    found = (Path(top, name) for top, folders, names in os.walk(folder) for name in folders + names)
    return {
        path: path.readlink() if path.is_symlink() else path.read_bytes()
        for path in found
        if path.is_symlink() or path.is_file()
    }


def test_each_query_is_copied_by_its_given_or_predicted_label(cnaps, table):
    Path("fixes.csv").write_text(
        "path,label\nphotos/cat/0.png,../x\nphotos/cat/1.png,_unknown\nphotos/dog/0.png,"
    )
    Path("photos/broken.png").write_text("no image")
    before = files("photos")
    assert "Left out of the table: 2 queries" in cnaps(f"{SORT} sorted --unknown_rate 0.2")
    rows, copies = table("labels.csv")[1:], files("sorted")
    assert len(rows) == 14 and files("photos") == before and len(copies) == 16
    folder_of = {content: Path(name).parts[0] for name, content in copies.items()}
    assert [folder_of[before[f"cat/{number}.png"]] for number in (0, 1)] == ["%2E.%2Fx", "_unknown"]
    for row in rows:
        expected = "_unknown" if row["unknown"] == "true" else row["label"].replace("../", "%2E.%2F")
        assert folder_of[Path(row["path"]).read_bytes()] == expected
    assert folder_of[before["fox/0.png"]] == "_unknown"


@pytest.mark.parametrize("kind", ["copy", "hardlink", "symlink"])
def test_sorting_again_follows_corrections_and_leaves_dragged_copies(cnaps, kind):
    line, before = f"{SORT} sorted --sort_as {kind}", files("photos")
    fix("cat/0.png,a/b", "cat/1.png,a/b")
    cnaps(line)
    assert place_of("photos/cat/0.png").samefile("photos/cat/0.png") == (kind != "copy")
    Path("sorted/mine").mkdir()
    (old := place_of("photos/dog/0.png")).rename("sorted/mine/renamed.png")
    fix("cat/0.png,lynx", "cat/1.png,lynx", "emu/0.png,dog")
    printed = cnaps(line)
    assert f"only in a new folder:\n  dog/{old.name}" in printed and "moved" in printed
    expected = {"cat/0": ["lynx"], "cat/1": ["lynx"], "emu/0": ["dog"], "dog/0": ["mine"]}
    assert {name: folders_of(f"photos/{name}.png") for name in expected} == expected
    assert len(files("sorted")) == 16 and files("photos") == before and not Path("sorted/a%2Fb").exists()


def test_a_sorted_folder_gives_examples_and_can_be_sorted_again(cnaps, table):
    fix("cat/0.png,a/b", "cat/1.png,a/b", "dog/0.png,_unknown")
    cnaps(f"{SORT} sorted")
    place_of("photos/dog/1.png").rename("sorted/emu/dragged.png")
    fix("emu/0.png,cat")
    before = {path: folders_of(path) for path in Path("photos").glob("*/*")}
    cnaps(f"{SORT} sorted".replace("examples", "sorted"))
    rows = {row["path"]: row for row in table("labels.csv")}
    names = {row[column] for row in rows.values() for column in ("label", "runner_up")}
    assert "a/b" in names and names <= {"a/b", "cat", "dog", "emu"}
    assert rows["photos/dog/0.png"]["unknown"] == "true"
    assert {path: folders_of(path) for path in before} == before | {Path("photos/emu/0.png"): ["cat"]}
    cnaps(f"{SORT} sorted")
    assert folders_of("photos/dog/1.png") == ["emu"]


def test_copies_inside_the_pile_are_no_queries(cnaps, caplog):
    fix("cat/0.png,cat")
    cnaps(f"{SORT} photos/sorted")
    assert "Labelling 15 images" in cnaps(f"{SORT} photos/sorted")
    assert "of 16 images" in cnaps("suggest --query photos --count 2 --out next.csv")
    assert "Left out 16 images in the sorted folder photos/sorted" in caplog.text


def test_links_never_pass_for_copies(tmp_path):
    (photo := tmp_path / "a.jpg").write_text("photo")
    sort(tmp_path / "out", {photo: "cat"}, "symlink")
    with pytest.raises(ValueError, match="add --sort_as symlink"):
        sort(tmp_path / "out", {photo: "cat"})


def test_what_the_user_edited_or_put_there_is_never_touched(tmp_path):
    labels = {tmp_path / f"{name}.jpg": "cat" for name in ("edited", "deleted", "twin", "own", "moved")}
    for path in labels:
        path.write_text(path.stem)
    (tmp_path / "out/emu").mkdir(parents=True)
    shutil.copy2(tmp_path / "own.jpg", tmp_path / "out/emu")
    (tmp_path / "out/cat").mkdir()
    shutil.copy2(tmp_path / "own.jpg", tmp_path / "out/cat")
    sort(tmp_path / "out", labels)
    (tmp_path / "out/cat/edited.jpg").write_text("cropped")
    (tmp_path / "out/cat/deleted.jpg").unlink()
    shutil.copy(tmp_path / "out/cat/twin.jpg", tmp_path / "out/emu")
    labels[(tmp_path / "moved.jpg").rename(tmp_path / "new name.jpg")] = labels.pop(tmp_path / "moved.jpg")
    for _ in range(2):
        printed = str(sort(tmp_path / "out", dict.fromkeys(labels, "dog")))
        assert files(tmp_path / "out") == {
            "cat/edited.jpg": b"cropped",
            "dog/twin.jpg": b"twin",
            "emu/twin.jpg": b"twin",
            "emu/own.jpg": b"own",
            "cat/own.jpg": b"own",
            "dog/new name.jpg": b"moved",
        }
        assert all(
            part in printed for part in ("edited.jpg (not dog)", "own.jpg (not dog)", "cat/deleted.jpg")
        )


def test_a_new_photo_under_an_old_name_leaves_the_old_copy(tmp_path):
    for text, label in (("first", "cat"), ("second", "dog")):
        (tmp_path / "a.jpg").write_text(text)
        sort(tmp_path / "out", {tmp_path / "a.jpg": label})
    assert files(tmp_path / "out") == {"cat/a.jpg": b"first", "dog/a.jpg": b"second"}


@pytest.mark.parametrize(
    "file, folder, expected", [(0o644, 0o755, 0o644), (0o640, 0o755, 0o640), (0o644, 0o700, 0o600)]
)
def test_copies_and_pages_are_no_more_readable_than_the_photos(cnaps, request, file, folder, expected):
    request.addfinalizer(partial(os.umask, os.umask(0o022)))
    for path in [*Path("photos").rglob("*"), *Path("examples").rglob("*"), Path("examples")]:
        path.chmod(file if path.is_file() else 0o755)
    Path("photos").chmod(folder)
    cnaps("predict --support examples --query photos --sort_into sorted --gallery page.html")
    made = [*Path("sorted").glob("*/*"), Path("page.html")]
    assert {path.stat().st_mode & 0o777 for path in made} == {expected}


def test_a_drive_without_links_is_refused_before_the_work(cnaps, embedded, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "symlink", refuse)
    fix()
    assert "leave out --sort_as" in cnaps(f"{SORT} sorted --sort_as symlink", status=1)
    assert not embedded and not Path("sorted").exists()


@contextmanager
def killed_at(step):
    """Stop at the so-manieth change to the disk. As after a kill, no cleaning up takes effect."""
    changes = iter(range(step))

    def dying(function, is_change=lambda *_: True):
        def call(*arguments, **options):
            if is_change(*arguments) and next(changes, None) is None:
                raise KeyboardInterrupt
            return function(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir", "mkdir", "symlink", "link", "utime"):
            patch.setattr(os, name, dying(getattr(os, name)))
        patch.setattr(Path, "open", dying(Path.open, lambda _, mode="r", *__: "r" not in mode))
        try:
            yield
        except KeyboardInterrupt:
            return


@pytest.mark.parametrize("seed", range(36))
def test_random_sorts_relabels_drags_links_and_kills_lose_nothing(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    rng, root, kind = random.Random(seed), tmp_path / "out", ["copy", "hardlink", "symlink"][seed % 3]
    classes = ["cat", "dog", "a/b"]
    labels = {tmp_path / f"pile{n // 3}" / f"{n % 3}.jpg": rng.choice(classes) for n in range(9)}
    for path in labels:
        path.parent.mkdir(exist_ok=True)
        path.write_text(str(path))
    (root / "cat").mkdir(parents=True)
    (root / "cat/0.jpg").write_text("the user's")
    users, handled = tree(tmp_path), set()  # the user's files, and the images whose copies they have touched

    def run():
        sorter = Sorter(root, classes, kind)
        sorter.sort(Assignment(LazyImage(str(path)), None, label) for path, label in labels.items())

    def by_hand(action, copy, new):
        if action == "drag":
            copy.rename(new)
        elif action == "copy":
            shutil.copy(copy, new)
        elif action == "delete":
            copy.unlink()
        elif action == "edit":
            copy.unlink()
            copy.write_text("cropped")
        elif action == "link a place":
            shutil.copy(copy, elsewhere := tmp_path / new.name)
            copy.unlink()
            copy.symlink_to(elsewhere)
        elif action == "link a pile":
            (root / new.stem).symlink_to(rng.choice(list(labels)).parent)
        elif action == "copy a folder":
            shutil.copytree(copy.parent, root / new.stem, symlinks=True)
        elif action == "link a folder":
            copy.parent.symlink_to(copy.parent.rename(tmp_path / new.stem))

    manual = [
        "drag",
        "copy",
        "delete",
        "edit",
        "link a place",
        "link a pile",
        "copy a folder",
        "link a folder",
    ]
    actions = rng.choices([*manual, *["relabel", "kill", "sort"] * 4, "rename"], k=40)
    for step, action in enumerate(["sort", *actions, "sort"]):
        label, names, before = rng.choice(classes), folder_names(classes), tree(tmp_path)
        ours = sorted(p for p in before if p.parent.parent == root and p not in users and p.name[0] != ".")
        linked = [name for name in classes if (root / names[name]).is_symlink()]
        if action == "relabel":
            labels[rng.choice(list(labels))] = label
        elif action == "rename":
            classes[classes.index(label)] = f"class {step}"
            labels = {path: f"class {step}" if old == label else old for path, old in labels.items()}
        elif action in manual and ours and label not in linked:
            (root / names[label]).mkdir(exist_ok=True)
            by_hand(action, rng.choice(ours), root / names[label] / f"step{step}.jpg")
            after = tree(tmp_path)
            handled |= {str(before[path]) for path in ours if after.get(path) != before[path]}
            users = {p: data for p, data in after.items() if p in users or before.get(p) != data}
        elif action in ("kill", "sort") and linked:
            with pytest.raises(NotADirectoryError, match="is a link"):
                run()
            assert tree(tmp_path) == before
            classes = [f"{name} {step}" if name in linked else name for name in classes]
            labels = {path: f"{name} {step}" if name in linked else name for path, name in labels.items()}
        elif action == "kill":
            with killed_at(rng.randrange(12)):
                run()
        elif action == "sort":
            run()
            made = {p: data for p, data in tree(root).items() if p not in users and p.parent != root}
            assert not [path for path in made if path.name[0] == "."]
            for path, name in labels.items():
                data = path if kind == "symlink" else path.read_bytes()
                found = [copy.parent.name for copy in made if made[copy] == data]
                assert found == ([] if str(data) in handled else [names[name]])
        after = tree(tmp_path)
        assert users.items() <= after.items()
        assert all(root in path.parents for path in after.keys() - users)


@pytest.mark.parametrize("name", [".cnaps-sorted.jsonl", LOCK_FILE, "cat", "_unknown"])
def test_a_link_where_sorting_writes_is_refused_before_the_queries(cnaps, name):
    Path("sorted").mkdir()
    Path("sorted", name).symlink_to("../fixes.csv" if "." in name else "../spare")
    fix("cat/0.png,cat")
    before = tree("sorted"), tree("spare"), Path("fixes.csv").read_text()
    printed = cnaps(f"{SORT} sorted", status=1)
    assert f"{name} is a link" in printed and "Labelling" not in printed
    assert before == (tree("sorted"), tree("spare"), Path("fixes.csv").read_text())


def test_a_copy_that_a_query_links_to_stays(cnaps):
    fix("cat/0.png,cat")
    cnaps(f"{SORT} sorted")
    copy = place_of("photos/dog/0.png")
    Path("photos/dog/0.png").unlink()
    Path("photos/dog/0.png").symlink_to(copy.absolute())
    shutil.copy(copy, "examples/emu/twin.png")
    assert f"{copy.name} (not emu)" in cnaps(f"{SORT} sorted") and Path("photos/dog/0.png").is_file()


def test_a_record_that_tracked_drags_opens_and_they_stay(tmp_path):
    photos, entries = [tmp_path / "kept.jpg", tmp_path / "dragged.jpg"], [{"labels": {"cat": "cat"}}]
    (tmp_path / "out/cat").mkdir(parents=True)
    for photo in photos:
        photo.write_text(photo.stem)
        shutil.copy(photo, tmp_path / "out/cat")
        copy = {"original": str(photo), "content": content_of(LazyImage(str(photo))), "kind": "copy"}
        copy |= {"place": f"cat/{photo.name}", "stamp": "4 1", "given": None, "dragged": photo == photos[1]}
        entries.append({"copy": copy})
    Journal(tmp_path / "out/.cnaps-sorted.jsonl", "sorting", {}).add(entries)
    for _ in range(2):
        assert "dragged.jpg" in str(sort(tmp_path / "out", dict.fromkeys(photos, "dog")))
        assert files(tmp_path / "out") == {"dog/kept.jpg": b"kept", "cat/dragged.jpg": b"dragged"}


def test_equal_names_overwrite_nothing_and_a_second_run_adds_nothing(tmp_path):
    contents = {"a/x.jpg": "1", "b/x.jpg": "2", "c/x.jpg": "2", "d/x (2).jpg": "3", f"e/{'y' * 251}.jpg": "4"}
    contents |= {
        f"f/{'y' * 251}.jpg": "5",
        "out/cat/x.jpg": "the user's",
        "out/cat/.partial-0123456789ab.jpg": "",
    }
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    labels = {tmp_path / name: "cat" for name in list(contents)[:6]}
    assert sort(tmp_path / "out", labels).counts == {"copied": 6}
    copies = files(tmp_path / "out")
    assert copies["cat/x.jpg"] == b"the user's" and b"".join(sorted(copies.values())) == b"122345the user's"
    assert sort(tmp_path / "out", labels).counts == {"present": 6} and files(tmp_path / "out") == copies


def test_any_labels_get_plain_folders_of_their_own(tmp_path):
    rng = random.Random(0)
    pieces = [
        "..",
        ".",
        "/",
        "\\",
        "a",
        "A",
        " ",
        "%2F",
        "\0",
        "\n",
        "\udce9",
        "犬" * 50,
        "con",
        "C:",
        "_unknown",
    ]
    labels = {"".join(rng.choices(pieces, k=rng.randint(0, 3))) for _ in range(600)} | {"cat", 7}
    names = folder_names(sorted(labels, key=str))
    assert names["cat"] == "cat" and len({name.casefold() for name in names.values()}) == len(
        labels | {"_unknown"}
    )
    for name in names.values():
        (tmp_path / name).mkdir()
        assert PureWindowsPath(name).parts == (name,) and name.strip(". ") == name and name != "con"
    assert len(list(tmp_path.iterdir())) == len(names)
