"""Settings that several commands have."""

from dataclasses import dataclass, field, fields
from typing import Any

from cnaps.config.settings import Precision, check_at_least


def check_way(way: list[int] | None) -> None:
    if way and min(way) < 2:
        raise ValueError(f"a task needs at least two classes, so way can't be {min(way)}")


@dataclass(frozen=True, kw_only=True)
class Reading:
    """What the files leave open.

    Args:
        path_column: The column of a label file that names the images, where its name doesn't tell.
        label_column: The column of a label file that holds the labels, where its name doesn't tell.
        value_range: The values of black and of white in images that aren't plain 8-bit ones, as in 0 4095.
            By default they come from the examples.
        channels: Which of each image's channels to read, in this order, as in 0 2 4.
        distinct_labels: Labels that differ only in letter case, spacing or punctuation are different classes.
    """

    path_column: str | None = None
    label_column: str | None = None
    value_range: list[float] | None = None
    channels: list[int] | None = None
    distinct_labels: bool = False

    def hints(self) -> dict[str, Any]:
        """These settings alone, as keywords for `open_dataset`, `pack` or `Hints`."""
        return {each.name: getattr(self, each.name) for each in fields(Reading)}


@dataclass(frozen=True, kw_only=True)
class Data(Reading):
    """Datasets.

    Args:
        data: Datasets' folders, label files, packed files, Meta-Dataset records, or folders of datasets.
        benchmark: In place of --data: omniglot, mini-imagenet, tiered-imagenet, cifar-fs, fc100, cub,
            meta-dataset, or one of its sources, as in meta-dataset/omniglot.
        root: The folder that holds the benchmark's unpacked downloads.
        download: Fetch what the root lacks. A web address names a mirror of the files.
        split_seed: Seeds the class split of a dataset that has no splits.
        min_images: Leave out classes with fewer images than this.
        skip_corrupt: Check every image first, and leave out the unreadable ones.
    """

    data: list[str] = field(default_factory=list)
    benchmark: str | None = None
    root: str | None = None
    download: bool | str = False
    split_seed: int = 0
    min_images: int = 1
    skip_corrupt: bool = False

    def __post_init__(self) -> None:
        if not self.benchmark and (self.root or self.download):
            raise ValueError("--root and --download go with --benchmark")
        if bool(self.data) == bool(self.benchmark):
            raise ValueError("--data is required, or --benchmark in its place, but not both")
        if self.benchmark and not self.root:
            raise ValueError("--benchmark needs --root, the folder of its downloads")

    @property
    def sources(self) -> list[str]:
        """What `open_data` can open one at a time: each of `data`, or the benchmark's root."""
        return [self.root] if self.root else self.data


@dataclass(frozen=True, kw_only=True)
class Machine:
    """Where and how the networks run.

    Args:
        device: auto, cpu, cuda, cuda:N or mps.
        precision: The backbone's number format. auto is bfloat16 on CUDA, and float32 elsewhere.
        chunk_size: Images that go through the network at once: 32, or up to 256 on a large GPU. It changes
            memory, not results.
    """

    device: str = "auto"
    precision: Precision = "auto"
    chunk_size: int | None = None

    def __post_init__(self) -> None:
        check_at_least(1, self, "chunk_size")


@dataclass(frozen=True, kw_only=True)
class QuickMachine(Machine):
    """Where and how the networks run.

    Args:
        fast: Use the quickest arithmetic and JPEG decoding, and answer easy queries from smaller images.
            It is off by default, and a saved classifier keeps its own mode.
    """

    fast: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The Monte Carlo method. What isn't given stays as the model has it."""

    noise: dict = field(default_factory=dict)
