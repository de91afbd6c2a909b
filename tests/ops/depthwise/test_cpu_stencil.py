"""The CPU stencil under each instruction set, and the functions and layers over it."""

import random

import pytest
import torch
from torch import nn

from fastvp.csrc.depthwise import cpu_bindings as depthwise_cpu
from fastvp.csrc.runtime import cpu, toolchain
from fastvp.nn.depthwise import DepthwiseConv2d, InceptionDWConv3d
from fastvp.ops.core.dispatch import backend, record
from fastvp.ops.depthwise.dwconv2d import dwconv2d
from fastvp.ops.depthwise.inception_dwconv3d import inception_dwconv3d
from tests.ops.depthwise.problems import FRAMES_LAST, LAST, PLANAR, Problem, fenced, inception, random_problem


@pytest.fixture(autouse=True)
def built():
    if reason := cpu.unavailable("depthwise"):
        pytest.skip(reason)


@pytest.mark.parametrize("isa", toolchain.INSTRUCTION_SETS)
def test_random_problems(isa, monkeypatch):
    best_first = list(toolchain.INSTRUCTION_SETS)
    if best_first.index(isa) < best_first.index(cpu.instruction_set()):
        pytest.skip(f"this CPU lacks {isa}")
    library = cpu._open("depthwise", isa)
    monkeypatch.setattr(cpu, "library", lambda name: library)
    generator = random.Random(isa)
    for _ in range(50):
        random_problem(generator).check(depthwise_cpu)


def test_bits_do_not_depend_on_the_threads(monkeypatch):
    results = []
    for threads in (1, 3):
        torch.manual_seed(0)
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(Problem((6, 40, 3, 66, 32), inception(2, 2, 2, 2)).check(depthwise_cpu))
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("order", [PLANAR, LAST, FRAMES_LAST])
def test_a_slice_keeps_its_order_in_memory(order):
    shape = (2, 8, 3, 4, 5)
    x = fenced(shape, order, torch.float32, margin=1)[0].normal_().requires_grad_()
    dense = fenced(shape, order, torch.float32, margin=0)[0].stride()
    with backend("native"):
        for y in (dwconv2d(x, torch.randn(8, 1, 3, 3)), InceptionDWConv3d(8)(x)):
            assert y.stride() == torch.autograd.grad(y.sum(), x)[0].stride() == dense


def test_no_weights_copy_the_input():
    x = torch.randn(1, 3, 2, 2, 2, requires_grad=True)
    with backend("native"):
        y = inception_dwconv3d(x, [])
    assert torch.equal(y, x) and torch.equal(torch.autograd.grad(y, x, y)[0], x)


@pytest.mark.parametrize(
    ("size", "layout", "trains", "wanted"),
    [
        (7, torch.contiguous_format, False, "native"),
        (7, torch.channels_last, True, "native"),
        (7, torch.channels_last, False, "reference"),
        (3, torch.channels_last, True, "reference"),
    ],
)
def test_auto_leaves_onednn_its_best_cases(size, layout, trains, wanted):
    with record() as log, torch.set_grad_enabled(trains):
        DepthwiseConv2d(16, size)(torch.randn(2, 16, 12, 12).to(memory_format=layout))
    assert log == [("dwconv2d", wanted)]


def test_the_2d_layer_starts_as_conv2d_does():
    torch.manual_seed(1)
    stock = nn.Conv2d(6, 6, (3, 7), padding="same", dilation=2, groups=6)
    torch.manual_seed(1)
    layer = DepthwiseConv2d(6, (3, 7), dilation=2)
    torch.testing.assert_close(layer.state_dict(), stock.state_dict())
    x = torch.randn(2, 6, 9, 10)
    torch.testing.assert_close(layer(x), stock(x))


def test_the_inception_layer_passes_its_leading_channels():
    layer, x = InceptionDWConv3d(20), torch.randn(1, 20, 2, 3, 4)
    assert [tuple(w.shape) for w in layer.weights] == [(2, 1, *kernel) for _, kernel in inception(2, 2, 2, 2)]
    assert (layer(x) == x).flatten(2).all(2)[0].tolist() == [True] * 12 + [False] * 8


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: dwconv2d(x, torch.ones(4, 1, 2, 3)), "weight must have odd"),
        (lambda x: dwconv2d(x, torch.ones(4, 1, 3, 3), dilation=0), "dilation"),
        (lambda x: inception_dwconv3d(x, [torch.ones(5, 1, 1, 1, 1)]), "weights cover 5"),
        (lambda x: inception_dwconv3d(x, [torch.ones(2, 1, 1, 1, 1)], []), "biases"),
        (lambda x: InceptionDWConv3d(8)(x), r"x must have shape \(B, 8"),
        (lambda x: InceptionDWConv3d(4, group_sizes=(2, 2, 2, 2)), "group_sizes"),
        (lambda x: DepthwiseConv2d(4, 4), "kernel_size"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(1, 4, 2, 3, 3))
