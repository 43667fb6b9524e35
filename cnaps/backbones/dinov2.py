"""DINOv2 vision transformers, with registers or without."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from cnaps.backbones.base import Backbone
from cnaps.backbones.folder import Folder
from cnaps.backbones.transformer import StagedTransformer, block_list_name
from episodes.preprocessing import Preprocessing

_STOCK = Preprocessing(224, resize="crop-bicubic")


class FilmDinov2(StagedTransformer):
    """A `Dinov2Model` or `Dinov2WithRegistersModel`. Its features are the class token."""

    has_plain_blocks = True

    def __init__(self, net: Any, preprocessing: Preprocessing) -> None:
        config, blocks = net.config, block_list_name(net)
        super().__init__(net, preprocessing, blocks, "layernorm", config.patch_size, config.hidden_size)
        self.prefix_tokens = 1 + getattr(config, "num_register_tokens", 0)

    def tokens(self, images: Tensor) -> Tensor:
        return self.net.embeddings(images)


def read_dinov2(folder: Folder) -> Backbone:
    net = folder.model("Dinov2Model")
    small = Preprocessing(8 * net.config.patch_size)
    own = folder.preprocessing(small)
    # The stock 224-pixel crop gives way to the whole image in 8×8 patches, a quarter of the work. The shipped
    # model was trained so.
    if (own.image_size, own.resize) == (_STOCK.image_size, _STOCK.resize):
        own = replace(small, mean=own.mean, std=own.std)
    return FilmDinov2(net, own)


def read_dinov2_with_registers(folder: Folder) -> Backbone:
    net = folder.model("Dinov2WithRegistersModel")
    usual = replace(_STOCK, image_size=min(_STOCK.image_size, net.config.image_size))
    return FilmDinov2(net, folder.preprocessing(usual))
