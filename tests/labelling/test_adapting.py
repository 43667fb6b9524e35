"""Groups, copies, gradient steps, the pile and overlays, from the command line."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cnaps import Classifier, CNAPs, overlay

PREDICT = "predict --support examples --query photos --out labels.csv --overwrite"


@pytest.fixture
def model(project, tiny_resnet):
    model = CNAPs(tiny_resnet, "none", "evidence", image_size=32)
    model.save("model.safetensors")
    return model


def keep_shots(count):
    for path in list(Path("examples").glob("*/*")):
        if int(path.stem) >= 4 + count:
            path.unlink()


def matches(rows, classifier):
    expected = classifier.predict([row["path"] for row in rows]).confidence.tolist()
    return [float(row["confidence"]) for row in rows] == pytest.approx(expected, abs=1e-4)


def test_with_few_examples_the_queries_are_the_pile_at_no_second_pass(model, cnaps, table, embedded):
    keep_shots(2)
    assert "Shaped" not in cnaps(PREDICT)  # too few for three classes
    for path in list(Path("photos").glob("*/*")):
        Image.open(path).rotate(90).save(path.with_stem(f"{path.stem} turned"))
    embedded.clear()
    photos = sorted(Path("photos").glob("*/*"))
    Path("photos/zz.png").write_text("no image")
    cnaps(f"{PREDICT} --cache_gb 0 --independent")
    passes, alone = sum(embedded), table("labels.csv")[:-1]
    printed = cnaps(f"{PREDICT} --cache_gb 0 --save saved.safetensors")
    assert sum(embedded) == 2 * passes and "with 32 of the queries" in printed and "--independent" in printed
    shaped = table("labels.csv")[:-1]
    assert matches(alone, model.adapt("examples")) and not matches(shaped, model.adapt("examples"))
    assert matches(shaped, model.adapt("examples", pile=photos))
    assert matches(shaped, Classifier.load("saved.safetensors"))


def test_a_pile_can_be_named_or_asked_for(model, cnaps, table):
    keep_shots(3)
    assert "Shaped" not in cnaps(PREDICT)
    for flags, pile in (("--pile spare", "spare"), ("--transductive", "photos")):
        cnaps(f"{PREDICT} {flags}")
        assert matches(table("labels.csv"), model.adapt("examples", pile=pile))


def test_steps_are_the_librarys(model, cnaps, table):
    for number in (4, 5, 6):  # a task that is easy takes no steps
        Path(f"examples/cat/{number}.png").rename(f"examples/dog/cat{number}.png")
    assert "Took 2 gradient steps" in cnaps(f"{PREDICT} --steps 2 --seed 3")
    assert matches(table("labels.csv"), model.adapt("examples", steps=2, seed=3))
    assert not matches(table("labels.csv"), model.adapt("examples"))


def test_each_readable_query_gets_the_librarys_overlay(model, cnaps):
    Path("photos/broken.png").write_text("no image")
    Image.open("photos/cat/0.png").resize((90, 60)).save(wide := "photos/wide.png")
    cnaps("predict --support examples --query photos --overlays maps")
    (file,) = Path("maps").glob("wide.png.*.jpg")
    expected = np.asarray(overlay(wide, model.adapt("examples").explain(wide)[0]), float)
    assert abs(Image.open(file) - expected).mean() < 5 < abs(Image.open(wide) - expected).mean()
    assert len(list(Path("maps").iterdir())) == 17


def test_copies_are_counted_and_a_named_column_holds_groups(model, cnaps):
    shutil.copy("examples/cat/4.png", "examples/cat/copy.png")
    printed = cnaps("predict --support examples")
    assert "Found 1 copy" in printed and "of 24 examples" in printed
    paths = Path("examples").glob("*/[4-7].png")
    rows = (f"{p},{p.parent.name},{p.parent.name}{p.stem * (p.parent.name != 'emu')}" for p in paths)
    Path("a.csv").write_text("\n".join(["path,label,whence", *rows]))
    printed = cnaps("predict --support a.csv --groups whence")
    assert "9 groups" in printed and "only one example or group: emu" in printed
