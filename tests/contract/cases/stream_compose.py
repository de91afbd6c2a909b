import torch

from fastvp.ops.composition.stream_compose import stream_compose
from tests.contract.spec import Case


def predict(past):
    """Two future frames, from each row alone."""
    return torch.stack([2 * past.sum(1), past.sum(1).roll(1, -1)], 1)


def arguments(batch=2, frames=2, fine=(3, 3), coarse=(2, 1), rows=6):
    return {
        "sources": [torch.randn(batch, frames, 3, *fine), torch.randn(batch, frames, 5, *coarse)],
        "features": [torch.randn(batch, frames, 5, *fine), torch.randn(batch, frames, 3, *coarse)],
        "predict": predict,
        "rows": rows,
    }


CASE = Case(
    op="stream_compose",
    call=stream_compose,
    arguments=arguments,
    variants={
        "one_frame": {"frames": 1},
        "one_patch": {"fine": (1, 1), "coarse": (1, 1)},
        "three_frames": {"frames": 3},
        "default_rows": {"rows": None},
        "part_of_a_grid_row": {"batch": 1, "fine": (6, 3), "coarse": (3, 2), "rows": 2},
        "empty": {"batch": 0},
    },
    many={"batch": 65_537, "fine": (1, 2), "coarse": (1, 1), "rows": 1},
    differentiable=False,
)
