"""DINOv3 vision transformers."""

from typing import Any

from torch import Tensor, nn

from cnaps.backbones.base import Backbone
from cnaps.backbones.folder import Folder
from cnaps.backbones.transformer import StagedTransformer, block_list_name
from episodes.preprocessing import Preprocessing


class FilmDinov3(StagedTransformer):
    """A `DINOv3ViTModel`. Its features are the class token."""

    def __init__(self, net: Any, preprocessing: Preprocessing) -> None:
        config, blocks = net.config, block_list_name(net)
        super().__init__(net, preprocessing, blocks, "norm", config.patch_size, config.hidden_size)
        self.prefix_tokens = 1 + config.num_register_tokens
        # Its name differs between releases of transformers.
        self.rotary_name = next(name for name, part in net.named_children() if hasattr(part, "inv_freq"))

    def tokens(self, images: Tensor) -> Tensor:
        return self.net.embeddings(images)

    def run_block(self, block: nn.Module, tokens: Tensor) -> Tensor:
        side = self.patch * self.rows(tokens.shape[1] - self.prefix_tokens)
        images = tokens.new_empty(0, 3, side, side)  # only their size is read
        return block(tokens, position_embeddings=self.net.get_submodule(self.rotary_name)(images))


def read_dinov3(folder: Folder) -> Backbone:
    net = folder.model("DINOv3ViTModel")
    return FilmDinov3(net, folder.preprocessing(Preprocessing(net.config.image_size)))
