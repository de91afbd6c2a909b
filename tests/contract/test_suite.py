"""The suite itself: each planted fault must fail the test that is there for it."""

import pytest
import torch

from fastvp.ops.core import dispatch
from fastvp.ops.core.backends import Backends, TorchBackend
from fastvp.ops.core.samples import Sample
from tests.contract import layouts, test_pytorch, test_values
from tests.contract.harness import Target


def unwritten_border(x):
    y = torch.empty_like(x)
    y[..., 1:] = 3 * x[..., 1:]
    return y


def overwrites(x):
    y = 3 * x
    x.data.zero_()
    return y


class Once(torch.autograd.Function):
    """A square whose gradient is silently a constant."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return (2 * ctx.saved_tensors[0] * grad).detach()


def triple(x):
    return 3 * x


def ignores_strides(x):
    return 3 * x.as_strided(x.shape, torch.empty(x.shape).stride())


FAULTS = {
    "gradient": (triple, lambda x: 3 * x + 1e-4 * (x - x.detach()), test_values.test_float32),
    "unwritten": (triple, unwritten_border, test_values.test_float32),
    "overwritten": (triple, overwrites, test_values.test_float32),
    "strides": (triple, ignores_strides, lambda target: test_values.test_strides(target, "reversed")),
    "rounding": (triple, lambda x: 3 * ((x + 8) - 8), lambda t: test_values.test_16_bits(t, torch.float16)),
    "nan": (triple, lambda x: 3 * x.nan_to_num(), test_values.test_nan_in_gives_nan_out),
    "bits": (triple, lambda x: 3 * x + 1e-6 * torch.randn_like(x), test_values.test_same_bits_on_every_run),
    "double_backward": (torch.square, Once.apply, test_pytorch.test_double_backward_works_or_raises),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found(fault, monkeypatch):
    right, wrong, test = FAULTS[fault]
    monkeypatch.setattr(dispatch, "OPS", {})
    op = dispatch.Op("planted", Backends(TorchBackend(None), pytorch=None))

    def target(fast):
        def call(x):
            return right(x) if op.choose(x) == "reference" else fast(x)

        return Target(Sample("planted", call, lambda: {"x": torch.randn(3, 5)}, {}, {}), "torch", "cpu")

    test(target(right))
    with pytest.raises(AssertionError):
        test(target(wrong))


@test_values.linux_only
def test_far_strides_overflow_only_when_multiplied():
    x = torch.randn(3, 4, 5)
    far = layouts.far_apart()(x)
    assert torch.equal(far, x)
    assert all(
        stride < 2**31 <= (size - 1) * stride for size, stride in zip(x.shape, far.stride(), strict=True)
    )
