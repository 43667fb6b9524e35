"""Sampling a task: its answers under noisy networks, at other sizes, or under draws from a posterior.

Nothing here changes a task's modules, so any number of threads may sample and predict with one.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from cnaps.compute.chunks import Chunks
from cnaps.compute.runtime import without_runtime
from cnaps.compute.sharing import view_of
from cnaps.features.cache import FeatureCache
from cnaps.features.pixels import Pixels
from cnaps.prediction import Answers
from cnaps.task import Task
from cnaps.uncertainty import Exits, Noise, Posterior
from cnaps.uncertainty.methods import Readapting
from cnaps.uncertainty.posterior import Draw, Stochastic, has_posterior
from cnaps.uncertainty.sampler import MonteCarlo
from episodes.batches import Images

_KEPT_TASKS = 256
_SHARED_BYTES = 256 << 20


class _Network(nn.Module):
    """Preprocessed images [N, 3, H, W] and their `beside` to scores [N, way] and features [N, d]."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.embedder, self.head = task.embedder.opened(), task.layer

    def forward(self, images: Tensor, beside: Tensor) -> tuple[Tensor, Tensor]:
        features = self.embedder(images, beside)
        return self.head(features), features


def sampled_logits(task: Task, images: Images, samples: int, seed: int | None = None) -> Tensor:
    """Calibrated logits [samples, Q, way], in bounded memory and with gradients where they are on.

    Without `seed`, the networks are new ones, drawn from torch's generator.
    """
    pixels, chunks = task.embedder.pixels(images), task.embedder.chunks
    if samples < 1 or not len(pixels):
        raise ValueError(f"this needs at least one query and one sample, not {len(pixels)} and {samples}")
    chosen = int(torch.randint(2**62, ())) if seed is None else seed

    def logits(part: Images) -> Tensor:
        return torch.stack([logits for logits, _ in _sampled(task, part, samples, chosen, task.noise)], 1)

    if isinstance(task.noise, Readapting):
        return logits(pixels.images).transpose(0, 1)
    _sampler(task, task.noise, pixels.images)  # the trace must not happen inside a chunk that is recomputed
    return torch.cat([chunks.call(logits, part) for part in task.embedder.in_chunks(pixels)]).transpose(0, 1)


def sampled_answers(
    task: Task, directions: Tensor, pixels: Pixels, samples: int, seed: int, noise: Noise, readapt: bool
) -> tuple[Answers, Tensor | None]:
    """The mixture of the samples' answers, and the novelty [Q] without noise if that is another."""
    makes_tasks, in_chunks = isinstance(noise, Readapting), task.embedder.in_chunks

    def whole(task: Task) -> Answers:
        return Answers.joined(task.answers(directions, task.embed(chunk)) for chunk in in_chunks(pixels))

    def readapted(sample: int) -> Answers:
        with _readapted(task, pixels.raw(slice(1)), seed, sample, noise) as noisy:
            return whole(noisy)

    def mixture(chunk: Tensor) -> Answers:
        each = _sampled(task, chunk, samples, seed, noise)
        return Answers.mean(
            Answers.of(logits, task.layer.novelty_beside(directions, x)) for logits, x in each
        )

    if readapt and not makes_tasks:
        answers = Answers.mean(map(readapted, range(samples)))
    else:
        answers = Answers.joined(map(mixture, in_chunks(pixels)))
    if not makes_tasks and noise.placement == "last":
        return answers, None
    # Noise in the backbone makes every image look novel, so the threshold needs a pass without it.
    plain = whole(task).novelty
    # Another task's features can't be compared with this one's classes.
    return answers._replace(novelty=plain) if makes_tasks else answers, plain


def _sampled(
    task: Task, images: Images, samples: int, seed: int, noise: Noise
) -> Iterator[tuple[Tensor, Tensor]]:
    """Calibrated logits [Q, way] and features [Q, d] of each sample in turn, for one chunk of images."""
    if not isinstance(noise, Readapting):
        inputs = _inputs(task, task.embedder.pixels(images)[:])
        for scores, features in _sampler(task, noise, images).stream(*inputs, samples=samples, seed=seed):
            yield task.likelihood.logits(scores), features
        return
    scales = torch.linspace(1, task.embedder.frozen.exit_scale, samples, dtype=torch.float64).tolist()
    for sample, scale in enumerate(scales):
        if isinstance(noise, Posterior):
            other = _other_task(task, Draw(seed, sample, noise.scale))
        else:
            assert isinstance(noise, Exits)
            other = (
                _other_task(task, round(task.embedder.preprocessing.image_size * scale)) if sample else task
            )
        features = other.embed(images)
        yield other.score(features), features


@contextmanager
def _readapted(task: Task, example: Images, seed: int, sample: int, noise: Noise) -> Iterator[Task]:
    """The task as one noisy network, whose head is fitted to the support set under that noise."""
    pixels = task.support_pixels("re-adapting")
    network: Any
    with _sampler(task, noise, example).network(seed, sample) as network, without_runtime():
        # Noisy features must not be cached, and a recomputed chunk would run after the noise is gone.
        network.embedder.cache, network.embedder.chunks = None, Chunks(task.embedder.chunks.size)
        examples = replace(task.learned("re-adapting")[0].examples, features=network.embedder.embed(pixels))
        values = task.refit(examples).layer.values
        network.head.values, network.head.weight = values, values.get("weight")
        yield replace(task, embedder=network.embedder, layer=network.head)


def _sampler(task: Task, noise: Noise, example: Images) -> MonteCarlo:
    if repr(noise) not in task.samplers:
        sampler = MonteCarlo(_Network(task), noise)
        sampler.layers(*_inputs(task, task.embedder.pixels(example)[:1]))
        task.samplers[repr(noise)] = sampler
    return task.samplers[repr(noise)]


def _inputs(task: Task, images: Tensor) -> tuple[Tensor, Tensor]:
    return images, task.embedder.beside(images)


def _other_task(task: Task, which: int | Draw) -> Task:
    """The task at another side, or under one draw of its model. It is kept for the next chunk of queries."""
    if which in task.samplers:
        return task.samplers[which]
    other = _drawn(task, which) if isinstance(which, Draw) else task.at_size(which)
    if not torch.is_grad_enabled() and len(task.samplers) < _KEPT_TASKS:
        # The examples are most of a task's memory.
        task.samplers[which] = Task(other.embedder, other.layer, other.likelihood, other.noise)
    return other


def _drawn(task: Task, draw: Draw) -> Task:
    pixels, (fitted, support) = task.support_pixels("sampling a posterior"), task.learned("sampling")
    if task.model is None or not has_posterior(task.model):
        raise ValueError("this model has no posterior: train with the variational set encoder, or swag")
    model = view_of(task.model)
    # Draws that adapt the backbone alike share their features.
    model.cache = task.samplers.setdefault("features", FeatureCache(_SHARED_BYTES))
    for part in model.children():
        if isinstance(part, Stochastic):
            part.fix(model, draw)
    groups = range(len(pixels)) if fitted.examples.groups is None else fitted.examples.groups
    drawn = model.condition(pixels.images, support.labels, **task.options, groups=groups)
    pile = fitted.examples.pile
    return drawn if pile is None or "pile" in task.options else drawn.with_pile(pile)
