import torch

from fastvp.ops.norm.group_norm_silu import group_norm_silu
from tests.contract.spec import Case


def arguments(batch=2, channels=6, height=3, width=5, groups=2, upscale=2, extras=True):
    return {
        "x": 2 * torch.randn(batch, channels * upscale**2, height, width) + 1,
        "groups": groups,
        "weight": torch.randn(channels),
        "bias": torch.randn(channels),
        "eps": 1e-3,
        "shift": torch.randn(channels * upscale**2) if extras else None,
        "upscale": upscale,
        "residual": torch.randn(batch, channels, height * upscale, width * upscale) if extras else None,
    }


CASE = Case(
    op="group_norm_silu",
    call=group_norm_silu,
    arguments=arguments,
    variants={
        "bare": {"upscale": 1, "extras": False, "groups": 6},
        "pixel": {"height": 1, "width": 1, "groups": 1, "upscale": 3},
        "chunks": {"batch": 1, "channels": 18, "height": 7, "width": 11, "groups": 3},
        "empty": {"batch": 0},
    },
    many={"batch": 65_537, "channels": 4, "height": 1, "width": 2, "groups": 1, "upscale": 1},
    parameters=("weight", "bias", "shift"),
)
