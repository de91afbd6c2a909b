import torch

from fastvp.ops.composition.compose import compose
from tests.contract.spec import Case


def arguments(batch=2, frames=3, ahead=2, channels=5, height=3, width=5, spread=1.0, oldest_only=False):
    patches = height * width
    sources = torch.randn(batch, frames, channels, height, width)
    if oldest_only:
        sources[:, 1:] = 0
    return {
        "sources": sources,
        "past": torch.randn(batch, frames - 1, patches, patches) * spread,
        "future": torch.randn(batch, ahead, patches, patches) * spread,
    }


CASE = Case(
    op="compose",
    call=compose,
    arguments=arguments,
    variants={
        "one_frame": {"frames": 1, "ahead": 1},
        "one_channel": {"channels": 1, "height": 1, "width": 2},
        "several_tiles": {"batch": 1, "frames": 2, "channels": 67, "height": 7, "width": 10},
        "oldest_only": {"oldest_only": True},
        "sharp": {"spread": 6.0},
        "empty": {"batch": 0},
    },
    delicate=("oldest_only",),
    many={"batch": 65_537, "frames": 2, "ahead": 1, "channels": 1, "height": 1, "width": 2},
)
