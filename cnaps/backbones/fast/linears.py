"""Frozen linear layers on the CPU, as 1×1 convolutions.

PyTorch multiplies float32 matrices with MKL and convolves with oneDNN. On AMD processors, oneDNN does the
same sums sooner: by a fifth with AVX2, and in half the time with AVX-512. On Intel's, MKL is faster.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

_DESCRIPTION = Path("/proc/cpuinfo")
PROCESSOR = _DESCRIPTION.read_bytes() if _DESCRIPTION.is_file() else b""
_CONVOLUTION_IS_FASTER = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    and b"AuthenticAMD" in PROCESSOR
)
# With fewer, rearranging the weight costs more than the faster product saves.
_MIN_ROWS = 256


def is_plain_cpu_pass(input: Tensor, weight: Tensor, *other_inputs: torch.dtype) -> bool:
    """Whether a layer runs eagerly on the CPU, with a float32 weight that needs no gradient."""
    return (
        not (torch.compiler.is_compiling() or torch.jit.is_tracing() or torch.is_autocast_enabled("cpu"))
        and isinstance(input, Tensor)
        and input.is_cpu
        and input.dtype in (torch.float32, *other_inputs)
        and weight.dtype == torch.float32
        and not weight.requires_grad
    )


def use_convolved_linears(net: nn.Module) -> None:
    """Switch every linear layer. Their weights and names stay as they are."""
    for layer in net.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = ConvolvedLinear


class ConvolvedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        is_suited = _CONVOLUTION_IS_FASTER and is_plain_cpu_pass(input, weight)
        if not is_suited or input.shape[:-1].numel() < _MIN_ROWS:
            return super().forward(input)
        return _Product.apply(input.flatten(0, -2), weight, self.bias).unflatten(0, input.shape[:-1])


class _Product(torch.autograd.Function):
    """Rows [M, in] to [M, out]. Unlike a convolution, it doesn't keep them for the backward pass."""

    @staticmethod
    def forward(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        pixels = rows.contiguous().view(1, len(rows), 1, -1).permute(0, 3, 1, 2)
        output = torch.mkldnn_convolution(pixels, weight[:, :, None, None], bias, [0, 0], [1, 1], [1, 1], 1)
        # Detached, since autograd forbids in-place changes to a view that a Function returns.
        return output.permute(0, 2, 3, 1).reshape(len(rows), -1).detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, Tensor | None]:
        (gradient,), (weight,) = gradients, ctx.saved_tensors
        of_bias = gradient.sum(0) if ctx.needs_input_grad[2] else None
        return _Product.apply(gradient, weight.T.contiguous(), None), None, of_bias
