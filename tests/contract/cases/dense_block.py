from functools import partial

import torch
from torch.nn import functional as F

from fastvp.ops.conv3x3 import reference
from fastvp.ops.conv3x3.dense_block import dense_block, rrdb
from tests.contract.spec import Case


def call(x, weights, biases, blocks, slope):
    if blocks is None:
        return dense_block(x, weights, biases, slope)
    depth = len(weights) // blocks
    split = [slice(b * depth, (b + 1) * depth) for b in range(blocks)]
    return rrdb(x, [weights[s] for s in split], biases and [biases[s] for s in split], slope)


def arguments(batch=2, width=3, growth=4, size=(3, 5), depth=2, blocks=None, bias=True, slope=0.2):
    shapes = [(growth if k < depth - 1 else width, width + k * growth) for k in range(depth)] * (blocks or 1)
    x = torch.randn(batch, width, *size)
    weights = [torch.randn(o, i, 3, 3) / (3 * i) ** 0.5 for o, i in shapes]
    biases = [torch.randn(o) for o, _ in shapes]

    def clear_of_zero(k, stacked):
        """Move zero into a gap between the outputs: if rounding flips a sign, the gradient jumps."""
        y = F.conv2d(stacked, weights[k], biases[k], padding=1)
        ordered = y.transpose(0, 1).flatten(1).sort().values[:, 3:-3]
        gap = ordered.diff().argmax(1, keepdim=True)
        biases[k] -= (ordered.gather(1, gap) + ordered.gather(1, gap + 1))[:, 0] / 2
        return F.conv2d(stacked, weights[k], biases[k], padding=1)

    y = x
    for start in range(0, len(shapes), depth) if x[:, 0].numel() > 8 else ():
        convolutions = [partial(clear_of_zero, start + k) for k in range(depth)]
        y = reference.dense_block(y, convolutions, slope, 0.2)
    return dict(x=x, weights=weights, biases=biases if bias else None, blocks=blocks, slope=slope)


CASE = Case(
    op="dense_block",
    call=call,
    arguments=arguments,
    variants={
        "empty": dict(batch=0),
        "one": dict(batch=1, width=1, growth=1, size=(1, 1)),
        "rrdb": dict(blocks=3, depth=3),
        # Enough channels that a bias gradient's error is a statistic and not one rounding's luck.
        "wide-rrdb": dict(blocks=2, width=24, growth=24),
        "one-block-rrdb": dict(blocks=1),
        "esrgan": dict(depth=5, bias=False, slope=0.0),
        "tiles": dict(batch=1, size=(9, 35)),
        "packed-rows": dict(batch=3, size=(13, 19)),
        "wide": dict(batch=1, width=18, growth=9),
    },
    many=dict(batch=65_537, width=1, growth=1, size=(1, 2)),
    parameters=("weights", "biases"),
    delicate=("wide-rrdb",),
)
