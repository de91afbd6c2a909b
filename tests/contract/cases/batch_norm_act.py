import torch

from fastvp.ops.norm.batch_norm_act import batch_norm_act
from tests.contract.spec import Case


def arguments(shape=(3, 19, 5, 7), training=True, slope=0.2, residual=True, affine=True, tracked=True):
    channels = shape[1]
    return {
        "x": 2 * torch.randn(shape) + 1,
        "weight": torch.randn(channels) if affine else None,
        "bias": torch.randn(channels) if affine else None,
        "running_mean": torch.randn(channels) if tracked else None,
        "running_var": torch.rand(channels) + 0.5 if tracked else None,
        "training": training,
        "momentum": 0.3,
        "eps": 1e-3,
        "slope": slope,
        "residual": torch.randn(shape) if residual else None,
    }


CASE = Case(
    op="batch_norm_act",
    call=batch_norm_act,
    arguments=arguments,
    variants={
        "eval": {"training": False},
        "bare": {"slope": 1.0, "residual": False, "affine": False, "tracked": False},
        "rows": {"shape": (5, 1), "slope": 0.0},
        "chunks": {"shape": (1, 70, 3, 5, 9), "slope": 0.0},
        "empty": {"shape": (0, 4, 3, 3)},
    },
    many={"shape": (65_537, 2, 1, 1)},
    parameters=("weight", "bias"),
    buffers=("running_mean", "running_var"),
)
