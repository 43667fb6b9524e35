from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from episodes import DataError, MissingSplit, open_dataset, open_datasets
from episodes.collecting import read_labelled
from episodes.images import read_image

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
        ((PIXELS, np.ones((4, 4))), "a label must be an integer or a string"),
        ((TENSORS / 127.5 - 1, LABELS), r"arrays\[1\]: .*leave out any normalisation"),
        ((PIXELS.reshape(4, -1), LABELS), r"not \(126,\)"),
        (TensorDataset(TENSORS), r"\(image, label\) pairs"),
    ],
)
def test_mistakes_are_named(source, message):
    with pytest.raises(DataError, match=message):
        open_dataset(source)[0]


@pytest.fixture
def frame(scene):
    import pandas

    scene.images("{stem}.png")
    rows = [(str(scene.root / f"{stem}.png"), label) for stem, label in scene.rows]
    return pandas.DataFrame(rows, columns=["file", "species"]).sample(frac=1, random_state=0)


def test_pandas_goes_by_position(scene, frame):
    scene.check(open_dataset((frame.file, frame.species)))
    scene.check(open_dataset((frame.file, frame.species.astype("category"))))
    scene.check(open_dataset(frame))
    scene.check(open_datasets(frame.set_index(frame.species.rename("key")))[0])
    scene.check(open_dataset(frame.assign(file=[np.asarray(read_image(path)) for path in frame.file])))


def test_a_missing_label_in_a_frame_is_left_out(frame, caplog):
    frame["species"] = frame.species.map({"ant": 2, "bee": 10})
    examples = read_labelled(frame)
    assert (sorted(examples.labels), examples.numbered) == (["10", "10", "2", "2"], True)
    assert "left out 2 rows" in caplog.text
    with pytest.raises(DataError, match="missing"):
        open_dataset((frame.file, frame.species))


def test_hugging_face(scene, frame, caplog):
    import datasets

    names = ["cow", "ant", "bee"]
    columns = {"img": [*frame.file, "absent.png"], "label": [*map(names.index, frame.species), -1]}
    features = datasets.Features({"img": datasets.Image(), "label": datasets.ClassLabel(names=names)})
    whole = datasets.Dataset.from_dict(columns, features)
    scene.check(open_dataset(whole.shuffle(0, keep_in_memory=True)))
    assert "left out 1 row " in caplog.text
    scene.check(open_dataset(whole.with_format("torch")))
    scene.check(open_dataset(whole.cast_column("img", datasets.Image(decode=False))))
    scene.check(open_dataset(whole.select(range(6)).to_iterable_dataset()))
    both = datasets.DatasetDict(train=whole.select(range(2)), validation=whole, test=whole.select([6]))
    scene.check(open_datasets(both, "valid")[0])
    assert len(open_dataset(both, "train")) == 2


def test_items_of_other_kinds(scene, frame):
    pairs = list(zip(frame.file, frame.species, strict=True))
    for source in (
        pairs,
        tuple(zip(*pairs, strict=True)),
        [{"image": read_image(path), "label": label} for path, label in pairs],
        [{"pixel_values": transforms.ToTensor()(read_image(p)), "labels": label} for p, label in pairs],
        {"image": list(frame.file), "label": list(frame.species)},
        ([Path(path).read_bytes() for path in frame.file], list(frame.species)),
        ([BytesIO(Path(path).read_bytes()) for path in frame.file], list(frame.species)),
    ):
        scene.check(open_datasets(source)[0])


def test_a_torchvision_dataset_gives_the_labels_of_its_items(scene):
    folder = ImageFolder(scene.images("{label}/{n}.png"))
    folder.samples = folder.samples[:4]
    scene.check(open_dataset(folder), ["ant", "bee"], 4)
    folder.samples = [(path, 1 - label) for path, label in folder.samples]
    swapped = open_dataset(folder)
    assert (swapped.classes, swapped[0][0].getpixel((0, 0))[0]) == (["0", "1"], 1)
