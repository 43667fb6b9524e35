"""What several commands do with their settings."""

from functools import partial

import torch

from cnaps.commands.options.shared import Data, Machine, QuickMachine, Sampling
from cnaps.compute import ranks
from cnaps.config.parts import part_name
from cnaps.model import CNAPs
from cnaps.uncertainty.noise import Noise
from episodes import Dataset, open_datasets
from episodes.benchmarks.opening import open_benchmark


def open_data(data: Data, split: str | None, sources: list[str] | None = None) -> list[Dataset]:
    """Open the data and say what was understood, or open only `sources`, without that line."""
    chosen: list = data.data if sources is None else sources
    if data.benchmark:
        opening = partial(open_benchmark, data.benchmark, str(data.root), split)
        if data.download and ranks.count() > 1:
            ranks.from_first(lambda: len(opening(data.download)))
        chosen = opening(data.download)
    datasets = open_datasets(
        chosen,
        split,
        split_seed=data.split_seed,
        min_images=data.min_images,
        skip_corrupt=data.skip_corrupt,
        **data.hints(),
    )
    for dataset in datasets if sources is None and ranks.rank() == 0 else ():
        print(dataset.describe(), flush=True)
    return datasets


def span(ends: list[int] | None) -> int | list[int] | None:
    """A flag's one number or two, as `Episodes` takes them."""
    return ends[0] if ends and len(ends) == 1 else ends


def chosen_noise(own: Noise, sampling: Sampling) -> Noise:
    """The model's method with the flags' changes. Another method starts from its own defaults."""
    same = sampling.noise.get("method") in (None, part_name(type(own)))
    kept = own.to_dict() if same else {}
    if "placement" in sampling.noise:
        kept.pop("layers", None)
    return Noise.from_dict(kept | sampling.noise)


def check_sampled(sampling: Sampling, samples: int) -> None:
    if sampling.noise and samples == 1:
        raise ValueError("the --noise flags take effect only with --samples above 1")


def set_up(
    model: CNAPs, machine: Machine, device: torch.device, sampling: Sampling, image_size: int | None = None
) -> CNAPs:
    if image_size is not None:
        model.image_size = image_size
    model.chunk_size, model.precision = machine.chunk_size, machine.precision
    model.fast = isinstance(machine, QuickMachine) and bool(machine.fast)
    model.noise = chosen_noise(model.noise, sampling)
    model.to(device)
    if sampling.noise:  # a placement that selects nothing shows only in a pass
        blank = torch.zeros(2, 3, 1, 1, dtype=torch.uint8)
        model.adapt(blank, [0, 1]).predict(blank[:1], samples=2)
    return model
