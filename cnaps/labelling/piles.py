"""Letting a sample of the images on disk shape a classifier."""

from typing import NamedTuple

import torch

from cnaps.ensemble import EnsembleClassifier
from cnaps.features.cache import FeatureCache
from cnaps.heads.pile import USEFUL_A_CLASS, sample_size
from cnaps.labelling.examples import AnyClassifier, members
from cnaps.labelling.features import FeatureReader, in_batches
from cnaps.labelling.progress import with_progress
from cnaps.labelling.queries import Queries

_FEW_SHOTS = 3


class Piled(NamedTuple):
    """A classifier, and the content of each image whose features are in its `examples.pile`."""

    classifier: AnyClassifier
    contents: list[str | None]


def is_worth_a_pile(classifier: AnyClassifier, queries: int) -> bool:
    """Whether the queries gain enough as a pile to be worth answers that depend on each other."""
    shots = members(classifier)[0].held_out.shots
    return bool(shots.sum() < _FEW_SHOTS * len(shots)) and queries >= USEFUL_A_CLASS * len(shots)


def with_pile(classifier: AnyClassifier, pile: Queries, cache: FeatureCache, seed: int) -> Piled:
    """As `adapt(..., pile=)`, but it passes over unreadable images and decodes none that the cache has."""
    order = torch.randperm(len(pile), generator=torch.Generator().manual_seed(seed))
    chosen = set(order[: sample_size(len(classifier.classes))].tolist())
    sample = [image for position, image in enumerate(pile) if position in chosen]
    shaped, contents = [], []
    for member in members(classifier):
        task, fitted = member.task, member.task.learned("a pile")[0]
        if fitted.model_head.gains_from_pile(fitted.examples.targets):
            reader = FeatureReader(task.embedder, cache)
            batches = in_batches(with_progress(sample, "embedding", len(sample)), member.chunk_size)
            read = [(batch, reader.read(batch)) for batch in batches]
            if contents := [item.content for batch, _ in read for item in batch if not item.error]:
                features = torch.cat([rows for _, rows in read if len(rows)])
                member = member.with_pile(features, seed)
        shaped.append(member)
    return Piled(EnsembleClassifier(shaped) if len(shaped) > 1 else shaped[0], contents)
