"""SIAM's three mixers and the DaMi block that joins them. All map (B, C, T, H, W) to the same shape.

Each mixer has two forms with one set of parameters. `_plain` calls its layers in order. `_fused` works on the
layout of `fastvp.nn.pointwise`, folds adjacent linear maps, and remakes its cheap activations in backward.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor, nn

from fastvp.nn.depthwise import DepthwiseConv2d, InceptionDWConv3d
from fastvp.nn.fusion import is_plain
from fastvp.nn.mixers.pointwise import (
    Affine,
    affine,
    arranged,
    fold,
    from_rows,
    is_pointwise,
    linear,
    stack,
    to_rows,
    unstack,
)
from fastvp.nn.mixers.transient import with_transients
from fastvp.nn.norm import norm_act
from fastvp.ops.core.checks import check_dtype, check_tensor, compute_dtype
from fastvp.ops.core.dispatch import reference_only
from fastvp.ops.depthwise.dwconv2d import dwconv2d
from fastvp.ops.depthwise.inception_dwconv3d import inception_dwconv3d
from fastvp.ops.linear.mlp import mlp

MIXERS = ("spatial", "spatiotemporal", "temporal")


def check_mixers(mixers: object) -> None:
    """Require a list of distinct mixers' names."""
    if not isinstance(mixers, list | tuple) or not mixers or any(name not in MIXERS for name in mixers):
        raise ValueError(f"mixers must be a list of one or more of {', '.join(MIXERS)}; got {mixers!r}")
    if len(set(mixers)) < len(mixers):
        raise ValueError(f"mixers must name each mixer at most once; got {mixers!r}")


def _present(*parameters: Tensor | None) -> list[Tensor]:
    return [parameter for parameter in parameters if parameter is not None]


class _Mixer(nn.Module):
    """`x + relu(norm(project_out(core(project_in(x)))))`."""

    project_in: nn.Module
    project_out: nn.Module
    norm: nn.Module

    def __init__(self, channels: int, expansion: int, recompute: bool, frames: int | None = None) -> None:
        super().__init__()
        for name, value in (("channels", channels), ("expansion", expansion), ("frames", frames)):
            if value is not None and value < 1:
                raise ValueError(f"{name} must be at least 1; got {value}")
        self.channels, self.expansion, self.frames = channels, expansion, frames
        self.recompute = recompute

    def _projection(self, kind: type[nn.Module], inputs: int, outputs: int) -> nn.Module:
        return kind(inputs, outputs, 1) if self.expansion > 1 else nn.Identity()

    def _fusable(self) -> bool:
        """Whether the layers that `_fused` bypasses, or hands another shape, are as they were made."""
        if not is_plain(self.norm, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm):
            return False
        if self.expansion > 1:
            return is_pointwise(self.project_in, self.project_out)
        return is_plain(self.project_in, nn.Identity) and is_plain(self.project_out, nn.Identity)

    def _plain(self, x: Tensor) -> Tensor:
        """The branch, with its norm but not its ReLU."""
        raise NotImplementedError

    def _fused(self, x: Tensor, transient: Callable[..., Tensor]) -> Tensor:
        """The branch up to its norm, as rows."""
        raise NotImplementedError

    def _for_norm(self, rows: Tensor, x: Tensor) -> Tensor:
        """Rows in a shape that the norm takes."""
        return rows.unflatten(0, (x.shape[0], math.prod(x.shape[2:]) // (self.frames or 1), 1)).movedim(-1, 1)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Add the branch of `x` to `residual`, which is `x` by default."""
        check_tensor("x", x, ("B", self.channels, self.frames or "T", "H", "W"))
        if residual is not None:
            check_tensor("residual", residual, x.shape, x)
            check_dtype("residual", residual, x)
        if reference_only() or not self._fusable():
            return (x if residual is None else residual) + self._plain(x).relu()
        x, stacked = arranged(x), self.frames is not None
        cast = x.to(compute_dtype(x))
        rows = with_transients(partial(self._fused, cast), cast, self.expansion, self.recompute)
        base = self._for_norm(to_rows(x if residual is None else residual, stacked), x)
        y = norm_act(self._for_norm(rows, x), self.norm, 0.0, base)
        return from_rows(y.movedim(1, -1).flatten(0, -2), x, stacked)


class SpatialMixer(_Mixer):
    """Mixes within each frame: depthwise 5x5, depthwise 7x7 with dilation 3, then 1x1."""

    def __init__(self, channels: int, expansion: int = 1, recompute: bool = False) -> None:
        super().__init__(channels, expansion, recompute)
        wide = channels * expansion
        self.project_in = self._projection(nn.Conv2d, channels, wide)
        self.local = DepthwiseConv2d(wide, 5)
        self.dilated = DepthwiseConv2d(wide, 7, dilation=3)
        self.pointwise = nn.Conv2d(wide, wide, 1)
        self.project_out = self._projection(nn.Conv2d, wide, channels)
        self.norm = nn.BatchNorm2d(channels)

    def _fusable(self) -> bool:
        depthwise = is_plain(self.local, DepthwiseConv2d) and is_plain(self.dilated, DepthwiseConv2d)
        return super()._fusable() and depthwise and is_pointwise(self.pointwise)

    def _plain(self, x: Tensor) -> Tensor:
        y = self.project_in(x.transpose(1, 2).flatten(0, 1))
        y = self.norm(self.project_out(self.pointwise(self.dilated(self.local(y)))))
        return y.unflatten(0, (x.shape[0], x.shape[2])).transpose(1, 2)

    def _fused(self, x: Tensor, transient: Callable[..., Tensor]) -> Tensor:
        local, last = self.local, affine(self.pointwise)
        if self.expansion == 1:
            return linear(to_rows(self.dilated(local(x))), *last)
        wide = from_rows(transient(linear, to_rows(x), *affine(self.project_in)), x)
        wide = transient(
            partial(dwconv2d, dilation=local.dilation), wide, *_present(local.weight, local.bias)
        )
        return linear(to_rows(self.dilated(wide)), *fold(last, affine(self.project_out)))


class SpatiotemporalMixer(_Mixer):
    """Mixes across space and time: depthwise 3x3x3, 11x1x1, 1x11x1 and 1x1x11, each on an eighth."""

    def __init__(self, channels: int, expansion: int = 1, recompute: bool = False) -> None:
        super().__init__(channels, expansion, recompute)
        wide = channels * expansion
        if wide < 8:
            raise ValueError(
                f"the spatiotemporal mixer needs a width times expansion of 8 or more; got {wide}"
            )
        self.project_in = self._projection(nn.Conv3d, channels, wide)
        self.inception = InceptionDWConv3d(wide)
        self.project_out = self._projection(nn.Conv3d, wide, channels)
        self.norm = nn.BatchNorm3d(channels)

    def _fusable(self) -> bool:
        return super()._fusable() and is_plain(self.inception, InceptionDWConv3d)

    def _plain(self, x: Tensor) -> Tensor:
        return self.norm(self.project_out(self.inception(self.project_in(x))))

    def _fused(self, x: Tensor, transient: Callable[..., Tensor]) -> Tensor:
        if self.expansion == 1:
            return to_rows(self.inception(x))
        # The channels that pass through are never formed: their two projections fold into one.
        weights, biases = self.inception.weights, self.inception.biases
        groups, filtered = len(weights), sum(weight.shape[0] for weight in weights)
        sizes = [self.inception.channels - filtered, filtered]
        first, last = affine(self.project_in), affine(self.project_out)
        in_weights, in_biases = first.weight.split(sizes), first.bias.split(sizes)
        out_weights = last.weight.split(sizes, 1)

        def inception(x: Tensor, *parameters: Tensor) -> Tensor:
            return inception_dwconv3d(x, parameters[:groups], parameters[groups:] or None)

        rows = to_rows(x)
        passed = linear(rows, *fold(Affine(in_weights[0], in_biases[0]), Affine(out_weights[0], last.bias)))
        wide = from_rows(transient(linear, rows, in_weights[1], in_biases[1]), x)
        wide = transient(inception, wide, *_present(*weights, *biases))
        return mlp(to_rows(wide), [out_weights[1]], residual=passed)

    def _for_norm(self, rows: Tensor, x: Tensor) -> Tensor:
        return super()._for_norm(rows, x).unsqueeze(-1)


class TemporalMixer(_Mixer):
    """Mixes the stacked frames at each pixel: 1x1 to four times the width, ReLU, and 1x1 back."""

    def __init__(self, channels: int, frames: int, expansion: int = 1, recompute: bool = False) -> None:
        super().__init__(channels, expansion, recompute, frames)
        stacked = channels * frames
        self.project_in = self._projection(nn.Conv2d, stacked, stacked)
        self.up = nn.Conv2d(stacked, 4 * stacked, 1)
        self.down = nn.Conv2d(4 * stacked, stacked, 1)
        self.project_out = self._projection(nn.Conv2d, stacked, stacked)
        self.norm = nn.BatchNorm2d(stacked)

    def _fusable(self) -> bool:
        return super()._fusable() and is_pointwise(self.up, self.down)

    def _plain(self, x: Tensor) -> Tensor:
        y = self.project_out(self.down(self.up(self.project_in(stack(x))).relu()))
        return unstack(self.norm(y), x.shape[2])

    def _fused(self, x: Tensor, transient: Callable[..., Tensor]) -> Tensor:
        rows, up, down = to_rows(x, stacked=True), affine(self.up), affine(self.down)
        if self.expansion > 1:
            first, last = affine(self.project_in), affine(self.project_out)
            # Folding a projection costs as much as applying it to 4 rows a channel.
            if rows.shape[0] <= 5 * rows.shape[1]:
                return linear(_perceptron(linear(rows, *first), up, down), *last)
            up, down = fold(first, up), fold(down, last)
        return _perceptron(rows, up, down)


def _perceptron(rows: Tensor, up: Affine, down: Affine) -> Tensor:
    return mlp(rows, [up.weight, down.weight], [up.bias, down.bias])


class DaMiBlock(nn.Module):
    """The named mixers, one after another or, if `parallel`, as x plus the sum of their branches."""

    def __init__(
        self,
        channels: int,
        frames: int,
        expansion: int = 1,
        mixers: Sequence[str] = MIXERS,
        parallel: bool = False,
        recompute: bool = False,
    ) -> None:
        super().__init__()
        check_mixers(mixers)
        makers: dict[str, Callable[[], nn.Module]] = {
            "spatial": lambda: SpatialMixer(channels, expansion, recompute),
            "spatiotemporal": lambda: SpatiotemporalMixer(channels, expansion, recompute),
            "temporal": lambda: TemporalMixer(channels, frames, expansion, recompute),
        }
        self.mixers = nn.ModuleDict({name: makers[name]() for name in mixers})
        self.parallel = parallel

    def forward(self, x: Tensor) -> Tensor:
        if self.parallel and not reference_only():
            check_tensor("x", x, "BCTHW")
            x = arranged(x)  # once for all the branches
        y = x
        for mixer in self.mixers.values():
            y = mixer(x, y) if self.parallel else mixer(y)
        return y
