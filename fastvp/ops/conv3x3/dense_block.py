"""Dense blocks without concatenation. `dense_passes.py` has the method."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fastvp.interfaces.conv3x3 import ConvPath
from fastvp.ops.conv3x3 import backends, reference
from fastvp.ops.conv3x3.dense_passes import Passes
from fastvp.ops.core.checks import check_dtype, check_tensor, compute_dtype
from fastvp.ops.core.dispatch import Op
from fastvp.ops.core.registration import operator
from fastvp.runtime.torch_private import cpu_multiplies_bfloat16

Biases = Sequence[Tensor | None] | None


def _slower(implementation: str, x: Tensor, pixels: int, growth: int) -> str | None:
    wide = x.is_cpu and x.dtype == torch.bfloat16 and growth >= 32 and cpu_multiplies_bfloat16()
    return "oneDNN has bfloat16 instructions, and layers this wide can use them" if wide else None


DENSE = Op("dense_block", backends.CONV, _slower, least=2**10)


def dense_block(
    x: Tensor, weights: Sequence[Tensor], biases: Biases = None, slope: float = 0.2, scale: float = 0.2
) -> Tensor:
    """`x + scale * last`, where each 3x3 convolution reads x and all earlier outputs.

    x is (B, C, H, W). Weight k is (g, C + k * g, 3, 3) and is followed by a leaky ReLU; the last returns to C.
    """
    return _blocks(x, [weights], [biases], slope, scale, False)


def rrdb(
    x: Tensor,
    weights: Sequence[Sequence[Tensor]],
    biases: Sequence[Biases] | None = None,
    slope: float = 0.2,
    scale: float = 0.2,
) -> Tensor:
    """`x + scale * (dense blocks in a row)`, with one list of weights, and of biases, per block."""
    return _blocks(x, weights, [None] * len(weights) if biases is None else biases, slope, scale, True)


def _check(x: Tensor, weights: Sequence[Sequence[Tensor]], biases: Sequence[Biases], slope: float) -> int:
    """Returns the growth width."""
    check_tensor("x", x, ("B", "C", "H", "W"))
    if len(weights) == 0 or len(weights[0]) < 2 or any(len(block) != len(weights[0]) for block in weights):
        raise ValueError("weights must hold the same number of convolutions, at least 2, for every block")
    depth = len(weights[0])
    if len(biases) != len(weights) or any(block is not None and len(block) != depth for block in biases):
        raise ValueError("biases must hold one entry for each of the weights")
    if slope < 0:
        raise ValueError(f"slope must not be negative; got {slope}")
    check_tensor("weights[0]", weights[0][0], ("g", "C", 3, 3), x)
    width, growth = x.shape[1], weights[0][0].shape[0]
    if width == 0 or growth == 0:
        raise ValueError("x and weights must have at least one channel")
    for block_weights, block_biases in zip(weights, biases, strict=True):
        for k, weight in enumerate(block_weights):
            outputs = growth if k < depth - 1 else width
            check_tensor(f"weights[{k}]", weight, (outputs, width + k * growth, 3, 3), x)
            check_dtype(f"weights[{k}]", weight, x)
            if block_biases is not None and (bias := block_biases[k]) is not None:
                check_tensor(f"biases[{k}]", bias, (outputs,), x)
                check_dtype(f"biases[{k}]", bias, x)
    return growth


def _blocks(
    x: Tensor,
    weights: Sequence[Sequence[Tensor]],
    biases: Sequence[Biases],
    slope: float,
    scale: float,
    outer: bool,
) -> Tensor:
    growth = _check(x, weights, biases, slope)
    x = x.to(compute_dtype(x))
    layers = [
        list(zip(block, [None] * len(block) if offsets is None else offsets, strict=True))
        for block, offsets in zip(weights, biases, strict=True)
    ]
    implementation = DENSE.choose(x, x.numel() // x.shape[1], growth)
    if implementation == "reference":
        y = x
        for block in layers:
            convolutions = [partial(F.conv2d, weight=w, bias=b, padding=1) for w, b in block]
            y = reference.dense_block(y, convolutions, slope, scale)
        return x + scale * y if outer else y

    channels = weights[0][-1].shape[1]
    rows = [torch.stack(same) for same in zip(*weights, strict=True)]
    matrix = torch.cat([F.pad(row, (0, 0, 0, 0, 0, channels - row.shape[2])) for row in rows], 1)
    bias = torch.cat([w.new_zeros(w.shape[0]) if b is None else b for block in layers for w, b in block])
    keep = torch.is_grad_enabled() and (x.requires_grad or matrix.requires_grad or bias.requires_grad)
    return _forward(x, matrix, bias.view(-1, channels), keep, growth, slope, scale, outer, implementation)[0]


def _flops(x: torch.Size, matrix: torch.Size, growth: int) -> int:
    """Of the forward pass, and of each of the two gradients."""
    blocks, channels, width = *matrix[:2], x[1]
    pairs = sum(growth * read for read in range(width, channels, growth)) + width * channels
    return 18 * blocks * pairs * x.numel() // width


@operator("dense_blocks", backends.CONV, lambda x, matrix, bias, keep, growth, *_: _flops(x, matrix, growth))
def _forward(
    x: Tensor,
    matrix: Tensor,
    bias: Tensor,
    keep: bool,
    growth: int,
    slope: float,
    scale: float,
    outer: bool,
    path: ConvPath,
) -> tuple[Tensor, Tensor]:
    """The result and, with `keep`, every block's buffer."""
    passes = Passes(path, matrix, x, growth, slope, scale, outer)
    out = passes.path.empty(x.shape, x)
    buffers = passes.buffers(len(matrix), len(x) if keep else passes.group, x)
    for images in passes.groups:
        passes.forward(
            x[images], bias, buffers[:, images] if keep else buffers[:, : len(x[images])], out[images]
        )
    return out, buffers if keep else passes.buffers(len(matrix), 0, x)


@_forward.register_fake
def _(x: Tensor, matrix: Tensor, bias: Tensor, keep: bool, *settings: Any) -> tuple[Tensor, Tensor]:
    shape = (bias.shape[0], x.shape[0] if keep else 0, bias.shape[1], *x.shape[2:])
    return backends.empty_traced(x.shape, x, settings[-1]), backends.empty_traced(shape, x, settings[-1])


@operator(
    "dense_blocks_backward",
    backends.CONV,
    lambda grad, buffers, matrix, trained, growth, *_: (1 + trained) * _flops(grad, matrix, growth),
)
def _backward(
    grad: Tensor,
    buffers: Tensor,
    matrix: Tensor,
    trained: bool,
    growth: int,
    slope: float,
    scale: float,
    outer: bool,
    path: ConvPath,
) -> tuple[Tensor, Tensor, Tensor]:
    passes = Passes(path, matrix, grad, growth, slope, scale, outer)
    grad_x = passes.path.empty(grad.shape, grad)
    grad_matrix, grad_bias = (
        grad.new_zeros(s, dtype=torch.float32) for s in (matrix.shape, matrix.shape[:2])
    )
    turns = passes.buffers(min(len(matrix), 2), passes.group, grad)
    for images in passes.groups:
        targets = grad_x[images], *((grad_matrix, grad_bias) if trained else (None, None))
        passes.backward(grad[images], buffers[:, images], turns[:, : len(grad[images])], *targets)
    return grad_x, grad_matrix, grad_bias


@_backward.register_fake
def _(grad: Tensor, buffers: Tensor, matrix: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    grad_x = backends.empty_traced(grad.shape, grad, settings[-1])
    return grad_x, *(grad.new_empty(s, dtype=torch.float32) for s in (matrix.shape, matrix.shape[:2]))


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.settings = inputs[4:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1], inputs[1])


def _differentiate(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 9
    trained = ctx.needs_input_grad[1] or ctx.needs_input_grad[2]
    return *_backward(grad, *ctx.saved_tensors, trained, *ctx.settings), *[None] * 6


_forward.register_autograd(_differentiate, setup_context=_keep)
