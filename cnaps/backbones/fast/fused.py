"""A transformer's blocks wholly in bfloat16, in few kernels.

A GPU spends most of a block moving activations, and autocast adds a cast around every layer. Here the
queries, keys and values come from one product, GELU runs inside another, and layer scales join the weights.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cnaps.backbones.transformer import StagedTransformer

# The tanh and erf kinds differ by less than bfloat16 shows.
_GELUS = ("gelu", "gelu_new", "gelu_pytorch_tanh")


def fused_stage(backbone: StagedTransformer, stage: int, tokens: Tensor) -> Tensor:
    """`backbone.run_blocks`, fused if it runs under autocast and nothing needs the separate layers."""
    kind = tokens.device.type
    is_inference = not (torch.is_grad_enabled() or torch.compiler.is_compiling())
    if not (is_inference and kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)):
        return backbone.run_blocks(stage, tokens)
    blocks = [backbone.net.get_submodule(name) for name in backbone.block_names(stage)]
    if not (backbone.has_plain_blocks and all(map(_is_untouched, blocks)) and _has_gelu(backbone)):
        return backbone.run_blocks(stage, tokens)
    with torch.autocast(kind, enabled=False):
        tokens = tokens.bfloat16()
        for block in blocks:
            tokens = _block(block, backbone.net.config.num_attention_heads, tokens)
    return tokens


def _has_gelu(backbone: StagedTransformer) -> bool:
    config = backbone.net.config
    return config.hidden_act in _GELUS and not getattr(config, "use_swiglu_ffn", False)


def _is_untouched(block: nn.Module) -> bool:
    """False if a layer is hooked, patched as in sampling, or replaced as by LoRA."""
    parts = list(block.modules())
    libraries = ("torch.nn.modules", "transformers.", "cnaps.")
    return sum(isinstance(part, nn.Linear) for part in parts) == 6 and not any(
        part._forward_hooks  # noqa: SLF001
        or part._forward_pre_hooks  # noqa: SLF001
        or vars(part).keys() & {"forward", "weight"}
        or not type(part).__module__.startswith(libraries)
        for part in parts
    )


def _block(block: nn.Module, heads: int, tokens: Tensor) -> Tensor:
    # Their names differ between families and releases, but the first three always sort as key, query, value.
    linears = {name: part for name, part in block.named_modules() if isinstance(part, nn.Linear)}
    key, query, value = (linears.pop(name) for name in sorted(list(linears)[:3]))
    output, up, down = linears.values()
    first, second = (part for part in block.modules() if isinstance(part, nn.LayerNorm))
    scales = [each for name, each in block.named_parameters() if name.endswith("lambda1")]

    projected = F.linear(_normalised(first, tokens), *_weights([query, key, value]))
    attended = F.scaled_dot_product_attention(*projected.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4))
    tokens = tokens + F.linear(attended.transpose(1, 2).flatten(2), *_weights([output], *scales[:1]))
    weight, bias = _weights([up])
    rows = _normalised(second, tokens).flatten(0, 1)
    hidden = torch._addmm_activation(bias, rows, weight.T, use_gelu=True)  # noqa: SLF001
    return tokens + F.linear(hidden, *_weights([down], *scales[1:])).view_as(tokens)


def _normalised(norm: nn.LayerNorm, tokens: Tensor) -> Tensor:
    return F.layer_norm(tokens, norm.normalized_shape, norm.weight.bfloat16(), norm.bias.bfloat16(), norm.eps)


def _weights(layers: Sequence[nn.Linear], scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The weight and bias in bfloat16 of one layer that does these layers' work, times `scale` [out]."""
    weight = torch.cat([layer.weight for layer in layers])
    bias = torch.cat(
        [each.weight.new_zeros(len(each.weight)) if each.bias is None else each.bias for each in layers]
    )
    if scale is not None:
        weight, bias = weight * scale[:, None], bias * scale
    return weight.bfloat16(), bias.bfloat16()
