"""Transductive refinement: the queries, soft-labelled, join the support set."""

import torch
from torch import Tensor

from cnaps.heads.base import Head, Values

_MIN_ROUNDS, _MAX_ROUNDS = 2, 4


def refine(head: Head, support: Tensor, targets: Tensor, queries: Tensor, temperature: float) -> Values:
    """The head's values after refitting on support features [N, d], labels [N, way] and queries [Q, d]."""
    values = head.fit(support, targets)
    together = torch.cat([support, queries])
    previous = None
    for finished in range(_MAX_ROUNDS):
        probs = (head.logits(values, queries) / temperature).softmax(1)
        labels = probs.argmax(1)
        if finished >= _MIN_ROUNDS and previous is not None and torch.equal(labels, previous):
            break
        values, previous = head.fit(together, torch.cat([targets, probs])), labels
    return values
