"""Sampling a task: its answers under noisy networks, or under models drawn from a posterior.

Nothing here changes a task or its modules, so any number of threads may sample and predict with one.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn

from cnaps.compute.chunks import Chunks
from cnaps.heads.layer import TaskNetwork
from cnaps.uncertainty.methods import Exits, Posterior, Readapting
from cnaps.uncertainty.noise import Noise
from cnaps.uncertainty.posterior import Draw
from cnaps.uncertainty.sampler import MonteCarlo
from episodes.batches import Images

if TYPE_CHECKING:
    from cnaps.task import Task

Module = TypeVar("Module", bound=nn.Module)

_KEPT_DRAWS = 256
# A copy of the task wouldn't do, since a user's override of `logits` may call the original's methods.
_stand_ins: ContextVar[Mapping[nn.Module, Any]] = ContextVar("stand_ins", default=MappingProxyType({}))


def current(module: Module) -> Module:
    """What runs in place of a task's embedder or head in this thread: usually the module itself."""
    return _stand_ins.get().get(module, module)


@contextmanager
def standing_in(replacements: Mapping[nn.Module, nn.Module]) -> Iterator[None]:
    """Inside, and in this thread only, `current` gives each module's replacement."""
    token = _stand_ins.set({**_stand_ins.get(), **replacements})
    try:
        yield
    finally:
        _stand_ins.reset(token)


def sampled_logits(task: "Task", images: Images, samples: int, seed: int) -> Tensor:
    """Calibrated logits [samples, Q, way], in bounded memory and with gradients where they are on."""
    pixels = task.pixels(images)
    if samples < 1 or not len(pixels):
        raise ValueError(f"this needs at least one query and one sample, not {len(pixels)} and {samples}")

    def logits(part: Images) -> Tensor:
        return torch.stack([logits for logits, _ in sampled_answers(task, part, samples, seed)], 1)

    if isinstance(task.noise, Readapting):
        return logits(pixels.images).transpose(0, 1)
    _sampler(task, task.noise, pixels.images)  # the trace must not happen inside a chunk that is recomputed
    parts = pixels.raw_parts(task.chunks.slices(len(pixels)))
    return torch.cat([task.chunks.exact.call(logits, part) for part in parts]).transpose(0, 1)


def sampled_answers(
    task: "Task", images: Images, samples: int, seed: int, noise: Noise | None = None
) -> Iterator[tuple[Tensor, Tensor]]:
    """`task.answer` for each sample in turn, on images that fit in memory at once."""
    noise = noise or task.noise
    if isinstance(noise, Posterior):
        yield from (_drawn(task, Draw(seed, n, noise.scale)).answer(images) for n in range(samples))
    elif isinstance(noise, Exits):
        scales = torch.linspace(1, task.embedder.frozen.exit_scale, samples, dtype=torch.float64).tolist()
        sides = (round(task.preprocessing.image_size * scale) for scale in scales)
        yield from (_at_size(task, each).answer(images) for each in sides)
    elif task.is_customised:
        for sample in range(samples):
            with noisy(task, images, seed, sample, noise):
                answer = task.answer(images)
            yield answer
    else:
        outputs = _sampler(task, noise, images).stream(task.pixels(images)[:], samples=samples, seed=seed)
        yield from ((logits / task.temperature, features) for logits, features in outputs)


@contextmanager
def noisy(
    task: "Task", example: Images, seed: int, sample: int, noise: Noise | None = None, readapt: bool = False
) -> Iterator[None]:
    """Inside, and in this thread only, the task answers as one noisy network.

    With `readapt`, its head is fitted to the support set under that noise, beside the same pile.
    """
    network: Any
    with _sampler(task, noise or task.noise, example).network(seed, sample) as network:
        if readapt:
            support = task.kept_support("re-adapting")
            if support.pixels is None:
                raise ValueError("re-adapting needs the support images, and this task has features")
            features = Chunks(task.chunks.size).map(network.embedder, support.pixels)
            values = replace(support, features=features).layer().values
            network.head.values, network.head.weight = values, values.get("weight")
        with standing_in({task.embedder: network.embedder, task.head: network.head}):
            yield


def _sampler(task: "Task", noise: Noise, example: Images) -> MonteCarlo:
    if repr(noise) not in task.samplers:
        sampler = MonteCarlo(TaskNetwork(task.embedder, task.head), noise)
        sampler.layers(task.pixels(example)[:1])
        task.samplers[repr(noise)] = sampler
    return task.samplers[repr(noise)]


def _at_size(task: "Task", side: int) -> "Task":
    if side == task.preprocessing.image_size:
        return task
    if task.is_customised:
        raise ValueError("this task overrides embed, score or logits, so it can't run at another size")
    smaller = task.draws.get(side) or replace(task.at_size(side), support=None)
    if not torch.is_grad_enabled():
        task.draws[side] = smaller
    return smaller


def _drawn(task: "Task", draw: Draw) -> "Task":
    """The task that one sample of the model makes of the same support set."""
    if draw in task.draws:
        return task.draws[draw]
    support = task.kept_support("sampling a posterior")
    if task.redrawing is None:
        raise ValueError("this model has no posterior: train with the variational set encoder, or swag")
    if support.pixels is None:
        raise ValueError("sampling a posterior needs the support images, and this task has features")
    labels = [task.classes[column] for column in support.targets.argmax(1).tolist()]
    groups = {} if support.context.groups is None else {"groups": support.context.groups}
    drawn = task.redrawing(draw).condition(support.pixels.images, labels, **task.options, **groups)
    if support.pile is not None and "pile" not in task.options:  # the commands give it as features
        drawn = drawn.with_pile(support.pile, 0)
    if not torch.is_grad_enabled() and len(task.draws) < _KEPT_DRAWS:
        # Support features are most of a task's memory, and only a user's override could need them again.
        task.draws[draw] = drawn if drawn.is_customised else replace(drawn, support=None)
    return drawn
