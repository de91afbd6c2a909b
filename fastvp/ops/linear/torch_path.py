"""The products of a linear layer on PyTorch's own, which on a GPU are cuBLAS's."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastvp.runtime.torch_private import linear_relu


def product(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    gate: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    if relu and bias is not None and addend is None:
        y = linear_relu(a, b.T, bias)
    elif addend is not None and bias is None and not relu:
        y = torch.addmm(addend, a, b)
    else:
        y = F.linear(a, b.T, bias)
        y = y if addend is None else y.add_(addend)
        y = y.relu_() if relu else y
    if gate is not None:
        torch.ops.aten.threshold_backward.grad_input(y, gate, 0, grad_input=y)
    return y.contiguous()


def parameter_gradients(grad: Tensor, x: Tensor, with_bias: bool) -> list[Tensor]:
    return [grad.T @ x, grad.sum(0)] if with_bias else [grad.T @ x]
