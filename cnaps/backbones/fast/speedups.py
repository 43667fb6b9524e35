"""Every speed-up of a backbone is applied here.

`speed_up` and `pass_size` change results by the rounding of the chosen precision alone, and are always on.
`fast_version` rounds more coarsely, and is what `fast` turns on.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cnaps.backbones.base import Backbone
from cnaps.backbones.digests import identity
from cnaps.backbones.fast.fused import fused_stage
from cnaps.backbones.fast.int8 import Int8Product
from cnaps.backbones.fast.kernels import QuickKernels
from cnaps.backbones.fast.linears import PROCESSOR, ConvolvedLinear, use_convolved_linears
from cnaps.backbones.fast.rounded import HalfProduct, use_product
from cnaps.backbones.fast.winograd import use_winograd
from cnaps.backbones.resnet import FilmResNet
from cnaps.backbones.transformer import StagedTransformer
from cnaps.compute.sharing import snapshot_of

# The activations of this many tokens fit in a core's cache.
_TOKENS_PER_THREAD = 520
# bfloat16 products are bound by reading the weights, so they want larger batches.
_MORE_IN_BFLOAT16 = 4
# The first blocks stay in floats under int8.
_FLOAT_BLOCKS = 1
_WIDE = 768
# Before Zen 3, which brought VAES, AMD's processors multiply bytes no quicker than floats.
_HAS_SLOW_INTEGERS = b"AuthenticAMD" in PROCESSOR and b" vaes" not in PROCESSOR


def quickest_rounding(channels: int = 0) -> str | None:
    """The coarse number format that pays on this processor, for linear layers of this width."""
    vectors = torch.backends.cpu.get_cpu_capability()
    if not (torch.backends.mkldnn.is_available() and vectors.startswith("AVX")):
        return None
    # bfloat16 beats int8, whose scales take several passes over the rows.
    has_bfloat16 = vectors == "AVX512" and torch.cpu._is_avx512_bf16_supported()  # noqa: SLF001
    if has_bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported():  # noqa: SLF001
        return "bfloat16"
    if _HAS_SLOW_INTEGERS:
        return None
    # With AVX-512 but no VNNI, int8 is so little quicker than float32 that only wide layers gain.
    return "int8" if vectors == "AVX2" or torch.cpu._is_vnni_supported() or channels >= _WIDE else None  # noqa: SLF001


def speed_up(backbone: Backbone) -> None:
    """Switch the layers of a ResNet, or of any network from a library, in place."""
    if isinstance(backbone, FilmResNet):
        use_winograd(backbone.net)
    elif backbone.origin and backbone.origin.sha256:
        use_convolved_linears(backbone.net)
        if isinstance(backbone, StagedTransformer):
            backbone.shortcut = fused_stage


def pass_size(backbone: Backbone, images: Tensor) -> int:
    """How many of these images [N, 3, S, S] to run at once, where no gradient is needed."""
    if not (isinstance(backbone, StagedTransformer) and images.is_cpu):
        return len(images)
    tokens = max(1, images.shape[2] // backbone.patch) ** 2
    room = _TOKENS_PER_THREAD * (_MORE_IN_BFLOAT16 if backbone.rounding == "bfloat16" else 1)
    return max(1, room * torch.get_num_threads() // tokens)


class FastVersions:
    """Keeps a backbone's `fast_version` for as long as its weights and their place stay the same."""

    def __init__(self) -> None:
        self._kept: dict[tuple, Backbone] = {}

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), ()

    def of(self, backbone: Backbone) -> Backbone:
        weights = list(backbone.parameters())
        if any(weight.requires_grad for weight in weights):
            return backbone
        key = (identity(backbone), weights[0].device)
        if key not in self._kept:
            self._kept = {key: fast_version(backbone)}
        return self._kept[key]


def fast_version(backbone: Backbone) -> Backbone:
    """A view of the backbone with the quickest arithmetic that this machine has for it."""
    fast, weight = snapshot_of(backbone), next(backbone.parameters())
    fast.is_fast = True
    may_round = weight.is_cpu and weight.dtype == torch.float32
    if not isinstance(fast, StagedTransformer):
        fast.prefers_half = may_round and quickest_rounding() == "bfloat16"
        return fast
    fast.rounding = quickest_rounding(fast.map_widths[-1]) if may_round else None
    if fast.rounding == "bfloat16":
        for layer in _linears(fast):
            use_product(layer, HalfProduct(layer))
    elif fast.rounding == "int8":
        _use_int8(fast)
    if weight.is_cpu:
        fast.shortcut = _quick_stage
    return fast


def _quick_stage(backbone: StagedTransformer, stage: int, tokens: Tensor) -> Tensor:
    with QuickKernels():
        return backbone.run_blocks(stage, tokens)


def _linears(backbone: StagedTransformer, first_block: int = 0) -> list[nn.Linear]:
    blocks = backbone.net.get_submodule(backbone.blocks_name)[first_block:]
    return [layer for layer in blocks.modules() if type(layer) in (nn.Linear, ConvolvedLinear)]


def _use_int8(backbone: StagedTransformer) -> None:
    def switch(layer: nn.Linear, inputs: tuple[Tensor], _: Tensor) -> None:
        use_product(layer, Int8Product(layer, inputs[0].flatten(0, -2)))

    # Each layer is switched after it has run, so that later ones are calibrated on float activations.
    hooks = [layer.register_forward_hook(switch) for layer in _linears(backbone, _FLOAT_BLOCKS)]
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        backbone(_calibration_images(backbone))
    for hook in hooks:
        hook.remove()


def _calibration_images(backbone: Backbone) -> Tensor:
    """Clouds of colour and a line drawing, [2, 3, S, S], which show each channel's usual range.

    With the task's own images in their place, features couldn't be cached or a classifier be stored.
    """
    settings, generator = backbone.preprocessing, torch.Generator().manual_seed(0)
    clouds = torch.zeros(2, 3, settings.image_size, settings.image_size)
    for side in (3, 7, 14, 28, 56, 112):
        colour, grey = (torch.randn(2, channels, side, side, generator=generator) for channels in (3, 1))
        clouds += F.interpolate(colour / 2 + grey, settings.image_size, mode="bicubic") / side**0.4
    cards = torch.stack([clouds[0].sigmoid(), (clouds[1, :1].abs() > 0.15).float().expand(3, -1, -1)])
    return (cards - torch.tensor(settings.mean)[:, None, None]) / torch.tensor(settings.std)[:, None, None]
