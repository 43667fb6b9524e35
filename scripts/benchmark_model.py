"""Measure the model's speed and memory, beside the original code and easyfsl. Run it on an idle machine.

    pip install easyfsl
    python -m scripts.benchmark_model --original CHECKOUT

CHECKOUT is a clone of cambridge-mlg/cnaps. It prints Markdown tables. Peaks come from Linux's getrusage.
"""

import argparse
import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from cnaps import CNAPs, FeatureCache
from cnaps.backbones.resnet import original_resnet
from cnaps.config.settings import SHIPPED
from cnaps.training import Recipe
from cnaps.training.episodic_step import task_loss
from cnaps.training.loss import CrossEntropy
from cnaps.uncertainty import Dropout
from episodes import Episode

WAY = 10
VARIANTS = {
    "FiLM": ("film", "basic"),
    "autoregressive": ("film+ar", "basic"),
    "TaskNorm": ("film", "task_norm-i"),
}


def task_of(count: int, dtype: torch.dtype = torch.float32) -> Episode:
    """`count` support images and as many queries, of noise."""
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (2, count, 3, 84, 84), dtype=torch.uint8, generator=generator)
    images = images if dtype == torch.uint8 else images / 127.5 - 1
    labels = torch.arange(count) % WAY
    return Episode(images[0], labels, images[1], labels, tuple(map(str, range(WAY))), "noise")


def fastest(repeats: int, *works: Callable[[], Any]) -> list[float]:
    """Each one's best time in seconds. They take turns, so that a slow spell of the machine hits all."""
    times = torch.empty(repeats, len(works))
    for repeat in range(repeats):
        for index, work in enumerate(works):
            started = time.perf_counter()
            work()
            times[repeat, index] = time.perf_counter() - started
    return times.amin(0).tolist()


def row(*cells: str, header: bool = False) -> None:
    print("\n" * header + f"| {' | '.join(cells)} |" + f"\n|{'---|' * len(cells)}" * header, flush=True)


def original_model(checkout: Path, variant: str) -> Any:
    """With seeded weights."""
    sys.path.insert(0, str(checkout / "src"))
    from model import Cnaps

    torch.manual_seed(0)
    adaptation, norm = VARIANTS[variant]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "weights.pt")
        backbone = original_resnet().net
        for name, weight in backbone.named_parameters():
            if name.endswith("bn2.weight"):  # timm starts these at zero
                weight.fill_(0.5)
        torch.save({"state_dict": backbone.state_dict()}, path)
        flags = {"feature_adaptation": adaptation, "batch_normalization": norm, "training_iterations": 1}
        original = Cnaps("cpu", False, argparse.Namespace(pretrained_resnet_path=path, **flags))
    for module in original.modules():
        getattr(module, "register_extra_weights", lambda: None)()
    original.train().feature_extractor.eval()
    return original


@contextmanager
def checkpoint_of(original: Any) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "weights.pt")
        torch.save(original.state_dict(), path)
        yield path


def both_models(checkout: Path, variant: str) -> tuple[Any, CNAPs]:
    original = original_model(checkout, variant)
    with checkpoint_of(original) as path:
        return original, CNAPs.load(path)


@torch.no_grad()
def original_predicts(model: Any, task: Episode) -> Tensor:
    return model(task.support, task.support_labels, task.query)[0].log_softmax(1)


def we_predict(model: CNAPs, task: Episode) -> Tensor:
    return model.adapt(task.support, task.support_labels).predict(task.query).log_probs


def original_trains(model: Any, task: Episode) -> None:
    F.cross_entropy(model(task.support, task.support_labels, task.query)[0], task.query_labels).backward()


def we_train(model: CNAPs, task: Episode, memory: Any = "auto") -> None:
    task_loss(model, task, 0, Recipe(memory=memory, resplits=0), CrossEntropy())[0].backward()


def against_original(options: argparse.Namespace) -> None:
    matrix, task = torch.randn(2048, 2048), task_of(100)
    maps = torch.randn(32, 128, 42, 42).contiguous(memory_format=torch.channels_last)
    convolve = partial(F.conv2d, maps, torch.randn(128, 128, 3, 3), padding=1)
    product, convolution = fastest(5, lambda: matrix @ matrix, convolve)
    rates = (2 * 2048**3 / product, 2 * 9 * 128 * maps.numel() / convolution)
    limit = max(rates)
    print(f"\nOn {torch.get_num_threads()} threads, in float32 GFLOP/s:", end=" ")
    print(f"a matrix product {rates[0] / 1e9:.0f}, a direct convolution {rates[1] / 1e9:.0f}.")
    row("100 + 100 images", "original", "ours", "ratio", "share of the limit", "difference", header=True)
    for variant in VARIANTS:
        original, ours = both_models(options.original, variant)
        answers: dict[str, Tensor] = {}
        theirs, own = fastest(
            options.repeats,
            lambda: answers.update(theirs=original_predicts(original, task)),  # noqa: B023
            lambda: answers.update(own=we_predict(ours, task)),  # noqa: B023
        )
        if variant == "FiLM":  # the variants differ by less than 1% in the work that they need
            with FlopCounterMode(display=False) as counter:
                original_predicts(original, task_of(10))
            flops = 10 * counter.get_total_flops()
        gap = (answers["theirs"] - answers["own"]).abs().max() / answers["theirs"].abs().max()
        cells = (f"{theirs:.2f} s", f"{own:.2f} s", f"{theirs / own:.2f}×", f"{flops / own / limit:.0%}")
        row(f"adapt and predict, {variant}", *cells, f"{gap:.0e}")
    original, ours = both_models(options.original, "FiLM")
    theirs, own = fastest(
        options.repeats, partial(original_trains, original, task), partial(we_train, ours, task)
    )
    row("training step, FiLM", f"{theirs:.2f} s", f"{own:.2f} s", f"{theirs / own:.2f}×", "", "")


@torch.no_grad()
def against_easyfsl(options: argparse.Namespace) -> None:
    import timm
    from easyfsl.methods import PrototypicalNetworks

    ours, task = CNAPs(adaptation="none", head="prototype"), task_of(100)
    net: nn.Module = timm.create_model("resnet18", num_classes=0)
    net.load_state_dict(ours.backbone.net.state_dict())
    peer = PrototypicalNetworks(net).eval()

    def peer_predicts() -> None:
        peer.process_support_set(task.support, task.support_labels)
        peer(task.query)

    theirs, own = fastest(2 * options.repeats, peer_predicts, partial(we_predict, ours, task))
    row("100 + 100 images", "easyfsl", "ours", "ratio", header=True)
    row("frozen ResNet-18, prototypes", f"{theirs:.2f} s", f"{own:.2f} s", f"{theirs / own:.2f}×")


def sampling(options: argparse.Namespace) -> None:
    task = task_of(50)
    classifier = CNAPs().adapt(task.support, task.support_labels)
    placements: dict[str, Any] = {"last": "last", "the last stage": "partial", "all": "all"}
    noises = [Dropout(placement=placement) for placement in placements.values()]
    works = [partial(classifier.predict, task.query, 20, noise=noise) for noise in noises]
    plain, *times = fastest(options.repeats, partial(classifier.predict, task.query), *works)
    row("20 samples of 50 queries, dropout in", "time", "in plain passes", "against 20 of them", header=True)
    for name, seconds in zip(placements, times, strict=True):
        row(name, f"{seconds:.2f} s", f"{seconds / plain:.2f}", f"{20 * plain / seconds:.1f}× as fast")


def start_up(options: argparse.Namespace) -> None:
    command = [sys.executable, "-m", "cnaps", "--help"]
    (seconds,) = fastest(options.repeats, partial(subprocess.run, command, capture_output=True, check=True))
    print(f"\n`cnaps --help` takes {seconds:.2f} s.")


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def _training_peak(checkout: Path, checkpoint: Path, memory: str, chunk: int) -> tuple[float, float]:
    if memory == "original":
        work = partial(original_trains, original_model(checkout, "FiLM"))
    else:
        model = CNAPs.load(checkpoint)
        model.chunk_size, work = chunk, partial(we_train, model, memory=memory)
    return fastest(1, partial(work, task_of(400)))[0], _peak_megabytes()


def _prediction_peak(count: int) -> tuple[float, float, float]:
    model, task = CNAPs(), task_of(count, torch.uint8)
    we_predict(model, task_of(40, torch.uint8))
    return fastest(1, partial(we_predict, model, task))[0], _peak_megabytes(), 2 * count * 3 * 84 * 84 / 1e6


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    # A child's peak starts at that of the process it was forked from, and the fork server is small.
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        return pool.apply(function, arguments)


def training_memory(options: argparse.Namespace) -> None:
    row("training step, FiLM, 400 + 400", "chunk", "time", "peak", header=True)
    with checkpoint_of(original_model(options.original, "FiLM")) as checkpoint:
        for memory, chunk in (("original", 400), ("recompute", 32), ("recompute", 16), ("lite", 32)):
            seconds, peak = in_new_process(_training_peak, options.original, checkpoint, memory, chunk)
            row(memory, str(chunk), f"{seconds:.0f} s", f"{peak / 1000:.2f} GB")


def prediction_memory(options: argparse.Namespace) -> None:
    row("default model", "time", "peak", "without the images themselves", header=True)
    for count in (500, 5000):
        seconds, peak, images = in_new_process(_prediction_peak, count)
        row(f"{count:,} + {count:,}", f"{seconds:.1f} s", f"{peak:.0f} MB", f"{peak - images:.0f} MB")


class _RandomFeatures(FeatureCache):
    """Answers for every image, so that the backbone needn't run on thousands."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def get(self, key: str) -> Tensor:
        return torch.randn(self.width)


def _adaptation_peak(name: str, count: int) -> tuple[float, float]:
    model = CNAPs.pretrained(name)
    images, labels = torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8), torch.arange(count) % 50
    model.adapt(images[:4], labels[:4] % 2)
    before, model.cache = _peak_megabytes(), _RandomFeatures(model.head.width)
    return fastest(1, partial(model.adapt, images, labels))[0], _peak_megabytes() - before


def adaptation_memory(options: argparse.Namespace) -> None:
    row("5,000 support images, with random features", "time", "peak beyond the loaded model", header=True)
    for name in SHIPPED:
        seconds, peak = in_new_process(_adaptation_peak, name, 5000)
        row(name, f"{seconds:.0f} s", f"{peak / 1000:.2f} GB")


def cached_training(options: argparse.Namespace) -> None:
    model = CNAPs("facebook/dinov2-small", set_encoder="labelled", generator="none", head="evidence")
    task = task_of(20, torch.uint8)
    support, query = (model.pixels(part).raw(slice(None)) for part in (task.support, task.query))
    task = replace(task, support=support, query=query)
    (plain,) = fastest(1, partial(we_train, model, task))
    model.cache = FeatureCache()
    (cached,) = fastest(3, partial(we_train, model, task))
    row("training step, DINOv2-S, 20 + 20 images", "no cache", "cached", "ratio", header=True)
    row(
        "the labelled encoder and the evidence head",
        f"{plain:.2f} s",
        f"{cached:.2f} s",
        f"{plain / cached:.0f}×",
    )


def picking(options: argparse.Namespace) -> None:
    model, features = CNAPs.pretrained("dinov2-small"), torch.randn(100_000, 384)
    (seconds,) = fastest(1, partial(model.suggest, features, 200))
    print(f"\nPicking 200 of 100,000 embedded images takes {seconds:.1f} s.")


def main() -> None:
    speeds = (against_original, against_easyfsl, sampling, start_up, cached_training, picking)
    each = (*speeds, training_memory, prediction_memory, adaptation_memory)
    sections = {section.__name__: section for section in each}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--original", type=Path, help="without it, the sections that need it are left out")
    parser.add_argument("--only", nargs="+", choices=sections, default=list(sections))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if options.original and not (options.original / "src" / "model.py").is_file():
        parser.error(f"{options.original} has no src/model.py")
    for name in options.only:
        if options.original or sections[name] not in (against_original, training_memory):
            sections[name](options)


if __name__ == "__main__":
    main()
