"""Images and labels in the forms that Python code has them give the pixels of the plain form."""

import copy
import io
import json
import os
import pickle
from dataclasses import asdict

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset
from torchvision.datasets import ImageFolder

from cnaps.features.pixels import Pixels
from episodes import Normalised, as_episodes, open_dataset
from episodes.batches import fitted_to, labelled_batch
from episodes.classes import Classes
from episodes.images import RESIZES
from episodes.preprocessing import Preprocessing

LAST = np.random.default_rng(0).integers(0, 256, (6, 9, 8, 3), dtype=np.uint8)
FIRST = torch.from_numpy(LAST).permute(0, 3, 1, 2)
OPAQUE = np.concatenate([LAST, np.full_like(LAST[..., :1], 255)], -1)
LABELS = [0, 0, 1, 1, 2, 2]


HALVES = Preprocessing(image_size=8, mean=(0.5,) * 3, std=(0.5,) * 3)


def pixels(images, preprocessing=HALVES):
    return Pixels(images, preprocessing, torch.zeros(1))[:]


def encoded(array):
    Image.fromarray(array).save(stream := io.BytesIO(), "PNG")
    return stream


@pytest.fixture
def folder(tmp_path):
    for number, array in enumerate(LAST):
        (tmp_path / "abc"[number // 2]).mkdir(exist_ok=True)
        Image.fromarray(array).save(tmp_path / "abc"[number // 2] / f"{number}.png")
    return tmp_path


@pytest.mark.parametrize(
    "images",
    [
        LAST,
        torch.from_numpy(LAST),
        LAST / 255,
        FIRST / 255,
        (FIRST / 255).half(),
        (FIRST / 255).numpy(),
        [FIRST[0] / 255, LAST[1], *(FIRST[2:].double() / 255)],
        DataLoader(
            TensorDataset(FIRST / 255, torch.tensor(LABELS)), batch_size=4, shuffle=True, drop_last=True
        ),
        DataLoader(FIRST, batch_size=None),
        DataLoader(FIRST.flip(0), sampler=[5, 4, 3, 2, 1, 0]),
        DataLoader(FIRST, batch_sampler=[[0, 1], [2, 3, 4, 5]]),
        LAST.astype(int),
        OPAQUE,
        OPAQUE.transpose(0, 3, 1, 2),
        list(LAST),
        [encoded(array) for array in LAST],
        [encoded(array).getvalue() for array in LAST],
        TensorDataset(FIRST / 255, torch.tensor(LABELS)),
        TensorDataset(FIRST),
        list(zip(LAST, LABELS, strict=True)),
        [{"image": array} for array in LAST],
    ],
    ids=lambda images: type(images).__name__,
)
def test_batches(images):
    assert torch.equal(pixels(images), pixels(FIRST))


def test_single_images_and_mixed_sizes():
    for image in (LAST[0], OPAQUE[0], FIRST[0], encoded(LAST[0]), encoded(LAST[0]).getvalue()):
        assert torch.equal(pixels(image), pixels(FIRST[:1]))
    grey = pixels(FIRST[:, :1])
    assert torch.equal(pixels(LAST[..., 0]), grey) and torch.equal(pixels(LAST[0, ..., 0]), grey[:1])
    assert torch.equal(pixels(LAST[0, ..., 0] / 255), grey[:1])
    mixed = pixels([LAST[0, :5], LAST[1, ..., 0], FIRST[2]])
    assert torch.equal(mixed, torch.cat([pixels(FIRST[:1, :, :5]), grey[1:2], pixels(FIRST[2])]))


def test_a_stream_that_can_be_read_only_once():
    reading, writing = os.pipe()
    os.write(writing, encoded(LAST[0]).getvalue())
    os.close(writing)
    with os.fdopen(reading, "rb") as stream:
        batch, _, _ = labelled_batch([stream], [0])
    assert torch.equal(pixels(batch), pixels(batch))


def test_sources_keep_their_own_order(folder):
    import datasets
    import pandas

    paths = sorted(map(str, folder.glob("*/*.png")))
    frame = pandas.DataFrame({"path": paths}, index=range(6)[::-1])
    hub = datasets.Dataset.from_dict({"image": paths}).cast_column("image", datasets.Image())
    frame.to_csv(table := folder / "q.csv")
    for source in (
        folder,
        str(folder),
        table,
        open_dataset(folder),
        ImageFolder(folder),
        frame,
        frame.path,
        hub,
    ):
        assert torch.equal(pixels(source), pixels(FIRST))


def test_a_source_brings_its_labels(folder):
    for source, wanted in [(folder, list("aabbcc")), (TensorDataset(FIRST, torch.tensor(LABELS)), LABELS)]:
        images, labels, _ = labelled_batch(source)
        assert labels == wanted and torch.equal(pixels(images), pixels(FIRST))


def test_grey_stacks_that_look_like_one_image(caplog):
    for count in (3, 4):
        images, _, _ = labelled_batch(LAST[:count, ..., 0], range(count))
        assert torch.equal(pixels(images), pixels(FIRST[:count, :1]))
    assert len(pixels(LAST[:3, ..., 0])) == 1 and "not as three grey ones" in caplog.text
    with pytest.raises(ValueError, match=r"one RGBA image or four grey ones.*\[N, 1, H, W\]"):
        pixels(LAST[:4, ..., 0])


@pytest.mark.parametrize("images", [FIRST.float(), LAST.astype(float), list(FIRST.half())])
def test_floats_up_to_255_are_named(images):
    with pytest.raises(ValueError, match="from 0 to 255"):
        pixels(images)


@pytest.mark.parametrize("preprocessing", [HALVES, Preprocessing(8)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_each_float_image_is_read_by_itself(preprocessing, dtype):
    square = FIRST[:2, :, :8]
    pale, blanks = square // 9 + 129, [torch.full_like(square[:1], level) for level in (0, 151, 255)]
    normalised = pixels(torch.cat([square, pale]), preprocessing)
    assert 0 < normalised[2:].min() < normalised[2:].max() < 1
    plain = torch.cat([square, pale, *blanks])
    given = torch.cat([normalised, plain / 255]).to(dtype)
    wanted = torch.cat([normalised, pixels(plain, preprocessing)])
    alone = torch.cat([pixels(image, preprocessing) for image in given])
    for found in (alone, pixels(given, preprocessing), pixels(list(given), preprocessing)):
        torch.testing.assert_close(found, wanted, atol=2 * torch.finfo(dtype).eps, rtol=0)


def test_normalised_images_keep_their_size():
    normalised = FIRST / 127.5 - 1
    assert torch.equal(pixels(normalised), normalised)
    with pytest.raises(ValueError, match="make the normalised ones 8 pixels square"):
        pixels([normalised[0], FIRST[1] / 255])


def test_pixels_from_0_to_1_keep_their_gradient():
    images = (FIRST / 255).requires_grad_()
    found = pixels(images)
    torch.testing.assert_close(found, pixels(FIRST))
    assert torch.autograd.grad(found.sum(), images)[0].min() > 0


@pytest.mark.parametrize(
    "form", [torch.clone, torch.Tensor.numpy, list, torch.sigmoid, lambda rows: rows[:1]]
)
def test_features_are_not_taken_for_an_image(form):
    with pytest.raises(ValueError, match="features"):
        pixels(form(torch.randn(5, 32, generator=torch.Generator().manual_seed(0))))


def test_a_loader_gives_only_what_its_sampler_would():
    loader = DataLoader(TensorDataset(FIRST, torch.tensor(LABELS)), 2, sampler=SubsetRandomSampler([0, 1, 4]))
    images, labels, _ = labelled_batch(loader)
    assert labels == [0, 0, 2] and torch.equal(pixels(images), pixels(FIRST[[0, 1, 4]]))
    assert len(open_dataset({"test": loader}, "test")) == 3


def test_whole_floats_are_labels():
    assert (
        Classes.of(np.array([2.0, 10.0, 2.0])).names == Classes.of(torch.tensor([10.0, 2.0])).names == [2, 10]
    )
    with pytest.raises(ValueError, match="not nan"):
        Classes.of([1.0, float("nan")])


@pytest.mark.parametrize("resample", [Image.Resampling.BICUBIC, Image.Resampling.LANCZOS])
def test_the_overshoot_of_a_resize_is_pixels_by_every_way_in(resample):
    plane = np.zeros((12, 12), np.float32)
    plane[:, 5:] = 1
    images = torch.tensor(np.array(Image.fromarray(plane).resize((20, 20), resample))).expand(2, 3, -1, -1)
    assert images.min() < -0.03 and images.max() > 1.03
    wanted, last = pixels(images.clamp(0, 1)), images.permute(0, 2, 3, 1).numpy()
    (episode,) = as_episodes([(images, torch.zeros(2))])
    for given in (images, list(images), last, TensorDataset(images), [*episode.support, *episode.query]):
        assert torch.equal(pixels(given), wanted)


def test_floats_that_may_be_either_are_refused_until_they_are_declared():
    images = torch.linspace(0, 1, 192).view(1, 3, 8, 8).clone()
    images[..., 0, 0] = -0.4
    for given in (images, images.permute(0, 2, 3, 1), TensorDataset(images)):
        with pytest.raises(ValueError, match=r"may be either.*clamp\(0, 1\).*Normalised"):
            pixels(given)
    for given in (images, images.clamp(0, 1)):
        assert type(found := pixels(given.as_subclass(Normalised))) is torch.Tensor and found.equal(given)
    (episode,) = as_episodes([(images.repeat(2, 1, 1, 1), torch.zeros(2))], preprocessed=True)
    assert torch.equal(pixels(episode.query), images)


@pytest.mark.parametrize("images", [FIRST * 1.1 - 10, FIRST // 20 * 1.0])
def test_floats_up_to_255_that_overshoot_or_are_dark_are_named(images):
    with pytest.raises(ValueError, match="from 0 to 255"):
        pixels(images)


@pytest.mark.parametrize("reused", [False, True])
def test_images_that_are_handed_on_are_normalised_once(reused):
    blank = torch.full((3, 8, 8), 200 / 255)
    for images in ([blank, torch.full_like(blank, -1)], [blank.clone().requires_grad_()]):
        once = Pixels(images, HALVES, torch.zeros(1), reused)
        assert torch.equal(pixels(once.raw(slice(None))), once[:])
        assert torch.equal(pixels(list(once.images)), once[:])


@pytest.fixture(params=["in memory", "on disk"])
def keep(request, monkeypatch):
    if request.param == "on disk":
        monkeypatch.setattr("cnaps.features.pixels._KEPT_BYTES", 0)
    return lambda images, preprocessing=HALVES: Pixels(images, preprocessing, torch.zeros(1), reused=True)


@pytest.mark.parametrize("form", [lambda batch: batch, list, torch.Tensor.numpy])
@pytest.mark.parametrize("batch", [FIRST, FIRST[:, :, :8], FIRST / 255, FIRST / 127.5 - 1])
def test_kept_images_outlast_a_refill_of_their_array(keep, form, batch):
    kept = keep(form(given := batch.clone()))
    given.zero_()
    assert torch.equal(kept[:], pixels(batch))


@pytest.mark.parametrize("resize", RESIZES)
def test_kept_images_outlast_their_files(keep, folder, resize):
    files, preprocessing = sorted(folder.glob("*/*.png")), Preprocessing(7, resize=resize)
    kept = keep(files, preprocessing)
    for file in files:
        file.unlink()
    for each in (kept, copy.deepcopy(kept), pickle.loads(pickle.dumps(kept))):
        assert torch.equal(each[:], pixels(FIRST, preprocessing))


@pytest.mark.parametrize("batch", [FIRST / 255, FIRST / 127.5 - 1])
def test_kept_floats_keep_their_gradient(keep, batch):
    images = batch.clone().requires_grad_()
    assert torch.autograd.grad(keep(list(images))[:].sum(), images)[0].min() > 0


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
def test_booleans_come_back_as_booleans(form):
    classes = Classes.of(form([True, False, True]))
    for each in (classes, Classes(**json.loads(json.dumps(asdict(classes))))):
        assert repr(each.labels(torch.tensor([1, 0]))) == repr(form([True, False]))


def test_a_source_brings_its_booleans(folder):
    import pandas

    flags = [False] * 3 + [True] * 3
    frames = [{"image": list(LAST)}, {"path": sorted(map(str, folder.glob("*/*.png")))}]
    frames = [pandas.DataFrame(each | {"label": flags}) for each in frames]
    for source in (*frames, TensorDataset(FIRST, torch.tensor(flags))):
        assert repr(labelled_batch(source).labels) == repr(flags)


def test_arrays_hand_on_the_range_that_they_were_opened_with():
    arrays = (LAST[..., 0].astype(np.uint16) * 16, LABELS)
    for source in (arrays, {"train": arrays}):
        assert fitted_to(
            Preprocessing(), labelled_batch(open_dataset(source, value_range=(0, 4095))).images
        ).value_range == (0, 4095)
