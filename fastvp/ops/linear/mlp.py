"""Linear layers over the last dimension, with the bias, ReLU and residual in the products' epilogues."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastvp.csrc.linear import bindings as gemm
from fastvp.csrc.runtime import cpu
from fastvp.ops.core.checks import check_dtype, check_tensor, compute_dtype
from fastvp.ops.core.dispatch import Op, dtype_reason
from fastvp.ops.core.native import cpu_reason
from fastvp.ops.core.registration import operator
from fastvp.ops.linear import reference

#: 16-bit products are cheap beside the memory of large results, so backward makes hidden layers this big again.
REMADE_FROM = 2**22


@torch.compiler.assume_constant_result
def _has_wide_vectors() -> bool:
    return cpu.instruction_set() != "portable"


def _native_reason(x: Tensor, *_: Any) -> str | None:
    return cpu_reason("linear", x)


def _slower(implementation: str, x: Tensor, weights: Sequence[Tensor], residual: Tensor | None) -> str | None:
    if implementation == "torch":
        return "one layer has nothing to fuse" if len(weights) == 1 and residual is None else None
    if x.dtype != torch.float32 or not _has_wide_vectors():
        return "the native product is tuned for float32 on AVX2 and AVX-512"
    return None


MLP = Op("mlp", _slower, least=2**11, native=_native_reason, torch=dtype_reason)


def _layer(x: Tensor, weight: Tensor, bias: Tensor | None, addend: Tensor | None, relu: bool) -> Tensor:
    if relu and bias is not None:
        return torch._addmm_activation(bias.contiguous(), x, weight.T)  # cuBLASLt's epilogue
    if addend is not None and bias is None:
        return torch.addmm(addend, x, weight.T)
    y = F.linear(x, weight, bias)
    return y.relu_() if relu else y if addend is None else y.add_(addend)


@operator("mlp")
def _forward(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor],
    residual: Tensor | None,
    all_hidden: bool,
    implementation: str,
) -> list[Tensor]:
    """Every layer's output. With `all_hidden` the last layer has a ReLU too."""
    outputs = []
    for index, weight in enumerate(weights):
        bias, hidden = biases[index] if biases else None, all_hidden or index + 1 < len(weights)
        addend = None if hidden else residual
        if implementation == "native":
            x = gemm.product(x, weight.T, bias, addend, relu=hidden)
        else:
            x = _layer(x, weight, bias, addend, hidden).contiguous()
        outputs.append(x)
    return outputs


@_forward.register_fake
def _(x: Tensor, weights: list[Tensor], *_: Any) -> list[Tensor]:
    return [x.new_empty((x.shape[0], weight.shape[0])) for weight in weights]


@operator("mlp_input_backward")
def _input_gradient(grad: Tensor, weight: Tensor, hidden: Tensor | None, implementation: str) -> Tensor:
    """One layer's, taken on through the ReLU that gave `hidden`."""
    if implementation == "native":
        return gemm.product(grad, weight, gate=hidden)
    result = grad @ weight
    if hidden is not None:
        torch.ops.aten.threshold_backward.grad_input(result, hidden, 0, grad_input=result)
    return result


@_input_gradient.register_fake
def _(grad: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return grad.new_empty((grad.shape[0], weight.shape[1]))


@operator("mlp_parameter_backward")
def _parameter_gradients(grad: Tensor, x: Tensor, has_bias: bool, implementation: str) -> list[Tensor]:
    """One layer's weight's and, if it has one, its bias's."""
    if implementation == "native":
        return list(gemm.parameter_gradients(grad.contiguous(), x)[: 1 + has_bias])
    return [grad.T @ x, grad.sum(0)] if has_bias else [grad.T @ x]


@_parameter_gradients.register_fake
def _(grad: Tensor, x: Tensor, has_bias: bool, *_: Any) -> list[Tensor]:
    return [grad.new_empty((grad.shape[1], x.shape[1])), grad.new_empty(grad.shape[1])][: 1 + has_bias]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, weights, biases, residual, _, ctx.implementation = inputs
    ctx.remakes = len(weights) > 1 and x.dtype.itemsize == 2 and output[0].numel() >= REMADE_FROM
    ctx.save_for_backward(x, *weights, *(biases[:-1] if ctx.remakes else output[:-1]))
    ctx.mark_non_differentiable(*output[:-1])
    ctx.set_materialize_grads(False)
    ctx.has_biases, ctx.has_residual, ctx.needs_x = bool(biases), residual is not None, x.requires_grad
    ctx.trains = any(parameter.requires_grad for parameter in (*weights, *biases))


def _differentiate(ctx: Any, grads: list[Any]) -> tuple[Any, ...]:
    (first, *saved), layers, grad = ctx.saved_tensors, len(grads), grads[-1]
    hidden = saved[layers:]
    if ctx.remakes:
        with torch.no_grad():
            hidden = _forward(first, saved[: layers - 1], saved[layers:], None, True, ctx.implementation)
    found: list[Any] = [(None, None)] * layers
    for index in reversed(range(layers if grad is not None else 0)):
        x, weight = hidden.pop() if index else first, saved[index]
        if ctx.trains:
            found[index] = _parameter_gradients(grad, x, ctx.has_biases, ctx.implementation)
        if index or ctx.needs_x:
            grad = _input_gradient(grad, weight, x if index else None, ctx.implementation)
    weights, biases = [pair[0] for pair in found], [pair[1] for pair in found if ctx.has_biases]
    return grad if ctx.needs_x else None, weights, biases, grads[-1] if ctx.has_residual else None, None, None


_forward.register_autograd(_differentiate, setup_context=_keep)


def mlp(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor] = (), residual: Tensor | None = None
) -> Tensor:
    """`residual` plus linear layers, with a ReLU between each two, over x of shape (rows, features).

    Each weight is (outputs, inputs), as in `nn.Linear`. Either every layer has a bias or none has.
    """
    check_tensor("x", x, ("rows", "features"))
    if not weights or len(biases) not in (0, len(weights)):
        raise ValueError(
            f"weights must have a layer, and biases none or as many; got {len(weights)} and {len(biases)}"
        )
    width = x.shape[1]
    for index, weight in enumerate(weights):
        check_tensor(f"weights[{index}]", weight, ("outputs", width), x)
        check_dtype(f"weights[{index}]", weight, x)
        width = weight.shape[0]
        if biases:
            check_tensor(f"biases[{index}]", biases[index], (width,), x)
            check_dtype(f"biases[{index}]", biases[index], x)
    dtype = compute_dtype(x)
    if residual is not None:
        check_tensor("residual", residual, (x.shape[0], width), x)
        check_dtype("residual", residual, x)
        residual = residual.to(dtype)
    x, weights, biases = x.to(dtype), [w.to(dtype) for w in weights], [b.to(dtype) for b in biases]
    implementation = MLP.choose(x, weights, residual)
    if implementation == "reference" or any(tensor.numel() == 0 for tensor in (x, *weights)):
        return reference.mlp(x, weights, biases, residual)
    return _forward(x, weights, biases, residual, False, implementation)[-1]
