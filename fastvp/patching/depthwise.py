"""Depthwise `nn.Conv2d` and `nn.Conv3d` on the stencil."""

from typing import Any

from torch import Tensor, nn

from fastvp.ops.depthwise.dwconv2d import dwconv2d
from fastvp.ops.depthwise.inception_dwconv3d import inception_dwconv3d
from fastvp.patching.replacement import Replacement, Trial, UnsupportedError, convolved_layout, fits

CHECKED_CHANNELS = 4


def _refusal(conv: Any, dilations: set[int]) -> str | None:
    same = tuple(d * (k // 2) for k, d in zip(conv.kernel_size, conv.dilation, strict=True))
    if conv.out_channels != conv.in_channels:
        return "it has more than one filter a channel"
    if any(step != 1 for step in conv.stride):
        return "its stride is not 1"
    if any(size % 2 == 0 for size in conv.kernel_size):
        return "its kernel has an even size"
    if conv.padding_mode != "zeros":
        return f"its padding mode is {conv.padding_mode!r}, not 'zeros'"
    if conv.padding not in ("same", same):
        return "its padding does not keep the size"
    if len(dilations) > 1:
        return "its dilation differs between axes"
    if len(same) == 3 and same[0] and dilations != {1}:
        return "it is dilated in time"
    return "it holds other layers" if conv._modules else None


class Depthwise(Replacement):
    kind = "depthwise convolution"

    def __init__(self, conv: Any) -> None:
        super().__init__(conv)
        dilations = {d for k, d in zip(conv.kernel_size, conv.dilation, strict=True) if k > 1}
        if reason := _refusal(conv, dilations):
            raise UnsupportedError(reason)
        self.dilation = int(max(dilations, default=1))

    @staticmethod
    def recognises(module: Any) -> bool:
        return isinstance(module, nn.Conv2d | nn.Conv3d) and module.groups == module.in_channels > 1

    def accepts(self, conv: Any, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if args or kwargs or x.dim() != len(conv.kernel_size) + 2:
            return False
        return fits(x, conv) and conv.weight.shape == (x.shape[1], 1, *conv.kernel_size)

    def run(self, conv: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        weight = conv.weight
        if x.dim() == 4:
            y = dwconv2d(x, weight, conv.bias, self.dilation)
        elif self.dilation > 1:
            y = dwconv2d(x, weight.squeeze(2), conv.bias, self.dilation)
        else:
            y = inception_dwconv3d(x, [weight], [conv.bias])
        return y.contiguous(memory_format=convolved_layout(x, weight))

    def shrink(self, twin: Any) -> None:
        channels, kept = twin.groups, min(twin.groups, CHECKED_CHANNELS)
        for x in twin.weight, *twin.parameters(), *twin.buffers():
            if x.shape[:1] == (channels,):
                x.data = x.data[:kept].clone()
        twin.groups = twin.in_channels = twin.out_channels = kept

    def trials(self, twin: Any) -> list[Trial]:
        # Every tap must reach the input.
        sizes = [self.dilation * (k // 2) + 2 + axis for axis, k in enumerate(twin.kernel_size)]
        return [Trial((2, twin.groups, *sizes), True), Trial((2, twin.groups, *sizes), False, 1e3)]
