"""Choosing what runs an operator's call on a GPU: the best candidate that proves itself there, or PyTorch.

This happens inside the operator, the first time that it meets a signature. So it sees real strides and sizes,
backward as well as forward, and `torch.compile` sees nothing of it.
"""

import logging
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from fastvp.csrc.runtime.toolchain import complaint, digest
from fastvp.ops.core import tables
from fastvp.ops.core.dispatch import BackendError
from fastvp.ops.core.miniatures import miniatures
from fastvp.ops.core.plans import Plan
from fastvp.ops.core.proof import find_fault
from fastvp.ops.core.tables import PYTORCH, Times
from fastvp.ops.core.verdicts import Failure, verdicts_of
from fastvp.runtime.launches import Launch

#: PyTorch replaces a kernel if it takes under this share of its time. Less would be chosen by noise.
CLEARLY = 0.9
#: Seconds for timing each of the two on first use.
BRIEFLY = 0.01

log = logging.getLogger("fastvp")
_warned: set[str] = set()


class KernelWarning(RuntimeWarning):
    """A GPU kernel failed its check on this card, and something else runs in its place."""


class Call(NamedTuple):
    """One call of an operator. `body(*args, path)` runs it on `pytorch` or on any of `candidates`."""

    operator: str
    body: Callable[..., Any]
    args: Sequence[Any]
    candidates: Sequence[Any]
    pytorch: Any

    @property
    def device(self) -> torch.device:
        return self.args[0].device

    def on(self, path: Any) -> Callable[..., Any]:
        return lambda *args: self.body(*args, path)

    def plan(self, path: Any) -> Plan:
        return Plan(self.on(path), self.args)


class UndecidedError(Exception):
    """Nothing can be checked at this moment, which says nothing about the kernels."""


def compile_all(
    launches: Iterable[Launch], device: torch.device
) -> Iterator[tuple[Launch, Exception | None]]:
    """Compile on all cores, and yield each launch with its error, if it has one."""

    def attempt(launch: Launch) -> tuple[Launch, Exception | None]:
        try:
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                launch.compile()
        except Exception as error:
            return launch, error.with_traceback(None)
        return launch, None

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        yield from pool.map(attempt, launches)


def _capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@contextmanager
def _without_cudnn_search() -> Iterator[None]:
    """A search for each layer's fastest algorithm would take longer than the rest of a check."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {complaint(str(error))}"


def _run_check(call: Call, path: Any, plan: Plan) -> str | None:
    """Find the smallest seeded call that launches all of a plan's binaries, and check that."""
    for args in miniatures(call.operator, call.args):
        small = Plan(call.on(path), args)
        if small.launches.keys() >= plan.launches.keys():
            return find_fault(small, args, call.on(call.pytorch))
    raise AssertionError("no miniature launches the binaries of this call")


def _compile(call: Call, path: Any, launches: Iterable[Launch]) -> tuple[Failure, Exception] | None:
    """Compile or load a plan's kernels, and describe the first that fails."""
    for launch, error in list(compile_all(launches, call.device)):
        if error is not None:
            fault = f"does not compile ({_describe(error)})"
            return Failure(call.operator, repr(path), {digest(launch.binary): launch.name}, fault), error
    return None


def check(call: Call, path: Any, plan: Plan) -> Failure | None:
    """Why a candidate's plan can't be trusted, or None.

    It is run only if it has a binary that this operator has not proven. Forward and backward may share a binary
    and take other branches in it.
    """
    verdicts = verdicts_of(call.device)
    launches = {digest(binary): launch for binary, launch in plan.launches.items()}

    def unproven() -> dict[str, str]:
        proven = verdicts.passed.get(call.operator, {})
        return {key: launch.name for key, launch in launches.items() if key not in proven}

    if failure := verdicts.against(set(launches)):
        return failure
    if unproven() and _capturing(call.device):
        raise UndecidedError(
            "its kernels can't be checked during a CUDA graph's capture; run the step once first"
        )
    broken = _compile(call, path, launches.values())
    if broken and (isinstance(broken[1], OSError | MemoryError) or not unproven()):
        return broken[0]  # and is not kept: a full disk, say, is no verdict on a kernel
    if not unproven():
        return None
    log.info("Checking %d kernels of %s", len(unproven()), call.operator)
    tables.wait(call.device)  # an earlier fault of the caller's must not be laid on these kernels
    with verdicts.updating(), _without_cudnn_search():
        if (failure := verdicts.against(set(launches))) or not (suspects := unproven()):
            return failure
        crash = Failure(call.operator, repr(path), suspects, "killed its process", fatal=True)
        failure = broken[0] if broken else _try(call, path, plan, crash)
        if failure is None:
            verdicts.passed.setdefault(call.operator, {}).update(suspects)
        else:
            verdicts.failures.append(failure)
    return failure


def _try(call: Call, path: Any, plan: Plan, crash: Failure) -> Failure | None:
    verdicts = verdicts_of(call.device)
    verdicts.write(crash)
    try:
        fault = _run_check(call, path, plan)
    except torch.OutOfMemoryError:
        raise UndecidedError("too little memory is free to check its kernels") from None
    except Exception as error:
        fault = f"fails to run ({_describe(error)})"
        try:
            tables.wait(call.device)
        except RuntimeError:  # after an illegal access, nothing more runs in this process
            verdicts.failures.append(crash)
            raise BackendError(
                f"{call.operator}: {crash}, by breaking its CUDA context. Start again: it won't be retried."
            ) from error
    return None if fault is None else Failure(crash.operator, crash.tiles, crash.suspects, fault)


def time_pytorch(call: Call, budget: float) -> float:
    try:
        return tables.microseconds(lambda: call.body(*call.args, call.pytorch), call.device, budget)
    except torch.OutOfMemoryError:
        return math.inf


def _may_time(device: torch.device) -> bool:
    return device.type == "cuda" and not _capturing(device)


def _first_times(call: Call, path: Any, plan: Plan, kind: str) -> Times:
    """A candidate's time beside PyTorch's. The first process to need them measures them for all."""
    verdicts = verdicts_of(call.device)
    if repr(path) not in verdicts.timings.get(kind, {}) and _may_time(call.device):
        with verdicts.updating(), _without_cudnn_search():
            if repr(path) not in verdicts.timings.get(kind, {}):
                ours = tables.microseconds(lambda: plan(call.args), call.device, BRIEFLY)
                verdicts.timings[kind] = {repr(path): ours, PYTORCH: time_pytorch(call, BRIEFLY)}
    return verdicts.timings.get(kind, {})


def _warn(call: Call, failures: list[Failure], replacement: str) -> None:
    names = {name for failure in failures for name in failure.suspects.values()}
    if names - _warned:
        _warned.update(names)
        warnings.warn(
            f"{call.operator}: {'; '.join(map(str, failures))}. {replacement} runs in its place, so results are "
            "right. `fastvp doctor --again` repeats the check.",
            KernelWarning,
            stacklevel=2,
        )


def ranked(call: Call, times: Times) -> list[Any]:
    """The candidates from the fastest on. Those without a time come last, the default first."""
    return sorted(call.candidates, key=lambda path: times.get(repr(path), math.inf))


def pytorch_wins(times: Times, candidate: str) -> bool:
    return times.get(PYTORCH, math.inf) < CLEARLY * times.get(candidate, 0)


def choose(call: Call, demanded: bool) -> Plan | None:
    """The plan that serves calls like this one, or None for PyTorch.

    With `demanded`, the user asked for the kernels, so PyTorch is never chosen and their failure raises.
    Raises `UndecidedError` if that can't be said yet.
    """
    kind = tables.kind_of_call(call.operator, call.args)
    times, failures = tables.table_of(call.device).get(kind, {}), []
    for path in ranked(call, times):
        if not demanded and pytorch_wins(times, repr(path)):
            break
        try:
            plan = call.plan(path)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            failures.append(
                Failure(
                    call.operator,
                    repr(path),
                    {"": f"the launcher of {call.operator}"},
                    f"raises {_describe(error)}",
                )
            )
            continue
        if failure := check(call, path, plan):
            failures.append(failure)
            continue
        if not demanded and repr(path) not in times and not torch.are_deterministic_algorithms_enabled():
            times = _first_times(call, path, plan, kind)
            if pytorch_wins(times, repr(path)):
                break
        _warn(call, failures, repr(path))
        return plan
    if demanded:
        raise BackendError(f"{call.operator} has no kernel that works here: {'; '.join(map(str, failures))}")
    _warn(call, failures, PYTORCH)
    return None
