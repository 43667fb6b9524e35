"""The interface of a set encoder."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from cnaps.backbones.base import Backbone
from cnaps.compute.chunks import Chunks
from cnaps.config.parts import Part
from cnaps.config.settings import SUMMARY_WIDTH
from cnaps.examples import no_groups
from cnaps.features.pixels import Pixels


@dataclass(eq=False)
class SupportSet:
    """What a set encoder reads. The frozen backbone runs only if its features are asked for, and only once.

    Attributes:
        images: `images[a:b]` is preprocessed, [n, 3, H, W]. `map` goes through them in bounded memory.
        targets: One-hot labels [N, way].
        backbone: The frozen backbone.

    Examples:
        >>> from cnaps import CNAPs
        >>> support = CNAPs().support_set("examples", [0, 1, 2] * 4)
        >>> support.features.shape, support.targets.shape
        (torch.Size([12, 512]), torch.Size([12, 3]))
    """

    images: Pixels
    targets: Tensor
    backbone: Backbone
    chunks: Chunks
    half: bool
    embed_frozen: Callable[[Pixels], Tensor]
    find_groups: Callable[[], Tensor | None] = no_groups

    @property
    def groups(self) -> Tensor | None:
        """Each image's group number [N], or None if no group has several."""
        groups = self.find_groups()
        return None if groups is None else groups.to(self.targets.device)

    @property
    def labels(self) -> Tensor:
        """Each image's class, int64 [N], from 0 to way - 1."""
        return self.targets.argmax(1)

    @cached_property
    def views(self) -> Tensor:
        """All of the frozen backbone's views side by side, [N, d]."""
        return self.embed_frozen(self.images)

    @property
    def features(self) -> Tensor:
        """The frozen backbone's final features at unit length, [N, backbone.width]."""
        return self.views[:, : self.backbone.width]

    def map(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """`function(images)` [N, ...] in the model's chunks and precision. It must treat each image alone."""

        def run(images: Tensor) -> Tensor:
            with torch.autocast(images.device.type, torch.bfloat16, enabled=self.half):
                return function(images).to(images.dtype)

        return self.chunks.map(run, self.images)


class Encoder(Part, nn.Module):
    """Summarises a support set as `z_G`.

    A subclass implements `summarise`. Its constructor may ask for `backbone`, and add typed arguments.

    Examples:
        >>> from cnaps import CNAPs, Encoder
        >>> class FirstFeatures(Encoder):
        ...     def summarise(self, support):
        ...         return support.features[:, :64].mean(0)
        >>> CNAPs(set_encoder="FirstFeatures").condition("examples").z.shape
        torch.Size([64])
    """

    role = "set_encoder"

    reads_labels = True
    """If false, training may deal a task's images into new support and query sets under the same `z_G`."""

    def summarise(self, support: SupportSet) -> Tensor:
        """`z_G` [64]. It should depend on the order of neither the images nor the classes."""
        raise NotImplementedError(f"{type(self).__name__} needs a summarise(support) method")


class _OnImages(Encoder):
    """A plain module from preprocessed images [N, 3, H, W] to `z_G`."""

    reads_labels = False

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def summarise(self, support: SupportSet) -> Tensor:
        return self.module(support.images[:])


def as_encoder(module: nn.Module) -> Encoder:
    return module if isinstance(module, Encoder) else _OnImages(module)


class ConstantSetEncoder(Encoder):
    """One learned `z_G` for every task: the control that shows how much adaptation depends on the task."""

    name = "constant"
    reads_labels = False

    def __init__(self) -> None:
        super().__init__()
        self.summary = nn.Parameter(0.3 * torch.randn(SUMMARY_WIDTH))

    def summarise(self, support: SupportSet) -> Tensor:
        return self.summary
