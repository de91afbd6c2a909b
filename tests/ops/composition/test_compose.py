import math

import pytest
import torch

from fastvp.ops.composition.compose import compose
from fastvp.ops.composition.samples import COMPOSE as CASE
from fastvp.ops.core.dispatch import backend, record
from tests.contract.harness import Target, assert_accurate, cast, check, expected, mapped, run, targets
from tests.contract.layouts import innermost

pytestmark = pytest.mark.usefixtures("no_tf32")
fast = pytest.mark.parametrize("target", targets(where=lambda case: case.op == "compose"))
layouts = pytest.mark.parametrize("layout", [torch.clone, innermost(2)], ids=["contiguous", "channels_last"])


def test_the_reference_is_the_formula():
    sources, past, future = (x.double() for x in CASE.arguments(batch=1, frames=4).values())
    p, f = ([x.exp() / x.exp().sum() for x in logits[0]] for logits in (past, future))
    for j, frame in enumerate(compose(sources, past, future)[0]):
        moves = [torch.linalg.multi_dot([torch.eye(15).double(), *p[i:], f[j]]) for i in range(4)]
        moved = sum(x.flatten(1) @ move for x, move in zip(sources[0], moves, strict=True))
        torch.testing.assert_close(frame.flatten(1), moved / (sum(move.sum(0) for move in moves) + 1e-6))


@layouts
def test_products_large_enough_for_onednn(layout):
    given = CASE.arguments(channels=256, height=16, width=16)
    check(Target(CASE, "torch", "cpu"), given, layout=layout)


@pytest.mark.parametrize("target", targets(where=lambda case: case.op == "compose")[:1])
def test_large_tiles(target, monkeypatch):
    steps = pytest.importorskip("fastvp.kernels.composition.steps")
    monkeypatch.setattr(steps, "candidates", lambda _: [steps.Tiles(wide_from=1)])
    check(target, CASE.arguments(batch=1, frames=2, channels=130, height=10, width=13), layout=innermost(2))


@fast
def test_float16_with_weights_below_its_range(target):
    """One logit takes most of each softmax. The rest weigh about 1e-8, which float16 rounds to zero."""
    given = CASE.arguments(batch=1, frames=2, ahead=1, channels=2, height=12, width=12)
    given["past"][..., 0, 0] = given["future"][..., 0, 0] = 19
    given = mapped(given, lambda _, x: x.half())
    results = run(target, given)
    exact = run(target.reference, mapped(given, lambda _, x: x.double()))
    for label in "output 0", "gradient of sources":
        assert (results[label] - exact[label]).norm() < 3e-3 * exact[label].norm(), label


@fast
def test_columns_lighter_than_epsilon_fade(target):
    given = CASE.arguments()
    given["future"] -= torch.linspace(0, 20, 15)
    check(target, given)


@fast
@pytest.mark.parametrize("shift", [-3e4, 3e4])
def test_logits_far_from_zero(target, shift):
    check(target, mapped(CASE.arguments(), lambda name, x: x if name == "sources" else x + shift))


@fast
def test_masked_logits(target):
    """The first tile of each matrix is masked whole."""
    given = CASE.arguments(batch=1, frames=2, ahead=1, height=6, width=6)
    for name in "past", "future":
        given[name][:, :, :32] = given[name][..., 3] = -math.inf
    results = run(target, given)
    assert_accurate(results, *expected(target, given))
    assert not results["gradient of future"][:, :, :32].any()


@fast
def test_only_the_oldest_source_in_a_long_chain(target):
    check(target, CASE.arguments(batch=1, frames=6, oldest_only=True))


@fast
def test_float32_logits_beside_autocast_sources_are_not_rounded(target):
    given = mapped(CASE.arguments(), lambda name, x: x.half().float() if name == "sources" else x + 1000)
    exact = run(target.reference, mapped(given, lambda _, x: cast(x, torch.float64)))["output 0"]
    result = run(target, given, autocast=torch.float16, backward=False)["output 0"]
    assert (result - exact).norm() < 2e-3 * exact.norm()


@fast
@layouts
def test_keeps_the_layout_and_no_softmax(target, layout):
    sources, past, future = (x.to(target.device) for x in CASE.arguments().values())
    sources = layout(sources).requires_grad_()
    kept = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x)
    with backend(target.backend), hooks:
        out = compose(sources, past, future)
    assert out.stride()[1:] == sources.stride()[1:]
    assert torch.autograd.grad(out.sum(), sources)[0].stride() == sources.stride()
    assert {x.data_ptr() for x in kept if x.shape[-2:] == (15, 15)} == {past.data_ptr(), future.data_ptr()}


def test_long_chains_send_back_no_subnormal_gradient():
    sources, past, future = CASE.arguments(batch=1, frames=24, height=8, width=8).values()
    with backend("torch"):
        (grad,) = torch.autograd.grad(compose(sources.requires_grad_(), past, future).sum() * 1e-6, sources)
    assert grad[:, -1].all() and not grad[:, 0].any()
    assert grad[grad != 0].abs().min() >= torch.finfo().tiny


@pytest.mark.parametrize("name", ["reference", "torch"])
def test_no_future_frames(name):
    with backend(name):
        assert compose(**CASE.arguments(ahead=0)).shape == (2, 0, 5, 3, 5)


def test_sources_need_a_frame():
    with pytest.raises(ValueError, match="sources must have at least one frame"):
        compose(torch.zeros(1, 0, 1, 1, 1), torch.zeros(1, 0, 1, 1), torch.zeros(1, 1, 1, 1))


@pytest.mark.parametrize(
    ("side", "dtype", "chosen"),
    [(16, torch.float32, "torch"), (2, torch.float32, "reference"), (2, torch.float16, "torch")],
)
def test_auto_on_the_cpu(side, dtype, chosen):
    with record() as log:
        compose(*(x.to(dtype) for x in CASE.arguments(height=side, width=side).values()))
    assert log == [("compose", chosen)]


def test_sharp_logits_in_bfloat16():
    """The gradient of a weight near 1 nearly cancels. Each matrix has one such weight, so take many."""
    given = mapped(CASE.arguments(batch=128, spread=12.0), lambda _, x: x.bfloat16())
    check(Target(CASE, "torch", "cpu"), given, torch.bfloat16)


@pytest.mark.parametrize("autocast", [False, True])
def test_the_float16_reference_keeps_weights_below_its_range(autocast):
    sources, future = torch.rand(1, 1, 2, 20, 30), torch.zeros(1, 1, 600, 600)
    future[0, 0, 0, 0] = 18  # the other weights are near 1e-8, as all are at 1080p
    exact = compose(sources.double(), future[:, :0].double(), future.double())
    if not autocast:
        sources, future = sources.half(), future.half()
    with backend("reference"), torch.autocast("cpu", torch.float16, autocast):
        torch.testing.assert_close(compose(sources, future[:, :0], future), exact.half(), rtol=2e-3, atol=0)
