"""timm's models: its ResNets and ViTs stage by stage, and any other as one stage."""

import math
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from cnaps.backbones.base import Backbone, norm_names
from cnaps.backbones.folder import RESIZES, WEIGHTS, Folder
from cnaps.backbones.resnet import FilmResNet
from cnaps.backbones.transformer import STAGES, StagedTransformer
from cnaps.storage.container import Tensors
from episodes.preprocessing import Preprocessing


class FilmTimmVit(StagedTransformer):
    """A `VisionTransformer` of timm. Its features are what its classifier would read."""

    def __init__(self, net: Any, preprocessing: Preprocessing) -> None:
        patch = preprocessing.image_size // net.patch_embed.grid_size[1]
        patch = patch if getattr(net.patch_embed, "dynamic_img_pad", True) else net.patch_embed.patch_size[1]
        super().__init__(net, preprocessing, "blocks", "norm", patch, net.embed_dim)
        self.prefix_tokens = net.num_prefix_tokens

    def find_film_layers(self) -> list[list[str]]:
        stages = super().find_film_layers()
        stages[-1] += norm_names(self.net.fc_norm, "fc_norm")  # the final norm of those that average tokens
        return stages

    def stem(self, images: Tensor) -> Tensor:
        """Images are padded or cut to whole patches, so any shape will do."""
        if not getattr(self.net.patch_embed, "dynamic_img_pad", True):
            images = images[
                ...,
                : images.shape[2] // self.patch * self.patch,
                : images.shape[3] // self.patch * self.patch,
            ]
        return self.net.norm_pre(self.net._pos_embed(self.net.patch_embed(images)))  # noqa: SLF001

    def rows(self, patches: int) -> int:
        """Tokens don't tell an oblong image's shape, so its patches count as one row."""
        side = math.isqrt(patches)
        return side if side * side == patches else 1

    def pool(self, activations: Tensor) -> Tensor:
        return self.net.forward_head(activations)

    @property
    def has_class_token(self) -> bool:  # type: ignore[override]
        return self.net.has_class_token

    def as_one_stage(self) -> Backbone:
        """The same network, laid out as in files that don't state their backbone's stages."""
        whole = Backbone(self.net, self.width, self.preprocessing)
        whole.origin, whole.is_known = self.origin, self.is_known
        return whole


def read_timm(folder: Folder) -> Backbone:
    import timm
    from timm.models import ResNet, VisionTransformer

    def create(**options: Any) -> Any:
        # Named as a file, since older releases hand a folder's safetensors to torch.load.
        options["pretrained_cfg_overlay"] = {
            "source": "",
            "file": str(folder.weights[0]),
            "custom_load": False,
        }
        return timm.create_model(f"local-dir:{folder.path}", pretrained=True, num_classes=0, **options)

    if [file.name for file in folder.weights] != [WEIGHTS]:
        raise ValueError(f"a timm model's weights must be in {WEIGHTS}")
    net = create()
    _check_all_loaded(net.state_dict(), folder.weights[0])
    first = next((layer for layer in net.modules() if isinstance(layer, torch.nn.Conv2d)), None)
    if (channels := getattr(net, "in_chans", first.in_channels if first else 3)) != 3:
        raise ValueError(f"this backbone takes images of {channels} channel(s), and all are read as 3")
    config = net.pretrained_cfg
    mean, std, size = tuple(config["mean"]), tuple(config["std"]), config["input_size"][-1]
    if type(net) is ResNet:  # at the size of the few-shot benchmarks, as the shipped model was trained
        return FilmResNet(net, Preprocessing(mean=mean, std=std))
    resize = RESIZES[config["interpolation"] != "bilinear", config.get("crop_mode", "center") == "center"]
    preprocessing, any_size = Preprocessing(size, mean, std, resize), type(net) is VisionTransformer
    if any_size:
        # Where its own side is no multiple of the patch, timm drops the rest, and padding would add patches.
        pads = size % net.patch_embed.patch_size[0] == 0
        net = create(dynamic_img_size=True, dynamic_img_pad=pads)
        staged = FilmTimmVit(net, preprocessing)
        if len(net.blocks) >= STAGES and all(staged.film_layers):
            return staged
    with torch.no_grad():
        width = net.eval()(torch.zeros(1, 3, size, size)).shape[1]
    backbone = Backbone(net, width, preprocessing)
    backbone.fixed_size = bool(config.get("fixed_input_size")) and not any_size
    return backbone


def _check_all_loaded(state: Tensors, path: Path) -> None:
    """Once timm drops a classifier, it lets any other weight be missing too, and leaves that one random."""
    with safe_open(path, "pt") as file:
        stored = set(file.keys())
        spare = [file.get_tensor(name).flatten().float() for name in stored - state.keys()]
    for name in sorted(state.keys() - stored):
        renamed = any(torch.equal(state[name].flatten().float(), tensor) for tensor in spare)
        if not renamed and not name.endswith("num_batches_tracked"):
            raise RuntimeError(f"its weights lack {name}")
