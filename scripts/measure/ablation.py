"""Each part's share of the shipped models' accuracy, and what oracles could add.

python -m scripts.measure.ablation SUBSET WORK
"""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cnaps import CNAPs
from cnaps.heads import EvidenceHead
from cnaps.training.grams import Batch, Domain, Embedded, draw, posterior_mean
from cnaps.training.priors import fitted_shape
from scripts.measure.shared import command_line, domains, kept, print_table, shipped

SHOTS, TASKS, ORACLE_STEPS = (5, 1), 60, 30


def scores(batch: Batch, amount: int, weights: Tensor, noise: Tensor) -> Tensor:
    return posterior_mean(batch.damped[amount], batch.cross[amount], weights, noise)


@torch.enable_grad()
def oracle(batch: Batch, amount: int, shared: bool) -> Tensor:
    """Accuracy [B] with view weights fitted on the queries: each task's own, or one set for all."""
    start = torch.tensor([2.0, *[0.0] * (batch.plain.spreads.shape[1] - 1), -2.0, 2.5])
    values = start.repeat(1 if shared else TASKS, 1).requires_grad_()
    optimiser = torch.optim.Adam([values], 0.3)
    for _ in range(ORACLE_STEPS):
        each = values.expand(TASKS, -1)
        noise, scale = each[:, -2:].clamp(-6, 6).exp().T
        logits = scale[:, None, None] * scores(batch, amount, each[:, :-2].softmax(1), noise)
        optimiser.zero_grad()
        F.cross_entropy(logits.mT, batch.true.expand(TASKS, -1)).backward()
        optimiser.step()
    return batch.accuracy(logits)


@torch.no_grad()
def rows_of(untrained: CNAPs, model: CNAPs, sample: Embedded, shot: int) -> dict[str, Tensor]:
    plain, batch = (
        draw([domain] * TASKS, *fitted_shape(domain, 10, shot, 10), np.random.default_rng(shot))._replace(
            scores=None
        )
        for domain in (Domain.of(untrained, sample), Domain.of(model, sample))
    )
    final = torch.zeros_like(plain.plain.spreads).index_fill(1, torch.tensor(0), 1)
    assert isinstance(untrained.head, EvidenceHead)
    start = untrained.head.prior[0].expand(TASKS, -1)
    noise = start[:, -4].exp()
    logits, merits = batch.answer(model)
    amounts = range(len(logits))
    return {
        "frozen, ridge": plain.accuracy(scores(plain, 0, final, noise)),
        "all views, at fixed weights": plain.accuracy(scores(plain, 0, start[:, :-4].softmax(1), noise)),
        "weighted by evidence": plain.accuracy(plain.answer(untrained)[0][0]),
        "nuisances damped": batch.accuracy(batch.answer(untrained)[0][0]),
        "learned priors": batch.accuracy(logits[0]),
        "FiLM, always": batch.accuracy(logits[-1]),
        "the support set chooses FiLM or none (shipped)": batch.chosen_accuracy(logits, merits),
        "oracle: weights and FiLM for each domain": max((oracle(batch, a, True) for a in amounts), key=sum),
        "oracle: the same for each task": torch.stack([oracle(batch, a, False) for a in amounts]).amax(0),
    }


def measured(name: str, subset: Path, work: Path, role: str) -> dict[str, str]:
    model = shipped(name, work)
    untrained = CNAPs(model.backbone, "none", "evidence", amounts=model.architecture.amounts)
    samples = [Embedded.of(model, dataset, np.random.default_rng(0)) for dataset in domains(subset, role)]
    shots = [[rows_of(untrained, model, sample, shot) for sample in samples] for shot in SHOTS]
    return {
        row: " / ".join(f"{100 * torch.cat([rows[row] for rows in each]).mean():.1f}" for each in shots)
        for row in shots[0][0]
    }


def main() -> None:
    given = command_line(__doc__).parse_args()
    folder = given.work / "ablation" / given.role
    results = [
        kept(folder / name, measured, name, given.subset, given.work, given.role) for name in given.models
    ]
    rows = ([row, *(each[row] for each in results)] for row in results[0])
    print_table(["5 shots / 1 shot", *(f"`{name}`" for name in given.models)], rows)


if __name__ == "__main__":
    main()
