"""ResNets, with FiLM on the norms of every residual block."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cnaps.networks.backbone import Backbone, Preprocessing, norm_names

ORIGINAL_PREPROCESSING = Preprocessing(84, (0.5, 0.5, 0.5), (0.5, 0.5, 0.5), "meta-dataset")


class FilmResNet(Backbone):
    """A timm or torchvision ResNet, frozen. Stem and shortcut norms get no FiLM.

    Call it with images [N, 3, H, W] and, if wanted, the output of a `FilmAdaptationNetwork`.
    """

    tap_stages = (1, 2)

    def __init__(self, net: nn.Module, preprocessing: Preprocessing | None = None) -> None:
        super().__init__(net.to(memory_format=torch.channels_last), 0, preprocessing)  # type: ignore[call-overload]
        stem = len(net.get_parameter("bn1.weight"))
        self.map_widths = (stem, *(len(weights[-1]) for weights in self.film_weights()))
        self.width = self.map_widths[-1]

    def find_film_layers(self) -> list[list[str]]:
        layers = [f"layer{number}" for number in range(1, 5)]
        names = [norm_names(self.net.get_submodule(layer), layer) for layer in layers]
        return [[name for name in stage if "downsample" not in name] for stage in names]

    def stem(self, images: Tensor) -> Tensor:
        activations = images.contiguous(memory_format=torch.channels_last)
        for name in ("conv1", "bn1", "maxpool"):
            activations = self.net.get_submodule(name)(activations)
        # ReLU commutes with the max-pool, and has a quarter of the work after it.
        return F.relu(activations)

    def stage(self, index: int, activations: Tensor) -> Tensor:
        return self.net.get_submodule(f"layer{index + 1}")(activations)

    def pool(self, activations: Tensor) -> Tensor:
        return activations.mean((2, 3))

    def shrink(self, images: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(images, 42)


def original_resnet() -> FilmResNet:
    """The original implementation's ResNet-18, with a 5×5 stem and no max-pool. Its weights are random."""
    from timm.models.resnet import BasicBlock, ResNet

    net = ResNet(BasicBlock, (2, 2, 2, 2), num_classes=0)
    net.conv1 = nn.Conv2d(3, 64, kernel_size=5, stride=2, padding=1, bias=False)
    net.maxpool = nn.Identity()
    return FilmResNet(net, ORIGINAL_PREPROCESSING)
