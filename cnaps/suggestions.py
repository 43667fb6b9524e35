"""Which images of a pile a task should have labelled next."""

from collections.abc import Iterable

import torch
from torch import Tensor

from cnaps.heads.given_features import on_sphere
from cnaps.task import Task
from cnaps.uncertainty.selection import check_count, doubt_of, is_embedded, next_picks
from episodes.batches import Images

_ROWS_AT_ONCE = 1024


def suggested(task: Task, examples: Tensor, pile: Images, count: int) -> list[int]:
    """Positions in a pile of images or of their features, given the examples' features [N, d]."""
    parts: Iterable[Tensor]
    if not task.reads_features and is_embedded(pile, examples.shape[1]):
        features = torch.as_tensor(pile)
        size, parts = len(features), (part.to(examples) for part in features.split(_ROWS_AT_ONCE))
    else:
        pixels = task.embedder.pixels(pile)
        size, parts = len(pixels), map(task.embed, task.embedder.in_chunks(pixels))
    check_count(count, size)
    if not count:
        return []
    each = [(_placed(task, part), doubt_of(task.score(part).log_softmax(1).exp().cpu())) for part in parts]
    places, doubt = map(torch.cat, zip(*each, strict=True))
    # Saved without its examples, a task of features still knows their means.
    has_means = task.reads_features and task.fitted is None
    return next_picks(
        places, count, on_sphere(task.layer.values) if has_means else _placed(task, examples), doubt
    )


def _placed(task: Task, features: Tensor) -> Tensor:
    """What is compared by the cosine. All the views of a large pile wouldn't fit in memory."""
    if task.reads_features:
        return on_sphere(task.layer.values, features)
    return features[:, : task.embedder.frozen.width].cpu().clone()
