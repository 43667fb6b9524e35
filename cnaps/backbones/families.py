"""The vision transformers of the transformers library: DINOv2, DINOv3, ViT, CLIP and SigLIP."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from cnaps.backbones.folder import Folder
from cnaps.backbones.text import TextTower
from cnaps.backbones.transformer import StagedTransformer
from episodes.preprocessing import Preprocessing

_HALF = (0.5, 0.5, 0.5)
_CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
_CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
_DINOV2_CROP = Preprocessing(224, resize="crop-bicubic")


class _Family(StagedTransformer):
    """A subclass opens a folder of its `model_type`. `usual` serves where the folder has no preprocessing."""

    def __init__(
        self, folder: Folder, net: Any, usual: Preprocessing, final_norm: str, width: int | None = None
    ) -> None:
        # Where a model keeps its blocks differs between releases of the library.
        blocks = next(name for name, part in net.named_modules() if isinstance(part, nn.ModuleList))
        patch, channels = net.config.patch_size, net.config.hidden_size
        super().__init__(net, folder.preprocessing(usual), blocks, final_norm, patch, channels, width)

    def tokens(self, images: Tensor) -> Tensor:
        return self.net.embeddings(images)


class FilmDinov2(_Family):
    """With registers or without. Its features are the class token."""

    def __init__(self, folder: Folder) -> None:
        has_registers = folder.model_type == "dinov2_with_registers"
        net = folder.model("Dinov2WithRegistersModel" if has_registers else "Dinov2Model")
        crop = replace(_DINOV2_CROP, image_size=min(_DINOV2_CROP.image_size, net.config.image_size))
        whole = Preprocessing(8 * net.config.patch_size)
        super().__init__(folder, net, crop if has_registers else whole, "layernorm")
        self.prefix_tokens = 1 + getattr(net.config, "num_register_tokens", 0)
        # The whole image in 8×8 patches is a quarter of the crop's work, and suits the shipped model.
        own = self.preprocessing
        if not has_registers and (own.image_size, own.resize) == (
            _DINOV2_CROP.image_size,
            _DINOV2_CROP.resize,
        ):
            self.preprocessing = replace(whole, mean=own.mean, std=own.std)


class FilmDinov3(_Family):
    """Its features are the class token."""

    def __init__(self, folder: Folder) -> None:
        net = folder.model("DINOv3ViTModel")
        super().__init__(folder, net, Preprocessing(net.config.image_size), "norm")
        self.prefix_tokens = 1 + net.config.num_register_tokens
        # Its name differs between releases of transformers.
        self.rotary_name = next(name for name, part in net.named_children() if hasattr(part, "inv_freq"))

    def run_block(self, block: nn.Module, tokens: Tensor) -> Tensor:
        side = self.patch * self.rows(tokens.shape[1] - self.prefix_tokens)
        images = tokens.new_empty(0, 3, side, side)  # only their size is read
        return block(tokens, position_embeddings=self.net.get_submodule(self.rotary_name)(images))


class FilmVit(_Family):
    """Its features are the class token, through the pooler if it has one."""

    def __init__(self, folder: Folder) -> None:
        net = folder.model("ViTModel", optional="pooler")
        usual = Preprocessing(net.config.image_size, _HALF, _HALF)
        super().__init__(folder, net, usual, "layernorm", net.pooler and net.pooler.dense.out_features)

    def tokens(self, images: Tensor) -> Tensor:
        return self.net.embeddings(images, interpolate_pos_encoding=True)

    def pool(self, activations: Tensor) -> Tensor:
        return activations[:, 0] if self.net.pooler is None else self.net.pooler(activations)


class FilmClip(_Family):
    """Its features are the class token, through the projection if it has one."""

    def __init__(self, folder: Folder) -> None:
        # Both towers project to the width that the whole model's config gives, whatever their own say.
        shared = {"projection_dim": folder.config.get("projection_dim", 512)}
        net = folder.model("CLIPVisionModelWithProjection", optional="visual_projection", **shared)
        usual = Preprocessing(net.config.image_size, _CLIP_MEAN, _CLIP_STD, "crop-bicubic")
        width = net.visual_projection and net.visual_projection.out_features
        super().__init__(folder, net, usual, "vision_model.post_layernorm", width)
        if folder.model_type == "clip" and width:
            self.text = TextTower(folder, "CLIPTextModelWithProjection", "text_embeds", **shared)

    def tokens(self, images: Tensor) -> Tensor:
        tower = self.net.vision_model
        return tower.pre_layrnorm(tower.embeddings(images, interpolate_pos_encoding=True))

    def run_block(self, block: nn.Module, tokens: Tensor) -> Tensor:
        return block(tokens, None)

    def pool(self, activations: Tensor) -> Tensor:
        projection = self.net.visual_projection
        return activations[:, 0] if projection is None else projection(activations[:, 0])


class FilmSiglip(_Family):
    """SigLIP, and SigLIP 2 at a fixed size. Its features come from its attention head."""

    prefix_tokens = 0
    # On validation domains it loses 2 points at 160 of its 224 pixels, 7 at 144, and 21 at 112.
    exit_scale = 160 / 224

    def __init__(self, folder: Folder) -> None:
        is_naflex = folder.model_type.startswith("siglip2")
        family = "Siglip2" if is_naflex else "Siglip"
        net = folder.model(f"{family}VisionModel")
        size = (
            round(net.config.num_patches**0.5) * net.config.patch_size if is_naflex else net.config.image_size
        )
        usual = Preprocessing(size, _HALF, _HALF, "antialias" if is_naflex else "bicubic")
        tower = getattr(net, "vision_model", net)  # wrapped in older releases
        super().__init__(folder, tower, usual, "post_layernorm")
        if not folder.model_type.endswith("_vision_model") and tower.use_head:
            self.text = TextTower(folder, f"{family}TextModel", "pooler_output")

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
        return tokens + positions.flatten(2).transpose(1, 2).to(tokens)


FAMILIES = {
    "dinov2": FilmDinov2,
    "dinov2_with_registers": FilmDinov2,
    "dinov3_vit": FilmDinov3,
    "siglip": FilmSiglip,
    "siglip2": FilmNaflex,
    "clip": FilmClip,
    "vit": FilmVit,
}
