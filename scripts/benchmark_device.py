"""Images a second on a GPU, beside a tuned script: bfloat16, large batches, pinned memory and loader workers.

python -m scripts.benchmark_device WORK [--device cuda] [--images 4096]
"""

import argparse
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from transformers import AutoModel

from cnaps import CNAPs
from cnaps.compute.ranks import pick_device
from scripts.measure.shared import print_table

BACKBONES = {"dinov2-small": "facebook/dinov2-small", "siglip-base": "google/siglip-base-patch16-224"}
_SIDE, _BATCH, _PHOTO, _EXAMPLES = 224, 256, (1600, 1200), 20


class Photos(Dataset):
    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        image = Image.open(self.paths[index]).convert("RGB").resize((_SIDE, _SIDE))
        return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def write_photos(folder: Path, count: int) -> list[Path]:
    """Clouds of colour with a camera's grain, each different."""
    folder.mkdir(parents=True, exist_ok=True)
    grain = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*_PHOTO[::-1], 3), np.uint8))
    paths = [folder / f"{number}.jpg" for number in range(count)]

    def write(number: int) -> None:
        clouds = Image.fromarray(np.random.default_rng(number).integers(0, 256, (6, 8, 3), np.uint8))
        Image.blend(clouds.resize(_PHOTO), grain, 0.06).save(paths[number], quality=90)

    with ThreadPoolExecutor() as threads:
        list(threads.map(write, [number for number, path in enumerate(paths) if not path.exists()]))
    return paths


@torch.inference_mode()
def script(net: torch.nn.Module, batches: Iterable[Tensor]) -> Tensor:
    like = next(net.parameters())
    pixels = (batch.to(like.device, non_blocking=True).to(like.dtype) / 127.5 - 1 for batch in batches)
    return torch.cat([net(pixel_values=each).pooler_output for each in pixels]).float().cpu()


def rate(work: Callable[[], object], images: int, repeats: int) -> float:
    """After one run to warm up. Both sides end with their results on the CPU, which waits for the device."""
    seconds = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return images / median(seconds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="keeps the photos")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--models", nargs="+", choices=BACKBONES, default=list(BACKBONES))
    parser.add_argument("--images", type=int, default=4096)
    parser.add_argument("--repeats", type=int, default=3)
    given, rows = parser.parse_args(), []
    device, paths = pick_device(given.device), write_photos(given.work, given.images)
    is_cuda, workers = device.type == "cuda", min(os.cpu_count() or 1, 16)
    size = min(_BATCH, -(-len(paths) // workers))  # so that no worker is idle
    loader = DataLoader(Photos(paths), size, num_workers=workers, pin_memory=is_cuda, persistent_workers=True)
    pixels = torch.cat(list(loader))
    pixels = pixels.pin_memory() if is_cuda else pixels
    for name in given.models:
        net = AutoModel.from_pretrained(BACKBONES[name], dtype=torch.bfloat16 if is_cuda else torch.float32)
        net, model = getattr(net, "vision_model", net).eval().to(device), CNAPs.pretrained(name).to(device)
        for source, theirs, ours in (("memory", pixels.split(_BATCH), pixels), ("files", loader, paths)):
            rates = [rate(partial(script, net, theirs), len(paths), given.repeats)]
            for model.fast in (False, True):
                examples = pixels[:_EXAMPLES]
                classifier = model.adapt(examples, torch.arange(len(examples)) % 2)
                classifier.early_exit = None  # what it saves depends on the task
                rates.append(rate(partial(classifier.predict, ours), len(paths), given.repeats))
            rows.append([f"`{name}`", source, *(f"{each:.0f} ({each / rates[0]:.2f}×)" for each in rates)])
    print_table([f"images a second on {device}", "from", "the script", "ours", "`fast`"], rows)


if __name__ == "__main__":
    main()
