"""Seeded calls of this family's ops. `fastvp.ops.core.samples` has the format."""

from itertools import pairwise

import torch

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
