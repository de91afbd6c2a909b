"""Depthwise convolutions on the stencil."""

from typing import Any

from torch import Tensor, nn

from fastvp.ops.depthwise.dwconv2d import dwconv2d
from fastvp.ops.depthwise.inception_dwconv3d import inception_dwconv3d
from fastvp.patching.convolution import Convolution, ConvolutionReplacement, same_padding
from fastvp.patching.errors import UnsupportedError
from fastvp.patching.replacement import convolved_layout


def _dilations(kernel: Any, dilation: Any) -> list[int]:
    """The dilations of the axes on which dilation matters."""
    return [step for size, step in zip(kernel, dilation, strict=True) if size > 1] or [1]


def _refusal(kernel: Any, stride: Any, padding: Any, dilation: Any) -> str | None:
    """Why the stencil does not compute a depthwise convolution with these settings."""
    dilations = _dilations(kernel, dilation)
    if max(stride) > 1:
        return "its stride is not 1"
    if any(size % 2 == 0 for size in kernel):
        return "its kernel has an even size"
    if padding not in ("same", same_padding(kernel, dilation)):
        return "its padding does not keep the size"
    if min(dilations) != max(dilations):
        return "its dilation differs between axes"
    if len(kernel) == 3 and kernel[0] > 1 and dilations[0] > 1:
        return "it is dilated in time"
    return None


class Depthwise(ConvolutionReplacement):
    """A convolution with one filter for each channel."""

    kind = "depthwise convolution"

    def __init__(self, conv: Any) -> None:
        if conv.out_channels != conv.in_channels:
            raise UnsupportedError("it has more than one filter a channel")
        if conv.padding_mode != "zeros":
            raise UnsupportedError(f"its padding mode is {conv.padding_mode!r}, not 'zeros'")
        if reason := _refusal(conv.kernel_size, conv.stride, conv.padding, conv.dilation):
            raise UnsupportedError(reason)
        super().__init__(conv)

    @staticmethod
    def recognises(module: Any) -> bool:
        return isinstance(module, nn.Conv2d | nn.Conv3d) and module.groups == module.in_channels > 1

    @staticmethod
    def convolve(call: Convolution) -> Tensor | None:
        x, weight, bias, kernel = call.x, call.weight, call.bias, call.weight.shape[2:]
        if weight.shape[:2] != (x.shape[1], 1) or call.groups != x.shape[1] or call.output_padding:
            return None
        if _refusal(kernel, call.stride, call.padding, call.dilation):
            return None
        dilation = _dilations(kernel, call.dilation)[0]
        if x.dim() == 4:
            y = dwconv2d(x, weight, bias, dilation)
        elif dilation > 1:
            y = dwconv2d(x, weight.squeeze(2), bias, dilation)
        else:
            y = inception_dwconv3d(x, [weight], [bias])
        return y.contiguous(memory_format=convolved_layout(x, weight))
