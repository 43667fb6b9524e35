"""Shares, flags, audits and standard output, from the commands."""

import csv
import io
import os
import shutil
from pathlib import Path

import pytest

from cnaps.commands.main import main

TASK = "--support examples --query photos"


def fill_in(name, table):
    rows = [(row["path"], Path(row["path"]).parent.name.replace("fox", "_unknown")) for row in table(name)]
    Path(name).write_text("path,label\n" + "".join(f"{path},{label}\n" for path, label in rows))
    return [path for path, _ in rows]


def test_without_an_output_the_table_alone_goes_to_standard_output(project, capsys):
    flags = "--model model.safetensors --probabilities --recall cat=80% --shares cat=1 dog=1 emu=8"
    assert main(f"predict {TASK} {flags}".split()) == 0
    printed = capsys.readouterr()
    rows = list(csv.DictReader(io.StringIO(printed.out)))
    expected = project.adapt("examples").predict("photos", shares={"cat": 1, "dog": 1, "emu": 8})
    assert [float(row["prob_emu"]) for row in rows] == pytest.approx(expected.probs[:, 2].tolist(), abs=1e-4)
    flags = expected.flagged("cat", 0.8)
    assert [row["flagged_cat"] == "true" for row in rows] == flags.tolist()
    assert f"flagged_cat marks {flags.double().mean():.1%} of the pile" in printed.err
    assert "Answers: " in printed.err and "suggest --audit" in printed.err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--shares cat=1 dog=1", "none for emu"),
        ("--shares cat=1 dog=1 emu=1 owl=1", "owl, and the classes are cat, dog, emu"),
        ("--shares cat=0", "above 0"),
        ("--shares cat=1 cat=2", "has cat twice"),
        ("--recall cat=95", "between 0 and 1"),
        ("--recall owl=0.9", "owl"),
        ("--counts counts.csv", "need --audit"),
    ],
)
def test_bad_requests_are_refused(cnaps, flags, words):
    assert words in cnaps(f"predict {TASK} --out a.csv {flags}", 1) and not Path("a.csv").exists()


def test_an_audit_gives_counts_for_the_pile_and_each_folder(cnaps, table):
    Path("photos/cat/broken.png").write_bytes(b"no image")
    cnaps(f"suggest {TASK} --audit 8 --out small.csv"), cnaps(f"suggest {TASK} --audit 16 --out all.csv")
    assert fill_in("small.csv", table) == fill_in("all.csv", table)[:8]
    printed = cnaps(f"predict {TASK} --audit all.csv --count_by folder --counts counts.csv")
    assert "  cat: 4 (4 to 4); precision" in printed and "_unknown: 4 (4 to 4)" in printed
    found = {(row["group"], row["class"]): float(row["count"]) for row in table("counts.csv")}
    assert (found["", "dog"], found["dog", "dog"], found["cat", "dog"]) == (4, 4, 0)
    cnaps(f"predict {TASK} --audit small.csv --coverage 0.99 --counts few.csv")
    assert all(int(row["low"]) <= 4 <= int(row["high"]) for row in table("few.csv"))
    assert any(row["low"] != row["high"] for row in table("few.csv"))


def test_counts_go_by_a_column_and_include_the_piles_labelled_images(cnaps, table):
    paths = sorted(Path("photos").glob("[cde]*/*.png"))
    Path("pile.csv").write_text("path,site\n" + "".join(f"{p},={int(p.stem) % 2}\n" for p in paths))
    Path("more.csv").write_text("path,label\nphotos/cat/0.png,cat\n")
    task = "--support examples more.csv --query pile.csv"
    cnaps(f"suggest {task} --audit 11 --out audit.csv"), fill_in("audit.csv", table)
    assert "with the 1 that" in cnaps(f"predict {task} --audit audit.csv --count_by site --counts counts.csv")
    found = {row["group"]: float(row["count"]) for row in table("counts.csv") if row["class"] == "cat"}
    assert found == {"": 4, "'=0": 2, "'=1": 2}


def test_only_the_random_sample_of_this_pile_is_an_audit(cnaps, table):
    cnaps(f"suggest {TASK} --count 6 --out picked.csv"), cnaps(f"suggest {TASK} --audit 6 --out audit.csv")
    fill_in("picked.csv", table), fill_in("audit.csv", table)
    assert "isn't the random sample" in cnaps(f"predict {TASK} --audit picked.csv", 1)
    assert "another pile" in cnaps("predict --support examples --query spare --audit audit.csv", 1)
    assert "are examples too" in cnaps(
        "predict --support examples audit.csv --query photos --audit audit.csv", 1
    )
    header, first, *rest = Path("audit.csv").read_text().splitlines()
    Path("gap.csv").write_text("\n".join([header, *rest]))
    assert "isn't the random sample" in cnaps(f"predict {TASK} --audit gap.csv", 1)
    Path("new.csv").write_text("\n".join([header, first.rpartition(",")[0] + ",owl", *rest]))
    assert "has owl, and the classes" in cnaps(f"predict {TASK} --audit new.csv", 1)
    Path("pile.csv").write_text("path\n" + "".join(f"{path}\n" for path in Path("photos").glob("*/*")))
    assert "Counts from" in cnaps("predict --support examples --query pile.csv --audit audit.csv")
    os.renames("photos", "moved/pile")
    Path("audit.csv").write_text(Path("audit.csv").read_text().replace("/photos/", "/moved/pile/"))
    assert "Counts from" in cnaps("predict --support examples --query moved/pile --audit audit.csv")


@pytest.mark.parametrize("task", ["--classifier later.safetensors", "--support later"])
def test_examples_are_no_part_of_an_audit_however_they_were_learned(cnaps, table, task):
    cnaps(f"suggest {TASK} --audit 6 --out old.csv"), fill_in("old.csv", table)
    learned = [Path(row["path"]) for row in table("old.csv") if row["label"] != "_unknown"]
    shutil.copytree("examples", "later")
    for path in learned:
        shutil.copy(path, Path("later", path.parent.name, f"copy of {path.name}"))
    cnaps("predict --support later --save later.safetensors")
    task += " --query photos"
    assert "are examples too" in cnaps(f"predict {task} --audit old.csv", 1)
    assert f"{len(learned)} are examples or copies" in cnaps(f"predict {task} --truth old.csv")
    cnaps(f"suggest {task} --audit {16 - len(learned)} --out new.csv"), fill_in("new.csv", table)
    assert not {Path(row["path"]) for row in table("new.csv")} & set(learned)
    assert f"with the {len(learned)} that" in cnaps(f"predict {task} --audit new.csv --counts counts.csv")
    assert {(row["low"], row["high"]) for row in table("counts.csv")} == {("4", "4")}
