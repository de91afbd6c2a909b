import random

import pytest
import torch
import torch.nn.functional as F

from fastvp import backend
from fastvp.ops.motion import reference
from fastvp.ops.motion.resize_matrices import cubic_taps, interpolation_matrix, resize_matrices


@pytest.fixture(autouse=True)
def on_the_fast_path():
    """By default, dispatch leaves grids this small to the reference."""
    with backend("torch"):
        yield


def test_matrices_are_those_of_interpolate():
    like = torch.zeros(())
    for old in range(1, 13):
        basis = torch.eye(old, dtype=torch.float64)[:, None, None]
        for new in range(1, 13):
            for mode in "bilinear", "bicubic":
                truth = F.interpolate(basis, (1, new), mode=mode)[:, 0, 0].T.float()
                matrix = interpolation_matrix(old, new, mode == "bicubic", like)
                torch.testing.assert_close(matrix, truth, rtol=0, atol=1e-6)
                for index, row in enumerate(matrix):
                    assert set(row.nonzero()[:, 0].tolist()) <= set(cubic_taps(index, old, new))


def test_any_pair_of_grids():
    draw = random.Random(0)
    for _ in range(30):
        grid, size = ((draw.randint(1, 8), draw.randint(1, 8)) for _ in range(2))
        logits = torch.randn(2, 2, grid[0] * grid[1], grid[0] * grid[1])
        truth = reference.resize_matrices(logits.double(), grid, size).float()
        torch.testing.assert_close(resize_matrices(logits, grid, size), truth)


def test_training_after_a_first_call_in_inference_mode(monkeypatch):
    monkeypatch.setattr("fastvp.runtime.constants._CONSTANTS", {})
    logits = torch.randn(1, 1, 16, 16, requires_grad=True)
    with torch.inference_mode():
        resize_matrices(logits, (4, 4), (2, 2))
    resize_matrices(logits, (4, 4), (2, 2)).sum().backward()
    torch.testing.assert_close(logits.grad.sum(), torch.tensor(16.0))


@pytest.mark.parametrize(
    ("grid", "size", "name"), [((2, 3), (1, 1), "logits"), ((2, 2), (0, 1), "size"), ((4,), (1, 1), "grid")]
)
def test_wrong_sizes_are_named(grid, size, name):
    with pytest.raises(ValueError, match=name):
        resize_matrices(torch.zeros(1, 1, 4, 4), grid, size)
