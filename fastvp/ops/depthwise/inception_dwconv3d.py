"""Depthwise 3D convolutions over groups of channels, as one pass."""

from collections.abc import Sequence

from torch import Tensor

from fastvp.ops.core.checks import check_tensor
from fastvp.ops.core.dispatch import Op
from fastvp.ops.depthwise import reference
from fastvp.ops.depthwise.stencil import STENCIL, Biases, check_filter, run_stencil

INCEPTION = Op("inception_dwconv3d", STENCIL, least=2**9)


def inception_dwconv3d(x: Tensor, weights: Sequence[Tensor], biases: Biases | None = None) -> Tensor:
    """Depthwise 3D convolutions with "same" padding over groups of channels, concatenated.

    `x` is (B, C, T, H, W), with any strides. Weight k is (g_k, 1, kt, kh, kw) with odd sizes, and bias k is
    (g_k,) or None. The groups cover the last channels in order, and the leading channels pass through.
    """
    check_tensor("x", x, "BCTHW")
    if isinstance(weights, Tensor) or isinstance(biases, Tensor):
        name = "weights" if isinstance(weights, Tensor) else "biases"
        raise TypeError(f"{name} must be a list with one tensor a group; got a tensor")
    weights = list(weights)
    biases = [None] * len(weights) if biases is None else list(biases)
    if len(biases) != len(weights):
        raise ValueError(f"biases must have one entry a weight, {len(weights)}; got {len(biases)}")
    for k, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        check_filter((f"weights[{k}]", f"biases[{k}]"), weight, bias, ("g", 1, "kt", "kh", "kw"), x)
    covered = sum(weight.shape[0] for weight in weights)
    if covered > x.shape[1]:
        raise ValueError(f"weights cover {covered} channels, and x has only {x.shape[1]}")
    backend = INCEPTION.choose(x, weights, biases, 1)
    if backend == "reference":
        return reference.inception_dwconv3d(x, weights, biases)
    return run_stencil(x, weights, biases, 1, backend)
