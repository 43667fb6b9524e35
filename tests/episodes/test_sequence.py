import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from episodes import DataError, Episodes, open_dataset, open_datasets, pack


def test_labels_name_the_class_of_each_image(arrays):
    episode = Episodes(open_dataset(arrays([6] * 9)), 4, 2, 3, image_size=7)[5]
    assert (episode.support.shape, episode.query.shape) == ((8, 3, 7, 7), (12, 3, 7, 7))
    assert (episode.support.dtype, episode.query_labels.dtype) == (torch.uint8, torch.int64)
    for images, labels in ((episode.support, episode.support_labels), (episode.query, episode.query_labels)):
        assert images[:, 0, 0, 0].tolist() == [int(episode.classes[label]) for label in labels]


def test_without_a_size_images_are_as_stored(folders):
    episode = Episodes(open_dataset(folders("d", "ab")), 2, 1)[0]
    assert [(image.mode, image.size) for image in episode.query] == [("RGB", (12, 10))] * 6


def test_ranges_include_both_ends_and_stop_at_the_classes_there_are(arrays):
    plans = map(Episodes(open_dataset(arrays([5] * 4)), (2, 9), [1, 3], 2).plan, range(150))
    shapes = {(len(plan.class_ids), *set(np.bincount(plan.support_labels))) for plan in plans}
    assert shapes == {(way, shot) for way in (2, 3, 4) for shot in (1, 2, 3)}


def test_the_variable_protocol_keeps_to_its_limits(arrays):
    episodes = Episodes(open_dataset(arrays([2, 90] * 10)), max_way=7, max_support=20)
    for plan in map(episodes.plan, range(100)):
        assert 5 <= len(plan.class_ids) <= 7 and len(plan.support_ids) <= 20
        assert set(plan.support_labels) == set(plan.query_labels) == set(range(len(plan.class_ids)))
        assert not set(plan.support_ids) & set(plan.query_ids)


def test_images_are_uniform_and_position_says_nothing(arrays):
    plans = list(map(Episodes(open_dataset(arrays([10] * 4)), 4, 2, 2).plan, range(1000)))
    assert all(len({*plan.support_ids, *plan.query_ids}) == 16 for plan in plans)
    for side in ("support", "query"):
        ids = np.array([getattr(plan, f"{side}_ids") for plan in plans])
        labels = np.array([getattr(plan, f"{side}_labels") for plan in plans])
        assert np.abs(np.bincount(ids.ravel()) - 200).max() < 55
        assert np.abs((labels[..., None] == np.arange(4)).mean(0) - 0.25).max() < 0.06
        assert (labels[:, 0] == labels[:, 1]).mean() == pytest.approx(1 / 7, abs=0.05)
    assert np.bincount([plan.class_ids[0] for plan in plans]).min() > 190


def test_weights(arrays):
    episodes = Episodes(open_datasets([arrays([2, 2])] * 3), 2, 1, 1, weights=[3, 0, 1])
    counts = np.bincount([episodes.plan(i).dataset for i in range(800)])
    assert counts[1] == 0 and abs(counts[0] - 600) < 50


def test_an_episode_depends_on_the_seed_and_its_number_alone(folders, contents):
    dataset = open_dataset(folders("d", "abcd"))
    first, second, other = (
        Episodes(dataset, 2, 1, 1, s, image_size=6, augment=True, length=6) for s in (1, 1, 2)
    )
    expected = list(map(contents, first))
    torch.manual_seed(99)
    assert [contents(second[i]) for i in (5, 2, -1)] == [expected[i] for i in (5, 2, 5)]
    assert not any(contents(episode) in expected for episode in other)
    with pytest.raises(IndexError):
        first[6]


@pytest.mark.parametrize(("context", "workers"), [("fork", 2), ("spawn", 1)])
def test_workers_give_the_same_mixture(folders, records, arrays, tmp_path, contents, context, workers):
    root = folders("d", "abc")
    (root / "list.csv").write_text(
        "path,label\n" + "".join(f"{c}/{n}.png,{c}\n" for c in "ab" for n in (0, 1))
    )
    packed = pack(records("packed"), tmp_path / "packed.h5", image_size=6)
    sources = [root, root / "list.csv", records("records"), packed, arrays([3, 3])]
    episodes = Episodes(open_datasets(sources), 2, 1, 1, image_size=6, length=30)
    expected = list(episodes)  # also opens the packed file before the fork
    assert {episode.dataset for episode in expected} == {"d", "list", "records", "packed", "arrays"}
    loader = DataLoader(episodes, batch_size=None, num_workers=workers, multiprocessing_context=context)
    assert list(map(contents, loader)) == list(map(contents, expected))


def test_augmentation_changes_pixels_and_nothing_else(folders):
    dataset = open_dataset(folders("d", "ab"))
    plain = Episodes(dataset, 2, 2, 2, image_size=6)
    flipped = Episodes(dataset, 2, 2, 2, image_size=6, augment=v2.RandomHorizontalFlip())
    states = pickle.dumps((random.getstate(), np.random.get_state())), torch.get_rng_state()
    flips = set()
    for index in range(4):
        before, after = plain[index].support, flipped[index].support
        flips.add(tuple(not a.equal(b) for a, b in zip(before, after, strict=True)))
        assert all(a.equal(b) or a.flip(-1).equal(b) for a, b in zip(before, after, strict=True))
    assert len(flips) > 1
    assert flipped.read(0, range(8)).equal(plain.read(0, range(8)))
    assert pickle.dumps((random.getstate(), np.random.get_state())) == states[0]
    assert torch.get_rng_state().equal(states[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"way": 6, "shot": 1}, "arrays has 5 classes, and 6-way episodes need 6"),
        ({"way": 2, "shot": (1, 3), "query": 2}, "1 of 5 classes .* '2' has 4.*min_images=5"),
        ({"way": (3, 2)}, "way must be a number or a range"),
        ({"shot": 0}, "shot must be a whole number"),
        ({"query": 1.5}, "query must be a whole number"),
        ({"seed": -1}, "seed must be"),
        ({"weights": [1, 1]}, "1 datasets but 2 weights"),
        ({"weights": [0]}, "not all zero"),
        ({"max_support": 4}, "max_support=4"),
        ({"max_way": 4}, "max_way must be"),
        ({"resize": "cubic"}, "resize must be"),
        ({"image_size": 0}, "image_size must be"),
        ({"augment": "yes"}, "augment must be"),
    ],
)
def test_impossible_requests_fail_at_once(arrays, options, message):
    with pytest.raises(DataError, match=message):
        Episodes(open_dataset(arrays([9, 9, 4, 9, 9])), **options)


def test_the_package_stands_alone():
    code = "import episodes, sys; sys.exit(bool({'cnaps', 'learn2learn', 'tensorflow'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)
