"""What the replacements of single convolutions share.

The layer's own forward runs, and only its call of `torch.conv2d` or the like is taken over, with the arguments
that it really passes. So a subclass may mask, standardise or pad as it likes, and nothing can go stale.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastvp.nn.fusion import fusable
from fastvp.ops.core.dispatch import reference_only
from fastvp.patching.replacement import Replacement, fits, has_values

_PLAIN = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_TRANSPOSED = ("input", "weight", "bias", "stride", "padding", "output_padding", "groups", "dilation")
#: Each function's spatial axes, and the order of its arguments.
_FUNCTIONS = {
    torch.conv2d: (2, _PLAIN),
    torch.conv3d: (3, _PLAIN),
    torch.conv_transpose2d: (2, _TRANSPOSED),
    torch.conv_transpose3d: (3, _TRANSPOSED),
}


class Convolution(NamedTuple):
    """One call of a convolution, with a setting for each axis. `output_padding` is None unless it is transposed."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    output_padding: tuple[int, ...] | None


#: Computes a call, or returns None.
Convolve = Callable[[Convolution], Tensor | None]


def same_padding(kernel: Any, dilation: Any) -> tuple[int, ...]:
    """The padding with which an odd kernel keeps the size."""
    return tuple([step * (size // 2) for size, step in zip(kernel, dilation, strict=True)])


def _parse(function: Any, args: Any, kwargs: dict[str, Any]) -> Convolution | None:
    """The call, or None if it is unbatched, unusual or wrong, and so for PyTorch to run or refuse."""
    axes, order = _FUNCTIONS[function]
    given = dict(zip(order, args, strict=False)) | kwargs
    x, weight, bias, groups = given["input"], given["weight"], given.get("bias"), given.get("groups", 1)
    if not (has_values(x) and fits(x, weight, bias) and x.dim() == weight.dim() == axes + 2):
        return None

    def each_axis(name: str, default: int) -> tuple[int, ...]:
        value = given.get(name, default)
        return tuple(value) if isinstance(value, tuple | list) else (value,) * axes

    stride, dilation, padding = each_axis("stride", 1), each_axis("dilation", 1), each_axis("padding", 0)
    if not len(stride) == len(dilation) == len(padding) == axes or min(stride + dilation) < 1:
        return None
    if isinstance(padding[0], str):
        if given["padding"] != "same" or max(stride) > 1:
            return None
        padding = same_padding(weight.shape[2:], dilation)
    output_padding = each_axis("output_padding", 0) if "output_padding" in order else None
    if output_padding is not None and len(output_padding) != axes:
        return None
    outputs = weight.shape[0] if output_padding is None else weight.shape[1] * groups
    if bias is not None and bias.shape[0] != outputs:
        return None
    return Convolution(x, weight, bias, stride, padding, dilation, groups, output_padding)


def _offer(convolve: Convolve, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Offer a call to `convolve`, and leave it to PyTorch if it is no convolution or that returns None."""
    call = _parse(function, args, kwargs) if function in _FUNCTIONS else None
    result = None if call is None else convolve(call)
    return function(*args, **kwargs) if result is None else result


class _Redirect(TorchFunctionMode):
    """Offers every call of a PyTorch function to `convolve`."""

    def __init__(self, convolve: Convolve) -> None:
        super().__init__()
        self.convolve = convolve

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _offer(self.convolve, func, args, kwargs or {})


class ConvolutionReplacement(Replacement):
    """Runs a layer's own forward, with its convolution on our ops."""

    @staticmethod
    def convolve(call: Convolution) -> Tensor | None:
        """The call's result, in the layout that PyTorch would give it, or None to leave the call to PyTorch."""
        raise NotImplementedError

    def serves(self, module: Any, /, *args: Any, **kwargs: Any) -> bool:
        return not reference_only()

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        base: Any = module._fastvp_base
        if (
            len(args) == 1
            and not kwargs
            and fusable(module, nn.Conv2d, nn.Conv3d)
            and module.padding_mode == "zeros"
        ):
            # PyTorch's own forward makes just this call, and a mode would add to its cost.
            function = torch.conv2d if isinstance(module, nn.Conv2d) else torch.conv3d
            settings = module.stride, module.padding, module.dilation, module.groups
            return _offer(self.convolve, function, (*args, module.weight, module.bias, *settings), {})
        with _Redirect(self.convolve):
            return base.forward(module, *args, **kwargs)
