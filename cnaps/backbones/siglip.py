"""SigLIP's and SigLIP 2's vision towers."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from cnaps.backbones.base import Backbone
from cnaps.backbones.folder import Folder
from cnaps.backbones.text import TextTower
from cnaps.backbones.transformer import StagedTransformer, block_list_name
from episodes.preprocessing import Preprocessing


class FilmSiglip(StagedTransformer):
    """A `SiglipVisionModel` of the transformers library. Its features come from its attention head."""

    prefix_tokens = 0
    has_plain_blocks = True
    # On validation domains it loses 2 points at 160 of its 224 pixels, 7 at 144, and 21 at 112.
    exit_scale = 160 / 224

    def __init__(self, net: Any, preprocessing: Preprocessing) -> None:
        config, tower = net.config, getattr(net, "vision_model", net)  # wrapped in older releases
        blocks = block_list_name(tower)
        super().__init__(
            tower, preprocessing, blocks, "post_layernorm", config.patch_size, config.hidden_size
        )

    def tokens(self, images: Tensor) -> Tensor:
        return self.net.embeddings(images, interpolate_pos_encoding=True)

    def run_block(self, block: nn.Module, tokens: Tensor) -> Tensor:
        return block(tokens, None)

    def pool(self, activations: Tensor) -> Tensor:
        return self.net.head(activations) if self.net.use_head else activations.mean(1)


class FilmNaflex(FilmSiglip):
    """A `Siglip2VisionModel`, which takes patches in place of images. Here they always form a square."""

    def tokens(self, images: Tensor) -> Tensor:
        embeddings, side = self.net.embeddings, images.shape[2] // self.patch
        whole = images[:, :, : side * self.patch, : side * self.patch]
        patches = whole.reshape(-1, 3, side, self.patch, side, self.patch).permute(0, 2, 4, 3, 5, 1)
        # The library resizes the positions for each image, and one resize serves them all.
        grid = embeddings.position_embedding.weight.T.unflatten(1, (embeddings.position_embedding_size, -1))
        positions = F.interpolate(grid[None].float(), (side, side), mode="bilinear", antialias=True)
        tokens = embeddings.patch_embedding(patches.flatten(3).flatten(1, 2))
        return tokens + positions.flatten(2).mT.to(tokens)


def read_siglip(folder: Folder) -> Backbone:
    naflex = folder.model_type.startswith("siglip2")
    family = "Siglip2" if naflex else "Siglip"
    net = folder.model(f"{family}VisionModel")
    size = round(net.config.num_patches**0.5) * net.config.patch_size if naflex else net.config.image_size
    usual = Preprocessing(size, (0.5,) * 3, (0.5,) * 3, "antialias" if naflex else "bicubic")
    backbone = (FilmNaflex if naflex else FilmSiglip)(net, folder.preprocessing(usual))
    if not folder.model_type.endswith("_vision_model") and backbone.net.use_head:
        backbone.text = TextTower(folder, f"{family}TextModel", "pooler_output")
    return backbone
