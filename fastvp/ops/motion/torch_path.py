"""The all-pairs motion matrices in PyTorch."""

import torch
from torch import Tensor

from fastvp.ops.core.matmul import product_dtype, products


def _normalise(patches: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Unit vectors and lengths, in float32."""
    wide = patches.to(torch.float32, copy=True)
    if wide.stride(3) == 1:
        length = torch.linalg.vector_norm(wide, dim=3, keepdim=True)
    else:  # across a stride, PyTorch's norm is not vectorised
        length = wide.square().sum(3, keepdim=True).sqrt_()
    return wide.div_(length + eps), length


def _unit(patches: Tensor, eps: float) -> Tensor:
    return _normalise(patches, eps)[0].to(product_dtype(patches))


def _multiply(a: Tensor, b: Tensor, out: Tensor) -> None:
    if a.dtype == out.dtype:
        torch.matmul(a, b, out=out)
    else:
        for index, piece in products(a, b, out):
            out[index] = piece


def similarities(earlier: Tensor, later: Tensor, out: Tensor, eps: float) -> None:
    _multiply(_unit(earlier, eps), _unit(later, eps).mT, out)


def matrices(patches: Tensor, out: Tensor, eps: float) -> None:
    unit = _unit(patches, eps)  # once for the frames that are both earlier and later
    _multiply(unit[:, :-1], unit[:, 1:].mT, out)


def gradient(grad: Tensor, patches: Tensor, out: Tensor, eps: float) -> None:
    unit, length = _normalise(patches, eps)
    grad = grad.to(product_dtype(grad))
    rounded = unit.to(grad.dtype)
    grad_unit = torch.zeros_like(unit)
    earlier, later = slice(None, -1), slice(1, None)
    for matrices, source, target in (grad, later, earlier), (grad.mT, earlier, later):
        for index, piece in products(matrices, rounded[:, source], like=matrices):
            grad_unit[:, target][index].add_(piece)
    along = (grad_unit * unit).sum(3, keepdim=True) / length.where(length > 0, 1)
    torch.addcmul(grad_unit / (length + eps), unit, along, value=-1, out=out)
