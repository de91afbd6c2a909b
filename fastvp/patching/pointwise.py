"""1x1 convolutions as matrix products, in the cases where PyTorch's CPU kernels are slow."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from fastvp.csrc.runtime import cpu
from fastvp.ops.core.checks import compute_dtype
from fastvp.ops.linear.mlp import mlp
from fastvp.patching.convolution import Convolution, ConvolutionReplacement
from fastvp.patching.replacement import convolved_layout

#: oneDNN pads the outputs to whole vectors, which up to this many is most of its work.
FEW_OUTPUTS = 4
#: With fewer values in the input, the time goes to the call and not to the arithmetic.
SMALLEST = 2**16
#: From this many inputs and outputs, the product outweighs the copies that change the layout.
WIDE = 256


@functools.cache
def _mkl_is_slow() -> bool:
    """Whether this is an AMD processor with AVX-512, which MKL leaves unused and our product does not."""
    capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)  # older versions of PyTorch lack it
    name = capabilities().get("cpu_name", "")
    return name.startswith("AMD") and cpu.instruction_set() == "avx512"


def _prefers_linear(x: Tensor, weight: Tensor) -> bool:
    """PyTorch gives a 1x1 convolution to MKL on one thread below a batch of 16, and else to oneDNN."""
    goes_to_mkl = torch.get_num_threads() == 1 and x.shape[0] < 16
    return goes_to_mkl and min(weight.shape[:2]) >= WIDE and _mkl_is_slow()


class Pointwise(ConvolutionReplacement):
    """A 1x1 or 1x1x1 convolution that has few outputs, or is wide."""

    kind = "1x1 convolution"

    @staticmethod
    def recognises(module: Any) -> bool:
        if not isinstance(module, nn.Conv2d | nn.Conv3d) or module.groups != 1:
            return False
        widths = module.out_channels, module.in_channels
        gains = widths[0] <= FEW_OUTPUTS < widths[1] or min(widths) >= WIDE
        return gains and {*module.kernel_size, *module.stride} == {1}

    def serves(self, module: Any, /, *args: Any, **kwargs: Any) -> bool:
        if torch.compiler.is_compiling() or not args or not isinstance(args[0], Tensor):
            return False
        x = args[0]
        if not x.is_cpu or x.numel() < SMALLEST or compute_dtype(x) != torch.float32:
            return False
        gains = module.out_channels <= FEW_OUTPUTS or _prefers_linear(x, module.weight)
        return gains and super().serves(module)

    @staticmethod
    def convolve(call: Convolution) -> Tensor | None:
        x, weight, bias = call.x, call.weight, call.bias
        if {*weight.shape[2:], *call.stride, call.groups} != {1} or any(call.padding):
            return None
        if call.output_padding is not None or weight.shape[1] != x.shape[1]:
            return None
        matrix, layout = weight.flatten(1), convolved_layout(x, weight)
        if _prefers_linear(x, weight):
            pixels = x.movedim(1, -1)
            rows = mlp(pixels.flatten(0, -2), [matrix], [] if bias is None else [bias])
            y = rows.unflatten(0, pixels.shape[:-1]).movedim(-1, 1)
            layout = torch.contiguous_format if x.dim() == 5 else layout  # only oneDNN keeps it in 3D
        elif x.is_contiguous():
            y = torch.bmm(matrix.expand(len(x), -1, -1), x.flatten(2))
            y = (y if bias is None else y + bias[:, None]).unflatten(2, x.shape[2:])
        else:
            return None
        # A copy, so that the result is no view, and has the strides that PyTorch would give it.
        return y.clone(memory_format=layout)
