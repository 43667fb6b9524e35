import pytest
import torch

from episodes import DataError, as_episodes, open_dataset, to_learn2learn

LABELS = torch.tensor([7, 7, 7, 7, 3, 3, 3, 3])
IMAGES = torch.arange(8.0).reshape(8, 1, 1, 1).expand(8, 1, 5, 5) / 255


@pytest.fixture
def l2l():
    return pytest.importorskip("learn2learn", reason="run scripts/install_learn2learn.sh to test with it")


def test_the_first_images_of_each_class_are_its_support():
    (episode,) = as_episodes([(IMAGES, LABELS)], shot=1, image_size=6)
    assert (episode.classes, episode.query.shape) == (("3", "7"), (6, 3, 6, 6))
    assert sorted(episode.support[:, 0, 0, 0].tolist()) == [0, 4]
    assert episode.query_labels.tolist() == (episode.query[:, 0, 0, 0] < 4).tolist()
    assert next(as_episodes([episode])) is episode


def test_normalised_images_must_be_declared():
    tasks = [(IMAGES - 0.5, LABELS)]
    with pytest.raises(DataError, match="normalisation"):
        next(as_episodes(tasks))
    episode = next(as_episodes(tasks, preprocessed=True))
    assert (episode.support.shape, episode.support.min()) == ((4, 1, 5, 5), -0.5)


def test_a_task_with_no_queries():
    with pytest.raises(DataError, match="class 3 has 4 images"):
        next(as_episodes([(IMAGES, LABELS)], shot=4))


def test_our_dataset_feeds_learn2learn_and_its_tasks_come_back(l2l, arrays):
    meta, steps = to_learn2learn(open_dataset(arrays([6] * 5)), 8), l2l.data.transforms
    transforms = [steps.NWays(meta, 3), steps.KShots(meta, 5), steps.LoadData(meta)]
    episodes = list(as_episodes(l2l.data.Taskset(meta, transforms, num_tasks=4), shot=2, image_size=8))
    assert len(episodes) == 4
    for episode in episodes:
        assert (episode.support.shape, episode.query.shape) == ((6, 3, 8, 8), (9, 3, 8, 8))
        assert episode.query[:, 0, 0, 0].tolist() == [int(episode.classes[y]) for y in episode.query_labels]


def test_a_meta_dataset_takes_ours_and_is_a_source(l2l, arrays):
    meta = l2l.data.MetaDataset(open_dataset(arrays([2, 3])))
    assert dict(meta.labels_to_indices) == {0: [0, 1], 1: [2, 3, 4]}
    assert [label for _, label in open_dataset(meta)] == [0, 0, 1, 1, 1]
