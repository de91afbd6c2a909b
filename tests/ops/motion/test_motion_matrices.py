import pytest
import torch
import torch.nn.functional as F

from fastvp.ops.motion.motion_matrices import motion_matrices, motion_rows
from fastvp.ops.motion.samples import MOTION_MATRICES as CASE
from tests.contract.harness import Target, check, run, targets
from tests.contract.layouts import innermost

pytestmark = pytest.mark.usefixtures("no_tf32")
fast = pytest.mark.parametrize("target", targets(where=lambda case: case.op == "motion_matrices"))


def test_rows_are_the_earlier_frame():
    features = CASE.arguments()["features"].double()
    patches = features.flatten(3)
    cosines = F.cosine_similarity(patches[:, :-1, :, :, None], patches[:, 1:, :, None, :], dim=2)
    torch.testing.assert_close(motion_matrices(features), cosines, rtol=1e-5, atol=0)


@fast
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_program_spans_several_tiles(target, dtype, monkeypatch):
    if target.backend == "triton":
        monkeypatch.setattr("fastvp.kernels.motion.all_pairs._PROGRAMS", 3)
    features = CASE.arguments(batch=1, frames=2, height=10, width=14)["features"]
    check(target, {"features": features.to(dtype)}, dtype)


@pytest.mark.parametrize("layout", [torch.clone, innermost(2)], ids=["contiguous", "channels_last"])
def test_products_large_enough_for_onednn(layout):
    check(Target(CASE, "torch", "cpu"), CASE.arguments(channels=128, height=16, width=16), layout=layout)


@fast
def test_float16_features_whose_lengths_overflow_it(target):
    features = CASE.arguments()["features"].sign() * 60_000
    result = run(target, {"features": features.half()}, backward=False)["output 0"]
    torch.testing.assert_close(result.cpu().float(), motion_matrices(features), rtol=0, atol=2e-3)


@fast
@pytest.mark.parametrize("channels", [5, 300])
def test_motion_rows(target, channels):
    features = CASE.arguments(channels=channels)["features"]
    rows = motion_rows(features.to(target.device), 4, 11, target.backend)
    torch.testing.assert_close(rows.cpu(), motion_matrices(features)[:, :, 4:11])
