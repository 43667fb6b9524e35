"""A saved classifier learns from `--support`."""

import shutil
from pathlib import Path

import pytest
from safetensors import safe_open

from cnaps import Classifier, CNAPs

LABEL = "--query photos --overwrite --out"


@pytest.fixture
def saved(cnaps):
    """A classifier of the examples, and corrections: a new class, a changed label and a repeated one."""
    rows = ["spare/fox/4.png,fox", "spare/fox/5.png,fox", "examples/cat/4.png,dog", "examples/emu/4.png,emu"]
    Path("fixes.csv").write_text("\n".join(["path,label", *rows, "photos/dog/0.png,_unknown"]))
    return lambda flags="": cnaps(f"predict --support examples --save saved.safetensors {flags}")


def assert_same(first, second):
    for column in ("path", "label", "prediction_set", "unknown"):
        assert [row[column] for row in first] == [row[column] for row in second]
    for column in ("confidence", "novelty"):
        expected = [float(row[column]) for row in second]
        assert [float(row[column]) for row in first] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("head", ["ridge", "evidence"])
def test_it_answers_as_it_would_have_without_saving(cnaps, saved, table, tiny_resnet, head):
    CNAPs(tiny_resnet, "none", head, image_size=32).save("model.safetensors")
    saved()
    cnaps(f"predict --support examples fixes.csv {LABEL} whole.csv")
    line = f"predict --classifier saved.safetensors --support fixes.csv {LABEL} later.csv"
    printed = cnaps(f"{line} --save again.safetensors --gallery page.html --heat_maps 0")
    assert "cat/4.png: " in printed.partition("look mislabelled")[2]
    assert_same(table("later.csv"), table("whole.csv"))
    assert {row["label"] for row in table("later.csv")} == {"cat", "dog", "emu", "fox"}

    shutil.rmtree("examples")
    cnaps(f"predict --classifier again.safetensors {LABEL} again.csv")
    assert_same([row for row in table("again.csv") if "dog/0" not in row["path"]], table("whole.csv"))


def test_suggest_and_export_learn_too(cnaps, saved, table):
    onnx = pytest.importorskip("onnx")
    saved()
    for name, source in {"a": "", "b": "--support spare"}.items():
        cnaps(f"suggest --classifier saved.safetensors {source} --query photos --count 3 --out {name}.csv")
    cnaps("suggest --support examples spare --query photos --count 3 --out whole.csv")
    assert table("b.csv") == table("whole.csv") != table("a.csv")
    cnaps("export --classifier saved.safetensors --support spare --out a.onnx")
    assert "fox" in {each.key: each.value for each in onnx.load("a.onnx").metadata_props}["classes"]


def test_a_file_to_share_answers_but_cannot_learn(cnaps, saved, table):
    saved(f"{LABEL} whole.csv")
    cnaps("predict --classifier saved.safetensors --save shared.safetensors --save_examples false")
    with safe_open("shared.safetensors", "pt") as file:
        assert not [name for name in file.keys() if name.startswith(("examples", "support"))]  # noqa: SIM118
    cnaps(f"predict --classifier shared.safetensors {LABEL} shared.csv")
    assert_same(table("shared.csv"), table("whole.csv"))
    refusal = cnaps("predict --classifier shared.safetensors --support spare", status=1)
    assert "--support needs the examples, and this classifier was saved without them" in refusal


@pytest.mark.parametrize(
    "row, message",
    [("examples/cat/4.png,_unknown", "can't forget an example"), ("photos/cat/0.png,Cat", "'cat' and 'Cat'")],
)
def test_what_it_would_learn_wrongly_is_refused(cnaps, saved, row, message):
    saved()
    Path("fixes.csv").write_text(f"path,label\n{row}")
    assert message in cnaps("predict --classifier saved.safetensors --support fixes.csv", status=1)


def test_classes_that_python_numbered_stay_numbers(project, cnaps):
    project.adapt(sorted(Path("examples").glob("[cd]*/*")), [0] * 8 + [1] * 8).save("saved.safetensors")
    Path("more.csv").write_text("path,label\nphotos/dog/0.png,1\nphotos/emu/0.png,2")
    cnaps("predict --classifier saved.safetensors --support more.csv --save more.safetensors")
    assert Classifier.load("more.safetensors").classes == [0, 1, 2]
