"""What the readers decide from the data is right, or refused with the cause."""

import pandas as pd
import pytest
from PIL import Image

from episodes import DataError, open_dataset, pack


def picture(path, colour="red"):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (8, 8), colour).save(path)
    return str(path)


def labelled_as(folder, labels, column="label"):
    paths = [picture(folder / f"{number}.png", (number, 0, 0)) for number in range(len(labels))]
    frame = pd.DataFrame({"path": paths, column: labels})
    frame.to_csv(folder / "labels.csv", index=False)
    return frame


@pytest.mark.parametrize(
    "labels",
    [
        ("CLOUDY", "cloudy"),
        ("polar bear", "polar_bear"),
        ("Polar-Bear", "polarbear"),
        ("type 1", "type1"),
        ("3", "3.0"),
        ("fog", "fog."),
        ("fog", "fog\u200b"),
    ],
)
def test_one_label_typed_in_two_ways_stops(tmp_path, labels):
    for source in (labelled_as(tmp_path, labels), tmp_path / "labels.csv", tmp_path):
        with pytest.raises(DataError, match="--distinct_labels") as caught:
            open_dataset(source)
        assert all(repr(label) in str(caught.value) for label in labels)
        assert open_dataset(source, distinct_labels=True).classes == sorted(labels)


def test_signs_and_numbers_tell_labels_apart(tmp_path):
    labels = ["B", "B+", "B-", "1", "-1", "1.5", "15", "1_11", "11_1", "10", ".", ",", "-", "_"]
    assert open_dataset(labelled_as(tmp_path, labels)).classes == sorted(labels)


def test_class_folders_that_look_alike_are_confirmed_once(tmp_path):
    picture(tmp_path / "letters/train/a/0.png"), picture(tmp_path / "letters/test/A/0.png")
    with pytest.raises(DataError, match="letters: .*'a' and 'A'.*distinct_labels=True"):
        open_dataset(tmp_path / "letters")
    packed = pack(tmp_path / "letters", tmp_path / "letters.h5", image_size=8, distinct_labels=True)
    assert open_dataset(open_dataset(packed)).classes == ["a", "A"]
