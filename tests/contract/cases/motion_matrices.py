import torch

from fastvp.ops.motion.motion_matrices import motion_matrices
from tests.contract.spec import Case


def arguments(batch=2, frames=3, channels=5, height=3, width=5, blank=False):
    features = torch.randn(batch, frames, channels, height, width)
    if blank:
        features[:, 1, :, 0] = 0
    return {"features": features}


CASE = Case(
    op="motion_matrices",
    call=motion_matrices,
    arguments=arguments,
    variants={
        "one_patch": {"height": 1, "width": 1},
        "one_frame": {"frames": 1},
        "several_tiles": {"batch": 1, "frames": 2, "channels": 33, "height": 6, "width": 7},
        "zero_patches": {"blank": True},
        "wide": {"batch": 1, "channels": 257},
        "empty": {"batch": 0},
    },
    many={"batch": 65_537, "frames": 2, "channels": 2, "height": 1, "width": 2},
    declines={"triton": ("wide",)},
)
