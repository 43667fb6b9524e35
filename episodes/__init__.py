"""Few-shot episodes from folders, Meta-Dataset's records, manifests, packed files and torch datasets."""

from episodes.benchmarks.fixed_test import FixedTest
from episodes.benchmarks.opening import benchmark
from episodes.dataset import Dataset
from episodes.errors import DataError, MissingSplit
from episodes.opening import open_dataset, open_datasets
from episodes.packing import pack
from episodes.preprocessing import Normalised
from episodes.sampling.episode import Episode, Plan
from episodes.sampling.sequence import Episodes
from episodes.tasks import as_episodes, to_learn2learn

__all__ = [
    "DataError",
    "Dataset",
    "Episode",
    "Episodes",
    "FixedTest",
    "MissingSplit",
    "Normalised",
    "Plan",
    "as_episodes",
    "benchmark",
    "open_dataset",
    "open_datasets",
    "pack",
    "to_learn2learn",
]
