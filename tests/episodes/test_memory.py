import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from episodes import DataError, MissingSplit, open_dataset, open_datasets

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 7, 3), dtype=np.uint8)
TENSORS = torch.from_numpy(PIXELS).permute(0, 3, 1, 2)
LABELS = [10, 2, 10, 2]


@pytest.mark.parametrize(
    "source",
    [
        (PIXELS, LABELS),
        (PIXELS / 255, np.array(LABELS, float)),
        (PIXELS.astype(np.uint16) * 257, np.array(LABELS)[:, None]),
        (PIXELS.astype(int), LABELS),
        (TENSORS.numpy(), LABELS),
        (TENSORS, torch.tensor(LABELS)),
        TensorDataset(TENSORS / 255, torch.tensor(LABELS)),
    ],
)
def test_arrays_in_their_usual_forms(source):
    (dataset,) = open_datasets(source)
    assert dataset.classes == ["2", "10"]
    assert np.array_equal([np.asarray(image) for image, _ in dataset], PIXELS[[1, 3, 0, 2]])


def test_torchvision_labels_are_read_without_decoding(folders):
    images = ImageFolder(folders("d", ["cat", "dog", "emu"], images=2), loader=pytest.fail)
    assert open_dataset(images).classes == ["cat", "dog", "emu"]
    part = open_dataset(Subset(images, [5, 0, 1]))
    assert (part.classes, len(part.members(0))) == (["cat", "emu"], 2)
    assert len(open_dataset(ConcatDataset([images, images])).members(2)) == 4


def test_a_torchvision_dataset_with_transforms(folders):
    root = folders("d", "abc", images=1)
    dataset = open_dataset(
        ImageFolder(root, transforms.ToTensor(), target_transform=lambda label: label // 2)
    )
    assert [label for _, label in dataset] == [0, 0, 1]
    assert dataset[2][0].tobytes() == open_dataset(root)[2][0].tobytes()


def test_an_opened_split_stays_that_split(arrays):
    test = open_dataset(arrays([2] * 10), "test")
    again = open_dataset(test, "test")
    assert (again.classes, again.split_is_seeded) == (test.classes, True)
    with pytest.raises(MissingSplit):
        open_dataset(test, "train")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ((PIXELS, LABELS[:3]), "4 images but 3 labels"),
        ((PIXELS, [0, "a", 0, 1]), "all integers or all strings"),
        ((PIXELS, np.eye(4)), "a label must be an integer or a string"),
        ((TENSORS / 127.5 - 1, LABELS), r"arrays\[1\]: .*leave out any normalisation"),
        ((PIXELS.reshape(4, -1), LABELS), r"not \(126,\)"),
        (TensorDataset(TENSORS), r"\(image, label\) pairs"),
    ],
)
def test_mistakes_are_named(source, message):
    with pytest.raises(DataError, match=message):
        open_dataset(source)[0]
