"""Every sound kernel passes its first-use check, and its plan computes what its body does."""

import warnings

import pytest
import torch

from fastvp.ops.core import first_use
from fastvp.ops.core.dispatch import backend
from fastvp.ops.core.miniatures import Draw, makers, miniatures
from fastvp.ops.core.plans import Plan
from fastvp.ops.core.registration import OPERATORS, diverted
from fastvp.ops.core.verdicts import verdicts_of
from tests.contract import layouts
from tests.contract.harness import Target, assert_accurate, cast, expected, mapped, run, targets

ON_A_CARD = [
    p
    for p in targets()
    if p.values[0].interpreted or (p.values[0].device == "cuda" and "-torch-" not in p.id)
]


def test_every_operator_with_kernels_has_a_miniature():
    launching = {
        name for name, each in OPERATORS.items() if any(b.launches for b in each.backends.by_name.values())
    }
    assert launching == set(makers())


@pytest.mark.parametrize("target", ON_A_CARD)
def test_plans_replay_on_other_values(target, card, no_tf32):
    with warnings.catch_warnings():
        warnings.simplefilter("error", first_use.KernelWarning)
        for _ in range(2):
            arguments = target.case.arguments()
            assert_accurate(run(target, arguments), *expected(target, arguments))
    assert verdicts_of(card).passed and not verdicts_of(card).failures


@pytest.mark.parametrize("target", ON_A_CARD)
def test_every_candidate_passes_in_float16(target, card, monkeypatch):
    monkeypatch.setattr("fastvp.ops.core.proof.RUNS", 1)
    failures = []

    def check_all(call):
        failures.extend(first_use.check(call, path, call.plan(path)) for path in call.candidates)
        return call.body(*call.args, call.pytorch)

    arguments = mapped(target.case.arguments(), lambda _, x: cast(x, torch.float16))
    with diverted(check_all):
        run(target, arguments)
    assert failures and not any(failures), [str(each) for each in failures if each]


@pytest.mark.parametrize("target", ON_A_CARD)
def test_pytorch_stands_in_with_the_same_results(target, card, no_tf32):
    for settings in [{}, *target.case.variants.values()]:
        arguments = target.case.arguments(**settings)
        with diverted(lambda call: call.body(*call.args, call.pytorch)):
            results = run(Target(target.case, "auto", target.device), arguments)
        assert_accurate(results, *expected(target, arguments))


@pytest.mark.parametrize(("preset", "size"), [("mmvp-ucf", (512, 512)), ("siam-mnist", (64, 64))])
def test_a_presets_binaries_are_checked_on_little_memory(preset, size, card):
    from fastvp.diagnosis.presets import preset_passes
    from fastvp.ops.core.plans import tensors_in
    from fastvp.runtime.launches import intercept

    needed, seen = {}, set()

    def shrink(call):
        path = call.candidates[0]
        binaries = frozenset(call.plan(path).launches)
        for args in () if binaries in seen else miniatures(call.operator, call.args):
            if Plan(call.on(path), args).launches.keys() >= binaries:
                size = sum(x.untyped_storage().nbytes() for x in tensors_in(args))
                needed[call.operator] = max(size, needed.get(call.operator, 0))
                break
        seen.add(binaries)
        with intercept(lambda launch: None):
            return call.body(*call.args, path)

    with diverted(shrink), backend("auto"):
        preset_passes(preset, card, torch.float32, 1, size)()
    assert len(needed) >= 4 and max(needed.values()) < 64 << 20, needed


@pytest.mark.parametrize("layout", [torch.clone, layouts.reversed_axes, layouts.sliced, layouts.innermost(1)])
def test_a_drawn_tensor_keeps_the_order_and_the_alignment(layout):
    x = layout(torch.zeros(5, 3, 40, 35))
    small = Draw(x.device, 2, 16)(x, "b.ss")
    assert small.shape == (3, 3, 24, 19) and small.data_ptr() % 16 == x.data_ptr() % 16
    assert sorted(range(4), key=small.stride) == sorted(range(4), key=x.stride)
    assert torch.equal(small, small.bfloat16().float()) and 0.9 < small.std() < 1.1
    positions = torch.arange(10**6).as_strided(small.shape, small.stride())
    assert positions.unique().numel() == small.numel()
