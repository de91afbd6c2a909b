"""The encoder and decoder of OpenSTL's SimVP family (gSTA, TAU, VAN, MogaNet, ConvNeXt and the rest)."""

import math
from typing import Any

from torch import Tensor, nn

from fastvp.nn.fusion import fusable, own_class
from fastvp.nn.group_norm import conv_group_norm_silu, fusable_with_group_norm
from fastvp.ops.core.checks import compute_dtype
from fastvp.patching.bypass import Bypass, SizedBypass
from fastvp.patching.errors import UnsupportedError
from fastvp.patching.probe import Trial
from fastvp.patching.replacement import convolved_layout, fits


def _parts(layer: Any) -> tuple[Any, Any, Any]:
    """The convolution, the norm and the pixel shuffle's factor of a `BasicConv2d`."""
    if isinstance(layer.conv, nn.Sequential):
        return layer.conv[0], layer.norm, layer.conv[1].upscale_factor
    return layer.conv, layer.norm, 1


def _takes(layer: Any, x: Tensor) -> bool:
    """Whether the fused op computes a `BasicConv2d` where `x` lies, and gives the dtype that its layers give."""
    conv, norm, _ = _parts(layer)
    if not (fusable_with_group_norm(conv, norm) and fits(x, conv.weight, conv.bias)):
        return False
    # Under autocast, PyTorch's GroupNorm returns float32 on a GPU, and the op its input's dtype.
    return x.is_cpu or compute_dtype(x) == norm.weight.dtype


def _run(layer: Any, x: Tensor, residual: Tensor | None = None) -> Tensor:
    return conv_group_norm_silu(x, *_parts(layer), residual)


class ConvNormSilu(Bypass):
    """OpenSTL's `BasicConv2d`, inside each `ConvSC`: a convolution, a pixel shuffle or none, GroupNorm and SiLU."""

    kind = "convolution with GroupNorm and SiLU"

    @staticmethod
    def recognises(module: Any) -> bool:
        if module._modules.keys() != {"conv", "norm", "act"} or not getattr(module, "act_norm", True):
            return False
        first = list(module.conv) if isinstance(module.conv, nn.Sequential) else [module.conv]
        kinds = [own_class(part) for part in (*first, module.norm, module.act)]
        return kinds in (
            [nn.Conv2d, nn.GroupNorm, nn.SiLU],
            [nn.Conv2d, nn.PixelShuffle, nn.GroupNorm, nn.SiLU],
        )

    def read_settings(self, module: Any) -> None:
        conv, norm, _ = _parts(module)
        if conv.groups != 1 or conv.bias is None or norm.weight is None or norm.bias is None:
            raise UnsupportedError("its convolution has groups or no bias, or its norm has no parameters")

    def accepts(self, module: Any, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return not (args or kwargs) and x.dim() == 4 and _takes(module, x)

    def run(self, module: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        return _run(module, x).contiguous(memory_format=convolved_layout(x, _parts(module)[0].weight))

    def trials(self, twin: Any) -> list[Trial]:
        conv = _parts(twin)[0]
        shape = 2, conv.in_channels, conv.kernel_size[0] + 1, conv.kernel_size[1] + 2
        return [Trial(shape, True), Trial(shape, False, 1e3)]


def _layers(stack: Any) -> list[Any]:
    return [block.conv for block in stack]


class SimVP(SizedBypass):
    """OpenSTL's `SimVP_Model`, whose encoder and decoder stay channels-last. Its translator is called as it is."""

    kind = "SimVP model"
    called = ("hid", "dec.readout")

    @staticmethod
    def recognises(module: Any) -> bool:
        try:
            stacks = _layers(module.enc.enc), _layers(module.dec.dec)
            parts = module.hid, module.dec.readout
        except (AttributeError, TypeError):
            return False
        layers = (layer for stack in stacks for layer in stack)
        return (
            all(isinstance(part, nn.Module) for part in parts)
            and min(map(len, stacks)) > 1
            and all(isinstance(layer, nn.Module) and ConvNormSilu.recognises(layer) for layer in layers)
        )

    def accepts(self, host: Any, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if args or kwargs or x.dim() != 5 or not x.is_contiguous():
            return False
        # The readout is handed another layout than the host's, which only a plain convolution is sure to take.
        if not fusable(host.dec.readout, nn.Conv2d):
            return False
        layers = *_layers(host.enc.enc), *_layers(host.dec.dec)
        return all(_takes(layer, x) and _parts(layer)[0].weight.is_contiguous() for layer in layers)

    def run(self, host: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        (first, *encoder), (*decoder, merging, last) = _layers(host.enc.enc), _layers(host.dec.dec)
        y = skip = _run(first, x.flatten(0, 1))
        for layer in encoder:
            y = _run(layer, y)
        y = host.hid(y.contiguous().unflatten(0, x.shape[:2])).reshape(y.shape)
        for layer in decoder:
            y = _run(layer, y)
        return host.dec.readout(_run(last, _run(merging, y, skip))).contiguous().reshape(x.shape)

    def shrink(self, twin: Any) -> None:
        twin.hid = nn.Tanh()

    def _frame(self, twin: Any) -> tuple[int, int, int]:
        """The channels and size of a small frame that every stride divides."""
        convs = [_parts(layer)[0] for layer in _layers(twin.enc.enc)]
        multiple = math.prod(conv.stride[0] for conv in convs)
        return convs[0].in_channels, 2 * multiple, 3 * multiple

    def shapes_like(self, twin: Any, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
        return [(min(shape[0], 2), shape[1], *self._frame(twin))]

    def trials(self, twin: Any) -> list[Trial]:
        return [Trial((2, 2, *self._frame(twin)), training) for training in (True, False)]
