"""Benchmarks by name, on stand-ins that have the layouts of the real downloads."""

import io
import json
import pickle
import shutil
import tarfile
import threading
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from episodes import DataError, FixedTest, MissingSplit, benchmark, open_dataset
from episodes.benchmarks.opening import Download, fetch
from episodes.benchmarks.sources import BENCHMARKS

RNG = np.random.default_rng(0)


def noise(*shape):
    return RNG.integers(256, size=shape, dtype=np.uint8)


def png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def write(path, content=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = png(noise(20, 30, 3)) if content is None else content
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def official(name, split="test"):
    return BENCHMARKS[name][0].classes(split)


def class_folders(folder, names, images=3):
    for name in names:
        for number in range(images):
            write(folder / name / f"{number}.png")


def cifar(folder, images=3):
    names = sorted(name for split in ("train", "valid", "test") for name in official("cifar-fs", split))
    write(folder / "meta", pickle.dumps({"fine_label_names": names}, 2))
    for part, count in (("train", images - 1), ("test", 1)):
        data = noise(100 * count, 3072)
        data[:, :1024] = np.tile(np.arange(100), count)[:, None]  # the red plane tells the class
        write(folder / part, pickle.dumps({"data": data, "fine_labels": list(range(100)) * count}))
    return names


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("omniglot", (4112, 688, 1692)),
        ("mini-imagenet", (64, 16, 20)),
        ("tiered-imagenet", (351, 97, 160)),
        ("cifar-fs", (64, 16, 20)),
        ("fc100", (60, 20, 20)),
        ("cub", (100, 50, 50)),
    ],
)
def test_the_splits_have_the_published_numbers_of_classes_and_share_none(name, counts):
    splits = [official(name, split) for split in ("train", "valid", "test")]
    assert tuple(map(len, splits)) == counts and len(set().union(*splits)) == sum(counts)


@pytest.mark.parametrize("name", ["cifar-fs", "FC100"])
def test_cifar_is_cut_by_the_official_lists(tmp_path, name, caplog):
    names = cifar(tmp_path / "cifar-100-python")
    tasks = benchmark(name, tmp_path, "val", way=5, shot=1)
    (dataset,) = tasks.datasets
    assert dataset.classes == official(name.lower(), "valid") and len(dataset) == 3 * len(dataset.classes)
    assert all(names[image.getpixel((5, 9))[0]] == dataset.classes[label] for image, label in dataset)
    assert (len(tasks), len(tasks[0].support), len(tasks[0].query)) == (600, 5, 10)
    assert (
        "differs from the published one" in caplog.text
        and f"and {600 * len(dataset.classes):,}" in caplog.text
    )


def test_a_whole_copy_gets_no_warning_and_a_missing_class_is_named(tmp_path, caplog):
    rows = {name: list(range(600 * n, 600 * n + 600)) for n, name in enumerate(official("mini-imagenet"))}
    file, pixels = tmp_path / "mini-imagenet-cache-test.pkl", noise(12_000, 2, 2, 3)
    write(file, pickle.dumps({"image_data": pixels, "class_dict": rows}))
    task = benchmark("miniImageNet", tmp_path)[0]
    assert not caplog.text and (len(task.support), len(task.query)) == (5, 75)
    del rows["n01930112"]
    write(file, pickle.dumps({"image_data": pixels, "class_dict": rows}))
    benchmark("mini_imagenet", tmp_path)
    assert "19 classes and 11,400 images" in caplog.text and "lacks n01930112" in caplog.text


def test_the_other_layouts_open(tmp_path):
    def classes(name, root):
        (dataset,) = benchmark(name, tmp_path / root, way=2).datasets
        assert dataset[len(dataset) - 1][0].mode == "RGB"
        return dataset.classes

    class_folders(tmp_path / "a/cifarfs/cifar100/data", ["baby", "bed", "apple"])
    write(tmp_path / "a/cifarfs/cifar100/splits/bertinetto/test.txt", "bed\r\napple\r\n")
    assert classes("cifar-fs", "a") == ["apple", "bed"]
    write(
        tmp_path / "a/FC100_test.pickle", pickle.dumps({"data": noise(4, 32, 32, 3), "labels": [7, 9, 7, 9]})
    )
    assert classes("fc100", "a") == ["7", "9"]

    birds = ["001.Black_footed_Albatross", "004.Groove_billed_Ani", "008.Rhinoceros_Auklet"]
    class_folders(tmp_path / "a/cubirds200/CUB_200_2011/images", birds)
    assert classes("cub", "a") == birds[1:]

    synsets = official("mini-imagenet")[:2]
    rows = [(f"{name}{n}.jpg", name) for name in synsets for n in range(2)]
    write(tmp_path / "b/test.csv", "filename,label\n" + "".join(f"{file},{name}\n" for file, name in rows))
    for file, _ in rows:
        write(tmp_path / "b/images" / file)
    assert classes("mini-imagenet", "b") == synsets

    encoded = [np.frombuffer(png(noise(8, 8, 3)), np.uint8)[:, None] for _ in range(4)]
    labels = {b"label_specific": np.array([0, 1, 0, 1]), b"label_specific_str": [b"crane", b"crane"]}
    write(tmp_path / "a/tiered-imagenet/test_images_png.pkl", pickle.dumps(encoded))
    write(tmp_path / "a/tiered-imagenet/test_labels.pkl", pickle.dumps(labels))
    assert classes("tiered-imagenet", "a") == ["crane (0)", "crane (1)"]


def test_omniglot_has_rotations_or_alphabets(tmp_path):
    folder = tmp_path / "omniglot-py/images_evaluation"
    class_folders(folder, [f"{a}/character{n}" for a in ("Gurmukhi", "Tibetan") for n in range(37, 43)], 2)
    (rotated,) = benchmark("omniglot", tmp_path).datasets
    assert rotated.classes[:5] == [
        *(f"Gurmukhi/character42/rot{d:03}" for d in (0, 90, 180, 270)),
        "Tibetan/character37/rot000",
    ]
    drawing = np.array(Image.open(folder / "Gurmukhi/character42/0.png"))
    assert np.array_equal(rotated[rotated.members(1)[0]][0], np.rot90(drawing))

    tasks = pickle.loads(pickle.dumps(benchmark("meta-dataset/omniglot", tmp_path, length=6)))
    (dataset,) = tasks.datasets
    assert np.array_equal(
        dataset[dataset.members(dataset.classes.index("Gurmukhi-character42"))[0]][0], 255 - drawing
    )
    assert all(len({name.split("-")[0] for name in task.classes}) == 1 for task in tasks)


def test_meta_dataset_opens_from_its_raw_downloads(tmp_path, caplog):
    def five(source):
        return official(f"meta-dataset/{source}")[:5]

    class_folders(tmp_path / "dtd/images", [*five("dtd"), "not a test class"], 2)
    class_folders(tmp_path / "CUB_200_2011/images", five("cu_birds"), 2)
    class_folders(tmp_path / "GTSRB/Final_Training/Images", [f"{n:05}" for n in range(5)], 2)
    write(tmp_path / "GTSRB/Final_Training/Images/00000/GT-00000.csv", "Filename")
    drawings = noise(2, 784)
    (tmp_path / "quickdraw").mkdir()
    for name in five("quickdraw"):
        np.save(
            tmp_path / "quickdraw" / f"{name}.npy",
            drawings if name == five("quickdraw")[1] else noise(2, 784),
        )

    photo, pairs = noise(20, 30, 3), list(enumerate([n // 2 for n in range(10)]))
    data = tmp_path / "fgvc-aircraft-2013b/data"
    write(data / "images_box.txt", "".join(f"{n} 2 {1 + n} 12 15\n" for n, _ in pairs))
    for part, rows in (("trainval", pairs[::2]), ("test", pairs[1::2])):
        write(data / f"images_variant_{part}.txt", "".join(f"{n} {five('aircraft')[k]}\n" for n, k in rows))
        images = [{"id": n, "file_name": f"images/x/{n}.JPG"} for n, _ in rows]
        notes = [{"image_id": n, "category_id": int(five("fungi")[k][:4])} for n, k in rows]
        write(
            tmp_path / "fungi" / ("val.json" if part == "test" else "train.json"),
            json.dumps({"images": images, "annotations": notes}),
        )
    for n, _ in pairs:
        write(data / f"images/{n}.jpg", png(photo))
        write(tmp_path / f"fungi/images/x/{n}.JPG")
        write(tmp_path / f"vgg_flower/jpg/image_{n + 1:05}.jpg")
    savemat(
        tmp_path / "vgg_flower/imagelabels.mat",
        {"labels": [[int(five("vgg_flower")[k][:3]) for _, k in pairs]]},
    )
    write(tmp_path / "mscoco/train2017/000000000007.jpg", png(photo))
    boxes = [{"image_id": 7, "category_id": k, "bbox": [10.2 + n, 0.2, 10, 10]} for n, k in pairs]
    kinds = [{"id": k, "name": name} for k, name in enumerate(five("mscoco"))]
    write(
        tmp_path / "mscoco/annotations/instances_train2017.json",
        json.dumps({"annotations": boxes, "categories": kinds}),
    )

    datasets = {each.name: each for each in benchmark("meta-dataset", tmp_path).datasets}
    assert " ".join(datasets) == "aircraft cu_birds dtd quickdraw fungi vgg_flower traffic_sign mscoco"
    assert "lacks ilsvrc_2012, omniglot from" in caplog.text
    for name, dataset in datasets.items():
        assert (dataset.classes, len(dataset)) == (five(name), 10) and dataset[9][0].mode == "RGB"
    assert np.array_equal(datasets["aircraft"][0][0], photo[1:15, 2:12])
    assert np.array_equal(datasets["mscoco"][0][0], photo[:12, 9:22])
    assert np.array_equal(datasets["mscoco"][9][0], photo[:12, 18:])
    assert np.array_equal(np.array(datasets["quickdraw"][3][0])[..., 0].ravel(), drawings[1])
    with pytest.raises(MissingSplit):
        benchmark("meta-dataset/traffic_sign", tmp_path, "train")


@pytest.mark.parametrize("name", ["ilsvrc_2012", "omniglot", "dtd", "fungi"])
def test_the_lists_are_those_of_meta_datasets_own_specs(shared, tmp_path, name):
    shutil.copy(shared / "conformance/specs" / name / "dataset_spec.json", tmp_path)
    for number in range(1623):
        (tmp_path / f"{number}.tfrecords").touch()
    records = open_dataset(tmp_path, "test")
    (source,) = BENCHMARKS[f"meta-dataset/{name}"]
    assert (sorted(source.classes("test")), source.images["test"]) == (sorted(records.classes), len(records))
    if name == "ilsvrc_2012":
        class_folders(tmp_path / "raw/ILSVRC2012_img_train", records.classes, 2)
        (raw,) = benchmark("meta-dataset", tmp_path / "raw").datasets
        assert [each.ancestors for each in raw.catalog.entries] == [
            each.ancestors for each in records.catalog.entries
        ]


def test_imagenet_goes_without_the_photos_that_are_also_in_cub(tmp_path):
    names = ["n01531178", *official("meta-dataset/ilsvrc_2012", "train")[:1]]
    class_folders(tmp_path / "imagenet/train", names, 2)
    write(tmp_path / "imagenet/train/n01531178/n01531178_12730.JPEG")
    assert len(benchmark("meta-dataset", tmp_path, "train", way=2).datasets[0]) == 4


def test_a_pickle_runs_no_code(tmp_path):
    class Planted:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    write(tmp_path / "mini-imagenet-cache-test.pkl", pickle.dumps(Planted()))
    with pytest.raises(DataError, match="only arrays are read"):
        benchmark("mini-imagenet", tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("cifar",), "choose from omniglot"),
        (("cub",), "--download"),
        (("cub", "all"), "'train', 'valid' or 'test'"),
    ],
)
def test_what_cannot_be_opened_says_why(tmp_path, arguments, message):
    with pytest.raises(DataError, match=message):
        benchmark(arguments[0], tmp_path / "absent", *arguments[1:])


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A folder, and the address at which this test serves it."""

    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def handle(self):
            with suppress(ConnectionError):  # torchvision first looks for a redirect, and hangs up
                super().handle()

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (folder := tmp_path / "served").mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield folder, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_download_appears_whole_or_not_at_all(mirror, tmp_path):
    (served, address), root = mirror, tmp_path / "root"
    archive = served / "cifar-100-python.tar.gz"

    def fails(name, message):
        with pytest.raises(DataError, match=message):
            benchmark(name, root, download=address)
        assert not any(root.iterdir())

    fails("cifar-fs", "404")
    cifar(tmp_path / "cifar-100-python", 2)
    with tarfile.open(archive, "w:gz") as packed:
        packed.add(tmp_path / "cifar-100-python", "cifar-100-python")
    whole = archive.read_bytes()
    for damaged in (whole[: len(whole) // 2], b"<html>Quota exceeded</html>"):
        archive.write_bytes(damaged)
        fails("cifar-fs", "nothing was kept")
    write(served / "mini-imagenet-cache-test.pkl", pickle.dumps({"image_data": noise(9, 8, 8, 3)})[:-40])
    fails("mini-imagenet", "cut short")
    class_folders(tmp_path / "images_background", ["Latin/character01"])
    shutil.make_archive(served / "images_background", "zip", tmp_path, "images_background")
    fails("omniglot", "images_evaluation.zip failed")

    archive.write_bytes(whole)
    with pytest.raises(DataError, match="corrupted"):
        fetch([Download(f"{address}/{archive.name}", md5="0" * 32)], root / "cifar100", None, bool)
    assert len(benchmark("cifar-fs", root, download=address).datasets[0]) == 40
    archive.unlink()
    assert len(benchmark("fc100", root, "train", download=address).datasets[0]) == 120
    assert [path.name for path in root.iterdir()] == ["cifar100"]


def test_a_fixed_test_has_nested_examples_that_are_no_copies_of_its_queries(caplog):
    images, labels = noise(30, 8, 8), np.arange(30) % 3
    images[:3] = images[18:21]
    train, test = open_dataset((images[:18], labels[:18])), open_dataset((images[18:], labels[18:]))
    tasks = list(FixedTest(train, test, [6, 2], seeds=2, image_size=8))

    def held(pixels, own):
        return {(image[0].numpy().tobytes(), int(label)) for image, label in zip(pixels, own, strict=True)}

    rows = [(image.tobytes(), label) for image, label in zip(images, labels, strict=True)]
    supports = [held(task.support, task.support_labels) for task in tasks]
    assert all(held(task.query, task.query_labels) == set(rows[18:]) for task in tasks)
    assert supports[0] != supports[1] and len(supports[0]) == 6
    assert supports[0] < supports[2] == set(rows[3:18])
    assert "passed over 3 training images" in caplog.text and "'0' has 5" in caplog.text
    with pytest.raises(DataError, match="none of 3"):
        FixedTest(train, open_dataset((images, labels + 1)), 1)
