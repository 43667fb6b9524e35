"""Gradient steps on one task's FiLM.

Each step lowers the head's held-out loss on fresh random crops of a batch of examples. The network keeps a
share of the change, which the untuned held-out error sets. A backbone that already tells the classes apart
has little to gain. `Tuned` then averages the tuned network's scores with the frozen one's.
"""

import logging
from dataclasses import replace

import torch
from torch import Tensor
from tqdm import trange

from cnaps.compute.chunks import Chunks
from cnaps.embedder import Embedder
from cnaps.features.crops import random_crops
from cnaps.features.pixels import Pixels
from cnaps.fitted import Fitted
from cnaps.heads.groups import can_be_held_out, ranks_in_class

logger = logging.getLogger("cnaps")

_LEARNING_RATE = 0.01
_BATCH = 40
_MOST_CLASSES = 10
_ACTIVATION_BYTES = 2 << 30
# The share of the change that is kept rises from none to the most between these held-out errors.
_ERRORS = (0.05, 0.25)
_MOST_KEPT = 0.75


def kept_share(fitted: Fitted) -> float:
    """How much of the tuning this support set keeps. Without held-out examples, there is no loss."""
    if (accuracy := fitted.held_out.accuracy) is None:
        return 0.0
    low, high = _ERRORS
    return _MOST_KEPT * min(max((1 - accuracy - low) / (high - low), 0.0), 1.0)


def tuned(embedder: Embedder, fitted: Fitted, pixels: Pixels, steps: int, seed: int) -> Embedder | None:
    """The embedder after the steps, or None where none are worth taking."""
    if not all(embedder.frozen.film_weights()):
        raise ValueError("steps tune FiLM on batch, layer or group norms, and this backbone has none")
    if not (share := kept_share(fitted)):
        few = fitted.held_out.accuracy is None
        reason = "no class has two distinct examples" if few else "the examples are told apart already"
        logger.warning("No gradient steps were taken, since %s", reason)
        return None
    return embedder.with_film_changes(share * _descend(embedder, fitted, pixels, steps, seed))


def _descend(embedder: Embedder, fitted: Fitted, pixels: Pixels, steps: int, seed: int) -> Tensor:
    """The change [2, channels] of every γ and β."""
    examples = fitted.examples
    with torch.no_grad():
        head = fitted.model_head.for_task(replace(examples, features=examples.features.detach()))
    channels = sum(len(weight) for stage in embedder.frozen.film_weights() for weight in stage)
    changes = torch.zeros(2, channels, dtype=examples.features.dtype, device=examples.features.device)
    optimiser, generator = torch.optim.Adam([changes.requires_grad_()], _LEARNING_RATE), torch.Generator()
    generator.manual_seed(seed)
    groups = examples.groups
    with torch.enable_grad():
        chunks = _within_memory(embedder.with_film_changes(changes), pixels[:1].detach().clone())
        for _ in trange(steps, desc="tuning FiLM", unit="step", leave=False, delay=1):
            batch = _draw_batch(examples.targets, groups, generator)
            # As channels, all pictures of an image get the same crop.
            whole, count = pixels[batch].detach(), embedder.preprocessing.pictures
            crops = random_crops(
                whole.reshape(len(whole), 3 * count, -1, whole.shape[3]), generator
            ).reshape_as(whole)
            features = chunks.map(embedder.with_film_changes(changes), crops)
            own_groups = None if groups is None else groups[batch].unique(return_inverse=True)[1]
            loss = head.held_out_loss(features, examples.targets[batch], own_groups)
            # Only this gradient is taken, so the model's own parameters collect none.
            (changes.grad,) = torch.autograd.grad(loss, changes)
            if changes.grad.isfinite().all():
                optimiser.step()
    return changes.detach()


def _draw_batch(targets: Tensor, groups: Tensor | None, generator: torch.Generator) -> Tensor:
    """The positions of up to 40 examples, spread evenly over up to ten classes."""
    targets, way = targets.cpu(), targets.shape[1]
    held = can_be_held_out(targets, None if groups is None else groups.cpu())
    # Classes that can be held out come first, since only they give a loss.
    priority = torch.rand(way, generator=generator) + targets[held].any(0)
    chosen = priority.topk(min(way, _MOST_CLASSES)).indices
    order = torch.randperm(len(targets), generator=generator)
    order = order[targets[order][:, chosen].any(1)]
    return order[ranks_in_class(targets[order]).argsort(stable=True)[:_BATCH]]


def _within_memory(embedder: Embedder, image: Tensor) -> Chunks:
    """Chunks for a batch. If its activations would take too much memory, they are computed twice."""
    saved: dict[int, int] = {}

    def count(tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        embedder(image)
    room = _ACTIVATION_BYTES // max(sum(saved.values()), 1)
    return Chunks(8) if room >= _BATCH else Chunks(max(1, min(8, room // 2)), recompute=True)
