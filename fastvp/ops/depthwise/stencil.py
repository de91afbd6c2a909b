"""Depthwise convolutions, on the stencil in csrc/."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastvp.csrc.depthwise import cpu_bindings, cuda_bindings, groups
from fastvp.csrc.runtime import cpu
from fastvp.ops.core.checks import check_dtype, check_tensor, compute_dtype
from fastvp.ops.core.native import cpu_reason, cuda_reason
from fastvp.ops.core.registration import operator

Biases = Sequence[Tensor | None]

#: The stencil counts the positions along an axis, and a GPU's strips, in 32 bits.
MAX_SPAN, MAX_CUDA_POSITIONS = 2**26, 2**28
#: A GPU block keeps its filters in shared memory.
MAX_CUDA_TAPS = 4096


def stencil_reason(x: Tensor, weights: Sequence[Tensor], biases: Biases, dilation: int) -> str | None:
    spans = [dilation * size for weight in weights for size in weight.shape[2:]]
    if any(span > MAX_SPAN for span in [*x.shape[1:], *spans]):
        return f"the stencil takes axes and dilated filters of up to {MAX_SPAN:,} positions"
    if x.device.type != "cuda":
        return cpu_reason("depthwise", x)
    if x.numel() > MAX_CUDA_POSITIONS * x.shape[1]:
        return f"the CUDA stencil takes up to {MAX_CUDA_POSITIONS:,} positions a channel"
    if any(weight.numel() > MAX_CUDA_TAPS * weight.shape[0] for weight in weights):
        return f"the CUDA stencil takes filters of up to {MAX_CUDA_TAPS:,} taps"
    return cuda_reason(x)


def _stencil(x: Tensor) -> Any:
    return cpu_bindings if x.is_cpu else cuda_bindings


@operator("depthwise")
def _depthwise(x: Tensor, parameters: Tensor, filters: Sequence[int], dilation: int) -> Tensor:
    y = cpu.empty_like(x)
    if x.numel():
        _stencil(x).forward(
            x, y, parameters.contiguous(), groups.layout(x.shape[1], tuple(filters)), dilation
        )
    return y


@_depthwise.register_fake
def _(x: Tensor, parameters: Tensor, filters: Sequence[int], dilation: int) -> Tensor:
    return torch.empty_like(x)


def _empty_gradients(
    x: Tensor, parameters: Tensor, for_x: bool, for_parameters: bool
) -> tuple[Tensor, Tensor]:
    """One that is not wanted has no elements."""
    grad_x = torch.empty_like(x) if for_x else x.new_empty(0)
    return grad_x, parameters.new_empty(parameters.shape[0] if for_parameters else 0)


@operator("depthwise_backward")
def _depthwise_backward(
    grad: Tensor,
    x: Tensor,
    parameters: Tensor,
    filters: Sequence[int],
    dilation: int,
    for_x: bool,
    for_parameters: bool,
) -> tuple[Tensor, Tensor]:
    grad_x, grad_parameters = _empty_gradients(x, parameters, for_x, for_parameters)
    if not x.numel():
        return grad_x, grad_parameters.zero_()
    _stencil(x).backward(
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
) -> tuple[Tensor, Tensor]:
    return _empty_gradients(x, parameters, for_x, for_parameters)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.settings = inputs[2:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    for_x, for_parameters = ctx.needs_input_grad[:2]
    grad_x, grad_parameters = _depthwise_backward(
        grad, *ctx.saved_tensors, *ctx.settings, for_x, for_parameters
    )
    return grad_x if for_x else None, grad_parameters if for_parameters else None, None, None


_depthwise.register_autograd(_backward, setup_context=_save)


def run_stencil(x: Tensor, weights: Sequence[Tensor], biases: Biases, dilation: int) -> Tensor:
    """Run the stencil on one float32 vector of all the parameters, which autograd splits again."""
    parts, filters = [], []
    for weight, bias in zip(weights, biases, strict=True):
        parts += [weight.flatten().float()] if bias is None else [weight.flatten().float(), bias.float()]
        filters += [weight.shape[0], *weight.shape[-3:], int(bias is not None)]  # a 2D weight has one frame
    parameters = torch.cat(parts) if parts else x.new_empty(0, dtype=torch.float32)
    return _depthwise(x.to(compute_dtype(x)), parameters, filters, dilation)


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
