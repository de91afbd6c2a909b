"""What serves each op on a device, why, and whether it agrees with the reference there."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fastvp.ops.composition.compose import compose
from fastvp.ops.composition.stream_compose import stream_compose
from fastvp.ops.conv3x3.dense_block import dense_block
from fastvp.ops.conv3x3.norm_conv import norm_conv
from fastvp.ops.core.dispatch import OPS, backend
from fastvp.ops.depthwise.dwconv2d import dwconv2d
from fastvp.ops.depthwise.inception_dwconv3d import inception_dwconv3d
from fastvp.ops.linear.mlp import mlp
from fastvp.ops.motion.motion_matrices import motion_matrices
from fastvp.ops.motion.resize_matrices import resize_matrices
from fastvp.ops.norm.batch_norm_act import batch_norm_act
from fastvp.ops.norm.group_norm_silu import group_norm_silu

#: A function, and the tensors or lists of tensors to call it on. The first is cast under autocast.
Sample = tuple[Callable[..., Any], list[Any]]


@dataclass(frozen=True)
class Finding:
    op: str
    dtype: torch.dtype
    implementation: str
    #: Why each of the op's other fast implementations does not serve the call.
    passed_over: dict[str, str]
    #: The largest relative error of any output or gradient, against the reference in float64.
    error: float
    fault: str | None


def samples() -> dict[str, Sample]:
    """A small call of each op, with the widths and layouts that the models give it."""
    generator = torch.Generator().manual_seed(0)

    def rand(*shape: int, scale: float = 1.0) -> Tensor:
        return scale * torch.randn(shape, generator=generator)

    def images(*shape: int, axis: int = 1) -> Tensor:
        return rand(*shape).movedim(axis, -1).contiguous().movedim(-1, axis)

    def clips(channels: int, side: int) -> Tensor:
        return images(2, 3, channels, side, side, axis=2)

    taps = [(3, 3, 3), (11, 1, 1), (1, 11, 1), (1, 1, 11)]
    dense = [rand(16 if k < 3 else 32, 32 + 16 * k, 3, 3, scale=1 / 16) for k in range(4)]
    return {
        "motion_matrices": (motion_matrices, [clips(32, 16)]),
        "compose": (compose, [clips(64, 16), rand(2, 2, 256, 256), rand(2, 2, 256, 256)]),
        "resize_matrices": (partial(resize_matrices, grid=(8, 8), size=(4, 4)), [rand(2, 2, 64, 64)]),
        "stream_compose": (
            torch.no_grad()(lambda *pairs: stream_compose(pairs[0], pairs[1], lambda past: past[:, -1:], 32)),
            [[clips(64, 8), clips(64, 4)], [clips(32, 8), clips(32, 4)]],
        ),
        "dense_block": (dense_block, [images(2, 32, 16, 16), dense, [rand(len(weight)) for weight in dense]]),
        "norm_conv": (
            partial(norm_conv, slope=0.01, moments=True),
            [images(1, 3, 16, 8, 8, 8, axis=3), rand(8, 8, 3, 3, scale=1 / 8), rand(8), rand(3, 8)],
        ),
        "batch_norm_act": (
            partial(batch_norm_act, running_mean=None, running_var=None, training=True),
            [images(4, 64, 8, 8), rand(64), rand(64)],
        ),
        "group_norm_silu": (
            lambda x, weight, bias: group_norm_silu(x, 2, weight, bias),
            [images(4, 64, 8, 8), rand(64), rand(64)],
        ),
        "mlp": (mlp, [rand(256, 64), [rand(128, 64, scale=1 / 8), rand(64, 128)], [rand(128), rand(64)]]),
        "inception_dwconv3d": (
            inception_dwconv3d,
            [images(1, 128, 4, 8, 8), [rand(16, 1, *size) for size in taps], [rand(16) for _ in taps]],
        ),
        "dwconv2d": (partial(dwconv2d, dilation=3), [images(2, 64, 16, 16), rand(64, 1, 7, 7), rand(64)]),
    }


def _run(sample: Sample, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """The outputs and gradients of a sample. In 16 bits it runs under autocast, with float32 weights."""
    function, arguments = sample
    stored = torch.promote_types(dtype, torch.float32)
    arguments = [
        tree_map_only(
            Tensor, partial(Tensor.to, device=device, dtype=stored if k else dtype, copy=True), argument
        )
        for k, argument in enumerate(arguments)
    ]
    inputs = [x.requires_grad_() for x in tree_leaves(arguments)]
    with torch.autocast(device.type, dtype if dtype != stored else None, enabled=dtype != stored):
        results = tree_leaves(function(*arguments))
    if roots := [y for y in results if y.requires_grad]:
        incoming = [torch.arange(y.numel()).remainder(7).sub(2).view(y.shape).to(y) for y in roots]
        results += torch.autograd.grad(roots, inputs, incoming)
    return [x.detach().cpu().double() for x in results]


def _errors(results: list[Tensor], exact: list[Tensor]) -> Tensor:
    return torch.stack([(x - y).norm() / y.norm() for x, y in zip(results, exact, strict=True)])


@contextmanager
def _without_tf32() -> Iterator[None]:
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before = cudnn.allow_tf32, matmul.allow_tf32
    cudnn.allow_tf32 = matmul.allow_tf32 = False
    try:
        yield
    finally:
        cudnn.allow_tf32, matmul.allow_tf32 = before


def _choice(
    name: str, sample: Sample, device: torch.device, dtype: torch.dtype
) -> tuple[str, dict[str, str]]:
    """The implementation that "auto" takes, and its reasons against the others."""
    op = OPS[name]
    with patch.object(op, "choose", return_value="reference") as asked, backend("reference"):
        _run(sample, device, dtype)
    question = asked.call_args.args
    with backend("auto"):
        chosen = op.peek(*question)
    public = op.backends[chosen].public_name if chosen in op.backends else chosen
    others = {other: op.named(other, device.type) for other in op.public_names if other != public}
    return public, {
        k: op.passed_over(v, *question) or f"{public} comes first" for k, v in others.items() if v
    }


def examine(name: str, sample: Sample, device: torch.device, dtype: torch.dtype) -> Finding:
    """Run one op as a model would, forward and backward. A kernel that raises is a finding too."""
    chosen, reasons = "unknown", dict[str, str]()
    try:
        chosen, reasons = _choice(name, sample, device, dtype)
        with _without_tf32():
            with backend("reference"):
                exact = _run(sample, torch.device("cpu"), torch.float64)
                stock = _errors(_run(sample, device, dtype), exact)
            with backend(chosen):
                errors = _errors(_run(sample, device, dtype), exact)
    except Exception as error:
        return Finding(name, dtype, chosen, reasons, torch.nan, f"{type(error).__name__}: {error}")
    # The reference on this device sets what rounding may cost, up to a point: it is under test as well.
    least, most = (1e-4, 1e-3) if dtype == torch.float32 else (2e-2, 0.25)
    agrees = bool((errors <= (4 * stock).clamp(least, most)).all())
    fault = None if agrees else "its results differ from the reference's"
    return Finding(name, dtype, chosen, reasons, float(errors.max()), fault)
