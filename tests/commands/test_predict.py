import codecs
import csv
import errno
import json
import os
import shutil
from pathlib import Path

import pytest

from cnaps import Classifier, CNAPs, Ensemble
from cnaps.commands.main import main
from cnaps.storage import models
from cnaps.uncertainty import Dropout

ADAPT = "--support examples --model model.safetensors"
LABEL = "--query photos --out labels.csv"
SAVED = "--classifier saved.safetensors"


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch, tiny_resnet, write_classes, vary):
    """Tests run in a folder with this model's file, and 5 examples and 2 photos of each of 3 classes."""
    monkeypatch.chdir(tmp_path)
    write_classes(Path("examples"), ["cat", "dog", "emu"], 7, noise=10)
    vary(Path("examples"))
    for path in sorted(Path("examples").glob("*/[56].png")):
        os.renames(path, Path("photos", *path.parts[1:]))
    model = CNAPs(tiny_resnet, image_size=48)
    model.save("model.safetensors")
    return model


def predict(*flags):
    return main(["predict", *" ".join(flags).split()])


def table(name="labels.csv"):
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def numbers(column):
    return pytest.approx([float(row[column]) for row in table()], abs=1e-4)


def adapted(model):
    paths = sorted(Path("examples").glob("*/*"))
    return model.adapt(paths, [path.parent.name for path in paths])


def photos():
    return sorted(Path("photos").glob("*/*"))


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "flags, options",
    [
        ("", {}),
        ("--transductive", {"transductive": True}),
        ("--samples 3 --seed 5 --noise.rate 0.4", {"samples": 3, "seed": 5, "noise": Dropout(rate=0.4)}),
        ("--samples 2 --readapt", {"samples": 2, "readapt": True}),
    ],
)
def test_the_table_holds_the_librarys_prediction(model, flags, options):
    assert predict(ADAPT, LABEL, "--chunk_size 4 --coverage 0.6 --unknown_rate 0.5", flags) == 0
    expected, found = adapted(model).predict(photos(), **options), table()
    second = expected.probs.topk(2)
    assert [Path(row["path"]) for row in found] == photos()
    assert [row["label"] for row in found] == expected.labels
    assert [row["runner_up"] for row in found] == [expected.classes[i] for i in second.indices[:, 1]]
    assert [row["prediction_set"] for row in found] == [" | ".join(names) for names in expected.sets(0.6)]
    assert expected.confidence.tolist() == numbers("confidence")
    assert second.values[:, 1].tolist() == numbers("runner_up_confidence")
    assert expected.novelty.tolist() == numbers("novelty")
    assert [row["unknown"] for row in found] == [str(each).lower() for each in expected.unknown(0.5).tolist()]
    assert list(found[0])[-2:] == ["error", "unknown"]
    if "samples" in options:
        assert expected.mutual_information.tolist() == numbers("mutual_information")
    else:
        assert "mutual_information" not in found[0]


def test_an_ensembles_members_keep_their_own_sizes(model, tiny_resnet):
    other = CNAPs(tiny_resnet, head="prototype", image_size=32)
    other.save("other.safetensors")
    assert predict(ADAPT, "other.safetensors", LABEL) == 0
    expected = adapted(Ensemble([model, other])).predict(photos())
    assert expected.confidence.tolist() == numbers("confidence")
    assert expected.mutual_information.tolist() == numbers("mutual_information")


@pytest.mark.parametrize(
    "flags, name, size",
    [
        ("", "dinov2-small", 64),
        ("--image_size 32", "dinov2-small", 32),
        ("--model resnet18", "resnet18", 64),
    ],
)
def test_the_default_model_and_size(model, monkeypatch, capsys, flags, name, size):
    model.image_size = 64
    model.save("model.safetensors")
    monkeypatch.setattr(models, "shipped_path", {name: Path("model.safetensors")}.get)
    assert predict("--support examples --save saved.safetensors", flags) == 0
    assert Classifier.load("saved.safetensors").task.embedder.preprocessing.image_size == size
    assert f"{name} at {size} px" in capsys.readouterr().out


def test_a_saved_classifier_needs_no_examples_and_finds_a_moved_backbone(tiny_resnet, capsys):
    shutil.copytree(tiny_resnet, "backbone")
    flags = "--samples 2 --noise.rate 0.3"
    assert predict(ADAPT, "--backbone backbone --save saved.safetensors") == 0
    assert predict(ADAPT, LABEL, flags) == 0
    shutil.rmtree("examples")
    Path("backbone").rename("moved")
    capsys.readouterr()
    assert predict(SAVED, "--backbone moved --query photos --out again.csv --gallery a/page.html", flags) == 0
    assert table("again.csv") == table()
    assert "Leave-one-out accuracy: 100.0% (15 of 15" in capsys.readouterr().out
    assert (
        Path("a/page.html").read_text(encoding="utf-8").count("data:image/jpeg") == 6 + 6
    )  # heat maps, and no examples


def test_a_misfiled_example_is_named(write_classes, capsys):
    Path("examples/cat/0.png").rename("examples/emu/misfiled.png")
    write_classes(Path("examples"), ["ant"], 1, seed=1)
    assert predict(ADAPT) == 0
    check, suspects = capsys.readouterr().out.split("look mislabelled:\n")
    assert "only one example or group: ant" in check and "cat and emu" in check
    assert suspects.split()[0] == f"{Path('examples/emu/misfiled.png').absolute()}:"


def test_one_shot_classes_warn_once_about_coverage(caplog, capsys):
    for path in list(Path("examples").glob("*/[1-4].png")):
        path.unlink()
    assert predict(ADAPT, LABEL, "--chunk_size 2") == 0
    assert caplog.text.count("too small for sets") == 1
    assert "accuracy: unknown" in capsys.readouterr().out
    assert len(table()) == 6


def test_awkward_names_and_unreadable_queries(capsys, caplog):
    undecodable = os.fsdecode(b"caf\xe9")
    for old, new in {"cat": "=1+1", "dog": "犬", "emu": undecodable}.items():
        Path("examples", old).rename(Path("examples", new))
    Path("photos/emu").rename(Path("photos", undecodable))
    Path("photos").rename("@photos")
    Path("@photos/broken.jpg").write_text("no image")
    for name in ("labels.csv", "labels.jsonl"):
        flags = f"--query @photos --out {name} --chunk_size 1 --gallery {name}.html"
        assert predict(ADAPT, flags) == 0
    assert "Labelled 6 of 7" in capsys.readouterr().out and "Unreadable: 1" in caplog.text

    broken, *found = table()
    assert Path("labels.csv").read_bytes().startswith(codecs.BOM_UTF8)
    assert (broken["path"], broken["label"], broken["error"][:7]) == ("'@photos/broken.jpg", "", "corrupt")
    assert [row["label"] for row in found[::2]] == ["caf\\udce9", "'=1+1", "犬"]
    assert not any(cell.startswith(("=", "@")) for row in found for cell in row.values())
    broken, *found = map(json.loads, Path("labels.jsonl").read_text().splitlines())
    assert broken["label"] is None and broken["error"].startswith("corrupt")
    assert [row["label"] for row in found[::2]] == [undecodable, "=1+1", "犬"]
    assert all(Path(row["path"]).exists() and isinstance(row["prediction_set"], list) for row in found)


def test_a_run_that_labels_nothing_fails(capsys):
    Path("broken.jpg").write_text("no image")
    assert predict(ADAPT, "--query broken.jpg --out labels.csv") == 1
    assert "no query could be read" in capsys.readouterr().err
    assert table()[0]["error"].startswith("corrupt")


def test_a_run_that_labels_nothing_replaces_nothing(capsys):
    Path("broken.jpg").write_text("no image")
    outputs = "--out labels.csv --gallery page.html --save saved.safetensors --overwrite"
    assert predict(ADAPT, "--query photos", outputs) == 0
    before = files()
    assert predict(ADAPT, "--query broken.jpg", outputs) == 1
    assert "no query could be read (broken.jpg: corrupt" in capsys.readouterr().err and files() == before


def test_earlier_outputs_among_the_queries_may_be_replaced_but_not_the_users_own_files(capsys):
    flags = "--query photos --out photos/labels.csv --gallery photos/page.html --overwrite"
    assert predict(ADAPT, flags) == predict(ADAPT, flags) == 0
    Path("photos/labels.csv").write_text("path,label\ncat/5.png,cat\n")
    assert predict(ADAPT, flags) == 1
    assert "also an input" in capsys.readouterr().err


def test_an_unreadable_example_stops_the_command_unless_skipped(capsys, caplog):
    Path("examples/cat/broken.png").write_text("no image")
    assert predict(ADAPT, LABEL) == 1
    error = capsys.readouterr().err
    assert "broken.png" in error and "--skip_corrupt" in error
    assert predict(ADAPT, LABEL, "--skip_corrupt") == 0
    assert "broken.png" in caplog.text


@pytest.mark.parametrize(
    "flags, message",
    [
        (f"{ADAPT} --query photos --resume", "needs an output"),
        (f"{ADAPT} --gallery page.html", "needs --query"),
        (f"{ADAPT} --samples 2", "only with --query"),
        (f"{ADAPT} --query photos --out labels.xlsx", ".csv or .jsonl"),
        (f"{ADAPT} --query photos --out old.csv", "already exists"),
        (f"{ADAPT} --query photos --out old.csv/labels.csv", "can't write in"),
        (f"{ADAPT} --query old.csv --out old.csv --overwrite", "also an input"),
        (f"{ADAPT} --save photos/../model.safetensors --overwrite", "also an input"),
        ("--support examples --model . --save model.safetensors --overwrite", "also an input"),
        (f"{ADAPT} {LABEL} --gallery labels.csv/page.html", "collide"),
        (f"{ADAPT} {LABEL} --noise.rate 0.2", "--samples above 1"),
        (f"{ADAPT} {LABEL} --transductive --pile photos", "leave out --pile"),
        (f"{ADAPT} {LABEL} --overlays photos/maps", "lies in photos"),
        (f"{ADAPT} {LABEL} --overlays .", "already has files"),
        (f"{ADAPT} {LABEL} --pile absent", "no such file"),
        (f"{SAVED} {LABEL} --steps 2", "--steps doesn't go with --classifier"),
        (f"{ADAPT} other --save saved.safetensors", "ensemble can't be saved"),
        (f"{ADAPT} {LABEL} --unknown_rate 5", "between 0 and 1"),
        (f"{ADAPT} {LABEL} --cache_gb -1", "--cache_gb must be at least 0"),
        (f"{ADAPT} {LABEL} --truth absent.csv", "no such file"),
        (f"{ADAPT} {LABEL} --names absent.csv", "no such file"),
        (f"{ADAPT} --query photos --truth old.csv --out old.csv --overwrite", "also an input"),
        (f"{ADAPT} {LABEL} --sort_into old.csv", "is a file"),
        (f"{ADAPT} {LABEL} --sort_into photos", "overlaps the input"),
        (f"{ADAPT} {LABEL} --sort_into examples/sorted", "overlaps the input"),
        (f"{ADAPT} --sort_into sorted", "needs --query"),
        ("--support examples/cat", "class"),
        (SAVED, "needs --query"),
        (f"{SAVED} {LABEL} --names", "--names doesn't go with --classifier"),
        (f"{SAVED} {LABEL} --model dinov2-small", "--model doesn't go with --classifier"),
        (f"{SAVED} {LABEL} --image_size 64", "--image_size doesn't go with --classifier"),
        (f"{SAVED} {LABEL} --skip_corrupt", "--skip_corrupt need --support"),
        (f"{ADAPT} {LABEL} --save_examples false", "--save_examples needs --save"),
        (f"{SAVED} {LABEL} --samples 2 --readapt", "--readapt doesn't go with --classifier"),
        (f"--classifier model.safetensors {LABEL}", "not a classifier: open it with CNAPs.load"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(capsys, flags, message):
    Path("old.csv").write_text("old")
    before = files()
    assert predict(flags) == 1
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out
    assert files() == before


def test_the_backbone_that_a_model_refers_to_is_an_input_too(tiny_resnet, capsys):
    CNAPs(shutil.copytree(tiny_resnet, "backbone")).save("model.safetensors")
    assert predict(ADAPT, "--save backbone/model.safetensors --overwrite") == 1
    assert "also an input" in capsys.readouterr().err


def test_a_full_disk_leaves_the_old_table(monkeypatch, capsys):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    Path("labels.csv").write_text("old")
    before = files()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert predict(ADAPT, LABEL, "--overwrite") == 1
    assert "No space left" in capsys.readouterr().err and files() == before
    assert predict(ADAPT, LABEL, "--overwrite") == 0
    assert len(table()) == 6
