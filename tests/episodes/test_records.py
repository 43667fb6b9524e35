import os
import re
from collections import Counter

import numpy as np
import pytest

from episodes import DataError, Episodes, MissingSplit, open_dataset, open_datasets, pack
from episodes.images import resize_image


def test_random_access(records):
    test = open_dataset(records("d", (1, 0, 2), images=70), "test")
    assert test.classes == ["c1", "c2"]
    for index in np.random.default_rng(0).permutation(140):
        image, label = test[index]
        assert (image.getpixel((0, 0)), label) == ((1 + index // 70, index % 70, 0), index // 70)


def test_an_empty_split_is_missing(records):
    with pytest.raises(MissingSplit):
        open_dataset(records("d"), "valid")


def test_files_do_not_stay_open(records):
    dataset = open_dataset(records("d", (60, 0, 0), images=1))
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    assert len(list(dataset)) == 60
    assert len(os.listdir("/dev/fd")) <= before  # noqa: PTH208


@pytest.mark.parametrize(
    ("damage", "message", "left"),
    [
        (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "record 3: corrupt record", 7),
        (lambda data: data[:-9], "record 3: the file is cut short", 7),
        (lambda data: data[:5] + b"\x7f" + data[6:], "record 0's length", 4),
        (lambda data: b"", "fewer records than", 4),
    ],
)
def test_damage_is_named_or_skipped(records, caplog, damage, message, left):
    file = records("d", (2, 0, 0)) / "1.tfrecords"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(DataError, match=rf"1\.tfrecords.*{message}"):
        open_dataset(file.parent)[7]
    assert len(open_dataset(file.parent, skip_corrupt=True)) == left
    assert f"skipped {8 - left} unreadable" in caplog.text


def test_a_missing_file_stops_only_its_own_split(records):
    folder = records("d")
    (folder / "7.tfrecords").unlink()
    assert len(open_dataset(folder, "train")) == 20
    with pytest.raises(DataError, match=r"missing: .*7\.tfrecords"):
        open_dataset(folder, "test")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"__class__": "Other"}, "its kind is 'Other'"),
        ({"images_per_class": {}}, "it has no '0'"),
        ({"images_per_class": {0: "4"}}, 'images_per_class.0 is "4", and must be a count'),
        ({"classes_per_split": {"TRAIN": -1}}, "classes_per_split.TRAIN is -1"),
    ],
)
def test_a_bad_spec(records, change, message):
    with pytest.raises(DataError, match=rf"dataset_spec\.json.*{message}"):
        open_dataset(records("d", (1, 0, 0), **change))


def two_level(records):
    return records(
        "two",
        (16, 0, 0),
        __class__="BiLevelDatasetSpecification",
        superclasses_per_split={"TRAIN": 3, "VALID": 0, "TEST": 0},
        classes_per_superclass={0: 5, 1: 8, 2: 3},
        superclass_names={0: "x", 1: "y", 2: "z"},
    )


def dag(records):
    leaves = [f"c{n}" for n in range(9)]
    children = {"top": ["x", "y", "z"], "x": leaves[:5], "y": leaves[2:8], "z": leaves[8:]}
    nodes = [
        {
            "wn_id": n,
            "children_ids": children.get(n, []),
            "parents_ids": [p for p in children if n in children[p]],
        }
        for n in [*children, *leaves]
    ]
    return records(
        "dag",
        (9, 0, 0),
        __class__="HierarchicalDatasetSpecification",
        split_subgraphs={"TRAIN": nodes, "VALID": [], "TEST": []},
        images_per_class={"TRAIN": dict.fromkeys(leaves, 4)},
    )


def class_sets(source, **sizes):
    episodes = Episodes(open_dataset(source, "train"), **sizes)
    return Counter(frozenset(episodes.plan(i).class_ids.tolist()) for i in range(150))


def test_two_level_episodes_stay_in_a_superclass_unless_the_way_is_given(records):
    folder = two_level(records)

    def within(ids):
        return ids <= set(range(5)) or ids <= set(range(5, 13))

    assert all(map(within, class_sets(folder)))
    assert not all(map(within, class_sets(folder, way=5)))


def test_dag_episodes_take_the_leaves_of_a_node(records):
    found = class_sets(dag(records))
    assert set(found) == {frozenset(range(9)), frozenset(range(5)), frozenset(range(2, 8))}
    assert min(found.values()) > 30


@pytest.mark.parametrize("make", [two_level, dag])
def test_packing_keeps_the_hierarchy(records, tmp_path, make):
    folder = make(records)
    assert class_sets(pack(folder, tmp_path / "d.h5", image_size=2)) == class_sets(folder)


def test_a_root_gives_the_official_lists(records, tmp_path, caplog):
    for name in ("aircraft", "omniglot", "mnist"):
        records(f"root/{name}", (1, 1, 1), images=1)
    records("root/mscoco", (0, 1, 1), images=1)
    records("root/traffic_sign", (0, 0, 1), images=1)
    names = {s: [d.name for d in open_datasets(tmp_path / "root", s)] for s in ("train", "valid", "test")}
    assert names == {
        "train": ["omniglot", "aircraft"],
        "valid": ["omniglot", "aircraft", "mscoco"],
        "test": ["omniglot", "aircraft", "traffic_sign", "mscoco", "mnist"],
    }
    assert "lacks ilsvrc_2012, cu_birds" in caplog.text and "left out mnist" in caplog.text


def test_pixels_match_the_official_decoder(conformance):
    dataset = open_dataset(conformance / "records/vgg_flower")
    with np.load(conformance / "records/decoded_84.npz") as decoded:
        assert len(decoded.files) == 3
        for key in decoded.files:
            class_id, position = map(int, re.findall(r"\d+", key))
            pixels = resize_image(dataset[dataset.members(class_id)[position]][0], 84, "meta-dataset")
            assert np.abs(pixels.permute(1, 2, 0).numpy() / 127.5 - 1 - decoded[key]).mean() < 0.012


def test_a_spec_that_is_not_json(tmp_path):
    (tmp_path / "dataset_spec.json").write_text('{\n"name": "d",\n}')
    with pytest.raises(DataError, match=r"dataset_spec\.json is not valid JSON: .*line [23]"):
        open_dataset(tmp_path)
