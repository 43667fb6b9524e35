"""The sample of an unlabelled pile that shapes a task."""

import torch
from torch import Tensor

from cnaps.compute.chunks import Chunks
from cnaps.embedder import Embedder
from cnaps.features.cache import FeatureCache
from cnaps.features.pixels import Pixels
from cnaps.heads.pile import sample_size


class _SampleFeatures(FeatureCache):
    """Holds the sample's features for good, so that labelling the pile doesn't embed them again."""

    is_full = False

    def put(self, key: str, features: Tensor) -> None:
        if not self.is_full:
            super().put(key, features)


def pile_sample(pile: Pixels, way: int, seed: int) -> Pixels:
    order = torch.randperm(len(pile), generator=torch.Generator().manual_seed(seed))
    return pile.select(order[: sample_size(way)].sort().values)


def embed_pile(
    embedder: Embedder, sample: Pixels, chunks: Chunks, cache: FeatureCache | None
) -> tuple[Tensor, FeatureCache]:
    """The sample's features [P, d], and a cache that has them."""
    own = _SampleFeatures()
    features = embedder.embed(sample, chunks, cache or own)
    own.is_full = True
    return features, cache or own
