from pathlib import Path

import torch

from cnaps.labelling.check import describe

CLASSES = ["cat", "dog", "emu"]


def test_a_near_miss_is_a_mistake_and_only_a_clear_one_is_suspect():
    probs = torch.tensor([[0.8, 0.1, 0.1], [0.4, 0.5, 0.1], [0.9, 0.06, 0.04], [0.1, 0.8, 0.1]])
    paths = [Path(f"{number}.png") for number in range(4)]
    assert describe(CLASSES, probs, torch.tensor([0, 0, 1, 1]), paths).splitlines() == [
        "Leave-one-out accuracy: 50.0% (2 of 4 examples)",
        "Not checked, with only one example: emu",
        "Classes that get confused:",
        "  cat and dog: 2 mistakes",
        "Examples that look mislabelled:",
        "  2.png: 90% cat, 6% dog",
    ]


def test_a_long_list_keeps_its_worst():
    own = torch.linspace(0.1, 0.0, 13)
    probs = torch.stack([own, 1 - own], dim=1)
    paths = [Path(str(number)) for number in range(13)]
    lines = describe(CLASSES[:2], probs, torch.zeros(13, dtype=torch.int64), paths).splitlines()
    assert (lines[-11], lines[-1]) == ("  12: 100% dog, 0% cat", "  and 3 more")
