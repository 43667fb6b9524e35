from itertools import product

import numpy as np
import pytest
from PIL import Image

from episodes import DataError, Episodes, open_dataset, pack
from episodes.batches import labelled_batch
from episodes.sampling.groups import draw_apart, linked, support_room


def grouped(folder, groups_by_class):
    """A dataset from a manifest, and the group of each image. The files are empty."""
    rows = [(label, group) for label, groups in enumerate(groups_by_class) for group in groups]
    for number in range(len(rows)):
        (folder / f"{number}.png").touch()
    lines = [f"{number}.png,{label},{group}" for number, (label, group) in enumerate(rows)]
    (folder / "frames.csv").write_text("\n".join(["path,label,group", *lines]))
    return open_dataset(folder / "frames.csv"), np.array([group for _, group in rows])


@pytest.mark.parametrize("sizes", [{"way": 3, "shot": 4, "query": 3}, {"way": 5, "shot": 2, "query": 4}, {}])
@pytest.mark.parametrize("span_classes", [False, True])
def test_no_group_is_on_both_sides(tmp_path, sizes, span_classes):
    dataset, groups = grouped(
        tmp_path, [[g if span_classes else f"{g}{c}" for g in "aaaaabbbccd"] for c in range(6)]
    )
    episodes, supports, queries = Episodes(dataset, **sizes), set(), set()
    for plan in map(episodes.plan, range(120)):
        assert not set(groups[plan.support_ids]) & set(groups[plan.query_ids])
        assert len(set(np.bincount(plan.query_labels))) == 1
        supports.update(plan.support_ids)
        queries.update(plan.query_ids)
    assert supports == queries == set(range(len(dataset)))


def test_the_default_query_shrinks_until_whole_groups_leave_the_shot(tmp_path):
    dataset, groups = grouped(tmp_path, ["aaaaabbb"])
    plan = Episodes(dataset, 1, 2).plan(0)
    assert (groups[plan.support_ids].tolist(), groups[plan.query_ids].tolist()) == (["b"] * 2, ["a"] * 5)


def test_images_without_a_group_are_independent(tmp_path):
    dataset, groups = grouped(tmp_path, [["", "", "v", "v", "v"]])
    plan = Episodes(dataset, 1, 4, 1).plan(0)
    assert groups[plan.query_ids].tolist() == [""]


def test_a_draw_exists_exactly_when_trying_every_assignment_finds_one():
    rng = np.random.default_rng(0)
    for _ in range(300):
        sizes, (shot, query) = rng.integers(1, 6, rng.integers(1, 6)), rng.integers(1, 8, 2).tolist()
        groups = np.repeat(np.arange(len(sizes)), sizes)
        totals = [sizes @ sides for sides in product((0, 1), repeat=len(sizes))]
        room = max((sizes.sum() - total for total in totals if total >= query), default=0)
        assert support_room(groups, query) == room
        assert (draw_apart(rng, groups, shot, query, {}) is not None) == (room >= shot)


def test_impossible_groups_are_reported_early(tmp_path):
    with pytest.raises(DataError, match="'1' has 4 images in 1 groups"):
        Episodes(grouped(tmp_path, ["aabb", "cccc"])[0], 2, 1, 1)
    with pytest.raises(DataError, match="groups span classes"):
        Episodes(grouped(tmp_path, ["ab", "bc", "ca"])[0], 3, 1, 1)


def test_examples_come_with_the_names_of_their_groups(scene):
    scene.images("{stem}.jpg")
    file = scene.write(
        "a.csv", "path,label,group\nant0.jpg,a,x\nant1.jpg,a,\nbee0.jpg,b,x\nbee1.jpg,_unknown,y"
    )
    images, labels, groups = labelled_batch(file)
    assert labels == ["a", "a", "b"] and groups == ["x", images[1].name, "x"]
    packed = labelled_batch(pack(file, scene.root / "a.h5", image_size=8)).groups
    assert packed[0] == packed[2] != packed[1]
    assert labelled_batch(scene.write("b.csv", "path,label\nant0.jpg,a")).groups is None


@pytest.mark.parametrize(
    ("header", "cells", "wanted"),
    [
        ("label,patient_id", "{label},p{side}", True),
        ("finding,lesion_id,Patient ID", "{label},{n},p{side}", True),
        ("label,video,patient_id", "{label},p{side},{n}", True),
        ("label,subject_id", "{label},{id}", None),
        ("label,group,patient_id", "{label},,p{side}", None),
        ("label,patient_id", "{label},N/A", None),
        ("subject", "{label}", None),
    ],
)
def test_usual_columns_give_the_groups(scene, header, cells, wanted):
    scene.images("{stem}.jpg")
    rows = [f"{row['stem']}.jpg," + cells.format(side=row["n"] % 2, **row) for row in scene.cells()]
    file = scene.write("a.csv", "\n".join([f"image,{header}", *rows]))
    scene.check(open_dataset(file))
    assert labelled_batch(file).groups == (wanted and ["p1", "p0"] * 3)
    assert ("groups from" in open_dataset(file).describe()) == bool(wanted)


def with_copies(root, suffixes, scenes=4):
    """Each of three classes has two files of each scene, and scene 0 is in all of them."""
    for label, scene in product(range(3), range(scenes)):
        (folder := root / f"c{label}").mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng([label * bool(scene), scene]).integers(
            0, 256, (8, 8, 3), dtype=np.uint8
        )
        Image.fromarray(pixels).save(first := folder / f"{scene}.{suffixes[0]}")
        if suffixes[1] == "jpg":
            (folder / f"{scene} (1).jpg").write_bytes(b"\xff\xd8\xff\xfe\0\4hi" + first.read_bytes()[2:])
        else:
            Image.open(first).save(folder / f"{scene} (1).{suffixes[1]}")
    return root


@pytest.mark.parametrize("suffixes", [("png", "png"), ("png", "bmp"), ("jpg", "jpg"), ("jpg", "png")])
@pytest.mark.parametrize("sizes", [{"shot": 3, "query": 2}, {"shot": 4}, {}])
def test_copies_are_never_on_both_sides(tmp_path, caplog, suffixes, sizes):
    root = with_copies(tmp_path / "d", suffixes)
    dataset = open_dataset(root)
    sources = dataset, pack(root, tmp_path / "d.h5", image_size=8), list(dataset)
    drawn = []
    for source, order in zip(sources, (1, -1, 1), strict=True):
        episodes = Episodes(open_dataset(source), 3, **sizes)
        tasks = [episodes[index] for index in range(8)[::order]][::order]
        drawn.append([[[image.tobytes() for image in side] for side in (t.support, t.query)] for t in tasks])
    assert drawn[0] == drawn[1] == drawn[2]
    assert not any(set(support) & set(query) for support, query in drawn[0])
    assert caplog.text.count("it holds copies") == 3


def test_too_few_different_images(tmp_path, caplog):
    root = with_copies(tmp_path, ("png", "png"), scenes=2)
    with pytest.raises(DataError, match="so many of its images are copies"):
        Episodes(open_dataset(root), 1, 3, 1).plan(0)
    with_copies(root / "more", ("png", "png")).joinpath("c0").rename(root / "rich")
    episodes = Episodes(
        open_dataset([*open_dataset(root)][:12] + [(p, 3) for p in root.glob("rich/*")]), 1, 3, 1
    )
    assert {episodes[index].classes for index in range(6)} == {("3",)} and "passed over" in caplog.text


def test_copies_and_groups_link_two_splits(scene):
    scene.images("{stem}.png")
    Image.effect_noise((8, 8), 50).save(scene.root / "ant0.png")
    (scene.root / "bee1.png").write_bytes((scene.root / "ant0.png").read_bytes())
    rows = [
        "ant0,a,train,",
        "ant1,a,train,x",
        "bee0,b,test,x",
        "bee1,b,test,y",
        "cow0,c,test,y",
        "cow1,c,test,",
    ]
    file = scene.write("a.csv", "\n".join(["image,label,split,group", *rows]))
    train, test = linked([(open_dataset(file, "train"), range(2)), (open_dataset(file, "test"), range(4))])
    assert test[:3].tolist() == train[[1, 0, 0]].tolist() and test[3] not in train
