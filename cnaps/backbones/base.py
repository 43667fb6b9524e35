"""The interface between a frozen feature extractor and the rest of the model."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cnaps.compute.sharing import swap_tensor, view_of
from cnaps.config.parts import Part, part_arguments
from episodes.preprocessing import Preprocessing

_NORMS = (nn.BatchNorm2d, nn.LayerNorm, nn.GroupNorm)
_FEWEST_WEIGHTS = 1_000_000


class Film(NamedTuple):
    """The scale γ and the shift β, each [channels], that follow one norm layer."""

    gamma: Tensor
    beta: Tensor


@dataclass(frozen=True)
class Origin:
    """Where a backbone came from.

    Attributes:
        name: A hub name, a folder, "original", or the name of a class.
        sha256: Of the weights file, where one can be found again by `name`.
        checksum: Of the weights in memory as they were loaded, which shows if they were changed since.
        revision: The hub's commit.
        files: Those that it was read from.
    """

    name: str
    sha256: str | None = None
    checksum: int | None = None
    revision: str | None = None
    files: Sequence[str] = ()


StageInputs = Callable[[int], Tensor]
Films = Iterable[Sequence[Film]]


class Backbone(Part, nn.Module):
    """A frozen network from images [N, 3, H, W] to features [N, width], with FiLM on its norm layers.

    This class takes any such network as one stage. Subclasses that can run theirs stage by stage also get
    autoregressive FiLM, a cheaper set encoder, and features from the middle stages.

    Args:
        net: The network, which is left as it is. `self.net` is a frozen copy that stays in eval mode.
        width: The number of its features.
        preprocessing: What it expects. By default 84 pixels, normalised as for ImageNet.

    Attributes:
        companions: Further backbones, whose views join this one's. They get no FiLM.

    Examples:
        >>> import torch
        >>> from torch import nn
        >>> from cnaps import Backbone
        >>> net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        >>> Backbone(net, width=8)(torch.zeros(2, 3, 84, 84)).shape
        torch.Size([2, 8])
    """

    pretrained: bool = True
    """False for a network whose weights start out random, and so need training."""

    map_widths: tuple[int, ...] = ()
    """Channels of the stem's output and of each stage's. Empty where the stages are hidden."""

    tap_stages: tuple[int, ...] = ()
    """The stages whose maps the head may read beside the final features."""

    fixed_size: bool = False
    """Whether the network works at its preprocessing's image size only."""

    exit_scale: float = 0.5
    """The share of an image's side at which the network still answers the easy queries."""

    is_fast: bool = False
    """Whether its graph computes in int8, whose features differ a little from the plain ones."""

    has_class_token: bool = False

    known_identity: str | None = None
    """That of the backbone which this one only stands in for."""

    origin: Any = None
    """Set by whatever loaded the weights, so that a saved file can refer to them."""

    text: Callable[[Sequence[str]], Tensor] | None = None
    """The text tower behind `embed_text`. It is no submodule, so it is never moved, trained or saved."""

    is_known: bool = False
    """Whether it came from a library's folder or a saved file, and so needs no trial."""

    _builds_net = False  # true where nobody else holds the network, which then needs no copy

    def __init__(self, net: nn.Module, width: int, preprocessing: Preprocessing | None = None) -> None:
        super().__init__()
        # A subclass whose arguments are plain values has built the network, and may hold on to its parts.
        is_own = self._builds_net or part_arguments(self) is not None
        self.net = (net if is_own else copy.deepcopy(net)).eval().requires_grad_(False)
        self.companions: Any = nn.ModuleList()
        self.width = width
        self.preprocessing = preprocessing or Preprocessing()
        self.film_layers = self.find_film_layers()
        for norm in self.net.modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.register_forward_pre_hook(_contiguous_on_mps)

    def find_film_layers(self) -> list[list[str]]:
        """Names of the norm layers that get FiLM, a list for each stage."""
        return [norm_names(self.net)]

    def stem(self, images: Tensor) -> Tensor:
        """Preprocessed images [N, 3, H, W] as the first stage's input."""
        return images

    def stage(self, index: int, activations: Tensor) -> Tensor:
        """Run one stage on the output of the stem, or of the stage before."""
        return self.net(activations)

    def pool(self, activations: Tensor) -> Tensor:
        """The last stage's output as features [N, width]. Pooled maps [N, width, 1, 1] are flattened."""
        is_pooled = isinstance(activations, Tensor) and activations.shape[2:] == (1, 1)
        return activations.flatten(1) if is_pooled else activations

    def as_map(self, activations: Tensor) -> Tensor:
        """The stem's or a stage's output as [N, C, H, W]."""
        return activations

    def positions(self, activations: Tensor) -> Tensor:
        """The part of a stage's output that lies on the image, as a view [N, C, H, W] of the same memory."""
        return self.as_map(activations)

    def class_token(self, activations: Tensor) -> Tensor | None:
        """The class token [N, C] in a stage's output, if the network has one."""
        return None

    def shrink(self, images: Tensor) -> Tensor:
        """The smaller images that the set encoder reads."""
        return images

    @property
    def is_tiny(self) -> bool:
        """Whether torch runs it so quickly that no graph would pay."""
        return sum(weight.numel() for weight in self.parameters()) < _FEWEST_WEIGHTS

    @property
    def has_text(self) -> bool:
        return self.text is not None

    def embed_text(self, texts: Sequence[str]) -> Tensor:
        """Unit vectors [n, width] that are comparable with the frozen backbone's features."""
        if self.text is None:
            raise ValueError(
                "this backbone has no text tower, so it can't read class names: use a SigLIP or CLIP "
                "backbone, such as that of the model siglip-base"
            )
        if isinstance(texts, str) or not texts or not all(isinstance(text, str) for text in texts):
            raise ValueError(f"texts must be a list of one or more strings, not {texts!r}")
        return self.text(texts).to(next(self.parameters()))

    def own_network(self) -> "Backbone":
        """One whose layers are really there, which an outline's aren't."""
        return self

    def with_companions(self, companions: Iterable["Backbone"]) -> Self:
        """A view, since other models may share this backbone."""
        joined = view_of(self)
        joined.companions = nn.ModuleList(each.with_companions([]) for each in companions)
        return joined

    def opened(self) -> "Backbone":
        """`own_network`, with the companions' too."""
        return self.own_network().with_companions(each.own_network() for each in self.companions)

    def own_state(self) -> dict[str, Tensor]:
        """The state dict without the companions'."""
        return {
            name: value for name, value in self.state_dict().items() if not name.startswith("companions.")
        }

    @property
    def stages(self) -> int:
        return len(self.film_layers)

    def film_weights(self) -> list[list[Tensor]]:
        """The weight [channels] of every norm layer that gets FiLM, a list for each stage."""
        return [[attrgetter(f"{name}.weight")(self.net) for name in names] for names in self.film_layers]

    def fold_film(self, stage: int, film: Sequence[Film]) -> None:
        """Fold one stage's FiLM into its norms, in place: γ(w·x̂ + b) + β = (γw)·x̂ + (γb + β)."""
        norms: list[Any] = list(map(self.net.get_submodule, self.film_layers[stage]))
        given, needed = [torch.as_tensor(gamma).numel() for gamma, _ in film], [len(n.weight) for n in norms]
        if len(given) != len(needed) or any(a not in (1, b) for a, b in zip(given, needed, strict=True)):
            raise ValueError(
                f"stage {stage} has norms of {needed} channels, and its FiLM has {given}: "
                "give the generator as a class, and the model builds it for this backbone"
            )
        for norm, (gamma, beta) in zip(norms, film, strict=True):
            swap_tensor(norm, "bias", gamma * norm.bias + beta)
            swap_tensor(norm, "weight", gamma * norm.weight)

    def forward(self, images: Tensor, film: Sequence[Sequence[Film]] = ()) -> Tensor:
        """Features [N, width] of preprocessed images [N, 3, H, W], under each stage's FiLM if given."""
        adapted = view_of(self) if film else self
        for stage, values in enumerate(film):
            adapted.fold_film(stage, values)
        activations = adapted.stem(images)
        for stage in range(self.stages):
            activations = adapted.stage(stage, activations)
        return adapted.pool(activations)

    def train(self, mode: bool = True) -> Self:
        """Running statistics are part of the frozen weights, so the network stays in eval mode."""
        self.training = mode
        return self


def averaged_to(images: Tensor, side: int) -> Tensor:
    """Images [N, C, H, W] as [N, C, side, side], by adaptive average pooling."""
    if images.device.type != "mps":
        return F.adaptive_avg_pool2d(images, side)
    # MPS pools only to a size that divides the input's.
    rows, columns = (F.adaptive_avg_pool1d(torch.eye(size), side).to(images) for size in images.shape[2:])
    return rows.T @ images @ columns


def norm_names(net: nn.Module, prefix: str = "") -> list[str]:
    """The batch, layer and group norms in `net` that have a scale and a shift for each channel."""
    return [
        name
        for name, module in net.named_modules(prefix=prefix)
        if (isinstance(module, _NORMS) or is_frozen_norm(module))
        and getattr(getattr(module, "bias", None), "ndim", 0) == 1
    ]


def is_frozen_norm(module: nn.Module) -> bool:
    """torchvision, timm and transformers each have their own class, with no base in common."""
    return any("FrozenBatchNorm" in kind.__name__ for kind in type(module).__mro__)


def _contiguous_on_mps(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Before torch 2.14, batch norm's backward on MPS is wrong for channels_last (pytorch#175189)."""
    return tuple(x.contiguous() if x.device.type == "mps" and torch.is_grad_enabled() else x for x in inputs)
