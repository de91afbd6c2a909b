"""Depthwise convolutions, on the stencil in csrc/."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from fastvp.csrc.depthwise import cpu_bindings, cuda_bindings, groups
from fastvp.csrc.depthwise.groups import Group
from fastvp.csrc.runtime import cpu
from fastvp.ops.core.backends import Backends, CppBackend, CudaBackend
from fastvp.ops.core.checks import check_dtype, check_tensor, compute_dtype
from fastvp.ops.core.registration import operator
from fastvp.ops.depthwise import torch_path

Biases = Sequence[Tensor | None]

#: The stencil counts the positions along an axis, and a GPU's strips, in 32 bits.
MAX_SPAN, MAX_CUDA_POSITIONS = 2**26, 2**28
#: A GPU block keeps its filters in shared memory.
MAX_CUDA_TAPS = 4096


class StencilPath(Protocol):
    """The stencil over (B, C, T, H, W) or (B, C, H, W), with its filters in one float32 vector."""

    def forward(
        self, x: Tensor, y: Tensor, parameters: Tensor, groups: tuple[Group, ...], dilation: int
    ) -> None:
        """Fill `y`."""

    def backward(
        self,
        grad: Tensor,
        x: Tensor,
        grad_x: Tensor | None,
        parameters: Tensor,
        grad_parameters: Tensor | None,
        groups: tuple[Group, ...],
        dilation: int,
    ) -> None:
        """Fill the gradients that are not None."""


def _limits(x: Tensor, weights: Sequence[Tensor], biases: Biases, dilation: int) -> str | None:
    spans = [dilation * size for weight in weights for size in weight.shape[2:]]
    if any(span > MAX_SPAN for span in [*x.shape[1:], *spans]):
        return f"the stencil takes axes and dilated filters of up to {MAX_SPAN:,} positions"
    return None


def _cuda_limits(x: Tensor, weights: Sequence[Tensor], biases: Biases, dilation: int) -> str | None:
    if x.numel() > MAX_CUDA_POSITIONS * x.shape[1]:
        return f"the CUDA stencil takes up to {MAX_CUDA_POSITIONS:,} positions a channel"
    if any(weight.numel() > MAX_CUDA_TAPS * weight.shape[0] for weight in weights):
        return f"the CUDA stencil takes filters of up to {MAX_CUDA_TAPS:,} taps"
    return _limits(x, weights, biases, dilation)


STENCIL = Backends[StencilPath](
    CppBackend("depthwise", cpu_bindings, _limits),
    CudaBackend(cuda_bindings.candidates, _cuda_limits),
    pytorch=torch_path,
)


def _flops(x: torch.Size, filters: Sequence[int]) -> int:
    """Of the forward pass, and of each of the two gradients."""
    taps = sum(group.channels * group.taps for group in groups.layout(x[1], tuple(filters)))
    return 2 * taps * x.numel() // max(x[1], 1)


@operator("depthwise", STENCIL, lambda x, parameters, filters, *_: _flops(x, filters))
def _depthwise(
    x: Tensor, parameters: Tensor, filters: Sequence[int], dilation: int, path: StencilPath
) -> Tensor:
    y = cpu.empty_like(x)
    if x.numel():
        path.forward(x, y, parameters.contiguous(), groups.layout(x.shape[1], tuple(filters)), dilation)
    return y


@_depthwise.register_fake
def _(x: Tensor, parameters: Tensor, filters: Sequence[int], dilation: int, backend: str) -> Tensor:
    return torch.empty_like(x)


def _empty_gradients(
    x: Tensor, parameters: Tensor, for_x: bool, for_parameters: bool
) -> tuple[Tensor, Tensor]:
    """One that is not wanted has no elements."""
    grad_x = torch.empty_like(x) if for_x else x.new_empty(0)
    return grad_x, parameters.new_empty(parameters.shape[0] if for_parameters else 0)


@operator("depthwise_backward", STENCIL, lambda _, x, __, filters, *rest: sum(rest[1:3]) * _flops(x, filters))
def _depthwise_backward(
    grad: Tensor,
    x: Tensor,
    parameters: Tensor,
    filters: Sequence[int],
    dilation: int,
    for_x: bool,
    for_parameters: bool,
    path: StencilPath,
) -> tuple[Tensor, Tensor]:
    grad_x, grad_parameters = _empty_gradients(x, parameters, for_x, for_parameters)
    if not x.numel():
        return grad_x, grad_parameters.zero_()
    path.backward(
        grad,
        x,
        cpu.advise(grad_x) if for_x else None,
        parameters.contiguous(),
        grad_parameters if grad_parameters.numel() else None,
        groups.layout(x.shape[1], tuple(filters)),
        dilation,
    )
    return grad_x, grad_parameters


@_depthwise_backward.register_fake
def _(
    grad: Tensor,
    x: Tensor,
    parameters: Tensor,
    filters: Sequence[int],
    dilation: int,
    for_x: bool,
    for_parameters: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    return _empty_gradients(x, parameters, for_x, for_parameters)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    *ctx.settings, ctx.backend = inputs[2:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    for_x, for_parameters = ctx.needs_input_grad[:2]
    grad_x, grad_parameters = _depthwise_backward(
        grad, *ctx.saved_tensors, *ctx.settings, for_x, for_parameters, ctx.backend
    )
    return grad_x if for_x else None, grad_parameters if for_parameters else None, None, None, None


_depthwise.register_autograd(_backward, setup_context=_save)


def run_stencil(x: Tensor, weights: Sequence[Tensor], biases: Biases, dilation: int, backend: str) -> Tensor:
    """Run the stencil on one float32 vector of all the parameters, which autograd splits again."""
    parts, filters = [], []
    for weight, bias in zip(weights, biases, strict=True):
        parts += [weight.flatten().float()] if bias is None else [weight.flatten().float(), bias.float()]
        filters += [weight.shape[0], *weight.shape[-3:], int(bias is not None)]  # a 2D weight has one frame
    parameters = torch.cat(parts) if parts else x.new_empty(0, dtype=torch.float32)
    return _depthwise(x.to(compute_dtype(x)), parameters, filters, dilation, backend)


def check_filter(
    names: tuple[str, str], weight: Tensor, bias: Tensor | None, shape: Sequence[int | str], x: Tensor
) -> None:
    check_tensor(names[0], weight, shape, like=x)
    check_dtype(names[0], weight, x)
    if any(size % 2 == 0 for size in weight.shape[2:]):
        raise ValueError(f"{names[0]} must have odd kernel sizes; got {tuple(weight.shape[2:])}")
    if bias is not None:
        check_tensor(names[1], bias, (weight.shape[0],), like=x)
        check_dtype(names[1], bias, x)
