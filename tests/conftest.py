"""Tiny backbones with random weights, and tiny datasets, so that most tests need no download."""

import gc
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Some tests log file names that aren't UTF-8, which a worker can't send as they are."""
    report = yield
    report.sections = [
        (title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections
    ]
    return report


def pytest_configure():
    """The collector would spend a good part of the run searching the libraries' lasting objects."""
    gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """No test, and no process that one starts, writes to the user's own cache of features."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CNAPS_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell starts background jobs with Ctrl-C ignored, and some tests press it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def shared():
    if "CNAPS_SHARED" not in os.environ:
        pytest.skip("CNAPS_SHARED doesn't name the folder of conformance data")
    return Path(os.environ["CNAPS_SHARED"])


@pytest.fixture(scope="session")
def tiny_resnet(tmp_path_factory):
    """The folder of a timm ResNet with one narrow block a stage."""
    import timm

    folder = tmp_path_factory.mktemp("tiny_resnet")
    arguments = {"layers": [1, 1, 1, 1], "channels": [8, 8, 16, 32], "zero_init_last": False}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net = timm.create_model("resnet18", **arguments)
    config = {"architecture": "resnet18", "model_args": arguments, "pretrained_cfg": net.pretrained_cfg}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(net.state_dict(), folder / "model.safetensors")
    return folder


@pytest.fixture(scope="session")
def tiny_dinov2(tmp_path_factory):
    """The folder of a DINOv2 with four narrow blocks. Its image size is 32."""
    from transformers import Dinov2Config, Dinov2Model

    folder = tmp_path_factory.mktemp("tiny_dinov2")
    config = Dinov2Config(
        hidden_size=16, num_hidden_layers=4, num_attention_heads=2, patch_size=4, image_size=32
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        Dinov2Model(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def write_classes():
    """Writes class folders of 24-pixel images. A class is a coarse pattern, and its images add noise."""

    def write(folder, classes, images, seed=0, noise=60):
        rng = np.random.default_rng(seed)
        for name in classes:
            (folder / name).mkdir(parents=True)
            pattern = np.kron(rng.uniform(0, 255, (3, 3, 3)), np.ones((8, 8, 1)))
            for number in range(images):
                pixels = (pattern + rng.normal(0, noise, pattern.shape)).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(folder / name / f"{number}.png")
        return folder

    return write


@pytest.fixture(scope="session")
def vary():
    """Adds blotches to a folder's 24-pixel images. Those that differ only in their grain count as copies."""

    def add(folder, strength=22):
        rng = np.random.default_rng(0)
        for path in sorted(folder.rglob("*.png")):
            blotches = np.kron(rng.normal(0, strength, (6, 6, 1)), np.ones((4, 4, 1)))
            Image.fromarray((np.asarray(Image.open(path)) + blotches).clip(0, 255).astype(np.uint8)).save(
                path
            )

    return add


@pytest.fixture(scope="session")
def birds(tmp_path_factory, write_classes):
    """A dataset with 12 classes of 12 images in each of train, valid and test. Don't change it."""
    folder = tmp_path_factory.mktemp("data") / "birds"
    for seed, split in enumerate(["train", "valid", "test"]):
        write_classes(folder / split, [f"{split}_{number}" for number in range(12)], 12, seed)
    return folder


@pytest.fixture
def manual_folder(tmp_path, birds, monkeypatch):
    """The working folder of the manual's examples: it holds birds/, datasets/, examples/ and photos/."""
    (tmp_path / "birds").symlink_to(birds)
    for name in ("owls", "wrens"):
        shutil.copytree(birds / "test", tmp_path / "datasets" / name / "test")
    (tmp_path / "runs" / "demo").mkdir(parents=True)
    (tmp_path / "runs" / "demo" / "characters").symlink_to(birds)
    photos = {f"examples/{k}/{n}.jpg": f"test_{k}/{n}.png" for k in range(4) for n in range(3)}
    for name, source in (photos | {"photos/IMG_0100.jpg": "test_1/9.png"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.open(birds / "test" / source).save(tmp_path / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return tmp_path
