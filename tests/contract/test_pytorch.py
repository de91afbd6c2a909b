"""The ops as citizens of PyTorch: torch.library, torch.compile, autograd."""

import pytest
import torch
from torch._library.custom_ops import OPDEFS
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from fastvp.ops import dwconv2d
from fastvp.ops.core.dispatch import backend
from fastvp.ops.core.registration import refuse_double_backward
from tests.contract.harness import (
    CASES,
    Target,
    assert_accurate,
    cast,
    expected,
    incoming_for,
    leaves,
    mapped,
    outputs_of,
    run,
    serving,
    targets,
    tensors,
)

DIFFERENTIABLE = targets(where=lambda case: case.differentiable)


class OperatorCalls(TorchDispatchMode):
    """Keeps the arguments of the first call of each of our operators."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "fastvp":
            self.calls.setdefault(operator, args)
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("target", targets())
def test_opcheck(target):
    with OperatorCalls() as seen:
        run(target, target.case.arguments())
    assert seen.calls or target.backend == "torch", "a kernel must run inside a registered operator"
    for operator, args in seen.calls.items():
        has_formula = OPDEFS[operator.name()]._backward_fn is not refuse_double_backward
        checks = ["test_schema", "test_faketensor"]
        if has_formula:
            checks += ["test_autograd_registration", "test_aot_dispatch_dynamic"]
        fresh = mapped(
            {"": args}, lambda _, x, keep=has_formula: x.detach().requires_grad_(keep and x.requires_grad)
        )
        torch.library.opcheck(operator, fresh[""], test_utils=checks)


def check_compiled(target, compiler):
    torch.compiler.reset()
    arguments = target.case.arguments()
    compiled = torch.compile(target.case.call, fullgraph=True, backend=compiler)
    assert_accurate(run(target, arguments, call=compiled), *expected(target, arguments))


@pytest.mark.parametrize("target", targets())
def test_compiles_as_one_graph(target):
    check_compiled(target, "aot_eager")


# On the CPU each graph costs a C++ build, and opcheck has compared the strides that Inductor relies on.
INDUCTOR = targets(devices=["cuda"]) + [p for p in targets() if p.id == "norm_conv-native-cpu"]


@pytest.mark.parametrize("target", INDUCTOR)
def test_compiles_with_inductor(target):
    check_compiled(target, "inductor")


def differentiate(target, arguments, **options):
    """The leaves, the outputs that have gradients, and a function that gives those gradients."""
    arguments = leaves(target, arguments)
    inputs = {label: x for label, _, x in tensors(arguments) if x.requires_grad}
    with serving(target):
        roots = [y for y in outputs_of(target.case.call(**arguments)) if y.requires_grad]
    sent = incoming_for(roots)
    return (
        inputs,
        roots,
        lambda: torch.autograd.grad(roots, list(inputs.values()), sent, allow_unused=True, **options),
    )


@pytest.mark.parametrize("target", DIFFERENTIABLE)
def test_a_retained_graph_gives_the_same_gradients_again(target):
    _, _, gradients = differentiate(target, target.case.arguments(), retain_graph=True)
    torch.testing.assert_close(gradients(), gradients(), rtol=0, atol=0)


@pytest.mark.parametrize("target", DIFFERENTIABLE)
def test_double_backward_works_or_raises(target):
    def penalised(target, arguments):
        """The first-order term keeps the loss differentiable, so a silently detached penalty shows."""
        inputs, roots, gradients = differentiate(target, arguments, create_graph=True)
        (sum(y.sum() for y in roots) + sum(g.square().sum() for g in gradients() if g is not None)).backward()
        return {label: x.grad for label, x in inputs.items() if x.grad is not None}

    arguments = target.case.arguments()
    try:
        results = penalised(target, arguments)
    except RuntimeError as error:
        assert 'backend("reference")' in str(error)
        return
    exact = penalised(target.reference, mapped(arguments, lambda _, x: cast(x, torch.float64)))
    assert_accurate(results, penalised(target.reference, arguments), exact)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.differentiable])
def test_forward_mode_gives_the_references_tangents_or_raises(name, device):
    case = CASES[name]
    arguments = leaves(Target(case, "auto", device.type), case.arguments())

    def tangents(selected):
        def dual(name, x):
            x = x.detach().clone()
            return x if name in case.buffers else forward_ad.make_dual(x, x.flip(0).cos())

        with backend(selected), torch.no_grad(), forward_ad.dual_level():
            try:
                outputs = outputs_of(case.call(**mapped(arguments, dual)))
            except NotImplementedError:  # PyTorch has no formula for one of the reference's steps
                return []
            return [forward_ad.unpack_dual(y).tangent + 0 for y in outputs]

    torch.testing.assert_close(tangents("auto"), tangents("reference"))


#: Streaming does less arithmetic than its reference, and the resize multiplies where PyTorch's counts nothing.
COUNTED = [p for p in targets() if p.values[0].case.op not in ("stream_compose", "resize_matrices")]


@pytest.mark.parametrize("target", [p for p in COUNTED if not p.values[0].interpreted])
def test_flops_are_counted_as_for_the_reference(target):
    def count(target, backward):
        with FlopCounterMode(display=False) as counter:
            run(target, arguments, backward=backward)
        return counter.get_total_flops()

    arguments = target.case.arguments()
    forward = count(target.reference, False)
    assert count(target, False) == forward
    # Both gradients cost a forward pass. PyTorch's own count for a grouped convolution's is too high.
    assert count(target, True) == 3 * forward


@pytest.mark.parametrize("target", [p for p in DIFFERENTIABLE if not p.values[0].interpreted])
def test_an_eager_call_is_the_dispatchers_and_its_result_may_be_changed_in_place(target):
    def doubled(**arguments):
        first, *others = outputs_of(target.case.call(**arguments))
        return first.mul_(2), *others

    def outcome():
        try:
            return run(target, arguments, call=doubled)
        except RuntimeError as error:  # the op keeps its result for backward
            assert "modified by an inplace operation" in str(error)

    arguments = target.case.arguments()
    with OperatorCalls():
        dispatched = outcome()
    torch.testing.assert_close(outcome(), dispatched, rtol=0, atol=0)


def test_the_profiler_and_batched_gradients_see_the_operators():
    x, weight = torch.randn(1, 8, 8, 8, requires_grad=True), torch.randn(8, 1, 5, 5)
    with backend("fused"), torch.profiler.profile() as profile:
        dwconv2d(x, weight)
    assert "fastvp::depthwise" in {event.name for event in profile.events()}
    with backend("fused"):
        y, sent = dwconv2d(x, weight), torch.randn(3, *x.shape)
    one_by_one = [torch.autograd.grad(y, x, each, retain_graph=True)[0] for each in sent]
    torch.testing.assert_close(
        torch.autograd.grad(y, x, sent, is_grads_batched=True)[0], torch.stack(one_by_one)
    )
