import pytest
import torch

import fastvp
from fastvp.ops.motion.motion_matrices import motion_matrices
from fastvp.ops.motion.samples import WINDOW_MATRICES as SAMPLE
from tests.contract.harness import Target, check, run
from tests.contract.layouts import innermost

NATIVE = Target(SAMPLE, "native", "cpu")


def test_a_window_holds_the_nearby_entries_of_the_whole_matrix():
    features, radius = torch.randn(2, 3, 4, 5, 6), 2
    whole = motion_matrices(features).unflatten(3, (5, 6)).unflatten(2, (5, 6))
    padded = torch.nn.functional.pad(whole, (radius,) * 4)
    windows = [padded[:, :, y, x, y : y + 5, x : x + 5].flatten(2) for y in range(5) for x in range(6)]
    result = motion_matrices(features, radius=radius)
    torch.testing.assert_close(result, torch.stack(windows, 2))
    assert result.is_contiguous()


@pytest.mark.parametrize("layout", [torch.clone, innermost(2)], ids=["planar", "channels_last"])
@pytest.mark.parametrize(("channels", "radius"), [(3, 3), (24, 1), (40, 5)])
def test_the_cpu_kernels_across_their_blocks(channels, radius, layout):
    arguments = SAMPLE.arguments(batch=1, channels=channels, height=18, width=69, radius=radius)
    check(NATIVE, arguments, layout=layout)


def test_the_cpu_kernels_give_the_same_bits_on_any_number_of_threads():
    arguments, threads = SAMPLE.arguments(height=35, width=20), torch.get_num_threads()
    try:
        results = [(torch.set_num_threads(count), run(NATIVE, arguments))[1] for count in (1, 3)]
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_auto_runs_the_cpu_kernels():
    with fastvp.ops.record() as calls:
        motion_matrices(torch.randn(1, 2, 8, 8, 8), radius=1)
    assert calls == [("window_matrices", "native")]


@pytest.mark.parametrize("radius", [-1, 33, 10**12, 1.5, True, "3"])
def test_a_bad_radius_is_refused(radius):
    with pytest.raises((TypeError, ValueError), match="radius"):
        motion_matrices(torch.randn(1, 2, 3, 4, 4), radius=radius)
