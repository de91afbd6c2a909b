"""Warping: composition to a fraction of a pixel."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from fastvp.csrc.composition import bindings
from fastvp.ops.composition import warp_reference, warp_torch
from fastvp.ops.core.backends import Backends, CppBackend, TorchBackend, TritonBackend
from fastvp.ops.core.checks import check_dtype, check_tensor
from fastvp.ops.core.dispatch import Op
from fastvp.ops.core.registration import operator
from fastvp.runtime.torch_private import is_exporting

_TAPS = {"bilinear": 2, "bicubic": 4}


class WarpPath(Protocol):
    """Over images and flows that are not empty. `taps` is 2 for bilinear interpolation and 4 for bicubic."""

    def forward(self, images: Tensor, flow: Tensor, out: Tensor, taps: int) -> None:
        """Fill the contiguous `out` with the warped images."""

    def flow_gradient(self, grad: Tensor, images: Tensor, flow: Tensor, out: Tensor, taps: int) -> None:
        """Fill the contiguous `out` with the gradient of `flow`, given that of the warped images."""


def _candidates(architecture: int) -> Sequence[WarpPath]:
    from fastvp.kernels.composition.warp import candidates

    return candidates(architecture)


def _too_large(images: Tensor) -> str | None:
    height, width = images.shape[2:]
    fits = height * width < 2**30 and max(height, width) < 2**23
    return None if fits else "the kernels take images of under 2^30 pixels, and under 2^23 a side"


WARPS = Backends[WarpPath](
    TritonBackend(_candidates, _too_large),
    CppBackend("composition", bindings, _too_large),
    TorchBackend(warp_torch),
    pytorch=warp_torch,
)
_IMAGES_GRADIENT = Backends[Any](TorchBackend(warp_torch), pytorch=warp_torch)
_OP = Op("warp", WARPS)


def warp(images: Tensor, flow: Tensor, mode: str = "bilinear") -> Tensor:
    """Read each pixel of the result from the images, at its own position plus its flow.

    Past their edges the images repeat their edge pixels. A flow of whole pixels copies values exactly.

    Args:
        images: (B, C, H, W), with any strides.
        flow: (B, 2, H, W), in pixels: to the right, and then down. Under autocast its dtype may differ from the
            images', and the result then has the wider of the two.
        mode: "bilinear", or "bicubic" for Catmull-Rom's cubic.

    Returns:
        (B, C, H, W).

    Example:
        >>> images = torch.rand(1, 3, 8, 8)
        >>> moved_left = warp(images, torch.tensor([0.5, 0.0]).view(1, 2, 1, 1).expand(1, 2, 8, 8))
    """
    check_tensor("images", images, "BCHW")
    check_tensor("flow", flow, (images.shape[0], 2, *images.shape[2:]), images)
    check_dtype("flow", flow, images)
    if mode not in _TAPS:
        raise ValueError(f"mode must be one of {', '.join(_TAPS)}; got {mode!r}")
    if images.dtype != flow.dtype:
        dtype = torch.promote_types(images.dtype, flow.dtype)
        images, flow = images.to(dtype), flow.to(dtype)
    backend = _OP.choose(images)
    if is_exporting() and mode == "bilinear" and images.dtype == torch.float32:
        return warp_reference.grid_sampled(images, flow)
    if backend == "reference":
        return warp_reference.warp(images, flow, _TAPS[mode])
    return _forward(images, flow, _TAPS[mode], backend)


@operator("warp", WARPS)
def _forward(images: Tensor, flow: Tensor, taps: int, path: WarpPath) -> Tensor:
    out = images.new_empty(images.shape)
    if out.numel():
        path.forward(images, flow, out, taps)
    return out


@operator("warp_flow_gradient", WARPS)
def _flow_gradient(grad: Tensor, images: Tensor, flow: Tensor, taps: int, path: WarpPath) -> Tensor:
    out = flow.new_empty(flow.shape)
    if not images.numel():
        return out.zero_()
    path.flow_gradient(grad, images, flow, out, taps)
    return out


@operator("warp_images_gradient", _IMAGES_GRADIENT)
def _images_gradient(grad: Tensor, flow: Tensor, taps: int, path: Any) -> Tensor:
    return path.images_gradient(grad, flow, taps)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    images, flow, ctx.taps, ctx.backend = inputs
    ctx.save_for_backward(images, flow)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    images, flow = ctx.saved_tensors
    of_images = _images_gradient(grad, flow, ctx.taps, "torch") if ctx.needs_input_grad[0] else None
    of_flow = _flow_gradient(grad, images, flow, ctx.taps, ctx.backend) if ctx.needs_input_grad[1] else None
    return of_images, of_flow, None, None


_forward.register_fake(lambda images, *_: images.new_empty(images.shape))
_flow_gradient.register_fake(lambda grad, images, flow, *_: flow.new_empty(flow.shape))
_images_gradient.register_fake(lambda grad, *_: grad.new_empty(grad.shape))
_forward.register_autograd(_backward, setup_context=_save)
