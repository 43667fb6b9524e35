"""Training the backbone's last stages, or all of it from scratch."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from cnaps.backbones.base import Backbone
from cnaps.backbones.stages import last_stages_weights
from cnaps.compute import ranks
from cnaps.compute.sharing import view_of
from cnaps.model import CNAPs


@contextmanager
def unfrozen(model: CNAPs, stages: int) -> Iterator[list[str]]:
    """Inside, the last `stages` need gradients. Yields their parameters' names in the model."""
    if stages > model.backbone.stages + 1:
        raise ValueError(
            f"unfreeze must be at most {model.backbone.stages + 1}, for this backbone's stages and its stem, "
            f"not {stages}"
        )
    names = last_stages_weights(model.backbone, stages) if stages else []
    if names:
        # Other models and classifiers may share these weights, and must keep theirs.
        model.backbone = _with_trained_copies(model.backbone, names)
    try:
        yield [f"backbone.{name}" for name in names]
    finally:
        for name in names:
            model.backbone.get_parameter(name).requires_grad_(False)


def _with_trained_copies(backbone: Backbone, names: list[str]) -> Backbone:
    view = view_of(backbone)
    for name in names:
        owner, _, own_name = name.rpartition(".")
        setattr(view.get_submodule(owner), own_name, nn.Parameter(view.get_parameter(name).detach().clone()))
    norms = [each for each in view.modules() if isinstance(each, nn.BatchNorm2d) and each.track_running_stats]
    if norms and not any(norm.get_buffer("running_mean").any() for norm in norms):
        view.pretrained = False  # its norms have never seen a batch, so they have no statistics to keep
    for norm in _learning_norms(view).values():
        for name, buffer in norm.named_buffers():
            setattr(norm, name, buffer.clone())
    return view


def running_statistics(model: CNAPs) -> dict[str, Tensor]:
    """The backbone's buffers that training changes, by their names in the model."""
    norms = _learning_norms(model.backbone).items()
    return {k: v for name, norm in norms for k, v in norm.named_buffers(f"backbone.{name}")}


@contextmanager
def batch_statistics(model: CNAPs) -> Iterator[None]:
    """Inside, batch norms that learn from scratch normalise by each chunk, and update their averages."""
    norms = nn.ModuleList(_learning_norms(model.backbone).values()).train()
    before = {name: value.clone() for name, value in norms.named_buffers()}
    try:
        yield
    except BaseException:
        norms.load_state_dict(before, strict=False)  # the step will be taken again
        raise
    finally:
        norms.eval()
    for buffer in filter(torch.is_floating_point, norms.buffers()):
        ranks.summed(buffer).div_(ranks.count())


def _learning_norms(backbone: Backbone) -> dict[str, nn.BatchNorm2d]:
    """A pretrained network keeps its statistics, since a few small tasks would spoil them."""
    norms = ((name, each) for name, each in backbone.named_modules() if isinstance(each, nn.BatchNorm2d))
    return {} if backbone.pretrained else {k: v for k, v in norms if v.affine and v.weight.requires_grad}
