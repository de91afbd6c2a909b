"""Which implementation serves a call, and what is said when none may."""

import threading

import pytest
import torch
from torch._subclasses import FakeTensorMode

from fastvp.ops.core import dispatch
from fastvp.ops.core.backends import Backends, CppBackend, CudaBackend, TorchBackend, TritonBackend, machine
from fastvp.ops.core.dispatch import BackendError, backend, record, state

X = torch.zeros(2)


def serves(*_):
    return None


def refuses(*_):
    return "it is Tuesday"


def Op(name, slower=None, least=0, **limits):
    """An op with a backend for each keyword, which refuses what that predicate does."""
    kinds = {
        "triton": lambda limits: TritonBackend(list, limits),
        "native": lambda limits: CppBackend("norm", None, limits),
        "cuda": lambda limits: CudaBackend(list, limits),
        "torch": lambda limits: TorchBackend(None, limits),
    }
    return dispatch.Op(name, Backends(*(kinds[k](v) for k, v in limits.items()), pytorch=None), slower, least)


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    monkeypatch.setattr(dispatch, "OPS", {})
    monkeypatch.setattr(machine, "interpreting", False)
    monkeypatch.setattr(machine, "has_triton", True)


def test_auto_takes_the_first_that_serves_and_ends_at_the_reference():
    assert Op("a", native=serves, torch=serves).choose(X) == "cpp"
    assert Op("b", native=refuses, torch=serves).choose(X) == "torch"
    assert Op("c", native=refuses, torch=refuses).choose(X) == "reference"


def test_auto_passes_over_a_slower_implementation_that_can_still_be_named():
    op = Op("a", lambda name, x: "too small" if name == "cpp" else None, native=serves, torch=serves)
    assert (op.choose(X), op.passed_over(op.backends["cpp"], X)) == ("torch", "too small")
    for name in ("native", "fused"):
        with backend(name):
            assert op.choose(X) == "cpp"


def test_auto_never_takes_the_interpreter():
    machine.interpreting = True
    op = Op("a", triton=serves, torch=serves)
    assert op.choose(X) == "torch"
    with backend("triton"):
        assert op.choose(X) == "triton"


@pytest.mark.parametrize("name", ["fused", "native"])
def test_a_demanded_backend_raises_rather_than_fall_back(name):
    op = Op("blur", native=refuses, torch=serves)
    with backend(name), pytest.raises(BackendError, match=f"blur .*'{name}'.*it is Tuesday"):
        op.choose(X)


def test_a_named_implementation_only_binds_the_ops_that_have_it():
    with backend("native"):
        assert Op("a", torch=serves).choose(X) == "torch"
    with backend("torch"):  # no kernel runs
        assert Op("b", native=serves).choose(X) == "reference"
    with backend("reference"):
        assert Op("c", native=serves, torch=serves).choose(X) == "reference"


def test_backends_nest_and_are_restored_after_an_error():
    with backend("reference"):
        with pytest.raises(KeyError), backend("torch"):
            raise KeyError
        assert state.backend == "reference"
    assert state.backend == "auto"


def test_an_unknown_backend_is_refused_before_the_block():
    with pytest.raises(ValueError, match=r"auto, fused.*'cuda'"):
        backend("cuda")


def test_other_threads_see_the_backend():
    op, chosen = Op("a", torch=serves), []
    thread = threading.Thread(target=lambda: chosen.append(op.choose(X)))
    with backend("reference"):
        thread.start()
        thread.join()
    assert chosen == ["reference"]


def test_record_lists_calls_but_not_plans():
    op = Op("a", torch=serves)
    with record() as log:
        op.choose(X)
        op.peek(X)
        op.choose(X.double())
    op.choose(X)
    assert log == [("a", "torch"), ("a", "reference")]


def test_triton_says_what_it_lacks():
    triton_reason = TritonBackend(list).refusal
    assert "CUDA device" in triton_reason(X)
    machine.interpreting = True
    assert triton_reason(X) is None
    assert "bfloat16" in triton_reason(X.bfloat16())
    assert "float64" in triton_reason(X.double())
    machine.has_triton = False
    assert triton_reason(X) == "Triton is not installed"


def branching():
    """A function whose result tells which implementation was chosen."""
    op = Op("a", torch=serves)
    return lambda x: x + 1 if op.choose(x) == "torch" else x - 1


def test_a_compiled_function_follows_the_backend():
    compiled = torch.compile(branching(), fullgraph=True, backend="eager")
    assert compiled(X).tolist() == [1, 1]
    with backend("reference"):
        assert compiled(X).tolist() == [-1, -1]
    assert compiled(X).tolist() == [1, 1]


def test_export_and_function_transforms_get_the_reference():
    function = branching()

    class Module(torch.nn.Module):
        def forward(self, x):
            return function(x)

    assert torch.export.export(Module(), (X,)).module()(X).tolist() == [-1, -1]
    assert torch.vmap(function)(X).tolist() == [-1, -1]


def test_auto_leaves_tiny_cpu_inputs_to_the_reference():
    op = Op("sized", least=3, torch=serves)
    assert [op.choose(x) for x in (X, X.half(), torch.zeros(3))] == ["reference", "torch", "torch"]
    assert "small" in op.passed_over(op.backends["torch"], X)
    with backend("fused"):
        assert op.choose(X) == "torch"


def test_fused_on_a_gpu_passes_over_a_cpu_library(monkeypatch):
    monkeypatch.setattr("fastvp.csrc.runtime.cuda.unavailable", lambda _: None)
    with FakeTensorMode(), backend("fused"):
        x = torch.empty(2, device="cuda")
        assert Op("product", native=refuses, torch=serves).choose(x) == "torch"
        assert Op("stencil", native=serves, cuda=serves).choose(x) == "cuda"


def test_blocks_that_overlap_in_two_threads_keep_their_own_backend_and_leave_none():
    barrier, seen = threading.Barrier(2, timeout=30), {}

    def first():
        with backend("reference"), record() as log:
            barrier.wait(), barrier.wait()
            seen["first"] = state.backend, state.log is log
        barrier.wait()

    thread = threading.Thread(target=first)
    thread.start()
    barrier.wait()
    with backend("torch"), record() as log:
        barrier.wait(), barrier.wait()
        seen["second"] = state.backend, state.log is log
    thread.join()
    assert seen == {"first": ("reference", True), "second": ("torch", True)}
    assert (state.backend, state.log) == ("auto", None)
