"""Two ways to run a chain of (convolution, BatchNorm, leaky ReLU) layers over (B, T, R, C, H, W) images.

`eager_layer` calls the modules. `lazy_layer` leaves the norm and the activation pending, for the next
convolution to apply as it loads, so only the convolutions' outputs ever exist.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastvp.nn.fusion import fusable_batch_norm, fusable_conv, recomputed
from fastvp.nn.norm import Batch, norm_act
from fastvp.nn.predictor.folds import stem_conv, upsampled_conv
from fastvp.ops.conv3x3.norm_conv import conv_batch_norm, norm_conv
from fastvp.ops.conv3x3.reference import activate, batch_norm

SLOPE = 0.01
#: `recomputed_layers` splits the rows into this many chunks, and holds one at a time.
CHUNKS = 8


class Layer(NamedTuple):
    """A convolution, an optional norm, and a leaky ReLU unless the slope is 1.

    Attributes:
        conv: The convolution, or any module that stands in its place.
        norm: The norm, or None.
        slope: The activation's negative slope.
        fusable: Whether fused ops may read the modules' parameters. If not, the modules are called.
    """

    conv: Any
    norm: Any = None
    slope: float = SLOPE
    fusable: bool = False

    def spans_time(self) -> bool:
        """Whether the layer takes clips (B, C, T, H, W), and not single images."""
        return any(isinstance(module, nn.Conv3d) for module in self.conv.modules())

    def uses_batch(self) -> bool:
        """Whether the norm takes its statistics from the batch."""
        return self.norm is not None and (self.norm.training or self.norm.running_mean is None)


def layer_2d(conv: Any, norm: Any = None, slope: float = SLOPE, stride: int = 1, size: int = 3) -> Layer:
    """The layer where a padded `size` x `size` convolution of this stride is expected."""
    plain_norm = norm is None or fusable_batch_norm(norm, nn.BatchNorm2d)
    return Layer(conv, norm, slope, plain_norm and fusable_conv(conv, (size, size), stride))


def layer_in_time(conv: Any, norm: Any = None) -> Layer:
    """The layer where a 3x3x3 convolution is expected, padded in time or not, or else a 3x3 one."""
    if not isinstance(conv, nn.Conv3d):
        return layer_2d(conv, norm)
    plain_norm = norm is None or fusable_batch_norm(norm, nn.BatchNorm3d)
    padding = (0, 1, 1) if conv.padding == (0, 1, 1) else (1, 1, 1)
    return Layer(conv, norm, SLOPE, plain_norm and fusable_conv(conv, (3, 3, 3), 1, padding))


class Feature(NamedTuple):
    """Images with the norm and activation that are still to be applied. See `norm_conv`.

    Attributes:
        data: (B, T, R, C, H, W).
        norm: Each channel's mean, scale and shift, (3, C), or None.
        slope: The activation's negative slope.
        batches: What the BatchNorms so far have seen. Their running statistics are still to be advanced.
    """

    data: Tensor
    norm: Tensor | None = None
    slope: float = 1.0
    batches: tuple[Batch, ...] = ()

    def value(self) -> Tensor:
        """The images with the norm and the activation applied."""
        return activate(self.data, self.norm, self.slope)


def _finish(layer: Layer, y: Tensor) -> Tensor:
    return activate(y, None, layer.slope) if layer.norm is None else norm_act(y, layer.norm, layer.slope)


def eager_layer(
    layer: Layer, x: Feature, size: tuple[int, int] | None = None, skip: Feature | None = None
) -> Feature:
    """Upsample to `size`, append `skip` on the channels, and run the layer. R must be 1."""
    clips, frames = x.data.shape[:2]
    y, appended = x.data.flatten(0, 2), None if skip is None else skip.data.flatten(0, 2)
    if size == (2 * y.shape[2], 2 * y.shape[3]) and layer.fusable:
        y = _finish(layer, upsampled_conv(layer.conv, y, appended))
        return Feature(y.unflatten(0, (clips, frames, 1)))
    if size is not None:
        y = F.interpolate(y, size)
    if appended is not None:
        y = torch.cat([y, appended], 1)
    in_time = layer.spans_time()
    if in_time:
        y = y.unflatten(0, (clips, frames)).transpose(1, 2)
    y = _finish(layer, layer.conv(y))
    return Feature((y.transpose(1, 2) if in_time else y.unflatten(0, (clips, frames))).unsqueeze(2))


def eager_stem(stem: Layer, layer: Layer, x: Feature) -> Feature:
    """`eager_layer` twice, where the first is a bare convolution from one channel."""
    if not (stem.fusable and layer.fusable) or stem.conv.bias is not None:
        return eager_layer(layer, eager_layer(stem, x))
    y = _finish(layer, stem_conv(stem.conv, layer.conv, x.data.flatten(0, 2)))
    return Feature(y.unflatten(0, x.data.shape[:3]))


def _arguments(
    layer: Layer, x: Feature, size: tuple[int, int] | None = None, skip: Feature | None = None
) -> dict[str, Any]:
    """The arguments of `norm_conv` for a layer. The skip's share of the convolution runs here, as a residual."""
    conv = layer.conv
    weight, residual = conv.weight, None
    if skip is not None:
        weight, skip_weight = weight.split([x.data.shape[3], skip.data.shape[3]], 1)
        residual, _ = norm_conv(skip.data, skip_weight, None, skip.norm, slope=skip.slope)
    return {
        "x": x.data,
        "weight": weight,
        "bias": conv.bias,
        "norm": x.norm,
        "residual": residual,
        "slope": x.slope,
        "stride": conv.stride[-1],
        "time_padding": int(weight.dim() == 5 and conv.padding != (0, 1, 1)),
        "size": size,
    }


def _pending_norm(norm: Any, moments: Tensor | None = None) -> Tensor | None:
    """A BatchNorm as (mean, scale, shift), from a batch's moments or else from its running statistics."""
    if norm is None:
        return None
    if moments is None:
        dtype = torch.promote_types(norm.running_mean.dtype, torch.float32)
        moments = torch.stack([norm.running_mean, norm.running_var]).to(dtype)
    return batch_norm(moments, norm.weight, norm.bias, norm.eps)


def _seen(norm: Any, moments: Tensor, values: int) -> Batch:
    if values == 1:
        raise ValueError("BatchNorm needs more than 1 value per channel when training; use a larger batch")
    return Batch(norm, moments.nan_to_num() if values == 0 else moments, values)


def lazy_layer(
    layer: Layer, x: Feature, size: tuple[int, int] | None = None, skip: Feature | None = None
) -> Feature:
    """`eager_layer` with nothing materialised but the convolution's output."""
    arguments, norm = _arguments(layer, x, size, skip), layer.norm
    if not layer.uses_batch():
        return Feature(norm_conv(**arguments)[0], _pending_norm(norm), layer.slope, x.batches)
    y, moments, pending = conv_batch_norm(**arguments, gamma=norm.weight, beta=norm.bias, eps=norm.eps)
    batch = _seen(norm, moments, y.numel() // y.shape[3])
    if batch.values == 0:
        pending = batch_norm(batch.moments, norm.weight, norm.bias, norm.eps)
    return Feature(y, pending, layer.slope, (*x.batches, batch))


def _pooled(parts: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
    """The mean and variance of a whole, from those of its parts."""
    total = max(sum(counts), 1)

    def average(values: Tensor) -> Tensor:
        return torch.stack([x * n for x, n in zip(values.unbind(), counts, strict=True)]).sum(0) / total

    means, variances = torch.stack(list(parts)).unbind(1)
    mean = average(means)
    return torch.stack([mean, average(variances + (means - mean).square())])


def recomputed_layers(layers: Sequence[Layer], x: Tensor) -> Feature:
    """`lazy_layer` in a row, keeping only the last output and never holding more than a chunk of the others.

    Each norm needs the moments of all rows, so each takes one more pass over the chunks.
    """

    def run(chunk: Tensor, moments: bool, last: bool, *norms: Tensor | None) -> tuple[Any, ...]:
        feature = Feature(chunk)
        for layer, norm in zip(layers, norms, strict=False):
            feature = Feature(norm_conv(**_arguments(layer, feature))[0], norm, layer.slope)
        y, chunk_moments = norm_conv(**_arguments(layers[len(norms)], feature), moments=moments)
        return y if last else None, chunk_moments, y.numel() // y.shape[3]

    chunks = x.chunk(CHUNKS, 2)
    norms: list[Tensor | None] = []
    batches: list[Batch] = []
    for index, layer in enumerate(layers):
        last, moments, count = index == len(layers) - 1, None, 0
        if last or layer.uses_batch():
            results = [recomputed(run, chunk, layer.uses_batch(), last, *norms) for chunk in chunks]
            outputs, parts, counts = zip(*results, strict=True)
            count = sum(counts)
        if layer.uses_batch():
            batches.append(_seen(layer.norm, _pooled(parts, counts), count))
            moments = batches[-1].moments
        norms.append(_pending_norm(layer.norm, moments))
    return Feature(torch.cat(outputs, 2), norms[-1], layers[-1].slope, tuple(batches))
