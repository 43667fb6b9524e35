"""The manual's `python` blocks run, page by page, and its links lead somewhere. `py` blocks are sketches."""

import importlib
import re
import shlex
import sys
from pathlib import Path

import pytest
from PIL import Image

from cnaps.commands.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.fixture
def folder(tmp_path, birds, monkeypatch):
    (tmp_path / "birds").symlink_to(birds)
    (tmp_path / "runs" / "demo").mkdir(parents=True)
    (tmp_path / "runs" / "demo" / "characters").symlink_to(birds)
    photos = {f"examples/{k}/{n}.jpg": f"test_{k}/{n}.png" for k in range(4) for n in range(3)}
    for name, source in (photos | {"photos/IMG_0100.jpg": "test_1/9.png"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.open(birds / "test" / source).save(tmp_path / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return tmp_path


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda p: p.name)
def test_the_examples_run(page, folder):
    names = {"__name__": __name__}
    for code in blocks(page, "python"):
        if plugin := re.match(r"# (\w+\.py)\n", code):
            # Only the page's own command imports it, as for a user.
            (folder / plugin[1]).write_text(code)
            (line,) = (line for line in blocks(page, "sh") if plugin[1] in line)
            assert main(shlex.split(line.replace("\\\n", ""))[1:]) == 0
        else:
            exec(compile(code, str(page), "exec"), names)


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
    "module", ["cnaps", "cnaps.training", "cnaps.evaluation", "cnaps.uncertainty", "episodes"]
)
def test_every_public_name_is_in_the_reference(module):
    listed = re.findall(r"`(\w+)", (ROOT / "docs" / "reference.md").read_text(encoding="utf-8"))
    assert set(importlib.import_module(module).__all__) <= set(listed)
