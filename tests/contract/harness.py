"""Running a case on one implementation, and judging the result."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import pytest
import torch

from fastvp.ops.composition import reference as composition
from fastvp.ops.core.backends import machine
from fastvp.ops.core.dispatch import OPS, backend, explained
from fastvp.ops.core.samples import Sample, samples

CASES = samples()


@dataclass(frozen=True)
class Target:
    """A case on one backend and device."""

    case: Sample
    backend: str
    device: str

    @property
    def interpreted(self):
        return self.backend == "triton" and self.device == "cpu"

    @property
    def reference(self):
        return Target(self.case, "reference", self.device)


def targets(*extra, devices=("cpu", "cuda"), where=lambda case: True):
    """Pytest parameters: every case on each of its fast implementations, and on the `extra` backends."""
    found = []
    for name, case in CASES.items():
        for implementation in (*OPS[case.op].public_names, *extra) if where(case) else ():
            for device in devices:
                if implementation == "triton" and device == "cpu" and not machine.interpreting:
                    continue
                if device == "cuda" and "cpu" in devices and not torch.cuda.is_available():
                    continue
                marks = [pytest.mark.gpu] * (device == "cuda")
                target = Target(case, implementation, device)
                found.append(pytest.param(target, id=f"{name}-{implementation}-{device}", marks=marks))
    return found


def tensors(arguments):
    """(label, argument's name, tensor) for each tensor among the arguments."""
    found = []

    def visit(label, name, value):
        if isinstance(value, torch.Tensor):
            found.append((label, name, value))
        elif isinstance(value, list | tuple):
            for index, item in enumerate(value):
                visit(f"{label}[{index}]", name, item)

    for name, value in arguments.items():
        visit(name, name, value)
    return found


def mapped(arguments, change):
    """The arguments with `change(name, tensor)` in place of each tensor."""

    def visit(name, value):
        if isinstance(value, torch.Tensor):
            return change(name, value)
        if isinstance(value, list | tuple):
            items = [visit(name, item) for item in value]
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        return value

    return {name: visit(name, value) for name, value in arguments.items()}


def cast(x, dtype):
    return x.to(dtype) if x.is_floating_point() else x


def outputs_of(returned):
    return [x for _, _, x in tensors({"output": returned})]


def incoming_for(outputs):
    """Seeded gradients that every dtype holds exactly."""
    generator = torch.Generator().manual_seed(1)
    return [((torch.randn(y.shape, generator=generator) * 16).round() / 16).to(y) for y in outputs]


def leaves(target, arguments, layout=torch.clone, frozen=()):
    """Fresh copies of the arguments on the target's device, ready to be differentiated."""

    def prepare(name, x):
        x = x.detach().to(target.device)
        if name in target.case.buffers or not x.is_floating_point():
            return x.clone()
        return layout(x).requires_grad_(target.case.differentiable and name not in frozen)

    return mapped(arguments, prepare)


@contextmanager
def serving(target, recorded=True):
    """Select the target's backend, and check that it was the one that ran.

    "auto" must take the device's own fast path, so its rules for small inputs are off: comparing the reference
    with itself would show nothing.
    """
    op, wanted = OPS.get(target.case.op), target.backend
    if wanted == "auto":
        fast = [each for each in op.backends.values() if each.runs_on(torch.device(target.device).type)]
        interpreted = target.device == "cpu" and not machine.interpreter_as_gpu
        wanted = next(each.public_name for each in fast if not (each.launches and interpreted))
    with ExitStack() as stack:
        if target.backend == "auto":
            stack.enter_context(patch.object(op, "slower", None))
            stack.enter_context(patch("fastvp.ops.core.first_use.CLEARLY", 0))
        stack.enter_context(backend(target.backend))
        log = stack.enter_context(explained())
        yield
    ran = {implementation for name, implementation in log if name == target.case.op}
    declined = target.backend == "auto" and recorded and log.reasons[op.name][wanted]
    assert not recorded or ran == {wanted} or (declined and "comes first" not in declined), f"served by {ran}"


def _assert_unwritten(label, x, before):
    torch.testing.assert_close(x, before, rtol=0, atol=0, equal_nan=True, msg=f"{label} was written to")


def run(
    target,
    arguments,
    *,
    autocast=None,
    layout=torch.clone,
    incoming=None,
    frozen=(),
    backward=True,
    call=None,
):
    """The outputs, gradients and buffers of one pass, by label. No input or incoming gradient may change."""
    case = target.case
    arguments = leaves(target, arguments, layout, frozen)
    named = tensors(arguments)
    watched = [(label, x, x.detach().clone()) for label, name, x in named if name not in case.buffers]
    backward = backward and case.differentiable
    with serving(target, recorded=call is None):
        kind = torch.device(target.device).type
        with torch.set_grad_enabled(backward), torch.autocast(kind, autocast, enabled=autocast is not None):
            outputs = outputs_of((call or case.call)(**arguments))
        results = {f"output {index}": y.detach().clone() for index, y in enumerate(outputs)}
        watched += [(label, y, results[label]) for label, y in zip(results, outputs, strict=True)]
        if backward:
            wanted = {label: x for label, _, x in named if x.requires_grad}
            roots = [y for y in outputs if y.requires_grad]
            sent = [(incoming or layout)(gradient) for gradient in incoming_for(roots)]
            watched += [("an incoming gradient", gradient, gradient.clone()) for gradient in sent]
            gradients = torch.autograd.grad(roots, list(wanted.values()), sent, materialize_grads=True)
            results |= {f"gradient of {label}": g for label, g in zip(wanted, gradients, strict=True)}
    for label, x, before in watched:
        _assert_unwritten(label, x.detach(), before)
    return results | {label: x for label, name, x in named if name in case.buffers}


def assert_accurate(results, stock, exact, dtype=torch.float32):
    """Judge each result on its own scale, against float64 and what stock PyTorch loses in `dtype`."""
    assert results.keys() == exact.keys()
    largest = max(float(x.double().norm()) for x in exact.values())
    failures = []
    for label, truth in exact.items():
        got, peer = results[label], stock[label]
        assert (got.shape, got.dtype, got.device) == (peer.shape, peer.dtype, peer.device), label
        truth = truth.cpu().double()
        error, peer_error = (float((x.cpu().double() - truth).norm()) for x in (got, peer))
        scale = float(truth.norm())
        if scale < 1e-9 * largest:  # terms that cancel, such as a bias before a norm: only rounding is left
            scale = 0.1 * largest
        if dtype == torch.float32:
            limit = max(1e-5 * scale, 4 * peer_error)
        else:  # rounding the exact result may cost eps / 2, even where stock PyTorch was lucky
            limit = max(torch.finfo(dtype).eps / 2 * scale, 2 * peer_error)
        if not error <= min(limit, scale / 2):  # a fault in stock PyTorch excuses nothing
            failures.append(f"{label}: error {error:.3g}, stock PyTorch's {peer_error:.3g}, norm {scale:.3g}")
    assert not failures, "\n".join(failures)


def expected(target, arguments, autocast=None, **options):
    """What stock PyTorch gives in the arguments' dtypes, and in float64."""
    exact = run(target.reference, mapped(arguments, lambda _, x: cast(x, torch.float64)), **options)
    with patch.object(composition, "compose", composition.multiply_out):  # the reference widens float16
        return run(target.reference, arguments, autocast=autocast, **options), exact


def check(target, arguments, dtype=torch.float32, **options):
    """Run the target on arguments of `dtype`, and judge it."""
    assert_accurate(run(target, arguments, **options), *expected(target, arguments, **options), dtype)
