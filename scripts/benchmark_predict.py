"""Time whole `cnaps predict` commands beside scripts/baseline_script.py. Run it on an idle machine.

python -m scripts.benchmark_predict CLASS_FOLDERS WORK

CLASS_FOLDERS has at least 10 classes of 30 small images. WORK keeps the inputs and each finished run.
"""

import argparse
import csv
import os
import shutil
import subprocess
import sys
import time
import timeit
from functools import cache
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from cnaps import CNAPs
from scripts.measure.shared import kept, print_table

BACKBONES = {"dinov2-small": "facebook/dinov2-small", "siglip-base": "google/siglip-base-patch16-224"}
_CLASSES, _SHOTS, _CORRECTIONS = 10, 5, 20
_PHOTO = (4000, 3000)


class Job(NamedTuple):
    """Each turn runs the script, then `--fast`, and then the plain command if `also_plain`."""

    model: str
    queries: int = 250
    large: bool = False
    also_plain: bool = False


JOBS = {
    "small": Job("dinov2-small", also_plain=True),
    "many": Job("dinov2-small", 2000, also_plain=True),
    "large": Job("dinov2-small", large=True),
    "siglip-small": Job("siglip-base"),
    "siglip-large": Job("siglip-base", large=True),
}


class Usage(NamedTuple):
    seconds: float
    gigabytes: float


def run(*command: str | Path, cache_folder: Path) -> Usage:
    started = time.perf_counter()
    environment = os.environ | {"CNAPS_CACHE": str(cache_folder), "HF_HUB_OFFLINE": "1"}
    child = subprocess.Popen([sys.executable, *command], env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed")
    return Usage(time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9)


def write_inputs(source: Path, folder: Path, queries: int, large: bool) -> None:
    """Every file has other pixels, so that no cache can tell two of them to be the same."""
    classes = [sorted(each.iterdir()) for each in sorted(source.iterdir())[:_CLASSES]]
    targets = [(path, f"examples/{path.parent.name}") for each in classes for path in each[:_SHOTS]]
    others = cycle(path for row in zip(*(each[_SHOTS:] for each in classes), strict=False) for path in row)
    targets += [(path, "photos") for path in islice(others, queries)]
    # A camera's noise, without which a large JPEG would be far quicker to decode than a real one.
    grain = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*_PHOTO[::-1], 3), np.uint8))
    for number, (path, place) in enumerate(targets):
        image = Image.open(path).convert("RGB")
        image.paste((number % 256, number // 256 * 8, 0), (0, 0, 16, 16))
        if large:
            image = Image.blend(image.resize(_PHOTO, Image.Resampling.BILINEAR), grain, 0.06)
        (folder / place).mkdir(parents=True, exist_ok=True)
        image.save(folder / place / f"{number:05} {path.parent.name}.jpg", quality=90)


class Bench:
    def __init__(self, source: Path, work: Path) -> None:
        self.source, self.work = source, work.absolute()

    def inputs(self, job: Job) -> Path:
        folder = self.work / f"{job.queries}{' large' * job.large}"
        kept(folder / "written", write_inputs, self.source, folder, job.queries, job.large)
        return folder

    def ours(self, job: Job, fast: bool, *corrections: Path) -> Usage:
        folder, features = self.inputs(job), self.work / "cache"
        if not corrections:
            shutil.rmtree(features, ignore_errors=True)
        flags = [
            "--model",
            job.model,
            *["--fast"] * fast,
            "--overwrite",
            "--out",
            str(folder / "ours.csv"),
        ]
        sources: list[str | Path] = ["--query", folder / "photos", "--support", folder / "examples"]
        return run("-m", "cnaps", "predict", *flags, *sources, *corrections, cache_folder=features)

    def script(self, job: Job) -> Usage:
        folder, script = self.inputs(job), Path(__file__).with_name("baseline_script.py")
        places = (folder / name for name in ("examples", "photos", "script.csv"))
        return run(script, BACKBONES[job.model], *places, cache_folder=self.work)

    def again(self, job: Job) -> Usage:
        """The last job once more, after some of its labels were corrected."""
        folder = self.inputs(job)
        photos = sorted((folder / "photos").iterdir())[:_CORRECTIONS]
        with (folder / "corrections.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("path", "label"), *((path, path.stem[6:]) for path in photos)])
        return self.ours(job, True, folder / "corrections.csv")

    def turn(self, job: Job) -> list[Usage]:
        # The timed runs are offline, and the script asks for the main branch, which cnaps needn't.
        for file in ("config.json", "preprocessor_config.json", "model.safetensors"):
            hf_hub_download(BACKBONES[job.model], file)
        return [self.script(job), *(self.ours(job, fast) for fast in (True, False)[: 1 + job.also_plain])]

    def scaling(self, job: Job) -> dict[str, Usage]:
        tenth = job._replace(queries=job.queries // 10)
        runs = {f"{each.queries:,} queries": self.ours(each, True) for each in (tenth, job)}
        return runs | {f"again, after {_CORRECTIONS} corrections": self.again(job)}


def product_rate() -> float:
    """In float32 FLOP/s, by the quicker of torch's two libraries."""
    matrix = torch.randn(2048, 2048)
    pixels, weight = matrix.view(1, 2048, 1, 2048).permute(0, 3, 1, 2), matrix[:, :, None, None]
    products = (
        lambda: matrix @ matrix,
        lambda: torch.mkldnn_convolution(pixels, weight, None, [0, 0], [1, 1], [1, 1], 1),
    )
    return 2 * 2048**3 / min(min(timeit.repeat(each, number=1, repeat=8)) for each in products)


@cache
def flops(name: str) -> int:
    """Of one image's pass."""
    backbone = CNAPs.pretrained(name).backbone.requires_grad_()  # or it may use kernels that aren't counted
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter, torch.no_grad():
        backbone(torch.zeros(1, 3, 224, 224))
    return counter.get_total_flops()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", nargs="+", choices=[*JOBS, "scaling"], default=[*JOBS, "scaling"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scaled_model", default="dinov2-small")
    given, rows = parser.parse_args(), []
    bench, rate = Bench(given.source, given.work), product_rate()
    print(f"A matrix product runs at {rate / 1e9:.0f} GFLOP/s on {torch.get_num_threads()} threads.\n")
    for name in filter(JOBS.__contains__, given.only):
        job = JOBS[name]
        turns = [kept(given.work / "times" / f"{name} {i}", bench.turn, job) for i in range(given.repeats)]
        least = flops(job.model) * (job.queries + _CLASSES * _SHOTS) / rate
        for mode, flag in enumerate((" `--fast`", "")[: 1 + job.also_plain], 1):
            pairs = sorted(((t[0].seconds, t[mode].seconds) for t in turns), key=lambda p: p[0] / p[1])
            work = f"`{job.model}`{flag}, {job.queries:,} {'12 MP' if job.large else 'small'}"
            ratios, middle = [theirs / ours for theirs, ours in pairs], len(pairs) // 2
            times = (f"{seconds:.0f} s ({least / seconds:.0%})" for seconds in pairs[middle])
            rows.append([work, *times, f"{ratios[middle]:.2f}×", f"{ratios[0]:.2f} to {ratios[-1]:.2f}"])
    print_table(["work", "script", "ours", "median ratio", "range"], rows)
    if "scaling" in given.only:
        job = Job(given.scaled_model, 5000)
        runs = kept(given.work / "times" / f"scaling {job.model}", bench.scaling, job)
        cells = (
            [name, f"{each.seconds:.0f} s", f"{1000 * each.gigabytes:,.0f} MB"] for name, each in runs.items()
        )
        print_table([f"`{job.model}`", "time", "peak"], cells)


if __name__ == "__main__":
    main()
