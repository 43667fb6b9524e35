"""Time whole commands beside a tuned and a plain script, and the calls in Python. Run it on an idle machine.

python -m scripts.benchmark_predict CLASS_FOLDERS WORK [--original CHECKOUT]

CLASS_FOLDERS has at least 10 classes of 30 small images. WORK keeps the inputs and each finished run.
CHECKOUT is a clone of cambridge-mlg/cnaps.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from itertools import cycle, islice, product
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

from scripts.benchmark_calls import scaling, time_calls
from scripts.benchmark_model import against_easyfsl, against_original
from scripts.measure.shared import kept, print_table

BACKBONE = "facebook/dinov2-small"
# The number of queries, and whether they have 12 megapixels.
JOBS = {"small": (250, False), "many": (2000, False), "large": (250, True)}
METHODS = ("tuned", "fast", "ours", "plain")
_CLASSES, _SHOTS = 10, 5
_PHOTO = (4000, 3000)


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
        self.cache, self.graph, self.out = (self.work / name for name in ("cache", "tuned.onnx", "out.csv"))

    def seconds(self, *command: str | Path) -> float:
        """Graphs stay cached, and features don't."""
        for file in self.cache.glob("features-*"):
            file.unlink()
        started, environment = time.perf_counter(), os.environ | {"CNAPS_CACHE": str(self.cache)}
        subprocess.run([sys.executable, *command], env=environment, capture_output=True, check=True)
        return time.perf_counter() - started

    def inputs(self, queries: int, large: bool = False) -> tuple[Path, Path]:
        folder = self.work / f"{queries}{' large' * large}"
        kept(folder / "written", write_inputs, self.source, folder, queries, large)
        return folder / "examples", folder / "photos"

    def predict(self, *flags: str | Path) -> float:
        return self.seconds("-m", "cnaps", "predict", "--overwrite", "--out", self.out, *flags)

    def run(self, method: str, examples: Path, photos: Path) -> float:
        scripts = Path(__file__).parent
        if method == "tuned":
            return self.seconds(scripts / "tuned_script.py", self.graph, examples, photos, self.out)
        if method == "plain":
            return self.seconds(scripts / "baseline_script.py", BACKBONE, examples, photos, self.out)
        return self.predict("--support", examples, "--query", photos, *["--fast"] * (method == "fast"))

    def first_runs(self) -> list[float]:
        """Export the tuned script's graph, and time our commands on one photo with an empty cache."""
        shutil.rmtree(self.cache, ignore_errors=True)
        examples, photo = self.inputs(1)
        self.seconds(Path(__file__).with_name("tuned_script.py"), self.graph, BACKBONE)
        saved = ["--save", self.work / "saved.safetensors"]
        return [
            self.predict("--support", examples, "--query", photo, *flags) for flags in (["--fast"], saved)
        ]  # type: ignore[misc]

    def suggest(self, examples: Path, photos: Path) -> float:
        page = "--count", "20", "--overwrite", "--gallery", self.work / "page.html"
        return self.seconds("-m", "cnaps", "suggest", "--support", examples, "--query", photos, *page)

    def one_photo(self) -> list[float]:
        saved = self.predict("--classifier", self.work / "saved.safetensors", "--query", self.inputs(1)[1])
        return [saved, self.seconds("-c", "import torch")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--original", type=Path)
    given, rows = parser.parse_args(), []
    bench, times, turns = Bench(given.source, given.work), given.work / "times", range(given.repeats)
    print(
        "First runs, with the export: --fast {:.1f} s, plain {:.1f} s".format(
            *kept(times / "first", bench.first_runs)
        )
    )
    ours, torch = map(median, zip(*(kept(times / f"one {i}", bench.one_photo) for i in turns), strict=True))
    print(f"One photo from a saved classifier: {ours:.2f} s, {ours / torch:.2f} times the import of torch\n")
    for job in given.jobs:
        inputs = bench.inputs(*JOBS[job])
        runs: dict[str, list[float]] = {method: [] for method in given.methods}
        for turn, method in product(turns, runs):
            if method != "plain" or not turn:  # it takes longer than the others together
                runs[method].append(kept(times / f"{job} {method} {turn}", bench.run, method, *inputs))
        rows.append([job, *(f"{median(each):.1f} s" for each in runs.values())])
    print_table(["work", *given.methods], rows)

    inputs = bench.inputs(*JOBS["small"])
    print(f"`cnaps suggest` on the small job: {kept(times / 'suggest', bench.suggest, *inputs):.1f} s\n")
    print_table(["call", "time"], kept(times / "calls", time_calls, *inputs))
    print_table(["`resnet18`", "500", "5,000", "ratio"], kept(times / "scaling", scaling, given.source))
    against_easyfsl(given)
    if given.original:
        against_original(given)


if __name__ == "__main__":
    main()
