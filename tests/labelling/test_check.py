import numpy as np

from cnaps.labelling.check import Check


def test_the_check():
    probs = np.array([[0.8, 0.1, 0.1]] * 3 + [[0.4, 0.5, 0.1], [0.9, 0.06, 0.04], [0.5, 0.4, 0.1]])
    paths = [f"{number}.png" for number in range(7)]
    check = Check(["cat", "dog", "emu"], probs, np.array([0, 0, 0, 1, 1, 1]), np.arange(1, 7), [5], paths)
    assert str(check).splitlines() == [
        "Leave-one-out accuracy: 66.7% (4 of 6 examples), 95% interval 30.0% to 90.3%",
        "Not checked, with only one example or group: emu",
        "Classes that get confused:",
        "  cat and dog: 2 mistakes",
        "Classes that need examples:",
        "  emu: only one example or group",
        "  dog: 1 of 3 right",
        "Examples that look mislabelled:",
        "  5.png: 90% cat, 6% dog",
    ]
