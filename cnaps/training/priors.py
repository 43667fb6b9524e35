"""The second stage of a transfer run: the evidence head's priors and the set encoder, on cached features."""

from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cnaps.compute import ranks
from cnaps.config.recipe import Recipe
from cnaps.features.views import split_views
from cnaps.heads import EvidenceHead
from cnaps.model import CNAPs
from cnaps.networks import ConstantSetEncoder, LabelledSetEncoder
from cnaps.networks.compact_film import SharedFilm
from cnaps.training.grams import Batch, Domain, Embedded, draw, evidence_head
from cnaps.training.loss import Loss
from cnaps.training.stages import PRIORS, FilmStage, Stage
from cnaps.training.stream import task_rng
from cnaps.training.validation import progress
from episodes import Episodes

_BATCH, _QUERIES = 16, 3
_WAYS = (2, 3, 4, 4, 5, 5, 6, 7, 8, 8, 10, 10, 12)
_SHOTS = (1, 1, 1, 1, 1, 2, 2, 3, 4, 5, 5, 5, 8, 10)
_MERIT_PER_NAT = 5.0
_LEANS, _CAUTIONS = (0.0, 0.4, 0.8, 1.2, 1.6), (0.0, -0.25, 0.25, 0.5, 1.0)
_WORST_WEIGHT = 0.25


@dataclass
class PriorStage(Stage):
    """FiLM is now fixed, so a sample of each domain is embedded once, and a "task" is a batch of 16."""

    valid: object
    domains: list[Domain] = field(default_factory=list)

    def __post_init__(self) -> None:
        model, generator = self.model, self.model.feature_adaptation_network
        if not (
            isinstance(model.head, EvidenceHead)
            and isinstance(model.set_encoder, LabelledSetEncoder | ConstantSetEncoder | None)
            and (type(generator) is SharedFilm or not getattr(generator, "adapts", True))
            and model.architecture.norm == "batch"
        ):
            raise ValueError(
                "the transfer recipe (prior_share above 0) needs the head evidence or gp, the set_encoder "
                "labelled or constant, the generator shared or none, and the norm batch"
            )
        if not all(isinstance(each, Episodes | None) for each in (self.episodes, self.valid)):
            raise ValueError("the transfer recipe embeds whole datasets, so give its tasks as Episodes")

    def trains(self, parameter: str) -> bool:
        return parameter.startswith(PRIORS)

    def begin(self) -> None:
        samples = self._embedded(self.episodes)
        find_nuisances(evidence_head(self.model), samples)
        self.domains = [Domain.of(self.model, sample) for sample in samples]

    def tasks(self, numbers: range, workers: int) -> Generator[Batch, None, None]:
        mine = (index for index in numbers if ranks.is_mine(index % self.recipe.tasks_per_step))
        return (random_batch(self.domains, task_rng(self.recipe.seed, index, "priors")) for index in mine)

    def loss(self, task: Batch, index: int, loss: Loss) -> tuple[Tensor, Tensor]:
        logits, merits = task.answer(self.model)
        true = task.true.expand(logits.shape[:-1])
        losses = F.cross_entropy(logits.movedim(3, 1), true, reduction="none").mean(2)
        # Every amount learns from every task, and the merits learn to predict how their losses differ.
        errors = merits / _MERIT_PER_NAT + losses.detach()
        return losses.mean() + (errors - errors.mean(0)).abs().mean(), task.chosen_accuracy(
            logits, merits
        ).mean()

    @torch.no_grad()
    def end(self) -> None:
        """Move the priors towards the frozen final features, as far as that helps the validation domains.

        The training domains flatter FiLM, which was trained on them, and often the early views too.
        """
        if self.valid is None:
            return
        head, rng = evidence_head(self.model), task_rng(self.recipe.seed, 0, "tempering")
        domains = [Domain.of(self.model, sample) for sample in self._embedded(self.valid)]
        batches = [[draw([d] * 60, *fitted_shape(d, 10, shot, 10), rng) for d in domains] for shot in (1, 5)]
        prior, by_size = head.prior.clone(), head.by_size.clone()

        def accuracies(lean: float, caution: float, shots: list[list[Batch]]) -> Tensor:
            """[shots, domains]. The lean falls with the root of the shot, and caution is against FiLM."""
            head.prior[0, 0], head.by_size[1, 0] = prior[0, 0] + lean / 2, by_size[1, 0] + lean
            head.prior[1, -1] = prior[1, -1] - caution
            return torch.tensor(
                [[b.chosen_accuracy(*b.answer(self.model)).mean() for b in each] for each in shots]
            )

        careful = accuracies(_LEANS[-1], _CAUTIONS[-1], batches)

        def score(lean: float, caution: float, shots: list[list[Batch]]) -> float:
            gains = accuracies(lean, caution, shots) - careful[: len(shots)]
            return float(gains.mean() + _WORST_WEIGHT * gains.amin(1).mean())

        lean = max(_LEANS, key=lambda lean: score(lean, 0, batches[:1]))
        accuracies(lean, max(_CAUTIONS, key=lambda caution: score(lean, caution, batches)), [])

    def _embedded(self, episodes: Any) -> list[Embedded]:
        rng = task_rng(self.recipe.seed, 0, "sample")
        return [
            Embedded.of(self.model.eval(), each, rng) for each in progress(episodes.datasets, "embedding")
        ]


def planned_stages(
    model: CNAPs, episodes: Iterable[Any], recipe: Recipe, steps: int, valid: object
) -> list[Stage]:
    """One stage, or the two of the transfer recipe. Those without steps are left out."""
    given = model, episodes, recipe
    stages = [Stage(*given, range(steps))]
    if recipe.prior_share:
        has_film = recipe.unfreeze or list(model.feature_adaptation_network.parameters())
        middle = int(steps * (1 - recipe.prior_share)) if has_film else 0
        stages = [FilmStage(*given, range(middle)), PriorStage(*given, range(middle, steps), valid)]
    return [stage for stage in stages if stage.steps]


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
