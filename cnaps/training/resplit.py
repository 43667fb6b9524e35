"""New tasks from the features of one, at no cost in passes through the backbone."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cnaps.examples import no_groups
from cnaps.fitted import Fitted
from cnaps.model import CNAPs
from cnaps.networks.encoder import as_encoder
from cnaps.task import Task


class Pooled(NamedTuple):
    """Features [N + Q, d] and class columns [N + Q] of all of a task's images, its support set first."""

    features: Tensor
    columns: Tensor
    support: Fitted

    @classmethod
    def of(cls, task: Task, query_features: Tensor, query_columns: Tensor) -> "Pooled":
        support = task.learned("a resplit")[0]
        columns = torch.cat([support.examples.targets.argmax(1), query_columns]).cpu()
        return cls(torch.cat([support.examples.features, query_features]), columns, support)

    def fitted(self, positions: Tensor) -> Fitted:
        """The head of the images at these positions."""
        features = self.features[positions]
        targets = F.one_hot(self.columns[positions]).to(features)
        examples = replace(self.support.examples, features=features, targets=targets, find_groups=no_groups)
        return Fitted(self.support.model_head, examples)

    def answer(self, support: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [q, way] and true columns [q] of the images at `query`, from those at `support`."""
        return self.fitted(support).layer(self.features[query]), self.columns[query].to(self.features.device)


def can_be_resplit(model: CNAPs) -> bool:
    """Whether the features hold nothing of the support labels, and the head alone makes the logits."""
    reads_labels = model.set_encoder is not None and as_encoder(model.set_encoder).reads_labels
    chooses = len(model.architecture.amounts) > 1
    return not (reads_labels or chooses or model.head.tunes_backbone)


def resplit(columns: Tensor, rng: np.random.Generator, shot: int | None = None) -> tuple[Tensor, Tensor]:
    """Positions of a new support set and its queries among images with these class columns [N].

    Every class keeps a support image, and a query if it has two images. Without `shot`, the shot is random,
    and in one split of three it differs between classes.
    """
    labels = columns.numpy()
    sizes = np.bincount(labels)
    most = np.maximum(sizes - 1, 1)
    if shot is None:
        shots = rng.integers(1, most + 1) if rng.random() < 1 / 3 else rng.integers(1, most.max() + 1)
    else:
        shots = np.full_like(sizes, shot)
    order = np.lexsort((rng.random(len(labels)), labels))
    ranks = np.arange(len(labels)) - np.repeat(sizes.cumsum() - sizes, sizes)
    in_support = ranks < np.minimum(shots, most)[labels[order]]
    return torch.from_numpy(order[in_support]), torch.from_numpy(order[~in_support])
