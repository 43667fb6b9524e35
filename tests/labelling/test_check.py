import os
from pathlib import Path

import pytest


def test_the_check_finds_a_planted_mistake_and_the_classes_that_need_examples(cnaps):
    Path("examples/cat/4.png").rename("examples/dog/stray.png")
    os.renames("spare/fox/4.png", "examples/fox/4.png")
    *lines, suspect = (
        cnaps("predict --support examples").partition("Leave-one-out accuracy: ")[2].splitlines()
    )
    # Wilson's interval for 23 of 24.
    assert lines == [
        "95.8% (23 of 24 examples), 95% interval 79.8% to 99.3%",
        "Not checked, with only one example or group: fox",
        "Classes that get confused:",
        "  cat and dog: 1 mistake",
        "Classes that need examples:",
        "  fox: only one example or group",
        "Examples that look mislabelled:",
    ]
    assert suspect.endswith("examples/dog/stray.png: 100% cat, 0% dog")


def test_a_class_that_is_mostly_missed_needs_examples(cnaps):
    Path("examples/mixed").mkdir()
    for name in ("cat", "dog", "emu"):
        Path(f"examples/{name}/4.png").rename(f"examples/mixed/{name}.png")
    assert "Classes that need examples:\n  mixed: 0 of 3 right" in cnaps("predict --support examples")


def test_the_interval_counts_groups_and_not_their_frames(cnaps):
    paths = sorted(Path("examples").glob("*/*"))
    rows = (f"{path},{path.parent.name},{path.parent.name}{int(path.stem) % 2}" for path in paths)
    Path("clips.csv").write_text("\n".join(["path,label,group", *rows]))
    # With no mistake among n, the interval starts at n / (n + 1.96²).
    assert "(24 of 24 examples), 95% interval 86.2% to 100.0%" in cnaps("predict --support examples")
    assert "(24 of 24 examples), 95% interval 61.0% to 100.0%" in cnaps("predict --support clips.csv")


@pytest.mark.parametrize("source", ["examples", "listed.csv"])
def test_images_of_no_class_are_not_counted_as_a_class(cnaps, source):
    Path("spare/fox").rename("examples/_unknown")
    rows = (f"{path},{path.parent.name}" for path in Path("examples").glob("*/*"))
    Path("listed.csv").write_text("\n".join(["path,label", *rows]))
    printed = cnaps(f"predict --support {source}")
    assert "3 classes and _unknown, 32 images" in printed and "24 examples of 3 classes" in printed
