"""Warping on PyTorch's own kernels, in float32, with every sum in a fixed order."""

import torch
from torch import Tensor

from fastvp.ops.composition import warp_reference as reference


def forward(images: Tensor, flow: Tensor, out: Tensor, taps: int) -> None:
    out.copy_(reference.warp(images, flow, taps))


def _slopes(t: Tensor, taps: int) -> Tensor:
    """The derivatives of `reference.weights`."""
    if taps == 2:
        return torch.cat([torch.full_like(t, -1), torch.ones_like(t)], 1)
    s = 1 - t
    return torch.cat([s * (t - 0.5 * s), t * (4.5 * t - 5), s * (5 - 4.5 * s), t * (0.5 * t - s)], 1)


def flow_gradient(grad: Tensor, images: Tensor, flow: Tensor, out: Tensor, taps: int) -> None:
    indices, x, y = reference.locate(flow, taps)
    values = (reference.read(images, indices) * grad.float()[:, :, None]).sum(1, keepdim=True)
    by_x = reference.outer(reference.weights(y, taps), _slopes(x, taps))
    by_y = reference.outer(_slopes(y, taps), reference.weights(x, taps))
    out.copy_(torch.cat([(values * by_x).sum(2), (values * by_y).sum(2)], 1))


def images_gradient(grad: Tensor, flow: Tensor, taps: int) -> Tensor:
    """The gradient of the images, which every backend takes from here: it adds to pixels that the flow picks."""
    batch, channels, height, width = grad.shape
    indices, x, y = reference.locate(flow, taps)
    shares = grad[:, :, None] * reference.outer(reference.weights(y, taps), reference.weights(x, taps))
    sums = shares.new_zeros(batch, channels, height * width)
    if grad.is_cuda:  # there `scatter_add_` uses atomics, and `index_put_` sorts
        images = torch.arange(batch, device=grad.device)[:, None]
        sums.mT.index_put_((images, indices.flatten(1)), shares.flatten(2).mT, accumulate=True)
    else:  # and here it is `index_put_` that uses atomics
        sums.scatter_add_(2, indices.flatten(2).expand(-1, channels, -1), shares.flatten(2))
    return sums.view(grad.shape).to(grad.dtype)
