"""The steps that composition is made of, in Triton and in PyTorch."""

from typing import Protocol

import torch
from torch import Tensor

Pair = tuple[Tensor, Tensor]


class CompositionPath(Protocol):
    """Every tensor starts with (batch, frame). Vectors and statistics are float32.

    Weights are opaque: they come from this path's `softmax` or `weights`, and may be sliced by frame or
    transposed.
    """

    def softmax(self, logits: Tensor, dtype: torch.dtype) -> Pair:
        """One softmax over each whole matrix, and its statistics: the maximum and the sum of exponentials."""

    def weights(
        self, logits: Tensor, statistics: Tensor, dtype: torch.dtype, divisor: Tensor | None = None
    ) -> Tensor:
        """The softmax again, from its statistics, with each column divided by `divisor`."""

    def product(
        self,
        weights: Tensor,
        matrix: Pair | None = None,
        vector: Pair | None = None,
        *,
        divisor: Tensor | None = None,
        add: Tensor | None = None,
        keep: Tensor | None = None,
        base: float = 0.0,
    ) -> None:
        """Multiply a matrix, a vector or both by `weights`. Each is given as (x, out).

        The matrix gives `out = weights @ x / divisor + keep * add`, with `divisor` and `keep` by row. The vector
        gives `out = weights @ x + base`. Where `out` has one frame, the frames of the product are summed.
        """

    def dots(self, a: Tensor, b: Tensor) -> Tensor:
        """The dot product of each row of `a` with the same row of `b`."""

    def logit_gradient(
        self, weights: Tensor, matrices: Pair, vectors: Pair, shift: Tensor, out: Tensor
    ) -> None:
        """`out = weights * (a @ b.mT + outer(u, v) - shift)` for matrices (a, b) and vectors (u, v)."""

    def past_gradient(self, weights: Tensor, matrices: Pair, vectors: Pair, moved: Pair, out: Tensor) -> None:
        """`logit_gradient` with the shift that makes each matrix of `out` sum to zero.

        `moved` is `weights` times (b, v), from which that shift can be had in advance.
        """
