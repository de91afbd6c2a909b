"""Motion matrices limited to a window: what `motion_matrices` runs when it is given a radius."""

from typing import Any

import torch
from torch import Tensor

from fastvp.ops.core.dispatch import Op
from fastvp.ops.core.registration import operator
from fastvp.ops.motion import reference
from fastvp.ops.motion.backends import WINDOWS, WindowPath
from fastvp.ops.motion.reference import EPS

#: Such a window has 4,225 entries, more than all pairs on a 64x64 grid.
LARGEST_RADIUS = 32

_OP = Op("window_matrices", WINDOWS)


def window_matrices(features: Tensor, radius: int) -> Tensor:
    """(B, T-1, N, (2 radius + 1)^2) from features (B, T, C, h, w) that the caller has checked."""
    if isinstance(radius, bool) or not isinstance(radius, int | torch.SymInt):
        raise TypeError(f"radius must be an int or None; got {type(radius).__name__}")
    if not 0 <= radius <= LARGEST_RADIUS:
        raise ValueError(f"radius must be from 0 to {LARGEST_RADIUS}, or None for all pairs; got {radius}")
    backend = _OP.choose(features, radius)
    if backend == "reference":
        return reference.window_matrices(features, radius)
    return _forward(features, radius, backend)


def _allocate(features: Tensor, radius: int, *_: Any) -> Tensor:
    batch, frames, _channels, height, width = features.shape
    return features.new_empty((batch, frames - 1, height * width, (2 * radius + 1) ** 2))


@operator("window_matrices", WINDOWS)
def _forward(features: Tensor, radius: int, path: WindowPath) -> Tensor:
    out = _allocate(features, radius)
    if not out.numel() or not features.numel():
        return out.zero_()
    path.forward(features, out, radius, EPS)
    return out


@operator("window_matrices_backward", WINDOWS)
def _features_gradient(grad: Tensor, features: Tensor, radius: int, path: WindowPath) -> Tensor:
    out = torch.empty_like(features)
    if not grad.numel() or not out.numel():
        return out.zero_()
    path.backward(grad, features, out, radius, EPS)
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    features, ctx.radius, ctx.backend = inputs
    ctx.save_for_backward(features)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return _features_gradient(grad, *ctx.saved_tensors, ctx.radius, ctx.backend), None, None


_forward.register_fake(_allocate)
_features_gradient.register_fake(lambda grad, features, *_: torch.empty_like(features))
_forward.register_autograd(_backward, setup_context=_save)
