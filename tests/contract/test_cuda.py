"""What only a GPU can show: graphs, streams, a second device, and tensors of more than 2^31 elements."""

import gc
import math
from dataclasses import replace

import pytest
import torch

from tests.contract.harness import (
    assert_accurate,
    cast,
    check,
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
from tests.contract.layouts import FAR

pytestmark = pytest.mark.parametrize("target", targets(devices=["cuda"]))


@pytest.fixture
def frees_memory():
    yield
    gc.collect()
    torch.cuda.empty_cache()


def replayable(target):
    """A pass that never waits for the host, one that loads new values for it, and what those should give."""
    case = target.case
    static, fresh = leaves(target, case.arguments()), case.arguments()
    loaded = leaves(target, fresh)
    inputs = {label: x for label, _, x in tensors(static) if x.requires_grad}
    sent = []

    def step():
        with serving(target), torch.set_grad_enabled(case.differentiable):
            outputs = outputs_of(case.call(**static))
            results = {f"output {index}": y.detach() for index, y in enumerate(outputs)}
            if case.differentiable:
                roots = [y for y in outputs if y.requires_grad]
                sent[:] = sent or incoming_for(roots)
                gradients = torch.autograd.grad(roots, list(inputs.values()), sent, materialize_grads=True)
                results |= {f"gradient of {label}": g for label, g in zip(inputs, gradients, strict=True)}
        return results | {label: x for label, name, x in tensors(static) if name in case.buffers}

    @torch.no_grad()
    def load():
        for (_, _, x), (_, _, value) in zip(tensors(static), tensors(loaded), strict=True):
            x.copy_(value)

    return step, load, expected(target, fresh)


def warmed_stream(step):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.synchronize()
    return stream


def test_cuda_graph(target):
    step, load, truth = replayable(target)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=warmed_stream(step)):
        results = step()
    load()
    graph.replay()
    assert_accurate(results, *truth)


def test_runs_on_the_current_stream(target):
    step, load, truth = replayable(target)
    with torch.cuda.stream(warmed_stream(step)):
        torch.cuda._sleep(200_000_000)  # a launch on another stream would overtake the new values
        load()
        results = step()
    torch.cuda.synchronize()
    assert_accurate(results, *truth)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_runs_on_the_tensors_device(target):
    check(replace(target, device="cuda:1"), target.case.arguments())
    assert torch.cuda.current_device() == 0


@pytest.mark.huge
def test_more_than_2_to_the_31_elements(target, frees_memory):
    """The batch is repeated, so the last copy must come out like the batch alone."""
    if target.backend == "torch":
        pytest.skip("its offsets are PyTorch's own")
    case = target.case
    arguments = mapped(case.arguments(), lambda _, x: cast(x, torch.float16))
    small = run(target, arguments, backward=False)
    batched = {
        label: x for label, name, x in tensors(arguments) if name not in case.parameters + case.buffers
    }
    copies = math.ceil(FAR / max(x.numel() for x in [*batched.values(), small["output 0"]])) + 2

    def repeated(name, x):
        return (
            x
            if name in case.parameters + case.buffers
            else x.to(target.device).repeat(copies, *[1] * (x.dim() - 1))
        )

    try:
        large = leaves(target, mapped(arguments, repeated), lambda x: x, frozen=case.parameters)
        with serving(target), torch.set_grad_enabled(case.differentiable):
            output = outputs_of(case.call(**large))[0]
        tail = output[-len(small["output 0"]) :].detach()
        torch.testing.assert_close(tail, small["output 0"], rtol=2e-2, atol=2e-2 * float(tail.abs().max()))
        if case.differentiable:
            x = tensors(large)[0][2]
            (gradient,) = torch.autograd.grad(output, x, output.detach())
            head, tail = gradient[: len(x) // copies], gradient[-(len(x) // copies) :]
            torch.testing.assert_close(tail, head, rtol=2e-2, atol=2e-2 * float(head.abs().max()))
    except torch.OutOfMemoryError:
        pytest.skip("needs more GPU memory")
