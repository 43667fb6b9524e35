"""The manual's `python` blocks run, page by page, and its links lead somewhere."""

import importlib
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cnaps.commands.main import main
from cnaps.config.limits import LIMITS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DEPLOYING = ROOT / "docs" / "deploying.md"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def run_commands(block):
    for line in block.replace("\\\n", "").splitlines():
        assert main(shlex.split(line, comments=True)[1:]) == 0, line


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python") and page != DEPLOYING], ids=lambda p: p.name
)
def test_the_examples_run(page, manual_folder):
    names = {"__name__": __name__}
    for code in blocks(page, "python"):
        if plugin := re.match(r"# (\w+\.py)\n", code):
            # Only the page's own command imports it, as for a user.
            (manual_folder / plugin[1]).write_text(code)
            (block,) = (block for block in blocks(page, "sh") if plugin[1] in block)
            run_commands(block)
        else:
            exec(compile(code, str(page), "exec"), names)


def test_the_walk_through_runs(manual_folder):
    for source in (manual_folder / "birds" / "test").glob("test_[0-2]/[3-8].png"):
        Image.open(source).save(manual_folder / "photos" / f"{source.parent.name} {source.stem}.jpg")

    def label(name, photos):
        rows = (f"{Path(photo).absolute()},{Path(photo).name[:6]}\n" for photo in photos)
        Path(name).write_text("path,label\n" + "".join(rows))

    photos = sorted(Path("photos").glob("test_*"))
    label("corrections.csv", photos[::9])
    label("checked.csv", photos)
    # The quickest model, and as many picks as this small pile has room for.
    for block in blocks(ROOT / "docs" / "your-images.md", "sh"):
        for line in block.replace("\\\n", "").splitlines():
            run_commands(re.sub(r"--count \d+", "--count 6", line) + " --model resnet18")
            if "--out first.csv" in line:
                picks = [row.rstrip(",") for row in Path("first.csv").read_text().splitlines()[1:]]
                label("first.csv", picks)
    assert len(list(Path("sorted").glob("*/*"))) == 19
    assert Path("review.html").is_file()


def test_the_onnx_recipe_gives_the_classifiers_answer(manual_folder):
    (commands,) = blocks(DEPLOYING, "sh")
    Path("corrections.csv").write_text("path,label\nphotos/IMG_0100.jpg,1\n")
    run_commands(commands.replace("--save", "--model resnet18 --save", 1))
    names = {}
    exec("".join(blocks(DEPLOYING, "python")), names)
    ours = names["classifier"].predict(["photos/IMG_0100.jpg"])
    np.testing.assert_allclose(names["probs"], ours.probs, atol=1e-4)
    np.testing.assert_allclose(names["novelty"], ours.novelty, atol=1e-4)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for link in re.findall(r"\]\((?!http)(.+?)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], link


@pytest.mark.parametrize(
    "module",
    ["cnaps", "cnaps.training", "cnaps.evaluation", "cnaps.uncertainty", "cnaps.baselines", "episodes"],
)
def test_every_public_name_is_in_the_reference(module):
    listed = re.findall(r"`(\w+)", (ROOT / "docs" / "reference.md").read_text(encoding="utf-8"))
    assert set(importlib.import_module(module).__all__) <= set(listed)


def test_every_limit_is_in_the_reference():
    rows = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8").partition("## Limits")[2].splitlines()
    for name, (_, most) in LIMITS.items():
        (row,) = (row for row in rows if re.search(rf"[`.]{name}`", row))
        assert f"{most:,}" in row or most > 10**9, name


def test_the_commands_that_count_and_catch_run(manual_folder):
    Path("examples/0").rename("examples/crack")
    for source in (manual_folder / "birds" / "test").glob("test_[0-3]/[3-8].png"):
        Image.open(source).save(manual_folder / "photos" / f"{source.parent.name} {source.stem}.jpg")
    for line in "".join(blocks(ROOT / "docs" / "counting.md", "sh")).splitlines():
        run_commands(line.replace("--audit 50", "--audit 9") + " --model resnet18")
        Path("audit.csv").write_text(re.sub(",$", ",crack", Path("audit.csv").read_text(), flags=re.M))
    assert ",crack," in Path("counts.csv").read_text() and "flagged_crack" in Path("flags.csv").read_text()


def test_the_commands_of_other_tasks_run(manual_folder):
    Path("examples/0").rename("good"), Path("examples/1").rename("parts")
    images = [*Path("good").iterdir(), *Path("examples/2").iterdir()]
    Path("leaves.csv").write_text("path,rust\n" + "".join(f"{p},{n // 3}\n" for n, p in enumerate(images)))
    Path("cells.csv").write_text(Path("leaves.csv").read_text())
    Path("checked.csv").write_text("path,count\nparts/0.jpg,1\nparts/1.jpg,0\n")
    for block in blocks(ROOT / "docs" / "other-tasks.md", "sh"):
        run_commands(block.strip() + " --model resnet18")
    assert all(
        Path(f"{name}.csv").read_text().count("parts") == 3 for name in ("faults", "tags", "values", "ranked")
    )
