"""Few-shot episodes from folders, Meta-Dataset's records, manifests, packed files and torch datasets."""

from episodes.dataset import Dataset
from episodes.episode import Episode, Plan
from episodes.errors import DataError, MissingSplit
from episodes.interop import as_episodes, to_learn2learn
from episodes.opening import open_dataset, open_datasets
from episodes.packing import pack
from episodes.sequence import Episodes

__all__ = [
    "DataError",
    "Dataset",
    "Episode",
    "Episodes",
    "MissingSplit",
    "Plan",
    "as_episodes",
    "open_dataset",
    "open_datasets",
    "pack",
    "to_learn2learn",
]
