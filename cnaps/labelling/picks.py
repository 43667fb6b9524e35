"""The images of a pile on disk that are most worth a label."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cnaps.classifier import Classifier
from cnaps.labelling.features import FeatureReader, Item, in_batches
from cnaps.labelling.progress import with_progress
from cnaps.labelling.queries import Queries
from cnaps.labelling.rows import nearest
from cnaps.uncertainty.selection import doubt_of, next_picks
from episodes.errors import DataError, counted, log, some_of
from episodes.images import LazyImage

_BATCH = 32


class Picks(NamedTuple):
    """The picked images, their final features [count, width], and how many images were readable."""

    items: list[Item]
    features: Tensor
    pile: int


def pick(
    pile: Queries,
    count: int,
    reader: FeatureReader,
    width: int,
    labelled: Sequence[LazyImage],
    classifier: Classifier | None,
) -> Picks:
    """As `Classifier.suggest` or, without a classifier, as `CNAPs.suggest`, but past unreadable images.

    Args:
        width: That of the backbone's final features, which are all that is kept of each image.
        labelled: Images that have a label, and are no examples of the classifier.
    """
    items: list[Item] = []
    finals, doubts = [], []
    for batch in in_batches(with_progress(pile, "embedding", len(pile)), _BATCH):
        items += batch
        if len(features := reader.read(batch)):
            finals.append(features[:, :width].cpu().clone())
            prediction = classifier.predict_features(features) if classifier else None
            doubts.append(doubt_of(prediction.probs) if prediction else torch.zeros(len(features)))
    problems = [f"{item.image}: {item.error}" for item in items if item.error]
    if not finals:
        raise DataError(f"no query could be read: {some_of(problems, 3)}")
    if problems:
        log.warning("Left out %s: %s", counted(len(problems), "unreadable image"), some_of(problems, 3))
    readable, final = [item for item in items if not item.error], torch.cat(finals)
    batches = filter(len, map(reader.read, in_batches(labelled, _BATCH)))
    others, doubt = torch.cat([final[:0], *(part[:, :width].cpu() for part in batches)]), torch.cat(doubts)
    examples = classifier.example_features[:, :width].cpu() if classifier else final[:0]
    unwanted = None
    if len(others) and len(examples):
        # The classifier will always doubt what looks like an image of no class, and a label wouldn't help.
        closest = torch.cat(
            [torch.tensor(nearest(part, torch.cat([examples, others]), 1)) for part in finals]
        )
        unwanted = closest[:, 0] >= len(examples)
    rows = next_picks(final, min(count, len(final)), torch.cat([examples, others]), doubt, unwanted)
    return Picks([readable[row] for row in rows], final[rows], len(readable))
