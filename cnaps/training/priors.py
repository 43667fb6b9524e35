"""The second stage of a transfer run: the evidence head's priors and the set encoder, on cached features."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cnaps.features.views import split_views
from cnaps.heads import EvidenceHead
from cnaps.model import CNAPs
from cnaps.training.grams import Batch, Domain, Embedded, draw, evidence_head

_BATCH, _QUERIES = 16, 3
_WAYS = (2, 3, 4, 4, 5, 5, 6, 7, 8, 8, 10, 10, 12)
_SHOTS = (1, 1, 1, 1, 1, 2, 2, 3, 4, 5, 5, 5, 8, 10)
_SCORE_PER_NAT = 5.0
_BOOSTS, _PENALTIES = (0.0, 0.4, 0.8, 1.2, 1.6), (0.0, -0.25, 0.25, 0.5, 1.0)
_WORST_WEIGHT = 0.25


def prior_loss(logits: Tensor, film_scores: Tensor, true: Tensor) -> Tensor:
    """From logits [A, B, Q, way] and FiLM's scores [A, B] under A amounts, and the queries' classes [Q]."""
    losses = F.cross_entropy(logits.movedim(3, 1), true.expand(logits.shape[:-1]), reduction="none").mean(2)
    # Every amount learns from every task, and the scores learn to predict how their losses differ.
    errors = film_scores / _SCORE_PER_NAT + losses.detach()
    return losses.mean() + (errors - errors.mean(0)).abs().mean()


@torch.no_grad()
def temper(model: CNAPs, domains: Sequence[Domain], rng: np.random.Generator) -> None:
    """Move the priors towards the frozen final features, as far as that helps these validation domains.

    The training domains overrate FiLM and the early views. So the final view's log prior weight gains
    boost / √shot, chosen at one shot, and FiLM's score then loses a penalty, chosen at one and five shots.
    """
    head = evidence_head(model)
    batches = [[draw([d] * 60, *fitted_shape(d, 10, shot, 10), rng) for d in domains] for shot in (1, 5)]
    prior, by_size = head.prior.clone(), head.by_size.clone()

    def accuracies(boost: float, penalty: float, shots: list[list[Batch]]) -> Tensor:
        """Set the priors, and score them on each shot and domain."""
        head.prior[0, 0], head.by_size[1, 0] = prior[0, 0] + boost / 2, by_size[1, 0] + boost
        head.prior[1, -1] = prior[1, -1] - penalty
        return torch.tensor([[b.chosen_accuracy(*b.answer(model)).mean() for b in each] for each in shots])

    safest = accuracies(_BOOSTS[-1], _PENALTIES[-1], batches)

    def score(boost: float, penalty: float, shots: list[list[Batch]]) -> float:
        gains = accuracies(boost, penalty, shots) - safest[: len(shots)]
        return float(gains.mean() + _WORST_WEIGHT * gains.amin(1).mean())

    boost = max(_BOOSTS, key=lambda boost: score(boost, 0, batches[:1]))
    accuracies(boost, max(_PENALTIES, key=lambda penalty: score(boost, penalty, batches)), [])


@torch.no_grad()
def find_nuisances(head: EvidenceHead, samples: Iterable[Embedded]) -> None:
    """Partly whiten each view's covariance within classes, to which every domain adds the same share."""
    totals = [head.prior.new_zeros(view.channels, view.channels) for view in head.views]
    for sample in samples:
        targets = F.one_hot(sample.labels).to(head.prior)
        for features in (each.to(head.prior) for each in sample.features.values()):
            within = features - targets @ (targets.T @ features / targets.sum(0)[:, None])
            for total, view in zip(totals, split_views(within, head.views), strict=True):
                cells = view.reshape(-1, len(total))
                total += cells.T @ cells / cells.square().sum().clamp(min=1e-12)
    for total, directions in zip(totals, head.nuisances.buffers(), strict=True):
        # Dead channels give many zero eigenvalues, on which the float32 solver fails to converge.
        covariance = (total * len(total) / total.trace().clamp(min=1e-12)).cpu().double()
        values, vectors = (each.float() for each in torch.linalg.eigh(covariance + torch.eye(len(total))))
        top = values.argsort(descending=True)[: len(directions)]
        # Each direction shrinks to the spread of the weakest of them.
        kept = (values[top][-1:] / values[top]).sqrt()
        directions[: len(top)] = (1 - kept).sqrt()[:, None] * vectors[:, top].T


def random_batch(domains: Sequence[Domain], rng: np.random.Generator) -> Batch:
    """Tasks of one shape, mostly with few shots. A third of the batches have class names."""
    wanted = int(rng.choice(_WAYS)), int(rng.choice(_SHOTS)), _QUERIES
    way, shot, queries = fitted_shape(domains[int(rng.integers(len(domains)))], *wanted)
    able = [domain for domain in domains if len(domain.classes_with(shot + queries)) >= way]
    batch = draw([able[i] for i in rng.integers(len(able), size=_BATCH)], way, shot, queries, rng, codes=0.25)
    return batch if rng.random() < 1 / 3 else batch._replace(scores=None)


def fitted_shape(domain: Domain, way: int, shot: int, queries: int) -> tuple[int, int, int]:
    """The way, shot and queries, each cut down to what the domain has."""
    way = min(way, len(domain.members))
    images = sorted(map(len, domain.members))[-way]
    shot = min(shot, images - min(_QUERIES, images // 2))
    return way, shot, min(queries, images - shot)
