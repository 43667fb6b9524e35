"""What the readers decide from the data is right, or refused with the cause."""

import pandas as pd
import pytest
from PIL import Image
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import ImageFolder

from episodes import DataError, Episodes, open_dataset, pack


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
        assert str(caught.value).startswith(("DataFrame: ", f"{tmp_path / 'labels.csv'}: "))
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


def test_names_of_two_words_under_tags(tmp_path):
    names = ["arctic fox", "brown bear", "polar bear"]
    assert open_dataset(labelled_as(tmp_path, names, "tags")).classes == names


@pytest.mark.parametrize("labels", [["clear primary", "clear primary water"], ["lion", "sea", "sea lion"]])
def test_mixes_of_tags_are_refused_unless_they_are_classes(tmp_path, labels):
    frame = labelled_as(tmp_path, labels, "tags")
    with pytest.raises(DataError, match=r"several labels.*--distinct_labels"):
        open_dataset(frame)
    assert open_dataset(frame, distinct_labels=True).classes == labels


@pytest.mark.parametrize(
    "wrap",
    [
        lambda frame: {"test": frame.assign(group=""), "train": frame},
        lambda frame: {"train": open_dataset(frame)},
        lambda frame: {"train": Subset(open_dataset(frame), range(8))},
        lambda frame: {
            "train": ConcatDataset([open_dataset(frame[:4]), Subset(open_dataset(frame), range(4, 8))])
        },
    ],
)
def test_groups_hold_however_a_table_is_wrapped(tmp_path, wrap):
    frame = labelled_as(tmp_path, list("aaaabbbb")).assign(group=list("ppqqrrss"))
    tasks = Episodes(open_dataset(wrap(frame), "train"), 2, 1, 1, length=20)
    for plan in map(tasks.plan, range(20)):
        assert not set(frame.group[list(plan.support_ids)]) & set(frame.group[list(plan.query_ids)])


def test_joined_datasets_that_number_their_classes_differently(tmp_path):
    for name in ("may/cat", "may/dog", "june/dog"):
        picture(tmp_path / name / "0.png")
    with pytest.raises(DataError, match="the label 0 is 'cat' in one part.*'dog' in another"):
        open_dataset(ConcatDataset([ImageFolder(tmp_path / "may"), ImageFolder(tmp_path / "june")]))


@pytest.mark.parametrize("prefix", ["cats/", ""])
def test_a_namesake_in_the_working_directory_stands_in_for_no_image(tmp_path, monkeypatch, prefix):
    monkeypatch.chdir(tmp_path)
    picture(tmp_path / f"project/{prefix}1.png"), picture(tmp_path / f"{prefix}2.png", "blue")
    (file := tmp_path / "project/labels.csv").write_text(f"path,label\n{prefix}1.png,a\n{prefix}2.png,b")
    with pytest.raises(DataError, match=f"line 3: .*project/{prefix}2.png doesn't exist"):
        open_dataset(file)


def test_paths_start_from_the_working_directory_only_without_a_rival(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture(tmp_path / "cats/1.png", "blue"), picture(tmp_path / "project/other.png")
    (file := tmp_path / "project/labels.csv").write_text("path,label\ncats/1.png,cat")
    assert open_dataset(file)[0][0].getpixel((0, 0)) == (0, 0, 255)
    picture(tmp_path / "project/images/cats/1.png", "blue")
    assert len(open_dataset(file)) == 1
    picture(tmp_path / "project/images/cats/1.png", "red")
    with pytest.raises(DataError, match=r"'cats/1\.png' may be .*images/cats/1\.png.*working directory"):
        open_dataset(file)


def test_counted_names_need_a_sign_of_where_they_start(tmp_path):
    (tmp_path / "classes.txt").write_text("ant\nbee\ncow\nemu")
    for labels, classes in (([0, 2], ["ant", "cow"]), ([2, 4], ["bee", "emu"])):
        labelled_as(tmp_path, labels)
        assert open_dataset(tmp_path / "labels.csv").classes == classes
    labelled_as(tmp_path, [1, 2])
    with pytest.raises(DataError, match=r"classes\.txt may count from 0 or from 1"):
        open_dataset(tmp_path / "labels.csv")
    (tmp_path / "train.txt").write_text("0.png 0\n")
    assert open_dataset(tmp_path / "labels.csv").classes == ["bee", "cow"]


def test_a_folder_above_the_dataset_hides_no_correction(tmp_path):
    root = tmp_path / "defect"
    for name in ("ok/0", "ok/1", "defect/2"):
        picture(root / f"{name}.png")
    (root / "labels.csv").write_text("path,label\nok/0.png,ok\nok/1.png,defect\ndefect/2.png,defect")
    assert len(open_dataset(root).members(0)) == 2 and "a table" in open_dataset(root).describe()
