"""Motion matrices: the cosine similarity of every patch with every patch of the next frame."""

from typing import Any

import torch
from torch import Tensor

from fastvp.csrc.runtime.cpu import advise
from fastvp.ops.core.checks import check_tensor, compute_dtype
from fastvp.ops.core.dispatch import Op, dtype_reason, triton_reason
from fastvp.ops.core.matmul import products
from fastvp.ops.core.registration import operator
from fastvp.ops.motion import reference
from fastvp.ops.motion.reference import EPS

_WIDEST = 256


def too_small(x: Tensor, work: int, least: int) -> str | None:
    """Why a CPU call is left to the reference, which has the least overhead but is not safe in float16."""
    if x.device.type == "cpu" and x.dtype != torch.float16 and work < least:
        return "the reference is faster on so few patches"
    return None


def _triton_reason(features: Tensor) -> str | None:
    if features.shape[2] > _WIDEST:
        return f"the kernels hold all channels in one tile, which takes at most {_WIDEST}"
    return triton_reason(features)


def _slower(implementation: str, features: Tensor) -> str | None:
    batch, frames, _, height, width = features.shape
    return too_small(features, batch * frames * (height * width) ** 2, 2**18)


_OP = Op("motion_matrices", _slower, triton=_triton_reason, torch=dtype_reason)


def check_frames(name: str, x: Tensor) -> None:
    """Require a clip (B, T, C, h, w) of at least one frame."""
    check_tensor(name, x, ("B", "T", "C", "h", "w"))
    if x.shape[1] == 0:
        raise ValueError(f"{name} must have at least one frame; got shape {tuple(x.shape)}")


def motion_matrices(features: Tensor) -> Tensor:
    """Logits (B, T-1, N, N) from features (B, T, C, h, w), with N = h w. Rows are the earlier frame."""
    check_frames("features", features)
    features = features.to(compute_dtype(features))
    implementation = _OP.choose(features)
    if implementation == "reference":
        return reference.motion_matrices(features)
    return _matrices(features.flatten(3).mT, implementation)


def motion_rows(features: Tensor, start: int, stop: int, implementation: str) -> Tensor:
    """Rows `start:stop` of the motion matrices, without gradients, on "triton" if it can, else "torch"."""
    if features.shape[2] > _WIDEST:
        implementation = "torch"
    patches = features.flatten(3).mT
    return _similarities(patches[:, :-1, start:stop], patches[:, 1:], implementation)


def _normalise(patches: Tensor) -> tuple[Tensor, Tensor]:
    """Unit vectors and lengths, in float32."""
    wide = patches.to(torch.float32, copy=True)
    if wide.stride(3) == 1:
        length = torch.linalg.vector_norm(wide, dim=3, keepdim=True)
    else:  # across a stride, PyTorch's norm is not vectorised
        length = wide.square().sum(3, keepdim=True).sqrt_()
    return wide.div_(length + EPS), length


def _unit(patches: Tensor) -> Tensor:
    return _normalise(patches)[0].to(patches.dtype)


def _allocate(earlier: Tensor, later: Tensor, *_: Any) -> Tensor:
    return earlier.new_empty((*earlier.shape[:3], later.shape[2]))


def _multiply(earlier: Tensor, later: Tensor, implementation: str) -> Tensor:
    out = _allocate(earlier, later)
    if implementation == "triton":
        from fastvp.kernels.motion import all_pairs as motion

        motion.similarities(earlier, later, out, EPS)
        return out
    return torch.matmul(_unit(earlier), _unit(later).mT, out=advise(out))


_similarities = operator("motion_rows")(_multiply)
_similarities.register_fake(_allocate)


@operator("motion_matrices")
def _matrices(patches: Tensor, implementation: str) -> Tensor:
    if implementation == "triton":
        return _multiply(patches[:, :-1], patches[:, 1:], implementation)
    unit = _unit(patches)  # once for the frames that are both earlier and later
    return torch.matmul(unit[:, :-1], unit[:, 1:].mT, out=advise(_allocate(unit[:, :-1], unit[:, 1:])))


@operator("motion_matrices_backward")
def _matrices_backward(grad: Tensor, patches: Tensor, implementation: str) -> Tensor:
    out = torch.empty_like(patches)
    if not grad.numel():
        return out.zero_()
    if implementation == "triton":
        from fastvp.kernels.motion import all_pairs as motion

        motion.gradient(grad, patches, out, EPS)
        return out
    unit, length = _normalise(patches)
    rounded = unit.to(grad.dtype)
    pulled = torch.zeros_like(unit)
    earlier, later = slice(None, -1), slice(1, None)
    for matrices, source, target in (grad, later, earlier), (grad.mT, earlier, later):
        for index, piece in products(matrices, rounded[:, source], like=matrices):
            pulled[:, target][index].add_(piece)
    along = (pulled * unit).sum(3, keepdim=True) / length.where(length > 0, 1)
    return torch.addcmul(pulled / (length + EPS), unit, along, value=-1, out=out)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    patches, ctx.implementation = inputs
    ctx.save_for_backward(patches)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    return _matrices_backward(grad, *ctx.saved_tensors, ctx.implementation), None


_matrices.register_fake(lambda patches, _: _allocate(patches[:, :-1], patches[:, 1:]))
_matrices_backward.register_fake(lambda grad, patches, _: torch.empty_like(patches))
_matrices.register_autograd(_backward, setup_context=_save)
