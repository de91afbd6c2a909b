"""Values and gradients, in every dtype, layout and size."""

import math
import sys

import pytest
import torch

from fastvp.ops.core.dispatch import OPS, BackendError, backend, record
from fastvp.runtime.launches import intercept
from tests.contract import layouts
from tests.contract.harness import (
    CASES,
    Target,
    assert_accurate,
    cast,
    check,
    expected,
    leaves,
    mapped,
    outputs_of,
    run,
    targets,
    tensors,
)

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="maps address space with Linux's flags")
HALVES = [pytest.param(torch.float16, id="float16"), pytest.param(torch.bfloat16, id="bfloat16")]


def with_variants(params, names):
    return [
        pytest.param(target, name, id=f"{param.id}-{name}", marks=param.marks)
        for param in params
        for target in param.values
        for name in names(target.case)
    ]


def check_in_16_bits(target, dtype, settings, wide=None):
    """Check on values that `dtype` holds. With `wide`, under autocast, and those arguments are float32."""
    if target.interpreted and dtype == torch.bfloat16:
        pytest.skip("Triton's interpreter can't compute in bfloat16")
    autocast = None if wide is None else dtype

    def stored(name, x):
        return cast(cast(x, dtype), torch.float32 if name in (wide or ()) else dtype)

    def draw():
        arguments = mapped(target.case.arguments(**settings), stored)
        return run(target, arguments, autocast=autocast), *expected(target, arguments, autocast)

    first = draw()
    try:
        assert_accurate(*first, dtype)
    except AssertionError:
        # On a few numbers the ratio of two rounding errors is noisy. Seven more draws join the one that failed.
        sides = zip(first, *(draw() for _ in range(7)), strict=True)
        pooled = [{key: torch.stack([each[key] for each in side]) for key in side[0]} for side in sides]
        assert_accurate(*pooled, dtype)


def test_every_op_has_a_case():
    assert {case.op for case in CASES.values()} == set(OPS)
    for name, case in CASES.items():
        assert "empty" in case.variants, name


def test_empty_is_filled_with_nan():
    assert torch.empty(3).isnan().all() and torch.ones(2, 2).new_empty(3).isnan().all()


@pytest.mark.parametrize("target", targets("auto"))
def test_float32(target):
    check(target, target.case.arguments())


@pytest.mark.parametrize(("target", "variant"), with_variants(targets("auto"), lambda case: case.variants))
def test_variant(target, variant):
    arguments = target.case.arguments(**target.case.variants[variant])
    try:
        check(target, arguments)
    except BackendError as error:
        if variant not in target.case.declines.get(target.backend, ()):
            raise
        assert target.case.op in str(error)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("target", targets("auto"))
def test_16_bits(target, dtype):
    check_in_16_bits(target, dtype, {})


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("target", "variant"), with_variants(targets(), lambda case: case.delicate))
def test_delicate_variant_in_16_bits(target, variant, dtype):
    check_in_16_bits(target, dtype, target.case.variants[variant])


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("inputs", ["narrow", "wide"])
@pytest.mark.parametrize("target", targets("auto"))
def test_autocast(target, inputs, dtype):
    case = target.case
    check_in_16_bits(
        target, dtype, {}, case.arguments() if inputs == "wide" else case.parameters + case.buffers
    )


@pytest.mark.real_thresholds
@pytest.mark.parametrize(
    "layout", [torch.clone, layouts.innermost(1), layouts.sliced], ids=["plain", "last", "sliced"]
)
@pytest.mark.parametrize("name", CASES)
def test_what_auto_leaves_to_pytorch_is_right_too(name, layout, device):
    """Some of PyTorch's own kernels are far off on small, odd or strided calls, so here stock excuses nothing."""
    case = CASES[name]
    target = Target(case, "reference", device.type)

    def as_users_call(**arguments):
        with backend("auto"):
            return case.call(**arguments)

    for settings in [{}, *case.variants.values()]:
        for dtype, tolerance in (torch.float32, 1e-3), (torch.bfloat16, 0.3), (torch.float16, 0.1):
            arguments = mapped(case.arguments(**settings), lambda _, x, dtype=dtype: cast(x, dtype))
            exact = run(target, mapped(arguments, lambda _, x: cast(x, torch.float64)))
            floor = 1e-2 * max(float(x.norm()) for x in exact.values())
            for label, x in run(target, arguments, layout=layout, call=as_users_call).items():
                if not exact[label].to(dtype).isfinite().all():  # past the dtype's range
                    continue
                error = float((x.double() - exact[label]).norm())
                assert error <= tolerance * max(float(exact[label].norm()), floor), (settings, dtype, label)


@pytest.mark.parametrize("name", CASES)
def test_float64_runs_through_the_reference_and_passes_gradcheck(name):
    case = CASES[name]
    arguments = mapped(case.arguments(), lambda _, x: cast(x, torch.float64))
    arguments = leaves(Target(case, "auto", "cpu"), arguments)

    def function(*values):
        given = iter(values)
        return tuple(
            outputs_of(
                case.call(**mapped(arguments, lambda _, x: next(given) if x.requires_grad else x.clone()))
            )
        )

    inputs = [x for _, _, x in tensors(arguments) if x.requires_grad]
    with record() as log:
        assert function(*inputs)[0].dtype == torch.float64
    assert {implementation for _, implementation in log} == {"reference"}
    if case.differentiable:
        assert torch.autograd.gradcheck(function, inputs, fast_mode=True)


STRIDES = {
    "reversed": {"layout": layouts.reversed_axes},
    "channels_last": {"layout": layouts.innermost(1), "incoming": torch.clone},
    "frames_channels_last": {"layout": layouts.innermost(2)},
    "sliced": {"layout": layouts.sliced},
    "stride_0": {"layout": layouts.shared_batch, "incoming": layouts.from_sum},
}


@pytest.mark.parametrize("strides", STRIDES)
@pytest.mark.parametrize("target", targets())
def test_strides(target, strides):
    check(target, target.case.arguments(), **STRIDES[strides])


FAR_APART = {"every_axis": layouts.far_apart(), "batch": layouts.far_apart([0], layouts.innermost(1))}


@linux_only
@pytest.mark.parametrize("axes", FAR_APART)
@pytest.mark.parametrize("target", targets(devices=["cpu"]))
def test_offsets_past_32_bits(target, axes):
    arguments = target.case.arguments()
    assert_accurate(run(target, arguments, layout=FAR_APART[axes]), *expected(target, arguments))


@pytest.mark.parametrize("target", targets())
def test_more_than_65535_images(target):
    arguments = target.case.arguments(**target.case.many)
    assert tensors(arguments)[0][2].numel() > 65_535
    if not target.interpreted:
        check(target, arguments)
        return
    grids = []
    with intercept(lambda launch: grids.append(launch.grid)):
        run(target, arguments)
    assert grids
    for grid in grids:
        assert grid[0] < 2**31 and all(size <= 65_535 for size in grid[1:]), grid


@pytest.mark.parametrize("target", targets(where=lambda case: case.differentiable))
def test_frozen_arguments(target):
    arguments = target.case.arguments()
    first, *others = {name: None for _, name, _ in tensors(arguments) if name not in target.case.buffers}
    for frozen in ([first], others) if others else ():
        check(target, arguments, frozen=frozen)
    check(target, arguments, backward=False)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter
@pytest.mark.parametrize("target", targets())
def test_nan_in_gives_nan_out(target):
    case = target.case
    last_of_each = {name: label for label, name, x in tensors(case.arguments()) if x.is_floating_point()}
    for position, label in enumerate(last_of_each.values()):
        arguments = case.arguments()
        x = next(x for found, _, x in tensors(arguments) if found == label)
        x.view(-1)[x.numel() // 2] = math.nan
        results = {key: y.cpu() for key, y in run(target, arguments, backward=False).items()}
        # In float64 on the CPU, since cuDNN's transforms may spread a NaN over a whole tile.
        exact = mapped(arguments, lambda _, x: cast(x, torch.float64))
        stock = run(Target(case, "reference", "cpu"), exact, backward=False)
        for key, truth in stock.items():
            if position == 0:  # whether a NaN weight meets the zero padding is left open
                assert results[key][truth.isnan()].isnan().all(), f"{key}, from {label}"
            assert results[key].isnan().any() or not truth.isnan().any(), f"{key}, from {label}"


@pytest.mark.parametrize("target", targets())
def test_same_bits_on_every_run(target):
    torch._C._set_deterministic_algorithms(False)  # users don't have to ask for it
    arguments = target.case.arguments()
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        first, *others = (run(target, arguments) for _ in range(2 if target.device == "cpu" else 10))
    for results in others:
        torch.testing.assert_close(results, first, rtol=0, atol=0)
