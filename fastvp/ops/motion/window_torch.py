"""Windowed motion matrices on PyTorch's own kernels, in float32, one offset at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastvp.ops.motion.reference import shifts


def _normalise(features: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    wide = features.float()
    length = wide.square().sum(2, keepdim=True).sqrt_()
    return wide / (length + eps), length


def forward(features: Tensor, out: Tensor, radius: int, eps: float) -> None:
    unit, _ = _normalise(features, eps)
    neighbours = shifts(F.pad(unit[:, 1:], (radius,) * 4), radius)
    out.copy_(torch.stack([(unit[:, :-1] * each).sum(2) for each in neighbours], 2).flatten(3).mT)


def backward(grad: Tensor, features: Tensor, out: Tensor, radius: int, eps: float) -> None:
    unit, length = _normalise(features, eps)
    padded = F.pad(unit, (radius,) * 4)
    sums = torch.zeros_like(padded)
    own = shifts(sums, radius)[grad.shape[3] // 2]
    planes = grad.mT.unflatten(3, features.shape[3:]).to(torch.float32, memory_format=torch.contiguous_format)
    for weights, neighbours, their_sums in zip(
        planes.split(1, 2), shifts(padded[:, 1:], radius), shifts(sums[:, 1:], radius), strict=True
    ):
        own[:, :-1].addcmul_(weights, neighbours)
        their_sums.addcmul_(weights, unit[:, :-1])
    along = (own * unit).sum(2, keepdim=True) / length.where(length > 0, 1)
    out.copy_(own / (length + eps) - unit * along)
