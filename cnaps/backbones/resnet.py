"""ResNets, with FiLM on the norms of every residual block."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cnaps.backbones.base import Backbone, averaged_to, norm_names
from episodes.preprocessing import Preprocessing

ORIGINAL_PREPROCESSING = Preprocessing(84, (0.5, 0.5, 0.5), (0.5, 0.5, 0.5), "meta-dataset")


class FilmResNet(Backbone):
    """A timm or torchvision ResNet, frozen. Stem and shortcut norms get no FiLM.

    Call it with images [N, 3, H, W] and, if wanted, the output of a `FilmAdaptationNetwork`.

    Args:
        net: The ResNet, which is copied. Its classifier is never run.
        preprocessing: What it expects. By default 84 pixels, normalised as for ImageNet.

    Examples:
        >>> import torch
        >>> from torchvision.models import resnet18
        >>> from cnaps import FilmResNet
        >>> FilmResNet(resnet18())(torch.zeros(2, 3, 32, 32)).shape
        torch.Size([2, 512])
    """

    tap_stages = (1, 2)

    def __init__(self, net: nn.Module, preprocessing: Preprocessing | None = None) -> None:
        super().__init__(net, 0, preprocessing)
        self.net.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        stem = len(net.get_submodule("bn1").state_dict()["weight"])
        self.map_widths = (stem, *(len(weights[-1]) for weights in self.film_weights()))
        self.width = self.map_widths[-1]

    def find_film_layers(self) -> list[list[str]]:
        layers = [f"layer{number}" for number in range(1, 5)]
        names = [norm_names(self.net.get_submodule(layer), layer) for layer in layers]
        return [[name for name in stage if "downsample" not in name] for stage in names]

    def stem(self, images: Tensor) -> Tensor:
        activations = images.contiguous(memory_format=torch.channels_last)
        names = ("conv1", "bn1", "act1" if hasattr(self.net, "act1") else "relu", "maxpool")
        conv, norm, activation, pool = map(self.net.get_submodule, names)
        activations = norm(conv(activations))
        if isinstance(activation, nn.ReLU) and isinstance(pool, nn.MaxPool2d):
            # These two commute, and ReLU has a quarter of the work after the pool.
            return F.relu(pool(activations))
        return pool(activation(activations))

    def stage(self, index: int, activations: Tensor) -> Tensor:
        return self.net.get_submodule(f"layer{index + 1}")(activations)

    def pool(self, activations: Tensor) -> Tensor:
        return activations.mean((2, 3))

    def shrink(self, images: Tensor) -> Tensor:
        return averaged_to(images, 42)


def original_resnet() -> FilmResNet:
    """The original implementation's ResNet-18, with a 5×5 stem and no max-pool. Its weights are random."""
    from timm.models.resnet import resnet18

    net: Any = resnet18(num_classes=0)
    net.conv1 = nn.Conv2d(3, 64, kernel_size=5, stride=2, padding=1, bias=False)
    net.maxpool = nn.Identity()
    return FilmResNet(net, ORIGINAL_PREPROCESSING)
