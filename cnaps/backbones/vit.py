"""The plain vision transformer of the transformers library."""

from typing import Any

from torch import Tensor

from cnaps.backbones.base import Backbone
from cnaps.backbones.folder import Folder
from cnaps.backbones.transformer import StagedTransformer, block_list_name
from episodes.preprocessing import Preprocessing


class FilmVit(StagedTransformer):
    """A `ViTModel`. Its features are the class token, through the pooler if it has one."""

    has_plain_blocks = True

    def __init__(self, net: Any, preprocessing: Preprocessing) -> None:
        config, blocks = net.config, block_list_name(net)
        width = net.pooler and net.pooler.dense.out_features
        super().__init__(
            net, preprocessing, blocks, "layernorm", config.patch_size, config.hidden_size, width
        )

    def tokens(self, images: Tensor) -> Tensor:
        return self.net.embeddings(images, interpolate_pos_encoding=True)

    def pool(self, activations: Tensor) -> Tensor:
        return activations[:, 0] if self.net.pooler is None else self.net.pooler(activations)


def read_vit(folder: Folder) -> Backbone:
    net = folder.model("ViTModel", optional="pooler")
    return FilmVit(net, folder.preprocessing(Preprocessing(net.config.image_size, (0.5,) * 3, (0.5,) * 3)))
