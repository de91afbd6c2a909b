import torch

from fastvp.ops.motion.resize_matrices import resize_matrices
from tests.contract.spec import Case


def arguments(batch=2, frames=3, grid=(5, 7), size=(3, 4)):
    patches = grid[0] * grid[1]
    return {"logits": torch.randn(batch, frames, patches, patches), "grid": grid, "size": size}


CASE = Case(
    op="resize_matrices",
    call=resize_matrices,
    arguments=arguments,
    variants={
        "halved": {"grid": (6, 4), "size": (3, 2)},
        "enlarged": {"grid": (2, 3), "size": (5, 4)},
        "same": {"size": (5, 7)},
        "from_one": {"grid": (1, 1)},
        "to_one": {"size": (1, 1)},
        "empty": {"batch": 0},
    },
    delicate=("halved",),
    many={"batch": 65_537, "frames": 1, "grid": (1, 2), "size": (1, 1)},
)
