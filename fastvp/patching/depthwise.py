"""Depthwise convolutions on the stencil."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from fastvp.ops.depthwise.dwconv2d import dwconv2d
from fastvp.ops.depthwise.dwconv3d import dwconv3d
from fastvp.ops.depthwise.dwconv_transpose import dwconv_transpose2d, dwconv_transpose3d
from fastvp.patching.convolution import Convolution, ConvolutionReplacement, same_padding
from fastvp.patching.errors import UnsupportedError
from fastvp.patching.replacement import convolved_layout


def _dilations(kernel: Any, dilation: Any) -> list[int]:
    """The dilations of the axes on which dilation matters."""
    return [step for size, step in zip(kernel, dilation, strict=True) if size > 1] or [1]


def _refusal(kernel: Any, stride: Any, padding: Any, dilation: Any, transposed: bool) -> str | None:
    """Why the stencil does not compute a depthwise convolution with these settings."""
    dilations, half = _dilations(kernel, dilation), same_padding(kernel, dilation)
    if any(size % 2 == 0 for size in kernel):
        return "its kernel has an even size"
    # TensorFlow's "same" layers pad their input themselves, and then convolve with a stride and no padding.
    if padding not in ("same", half) and (transposed or min(stride) == 1 or any(padding)):
        return "its padding does not keep the size"
    if min(dilations) != max(dilations):
        return "its dilation differs between axes"
    if dilations[0] > 1 and transposed:
        return "it is both transposed and dilated"
    if dilations[0] > 1 and len(kernel) == 3 and (kernel[0] > 1 or stride[0] > 1):
        return "it is dilated in time"
    return None


def _convolve_padded(x: Tensor, call: Convolution) -> Tensor:
    """The call on `x`, with a padding of half the filter."""
    weight, bias, stride = call.weight, call.bias, call.stride
    dilation = _dilations(weight.shape[2:], call.dilation)[0]
    if call.output_padding is not None:
        transposed = dwconv_transpose2d if x.dim() == 4 else dwconv_transpose3d
        return transposed(x, weight, bias, stride, call.output_padding)
    if x.dim() == 4:
        return dwconv2d(x, weight, bias, dilation, stride)
    if dilation > 1:
        return dwconv2d(x, weight.squeeze(2), bias, dilation, stride[1:])
    return dwconv3d(x, weight, bias, stride)


def _convolve_unpadded(call: Convolution, half: tuple[int, ...]) -> Tensor | None:
    """The call with no padding: those outputs of the padded one whose filters lie inside the input."""
    padding: list[int] = []
    crop: list[Any] = [...]
    for size, reach, stride in zip(call.x.shape[2:], half, call.stride, strict=True):
        if size <= 2 * reach:
            return None
        shift = -reach % stride  # zeros in front, which put an output at the first whole filter
        first = (reach + shift) // stride
        padding = [shift, 0, *padding]
        crop.append(slice(first, first + (size - 2 * reach - 1) // stride + 1))
    return _convolve_padded(F.pad(call.x, padding) if any(padding) else call.x, call)[tuple(crop)]


class Depthwise(ConvolutionReplacement):
    """A convolution, transposed or not, with one filter for each channel."""

    kind = "depthwise convolution"

    def __init__(self, conv: Any) -> None:
        if conv.out_channels != conv.in_channels:
            raise UnsupportedError("it has more than one filter a channel")
        if conv.padding_mode != "zeros":
            raise UnsupportedError(f"its padding mode is {conv.padding_mode!r}, not 'zeros'")
        if reason := _refusal(conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.transposed):
            raise UnsupportedError(reason)
        super().__init__(conv)

    @staticmethod
    def recognises(module: Any) -> bool:
        kinds = nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d | nn.ConvTranspose3d
        return isinstance(module, kinds) and module.groups == module.in_channels > 1

    @staticmethod
    def convolve(call: Convolution) -> Tensor | None:
        x, weight, kernel, extra = call.x, call.weight, call.weight.shape[2:], call.output_padding
        if weight.shape[:2] != (x.shape[1], 1) or call.groups != x.shape[1]:
            return None
        if _refusal(kernel, call.stride, call.padding, call.dilation, extra is not None):
            return None
        if extra is not None and any(n >= step for n, step in zip(extra, call.stride, strict=True)):
            return None
        half = same_padding(kernel, call.dilation)
        y = _convolve_padded(x, call) if call.padding == half else _convolve_unpadded(call, half)
        return None if y is None else y.contiguous(memory_format=convolved_layout(x, weight))
