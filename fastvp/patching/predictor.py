"""The matrix predictor of the authors' MMVP and of OpenSTL's, which differ in the name of its first layer."""

from typing import Any

import torch
from torch import Tensor, nn

from fastvp.nn.fusion import is_unobserved
from fastvp.nn.predictor.layers import Layer, layer_2d, layer_in_time
from fastvp.nn.predictor.module import PredictorLayers, embed_rows, predict_rows
from fastvp.patching.bypass import SizedBypass
from fastvp.patching.errors import UnsupportedError
from fastvp.patching.probe import Trial
from fastvp.patching.replacement import fits, is_padded_3x3
from fastvp.patching.swap import replacement_of

CHECKED_GRID = (4, 8)
CHECKED_WIDTH = 3


def _stem(module: Any) -> Any:
    return module.in_conv if hasattr(module, "in_conv") else module.conv1


def _layers(module: Any) -> PredictorLayers:
    core = module.predictor

    def block(suffix: str, stride: int = 1) -> Layer:
        return layer_2d(getattr(core, f"conv{suffix}"), getattr(core, f"bn{suffix}", None), stride=stride)

    def in_time(part: Any) -> Layer:
        if hasattr(part, "conv3d"):
            return layer_in_time(part.conv3d, getattr(part, "bn3d", None))
        return layer_2d(part[0])

    direct = hasattr(core, "conv_translate")
    return PredictorLayers(
        stem=layer_2d(_stem(module), slope=1.0),
        pre1=block("_pre_1"),
        pre2=block("_pre_2"),
        down1=block("1_1", 2),
        time1=in_time(core.conv3d_1),
        translate=layer_2d(core.conv_translate[0], getattr(core, "bn_translate", None), size=1)
        if direct
        else None,
        down2=block("2_1", 2),
        time2=in_time(core.temporal_layer if direct else core.conv3d_2),
        up1=block("3_1"),
        up2=block("4_1"),
        head=layer_2d(module.out_conv, slope=1.0),
    )


def _is_usual(role: str, conv: Any) -> bool:
    if not isinstance(conv, nn.Conv3d):
        return role == "translate" or is_padded_3x3(conv, 2 if role.startswith("down") else 1)
    settings = conv.kernel_size, conv.stride, conv.dilation, conv.groups, conv.padding_mode
    usual = (3, 3, 3), (1, 1, 1), (1, 1, 1), 1, "zeros"
    return settings == usual and conv.padding in ((0, 1, 1), (1, 1, 1))


def _grid(module: Any) -> tuple[int, int]:
    return int(module.mx_h), int(module.mx_w)


def shrink_predictor(twin: Any) -> None:
    """Give a predictor's stand-in a small grid, and few channels if it is of the usual form."""
    twin.mx_h, twin.mx_w = CHECKED_GRID
    if not Predictor.recognises(twin) or (width := _stem(twin).out_channels) <= CHECKED_WIDTH:
        return
    for x in *twin.parameters(), *twin.buffers():
        channels = [n if n % width else n // width * CHECKED_WIDTH for n in x.shape[:2]]
        x.data = x.data[tuple(map(slice, channels))].clone()
    for part in twin.modules():
        for name in {"hidden_len", "unet_base"} & vars(part).keys():
            setattr(part, name, CHECKED_WIDTH)
        if isinstance(vars(part).get("weight"), Tensor):  # pruning and weight_norm keep it here
            part.weight = part.weight.new_empty(max(part.parameters(), key=Tensor.numel).shape)


class Predictor(SizedBypass):
    """A host's matrix predictor, from past logits (B, T - 1, N, N) to the future's and their embedding."""

    kind = "matrix predictor"

    def read_settings(self, module: Any) -> None:
        try:
            layers = _layers(module)
        except (AttributeError, IndexError, TypeError) as error:
            raise UnsupportedError(f"it lacks a layer of MMVP's predictor ({error})") from None
        for role, layer in zip(layers._fields, layers, strict=True):
            if layer is not None and not _is_usual(role, layer.conv):
                raise UnsupportedError(
                    f"its layer {layer.conv} is not the plain convolution that MMVP has there"
                )
        stacked = layers.translate
        self.steps = 3 if stacked is None else stacked.conv.in_channels // layers.stem.conv.out_channels

    @staticmethod
    def recognises(module: Any) -> bool:
        names = module._modules
        stem = names.get("in_conv", names.get("conv1"))
        return (
            isinstance(stem, nn.Conv2d)
            and hasattr(names.get("predictor"), "conv_pre_1")
            and hasattr(module, "mx_h")
        )

    def accepts(self, module: Any, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if args or any(name not in ("softmax", "res") for name in kwargs):
            return False
        if kwargs.get("softmax", False) is not False or kwargs.get("res") is not None:
            return False
        height, width = _grid(module)
        return (
            x.dim() == 4
            and (x.shape[1], x.shape[3]) == (self.steps, height * width)
            and fits(x, _stem(module).weight)
        )

    def run(self, module: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """The future's logits, and the embedding that the head made them from."""
        embedding = embed_rows(_layers(module), x, _grid(module)).contiguous()
        future = module.out_conv(embedding).reshape(x.shape[0], x.shape[2], -1, x.shape[3])
        return future.transpose(1, 2), embedding.clone()

    def shrink(self, twin: Any) -> None:
        shrink_predictor(twin)

    def shapes_like(self, twin: Any, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
        patches = CHECKED_GRID[0] * CHECKED_GRID[1]
        rows = patches if shape[2] == shape[3] else min(shape[2], patches - 1)
        return [(min(shape[0], 2), self.steps, rows, patches)]

    def trials(self, twin: Any) -> list[Trial]:
        patches = CHECKED_GRID[0] * CHECKED_GRID[1]
        shape = (2, self.steps, patches, patches)
        return [Trial(shape, True), Trial(shape, False, kwargs={"softmax": False, "res": None})]


def future_logits(module: Any, past: Tensor) -> Tensor:
    """The first result of a host's predictor. Where nothing could see the second, it is never formed."""
    replacement = replacement_of(module)
    if isinstance(replacement, Predictor) and is_unobserved(module) and replacement.serves(module, past):
        return predict_rows(_layers(module), past, _grid(module))
    return module(past.clone(memory_format=torch.contiguous_format), softmax=False, res=None)[0]
