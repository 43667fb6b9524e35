"""Folders of tiny transformers with random weights, one for each way that a family is published."""

import json
import string
from functools import cache

import pytest
import timm
import torch
import transformers as hf
from safetensors.torch import save_file

TOWER = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 32}
VISION = TOWER | {"patch_size": 8, "image_size": 32}
TEXT = TOWER | {"num_hidden_layers": 1, "vocab_size": 60, "max_position_embeddings": 12}
TEXT |= {"bos_token_id": 58, "eos_token_id": 59, "pad_token_id": 59}
NAFLEX = TOWER | {"patch_size": 8, "num_patches": 16}
BUILDERS = {
    "dinov2": lambda: hf.Dinov2Model(hf.Dinov2Config(**VISION, layerscale_value=0.5)),
    "registers": lambda: hf.Dinov2WithRegistersModel(hf.Dinov2WithRegistersConfig(**VISION)),
    "dinov3": lambda: hf.DINOv3ViTModel(hf.DINOv3ViTConfig(**VISION, num_register_tokens=2)),
    "siglip": lambda: hf.SiglipModel(hf.SiglipConfig(vision_config=VISION, text_config=TEXT)),
    "siglip tower": lambda: hf.SiglipVisionModel(hf.SiglipVisionConfig(**VISION)),
    "naflex": lambda: hf.Siglip2Model(hf.Siglip2Config(vision_config=NAFLEX, text_config=TEXT)),
    "clip": lambda: hf.CLIPModel(hf.CLIPConfig(vision_config=VISION, text_config=TEXT, projection_dim=12)),
    "clip tower": lambda: hf.CLIPVisionModel(hf.CLIPVisionConfig(**VISION)),
    "vit": lambda: hf.ViTModel(hf.ViTConfig(**VISION)),
    "vit classifier": lambda: hf.ViTForImageClassification(hf.ViTConfig(**VISION)),
}
TIMM = {
    "timm": {},
    "timm averaging": {"global_pool": "avg", "class_token": False, "reg_tokens": 2, "pre_norm": True},
}


def write_tokenizer(folder):
    pieces = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    pieces += [*"012345", "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    hf.CLIPTokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """By name, a folder and the library's own model that it holds. Don't change either."""

    @cache
    def build(name):
        folder = tmp_path_factory.mktemp(name.replace(" ", "_"))
        arguments = {"embed_dim": 16, "depth": 4, "num_heads": 2, "patch_size": 8, "img_size": 32}
        with torch.random.fork_rng(), torch.no_grad():
            torch.manual_seed(0)
            if name in TIMM:
                arguments |= TIMM[name]
                net = timm.create_model("vit_tiny_patch16_224", num_classes=0, **arguments)
            else:
                net = BUILDERS[name]()
            for parameter in net.parameters():  # norms and biases start out too plain to show a mistake
                parameter += 0.1 * torch.randn_like(parameter)
        if name in TIMM:
            pretrained = net.pretrained_cfg | {"input_size": [3, 32, 32]}
            config = {"architecture": "vit_tiny_patch16_224", "model_args": arguments}
            (folder / "config.json").write_text(json.dumps(config | {"pretrained_cfg": pretrained}))
            save_file(net.state_dict(), folder / "model.safetensors")
        else:
            net.save_pretrained(folder)
        if name in ("siglip", "naflex", "clip"):
            write_tokenizer(folder)
        return folder, net.eval()

    return build
