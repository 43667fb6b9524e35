"""Batches of tasks cut from Gram matrices that are computed once, and the evidence head's answers to them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from cnaps.adaptation.names import prompts
from cnaps.compute.sharing import view_of
from cnaps.features.views import split_views
from cnaps.heads import EvidenceHead
from cnaps.heads import kernels as gp
from cnaps.heads.evidence import damped
from cnaps.heads.kernels import Kernels
from cnaps.model import CNAPs
from cnaps.networks import ConstantSetEncoder
from episodes import Dataset

_MAX_CLASSES, _MAX_IMAGES = 12, 156
# Class names that say nothing, so that the head learns when to ignore names.
_CODES = [f"{start}{number:02}" for start in ("n", "class ", "", "type b", "SKU-") for number in range(11)]


def evidence_head(model: CNAPs) -> EvidenceHead:
    assert isinstance(model.head, EvidenceHead)
    return model.head


def under_amount(model: CNAPs, amount: float) -> CNAPs:
    """A model with the same weights that always takes this amount of its shared FiLM, and reads no labels."""
    view = view_of(model)
    view.architecture = replace(model.architecture, amounts=(amount,))
    if model.set_encoder is not None:
        with torch.random.fork_rng([]):
            encoder = ConstantSetEncoder().requires_grad_(False)
        encoder.summary.zero_()
        view.set_encoder = encoder.to(next(model.parameters()))
    return view


def sample_of(dataset: Dataset, model: CNAPs, rng: np.random.Generator) -> tuple[Tensor, Tensor, list[str]]:
    """Some of its images as the model reads them, their labels [n] and the names of their classes."""
    classes = rng.permutation(len(dataset.classes))[:_MAX_CLASSES].tolist()
    members = [rng.permutation(dataset.members(c))[: _MAX_IMAGES // len(classes)] for c in classes]
    pixels = dataset.pixels(np.concatenate(members).tolist(), model.image_size, model.preprocessing.resize)
    labels = torch.arange(len(classes)).repeat_interleave(torch.tensor(list(map(len, members))))
    return pixels, labels, [dataset.classes[c] for c in classes]


class Embedded(NamedTuple):
    """A sample of a dataset: its views [n, d] by the amount of FiLM, its labels [n] and its class names."""

    features: dict[float, Tensor]
    labels: Tensor
    classes: list[str]

    @classmethod
    @torch.no_grad()
    def of(cls, model: CNAPs, dataset: Dataset, rng: np.random.Generator) -> Self:
        pixels, labels, classes = sample_of(dataset, model, rng)
        # FiLM is shared, so any task embeds the images alike.
        amounts = {0, *model.architecture.amounts}
        tasks = {amount: under_amount(model, amount).condition(pixels[[0, -1]], [0, 1]) for amount in amounts}
        features = {amount: task.embed(pixels).half() for amount, task in tasks.items()}
        return cls(features, labels, classes)


class Domain(NamedTuple):
    """The Gram matrices of n images.

    Attributes:
        plain: Those of the frozen views, [V, n, n], which the set encoder reads.
        damped: For each of the model's amounts of FiLM, those that the head reads.
        members: The positions of each class's images.
        cosines: [amounts, n, classes + codes], of the images to the class names and to meaningless names.
    """

    plain: Tensor
    damped: list[Tensor]
    members: list[np.ndarray]
    cosines: Tensor | None

    @classmethod
    @torch.no_grad()
    def of(cls, model: CNAPs, sample: Embedded) -> Self:
        head, cosines = evidence_head(model), None
        views = {
            a: split_views(features.to(head.prior), head.views) for a, features in sample.features.items()
        }
        if model.backbone.has_text:
            texts = model.backbone.embed_text(prompts(sample.classes + _CODES))
            cosines = torch.stack([views[a][0] for a in model.architecture.amounts]) @ texts.to(head.prior).T

        def grams(each: Iterable[Tensor]) -> Tensor:
            return torch.stack([centred @ centred.T for centred in (view - view.mean(0) for view in each)])

        return cls(
            grams(views[0]),
            [grams(map(damped, views[a], head.nuisances.buffers())) for a in model.architecture.amounts],
            [np.flatnonzero(sample.labels == c) for c in range(len(sample.classes))],
            cosines,
        )

    def classes_with(self, images: int) -> list[int]:
        return [c for c, members in enumerate(self.members) if len(members) >= images]


class Batch(NamedTuple):
    """B tasks with the same labels.

    Attributes:
        plain: The support sets' part of `Domain.plain`, as `damped` is of `Domain.damped`.
        cross: For each amount, the queries against the support set, [B, V, Q, N], centred and scaled alike.
        true: The queries' classes [Q].
        scores: The names' scores of the support set and then the queries, [B, amounts, N + Q, way].
    """

    plain: Kernels
    damped: list[Kernels]
    cross: list[Tensor]
    true: Tensor
    scores: Tensor | None

    def answer(self, model: CNAPs) -> tuple[Tensor, Tensor]:
        """The model's answers under each amount: logits [A, B, Q, way] and FiLM's scores [A, B]."""
        head, encoder, targets = evidence_head(model), model.set_encoder, self.plain.targets
        z = None
        if encoder is not None:
            z = encoder.summary if isinstance(encoder, ConstantSetEncoder) else encoder(self.plain)
        size, logits, film_scores = len(targets), [], []
        for a, amount in enumerate(model.architecture.amounts):
            kernels, cross = self.damped[a], self.cross[a]
            known = None if self.scores is None else self.scores[:, a, :size]
            found = head.fit_hyperparameters(kernels, z, amount, targets.sum(0), known)
            prior = cross.new_zeros(len(cross), size + len(self.true), targets.shape[1])
            if self.scores is not None and found.name_strength is not None:
                prior = found.name_strength[:, None, None] * self.scores[:, a]
            mean = posterior_mean(kernels, cross, found.weights, found.noise, prior[:, :size])
            logits.append(found.scale[:, None, None] * (mean + prior[:, size:]))
            film_scores.append(found.film_score)
        return torch.stack(logits), torch.stack(film_scores)

    def accuracy(self, logits: Tensor) -> Tensor:
        """[..., B], from logits [..., B, Q, way]."""
        return (logits.argmax(-1) == self.true).float().mean(-1)

    def chosen_accuracy(self, logits: Tensor, film_scores: Tensor) -> Tensor:
        """Each task's accuracy [B] under the amount of FiLM that it chooses."""
        return self.accuracy(logits).gather(0, film_scores.argmax(0, keepdim=True))[0]


def posterior_mean(
    kernels: Kernels, cross: Tensor, weights: Tensor, noise: Tensor, prior: Tensor | float = 0
) -> Tensor:
    """The queries' scores [B, Q, way] under view weights [B, V], less their prior mean."""
    dual = gp.mixed_solver(kernels, weights, noise).solve(kernels.centred_targets - prior)
    return torch.einsum("bv,bvqn->bqn", weights, cross) @ dual


def draw(
    domains: Sequence[Domain], way: int, shot: int, queries: int, rng: np.random.Generator, codes: float = 0.0
) -> Batch:
    """A task from each domain. In a share `codes` of them, the class names mean nothing."""
    size = way * shot
    plain, adapted, cosines = [], [], []
    for domain in domains:
        classes = rng.choice(domain.classes_with(shot + queries), way, replace=False)
        images = np.stack([rng.permutation(domain.members[c])[: shot + queries] for c in classes])
        rows = torch.from_numpy(np.append(images[:, :shot], images[:, shot:])).to(domain.plain.device)
        plain.append(_block(domain.plain, rows[:size], rows[:size]))
        adapted.append([_block(grams, rows, rows[:size]) for grams in domain.damped])
        if domain.cosines is not None:
            if rng.random() < codes:
                classes = len(domain.members) + rng.choice(len(_CODES), way, replace=False)
            cosines.append(domain.cosines[:, rows][..., classes])
    targets = torch.eye(way).repeat_interleave(shot, 0).to(plain[0])
    centred = [_centred(torch.stack(blocks), size) for blocks in zip(*adapted, strict=True)]
    kernels = [Kernels.scaled(each[..., :size, :], targets) for each in centred]
    return Batch(
        Kernels.scaled(_centred(torch.stack(plain), size), targets),
        kernels,
        [c[..., size:, :] / k.spreads[..., None, None] for c, k in zip(centred, kernels, strict=True)],
        torch.arange(way, device=targets.device).repeat_interleave(queries),
        _centred(torch.stack(cosines), size) if cosines else None,
    )


def _block(grams: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`grams[:, rows][:, :, columns]`, without the copy in between."""
    positions = (rows[:, None] * grams.shape[2] + columns).flatten()
    return grams.flatten(1).index_select(1, positions).unflatten(1, (len(rows), -1))


def _centred(block: Tensor, size: int) -> Tensor:
    """[..., rows, columns] less the mean of each row, and then of its first `size` rows, the support set."""
    block = block - block.mean(-1, keepdim=True)
    return block - block[..., :size, :].mean(-2, keepdim=True)
