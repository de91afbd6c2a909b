"""Every candidate, and the presets' sizes, on a real GPU."""

import random

import pytest
import torch

from fastvp.csrc.depthwise.cuda_bindings import candidates
from fastvp.nn.depthwise import DepthwiseConv2d, InceptionDWConv3d
from fastvp.ops.core.dispatch import backend
from tests.ops.depthwise.problems import FRAMES_LAST, LAST, PLANAR, fenced, random_problem

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("shape", [(8, 256, 10, 16, 16), (1, 512, 4, 64, 64)], ids=["mnist", "human"])
@pytest.mark.parametrize(
    ("order", "dtype"), [(LAST, torch.bfloat16), (FRAMES_LAST, torch.float32), (PLANAR, torch.float16)]
)
def test_siam_shapes(shape, order, dtype, no_tf32):
    x, grad = (fenced(shape, order, dtype, margin=0)[0].cuda().normal_() for _ in range(2))
    for layer in InceptionDWConv3d(shape[1]), DepthwiseConv2d(shape[1], 5), DepthwiseConv2d(shape[1], 7, 3):
        leaves, results = [x.requires_grad_(), *layer.cuda().parameters()], []
        for name, kind in ("native", dtype), ("reference", torch.float32):
            with backend(name), torch.autocast("cuda", dtype, enabled=kind != torch.float32):
                y = layer(x.to(kind))
            results.append([y.detach(), *torch.autograd.grad(y, leaves, grad.to(kind))])
        for got, wanted in zip(*results, strict=True):
            error = (got.float() - wanted.float()).abs().max() / wanted.float().abs().max()
            assert error <= max(1e-4, torch.finfo(got.dtype).eps), layer


@pytest.mark.parametrize("tiles", candidates(90), ids=str)
def test_random_problems(tiles, no_tf32):
    generator = random.Random(0)
    with torch.device("cuda"):
        for _ in range(8):
            random_problem(generator).check(tiles)
