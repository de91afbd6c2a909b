"""Linear layers over the last dimension, with the bias, ReLU and residual in the products' epilogues."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from fastvp.csrc.linear import bindings
from fastvp.csrc.runtime import cpu
from fastvp.ops.core.backends import Backends, CppBackend, TorchBackend
from fastvp.ops.core.checks import check_dtype, check_tensor, compute_dtype
from fastvp.ops.core.dispatch import Op
from fastvp.ops.core.registration import operator
from fastvp.ops.linear import reference, torch_path

#: 16-bit products are cheap beside the memory of large results, so backward makes hidden layers this big again.
REMADE_FROM = 2**22


@torch.compiler.assume_constant_result
def _has_wide_vectors() -> bool:
    return cpu.instruction_set() != "portable"


class LinearPath(Protocol):
    """Matrix products with their epilogues. Results are contiguous."""

    def product(
        self,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None = None,
        addend: Tensor | None = None,
        gate: Tensor | None = None,
        relu: bool = False,
    ) -> Tensor:
        """`a @ b + bias + addend`, through a ReLU if asked, and zero wherever `gate` is not positive."""

    def parameter_gradients(self, grad: Tensor, x: Tensor, with_bias: bool) -> list[Tensor]:
        """`grad.T @ x` and, if asked, `grad.sum(0)`."""


LINEAR = Backends[LinearPath](CppBackend("linear", bindings), TorchBackend(torch_path), pytorch=torch_path)


def _slower(implementation: str, x: Tensor, weights: Sequence[Tensor], residual: Tensor | None) -> str | None:
    if implementation == "torch":
        return "one layer has nothing to fuse" if len(weights) == 1 and residual is None else None
    if x.dtype != torch.float32 or not _has_wide_vectors():
        return "the native product is tuned for float32 on AVX2 and AVX-512"
    return None


MLP = Op("mlp", LINEAR, _slower, least=2**11)


@operator("mlp", LINEAR, lambda x, weights, *_: 2 * x[0] * sum(weight.numel() for weight in weights))
def _forward(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor],
    residual: Tensor | None,
    all_hidden: bool,
    path: LinearPath,
) -> list[Tensor]:
    """Every layer's output. With `all_hidden` the last layer has a ReLU too."""
    outputs = []
    for index, weight in enumerate(weights):
        bias, hidden = biases[index] if biases else None, all_hidden or index + 1 < len(weights)
        addend = None if hidden else residual
        x = path.product(x, weight.T, bias, addend, relu=hidden)
        outputs.append(x)
    return outputs


@_forward.register_fake
def _(x: Tensor, weights: list[Tensor], *_: Any) -> list[Tensor]:
    return [x.new_empty((x.shape[0], weight.shape[0])) for weight in weights]


@operator("mlp_input_backward", LINEAR, lambda grad, weight, *_: 2 * grad.numel() * weight[1])
def _input_gradient(grad: Tensor, weight: Tensor, hidden: Tensor | None, path: LinearPath) -> Tensor:
    """One layer's, taken on through the ReLU that gave `hidden`."""
    return path.product(grad, weight, gate=hidden)


@_input_gradient.register_fake
def _(grad: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return grad.new_empty((grad.shape[0], weight.shape[1]))


@operator("mlp_parameter_backward", LINEAR, lambda grad, x, *_: 2 * grad.numel() * x[1])
def _parameter_gradients(grad: Tensor, x: Tensor, has_bias: bool, path: LinearPath) -> list[Tensor]:
    """One layer's weight's and, if it has one, its bias's."""
    return path.parameter_gradients(grad, x, has_bias)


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
