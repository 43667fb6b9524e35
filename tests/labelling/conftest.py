import csv
import os
import shlex
from pathlib import Path

import pytest
import torch

from cnaps import CNAPs
from cnaps.commands.main import main
from cnaps.embedder import Embedder


@pytest.fixture
def project(tmp_path, monkeypatch, tiny_resnet, write_classes, vary):
    """A working folder with an empty cache, a model that adapts, 8 examples of each of 3 classes, and
    4 photos of each of those and of a fourth."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CNAPS_CACHE", str(tmp_path / "cache"))
    write_classes(Path("photos"), ["cat", "dog", "emu", "fox"], 12, noise=10)
    vary(Path("photos"))
    for path in sorted(Path("photos").glob("*/*")):
        if int(path.stem) > 3:
            os.renames(path, Path("spare" if path.parent.name == "fox" else "examples", *path.parts[1:]))
    model, generator = CNAPs(tiny_resnet, head="ridge", image_size=32), torch.Generator().manual_seed(0)
    for parameter in model.feature_adaptation_network.parameters():
        parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)
    model.save("model.safetensors")
    return model


@pytest.fixture
def cnaps(project, capsys):
    """Runs a command line with the project's model, and gives what it printed."""

    def run(line, status=0):
        model = ["--model", "model.safetensors"] * ("--classifier" not in line and "--model" not in line)
        found = main([*shlex.split(line), *model])
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed.out + printed.err

    return run


@pytest.fixture
def table():
    def read(name):
        with Path(name).open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    return read


@pytest.fixture
def embedded(monkeypatch):
    """The size of each batch that has gone through a backbone."""
    sizes, running = [], []

    def counting(method, position):
        def counted(*arguments):
            # A run may call forward, in torch or for an export, and counts once.
            sizes.extend([] if running else [len(arguments[position])])
            running.append(method)
            try:
                return method(*arguments)
            finally:
                running.pop()

        return counted

    monkeypatch.setattr(Embedder, "forward", counting(Embedder.forward, 1))
    monkeypatch.setattr(Embedder, "_run", counting(Embedder._run, 3))  # noqa: SLF001
    return sizes
