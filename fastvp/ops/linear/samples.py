"""Seeded calls of this family's ops. `fastvp.ops.core.samples` has the format."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fastvp.ops.core.miniatures import Draw
from fastvp.ops.core.samples import Arguments, Sample
from fastvp.ops.linear.mlp import mlp


def _mlp_arguments(
    rows: int = 13,
    widths: tuple[int, ...] = (7, 21, 9),
    bias: bool = True,
    residual: bool = True,
    recompute: bool = False,
) -> Arguments:
    return {
        "x": torch.randn(rows, widths[0]),
        "weights": [torch.randn(outputs, inputs) / inputs**0.5 for inputs, outputs in pairwise(widths)],
        "biases": [torch.randn(outputs) for outputs in widths[1:] if bias],
        "residual": torch.randn(rows, widths[-1]) if residual else None,
        "recompute": recompute,
    }


MLP = Sample(
    op="mlp",
    call=mlp,
    arguments=_mlp_arguments,
    variants={
        "one": {"rows": 1, "widths": (1, 1)},
        "linear": {"widths": (33, 48), "bias": False},
        "deep": {"widths": (5, 1, 32, 3), "bias": False, "residual": False},
        "recomputed": {"widths": (16, 32, 48, 16), "recompute": True},
        "wide": {"rows": 101, "widths": (331, 343, 277)},
        "tall": {"rows": 2077, "widths": (17, 99)},
        "empty": {"rows": 0},
    },
    many={"rows": 65_537, "widths": (2, 3)},
    parameters=("weights", "biases"),
    typical=dict(rows=256, widths=(64, 128, 64)),
)


SAMPLES = [MLP]


def _few_rows(draw: Draw, x: Tensor | None) -> Any:
    """Enough for a few tiles and a ragged one."""
    return None if x is None else draw(x, shape=[min(len(x), 400 + len(x) % 16)])


def _weights(draw: Draw, weights: list[Tensor]) -> list[Tensor]:
    return [draw(weight, scale=weight.shape[1] ** -0.5) for weight in weights]


MINIATURES = {
    "mlp": lambda draw, x, weights, biases, residual, *rest: (
        _few_rows(draw, x),
        _weights(draw, weights),
        list(map(draw, biases)),
        _few_rows(draw, residual),
        *rest,
    ),
    "mlp_backward": lambda draw, grad, inputs, weights, addend, *rest: (
        _few_rows(draw, grad),
        [_few_rows(draw, x) for x in inputs],
        _weights(draw, weights),
        _few_rows(draw, addend),
        *rest,
    ),
}
