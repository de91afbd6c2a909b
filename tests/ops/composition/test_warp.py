import math

import pytest
import torch
import torch.nn.functional as F

from fastvp.ops.composition.samples import WARP as SAMPLE
from fastvp.ops.composition.warp import warp
from tests.contract.harness import Target, check, run, targets

every_backend = pytest.mark.parametrize("target", targets("reference", where=lambda case: case.op == "warp"))
both_modes = pytest.mark.parametrize("mode", ["bilinear", "bicubic"])


def positions(height, width):
    return torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy")).float()


def warped(target, **arguments):
    return run(target, arguments, backward=False)["output 0"].cpu()


def test_bilinear_is_grid_sample_with_a_border():
    arguments = SAMPLE.arguments(reach=3)
    grid = (positions(5, 7) + arguments["flow"]).movedim(1, -1) * 2 / torch.tensor([6, 4]) - 1
    expected = F.grid_sample(arguments["images"], grid, padding_mode="border", align_corners=True)
    torch.testing.assert_close(warp(**arguments), expected)


def test_bicubic_is_exact_on_a_quadratic():
    def surface(x, y):
        return (0.1 * x * x - 0.2 * x * y + y)[None, None]

    flow = 2 * torch.rand(1, 2, 9, 12) - 1
    result = warp(surface(*positions(9, 12)), flow, "bicubic")
    expected = surface(*(positions(9, 12) + flow[0]))
    torch.testing.assert_close(result[..., 2:-2, 2:-2], expected[..., 2:-2, 2:-2])


@both_modes
@every_backend
def test_whole_pixels_are_copied_exactly(target, mode):
    images, flow = torch.randn(1, 2, 3, 40), torch.zeros(1, 2, 3, 40)
    flow[:, 0], flow[:, 1] = 2, -1
    assert torch.equal(
        warped(target, images=images, flow=flow, mode=mode)[..., 1:, :-2], images[..., :-1, 2:]
    )


@both_modes
@every_backend
def test_a_boundless_flow_reads_the_edge(target, mode):
    images = torch.randn(1, 1, 2, 2)
    flow = torch.tensor([[math.inf, 1e30, 3e9, 50], [-math.inf, -1e30, -3e9, -50]]).view(1, 2, 2, 2)
    assert (warped(target, images=images, flow=flow, mode=mode) == images[0, 0, 0, 1]).all()


@both_modes
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_cpu_kernel_on_smooth_flows_that_it_loads_as_vectors(mode, dtype):
    flow = 0.047 * (positions(6, 90).flip(0) + positions(6, 90))[None] - 2.01
    arguments = {"images": torch.randn(1, 2, 6, 90).to(dtype), "flow": flow.to(dtype), "mode": mode}
    check(Target(SAMPLE, "native", "cpu"), arguments, dtype)


def test_an_unknown_mode_is_refused():
    with pytest.raises(ValueError, match="mode must be one of bilinear, bicubic"):
        warp(**SAMPLE.arguments(mode="nearest"))
