import pickle
import random
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from episodes import Episodes, FixedTest, open_dataset


@pytest.fixture
def tasks(birds):
    return lambda split="train", **options: Episodes(
        open_dataset(birds, split), 3, 1, 1, **{"image_size": 8, "length": 2} | options
    )


def pixels(tasks):
    return [hash(task.support.byte().numpy().tobytes()) for task in tasks]


def epochs(tasks, count=2):
    return [each for _ in range(count) for each in pixels(tasks)]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}])
def test_each_epoch_is_new_and_the_same_whichever_way_it_is_reached(tasks, options):
    train = tasks()
    expected = epochs(train, 3)
    assert len(set(expected)) == 6
    assert epochs(train.loader(**options), 3) == expected
    assert pixels([train[0], train[1]]) == expected[:2]
    train.set_epoch(2)
    assert pixels(DataLoader(train, batch_size=None, **options)) == pixels(train) == expected[4:]


def test_endless_episodes_start_anew_too(tasks):
    train = tasks(length=None)
    assert pixels(islice(train, 2)) + pixels(islice(train, 2)) == epochs(tasks())


def test_tasks_to_be_scored_stay_the_same(tasks):
    images = np.random.default_rng(0).integers(256, size=(2, 6, 8, 8), dtype="uint8")
    listed = FixedTest(*(open_dataset((half, [0, 1] * 3)) for half in images), 1, 2, image_size=8)
    for fixed in (tasks("valid"), tasks("test"), listed):
        first = pixels(fixed)
        fixed.set_epoch(1)
        assert epochs(fixed) == epochs(fixed.loader()) == first * 2
    unsplit = tasks(None)
    assert pixels(unsplit) == pixels(unsplit)
    assert len(set(epochs(unsplit.loader()))) == 4


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: float(torch.rand(()))])
def test_augmentation_is_seeded_whichever_generator_it_draws_from(tasks, draw):
    def states():
        return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))

    drawn = []
    train = tasks(augment=lambda image: drawn.append(draw()) or image)
    before = states()
    train[0], train[1]
    assert states() == before and len(set(drawn)) == 12
    draw()
    train[0]
    assert drawn[12:] == drawn[:6]


def test_an_episode_moves_as_a_tensor_does(tasks, monkeypatch):
    task = tasks()[0]
    moved = task.to("meta")
    assert moved.support.is_meta and moved.query_labels.is_meta and not task.support.is_meta
    assert (moved.classes, moved.query.dtype) == (task.classes, torch.uint8)
    of_pictures = tasks(image_size=None)[0].to("meta")
    assert of_pictures.support_labels.is_meta and len(of_pictures.support) == 3
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.to("meta"))  # it needs a GPU
    assert task.pin_memory().query.is_meta


@pytest.mark.parametrize("precision", ["32-true", "64-true"])
def test_lightning_trains_on_new_tasks_and_validates_on_the_same(tasks, tmp_path, precision):
    lightning = pytest.importorskip("lightning")
    trained, validated = [], []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, task):
            trained.append(task)
            return self.weight.square()

        def validation_step(self, task):
            validated.append(task)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def fit(max_epochs, **options):
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=max_epochs, precision=precision, barebones=True
        )
        trainer.fit(Module(), tasks().loader(), tasks("valid").loader(), **options)
        trainer.save_checkpoint(tmp_path / "last.ckpt")

    fit(2)
    fit(3, ckpt_path=tmp_path / "last.ckpt")
    assert pixels(trained) == epochs(tasks(), 3)
    assert pixels(validated) == pixels(tasks("valid")) * 3


def test_accelerate_moves_episodes_and_counts_epochs(tasks):
    accelerate = pytest.importorskip("accelerate")
    prepare = accelerate.Accelerator(cpu=True).prepare
    for loader in (tasks().loader(), DataLoader(tasks(), batch_size=None)):
        assert epochs(prepare(loader), 3) == epochs(tasks(), 3)
    assert epochs(prepare(DataLoader(tasks("valid"), batch_size=None))) == pixels(tasks("valid")) * 2
    assert accelerate.utils.send_to_device(tasks()[0], "meta").support.is_meta
