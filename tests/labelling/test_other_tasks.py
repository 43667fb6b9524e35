"""`--task` and `cnaps find`, end to end."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from cnaps.commands.main import main
from cnaps.labelling.other_truths import average_precision

ANIMALS = ["cat", "dog", "emu"]


def write(name, header, cells, folder="examples", parting=","):
    """A row for each image of the three classes, whose cells are those of its class."""
    rows = [
        f"{path}{parting}{cell}\n"
        for animal, cell in zip(ANIMALS, cells, strict=True)
        for path in sorted(Path(folder, animal).iterdir())
    ]
    Path(name).write_text(f"{header}\n{''.join(rows)}")


def test_one_class_takes_its_flag_and_scores_the_truth(cnaps, table):
    Path("good.csv").write_text(
        "path,label\n" + "".join(f"{p},cat\n" for p in Path("examples/cat").iterdir())
    )
    assert "add --task one-class" in cnaps("predict --support good.csv --query photos --out a.csv", 1)
    assert "good examples alone" in cnaps("predict --task one-class --support examples --query photos", 1)
    more = "--truth photos --out a.csv --overlays maps --gallery a.html --save a.safetensors"
    printed = cnaps(f"predict --task one-class --support good.csv --query photos {more}")
    assert "cat against the rest: 100.0%" in printed and len(list(Path("maps").iterdir())) == 16
    assert {(row["label"], row["unknown"]) for row in table("a.csv")} == {
        ("cat", "false"),
        ("_unknown", "true"),
    }
    Path("examples/cat/notes.txt").write_text("From the second\ncamera 2\n")
    cnaps("predict --task one-class --support examples/cat --query photos --out b.csv")
    assert [float(row["novelty"]) for row in table("b.csv")] == pytest.approx(
        [float(row["novelty"]) for row in table("a.csv")], abs=1e-5
    )
    line = "-m cnaps predict --classifier a.safetensors --query photos"
    again = subprocess.run([sys.executable, *line.split()], capture_output=True, text=True, check=True)
    assert "at 48 px" in printed and "at 48 px" in again.stderr
    assert again.stdout.splitlines() == Path("a.csv").read_text().splitlines()


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("path,labels", ["furry|small", "furry", ""]),
        ("file,tags", ['"small, furry"', "furry", ""]),
        ("path,label", ["\"['furry', 'small']\"", "['furry']", "[]"]),
        ("path,small,furry", ["1,1", "0,1", "0,0"]),
    ],
)
def test_several_labels_in_each_layout(cnaps, table, header, cells):
    write("tags.csv", header, cells), write("truth.csv", header, cells, "photos")
    printed = cnaps(
        "predict --task multi-label --support tags.csv --query photos --truth truth.csv --out a.csv"
    )
    assert [row["label"] for row in table("a.csv")][:12:4] == ["furry | small", "furry", ""]
    assert "small: precision 100.0% (4 of 4), recall 100.0% (4 of 4), average precision 100.0%" in printed
    assert "Took 16 labels" in cnaps("predict --task multi-label --support a.csv")


def test_numbers_with_a_plot_and_from_a_saved_file(cnaps, table):
    write("sizes.csv", "path;note;size", ["x;0,00000001", "y;0,00000002", "z;0,00000005"], parting=";")
    write("truth.csv", "path,size", [1e-8, 2e-8, 5e-8], "photos")
    more = "--truth truth.csv --plot fit.png --out a.csv --save a.safetensors"
    printed = cnaps(f"predict --task regression --support sizes.csv --query photos {more}")
    assert "Intervals hold the truth" in printed and Path("fit.png").read_bytes().startswith(b"\x89PNG")
    assert [float(row["value"]) for row in table("a.csv")][:12:4] == pytest.approx(
        [1e-8, 2e-8, 5e-8], abs=5e-9
    )
    printed = cnaps("predict --classifier a.safetensors --support truth.csv --query photos")
    assert "Labelled 4 of 4" in printed and "path,value,low,high,novelty,error,unknown" in printed
    assert "saved for --task regression" in cnaps(
        "predict --classifier a.safetensors --task classes --query photos", 1
    )


@pytest.mark.parametrize(
    ("flags", "header", "cells", "words"),
    [
        ("", "path,labels", ["a|b", "a", "b"], "--task multi-label"),
        ("--task multi-label", "path,labels,a,b", ["a,1,0", "b,0,1", "a,1,0"], "may be in 'labels', or"),
        ("--task multi-label", "path,labels", ["a b", "a", "b"], "one label or several"),
        ("--task multi-label", "path,labels", ["a|b", "A", "b"], "differ only in letter case"),
        ("--task multi-label", "path,labels", ["a|b", "NA", "b"], "leave the cell empty"),
        ("--task regression", "path,age,size", ["1,2", "2,3", "3,4"], "any of age, size"),
        ("--task regression", "path,size", ["1", "inf", "3"], "not a finite number"),
        ("--task regression", "path,size", ['"1,234"', '"2,500"', "3"], "not a finite number"),
        ("--task regression", "path;size", ["945", "1.631", "574"], "decimals or thousands"),
        ("--task multilabel", "path,labels", ["a", "b", "a"], "one of classes, one-class"),
        ("--task regression --steps 2", "path,size", ["1", "2", "3"], "--steps doesn't go with"),
    ],
)
def test_what_could_be_read_two_ways_is_refused(cnaps, flags, header, cells, words):
    write("labels.csv", header, cells, parting=";" if ";" in header else ",")
    assert words in cnaps(f"predict --support labels.csv {flags}", 1)


def test_find_prints_its_table_and_nothing_else(cnaps, capsys):
    line = "find --support examples/dog --query photos --model model.safetensors"
    cnaps(f"{line} --out a.csv")
    assert main(line.split()) == 0
    printed = capsys.readouterr()
    assert printed.out == Path("a.csv").read_text("utf-8-sig") and "Ranking" in printed.err


def test_find_ranks_as_python_does_and_takes_answers(cnaps, table, project):
    Path("photos/broken.png").write_bytes(b"no image")
    cnaps("find --support examples/dog --query photos --out a.csv")
    Path("photos/broken.png").unlink()
    photos, scores = sorted(Path("photos").glob("*/*")), project.find("examples/dog", "photos")
    assert [row["path"] for row in table("a.csv")] == [
        str(photos[i]) for i in scores.argsort(descending=True)
    ]
    assert all("dog" in row["path"] for row in table("a.csv")[:4])
    Path("answers.csv").write_text("path,label\nphotos/dog/0.png,yes\nphotos/cat/0.png,N\n")
    assert "14 images, from 9 yes and 1 no" in cnaps(
        "find --support examples/dog answers.csv --query photos --out b.csv"
    )
    assert "yes and no" in cnaps("find --support examples --query photos --out c.csv", 1)


@pytest.mark.parametrize("seed", range(3))
def test_average_precision_is_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    has, scores = rng.random(40) < 0.3, rng.integers(0, 9, 40) / 9
    assert average_precision(has, scores) == pytest.approx(average_precision_score(has, scores))


def test_numbers_without_their_flag_get_a_hint(cnaps, caplog):
    rows = "".join(f"{path},{n}\n" for n, path in enumerate(Path("examples").glob("*/*")))
    Path("sizes.csv").write_text("path,label\n" + rows)
    cnaps("predict --support sizes.csv")
    assert "add --task regression" in caplog.text
