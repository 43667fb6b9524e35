"""Tasks on images of many channels and of 12 bits, and labels as other libraries keep them."""

import base64
import csv
import io
import re
import unicodedata

import numpy as np
import pyarrow
import pytest
import tifffile
import torch
from PIL import Image

from cnaps import Classifier, CNAPs
from cnaps.commands.main import main
from cnaps.compute.runtime import Session
from episodes import open_dataset


def wells(count, seed):
    """[5, 32, 32] of 12 bits. Only the fifth channel, which is the dimmest, tells spots from stripes."""
    rng = np.random.default_rng(seed)
    images = np.kron(rng.uniform(100, 3000, (count, 5, 4, 4)), np.ones((8, 8)))
    for number, image in enumerate(images):
        rows, columns = np.indices((32, 32)) + rng.integers(8)
        image[4] = 100 + 150 * (rows % 8 < 3) * (columns % 8 < 3 if number % 2 else 1)
    return list((images + rng.uniform(0, 20, images.shape)).astype(np.uint16)), ["stripes", "spots"] * (
        count // 2
    )


@pytest.mark.parametrize("name", ["dinov2-small", "resnet18"])
def test_the_fifth_channel_decides(name):
    model, (support, labels), (queries, truth) = CNAPs.pretrained(name), wells(8, 0), wells(6, 1)
    assert model.adapt(support, labels).predict(queries).labels == truth


def test_a_classifier_keeps_its_channels_and_range_through_everything(tiny_resnet, tmp_path):
    model, (support, labels), (queries, _) = (
        CNAPs(tiny_resnet, "none", "gp", image_size=32),
        wells(8, 0),
        wells(4, 1),
    )
    classifier = model.adapt(support, np.roll(labels, 3).tolist()[:4] + labels[:4], steps=1)
    expected = classifier.predict(queries).probs
    classifier.save(tmp_path / "file"), classifier.export(tmp_path / "it.onnx")
    loaded, pixels = (
        Classifier.load(tmp_path / "file"),
        classifier.task.embedder.pixels(queries).raw(slice(None)),
    )
    for probs in (loaded.predict(queries).probs, Session(tmp_path / "it.onnx").run(pixels)[0]):
        torch.testing.assert_close(probs, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(classifier.predict(queries[2:3]).probs, expected[2:3], atol=1e-4, rtol=0)
    assert classifier.explain(queries).shape == (4, 32, 32)
    assert classifier.predict(queries, samples=2).mutual_information.min() > 0
    again = classifier.update(queries, labels[:4], full_adaptation=True)
    assert again.task.embedder.preprocessing == classifier.task.embedder.preprocessing
    for other in (queries[0][:4], Image.new("RGB", (32, 32))):
        with pytest.raises(ValueError, match="examples have 5 channels"):
            loaded.predict([other])


def test_a_model_without_views_asks_for_three_channels(tiny_resnet):
    model, (support, labels), (queries, _) = CNAPs(tiny_resnet, image_size=32), wells(8, 0), wells(6, 1)
    with pytest.raises(ValueError, match="at most three channels"):
        model.adapt(support, labels)
    picked = model.adapt(open_dataset((support, labels), channels=[4])).predict(queries)
    alone = model.adapt([each[4] for each in support], labels).predict([each[4] for each in queries])
    torch.testing.assert_close(picked.probs, alone.probs, atol=1e-3, rtol=0)


def test_brightness_keeps_its_meaning(tiny_resnet):
    pattern = np.random.default_rng(0).uniform(0.5, 1, (12, 32, 32))
    images = list((pattern * np.array([300, 900] * 6)[:, None, None]).astype(np.uint16))
    classifier = CNAPs(tiny_resnet, "none", "evidence").adapt(images[:6], [0, 1] * 3)
    assert [classifier.predict([image]).labels[0] for image in images[6:]] == [0, 1] * 3


def test_five_channel_files_are_suggested_shown_and_predicted_without_a_flag(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path), (tmp_path / "wells").mkdir()
    for number, (image, label) in enumerate(zip(*wells(16, 0), strict=True)):
        tifffile.imwrite(f"wells/{label} {number}.tif", image, imagej=True, metadata={"axes": "CYX"})
    assert not main(
        [
            "suggest",
            "--model",
            "resnet18",
            "--query",
            "wells",
            "--count",
            "10",
            "--out",
            "a.csv",
            "--gallery",
            "a.html",
        ]
    )
    for jpeg in re.findall(r"data:image/jpeg;base64,([\w+/=]+)", (tmp_path / "a.html").read_text())[:10]:
        assert np.ptp(Image.open(io.BytesIO(base64.b64decode(jpeg)))) > 128
    picks = [line.rstrip(",") for line in (tmp_path / "a.csv").read_text("utf-8-sig").splitlines()[1:]]
    (tmp_path / "a.csv").write_text(
        "path,label\n" + "".join(f"{p},{p.split('/')[-1].split()[0]}\n" for p in picks)
    )
    assert not main(
        [
            "predict",
            "--model",
            "resnet18",
            "--support",
            "a.csv",
            "--query",
            "wells",
            "--out",
            "b.csv",
            "--gallery",
            "b.html",
        ]
    )
    rows = list(csv.DictReader((tmp_path / "b.csv").read_text("utf-8-sig").splitlines()))
    assert len(rows) == 6 and all(row["label"] in row["path"] for row in rows)


def test_labels_in_either_unicode_form_one_hot_or_in_an_arrow_table(tiny_resnet):
    images, model = torch.randint(256, (4, 3, 8, 8)).byte(), CNAPs(tiny_resnet, "none", "ridge")
    apart = unicodedata.normalize("NFD", "Möwe")
    assert model.adapt(images[:2], [apart, "Ente"]).update(images[2:3], ["Möwe"]).classes == ["Ente", apart]
    assert model.adapt(images, torch.eye(2).repeat(2, 1)).classes == [0, 1]
    Image.new("RGB", (4, 4)).save(png := io.BytesIO(), "PNG")
    assert open_dataset(
        pyarrow.table({"image": [png.getvalue()] * 2, "label": [[1, 0], [0, 1]]})
    ).classes == ["0", "1"]
