"""Passes over a model's calls that prepare its kernels: compiling them all at once, and timing every candidate."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from fastvp.csrc.runtime.toolchain import digest
from fastvp.ops.core import first_use, tables
from fastvp.ops.core.first_use import Call
from fastvp.ops.core.registration import diverted, forget_plans
from fastvp.ops.core.tables import PYTORCH, Times
from fastvp.ops.core.verdicts import Failure, verdicts_of
from fastvp.runtime.launches import Launch, intercept

#: Seconds for timing each candidate.
THOROUGHLY = 0.05


def compile_ahead(
    run: Callable[[], object],
    device: torch.device,
    every_candidate: bool = False,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> None:
    """Compile, on all cores, the kernels that `run` would compile one operator at a time.

    `run` is called with no kernel launched, so its results are meaningless: give it a copy of the model.
    """
    launches: dict[str, Launch] = {}

    def collect(call: Call) -> Any:
        times = tables.table_of(device).get(tables.kind_of_call(call.operator, call.args), {})
        ranked = first_use.ranked(call, times)
        for path in ranked if every_candidate else ranked[:1]:
            launches.update(call.plan(path).launches)
        with intercept(lambda launch: None):
            return call.body(*call.args, ranked[0])

    with diverted(collect):
        run()
    verdicts = verdicts_of(device)
    known = verdicts.proven().keys() | {key for failure in verdicts.failures for key in failure.suspects}
    waiting = [launch for binary, launch in launches.items() if digest(binary) not in known]
    for done, _ in enumerate(first_use.compile_all(waiting, device), 1):  # first use reports the errors
        progress(done, len(waiting))


@contextmanager
def tuning(report: Callable[[Call, Times, list[Failure]], None]) -> Iterator[dict[str, Times]]:
    """Check and time every candidate, and PyTorch, on each new kind of call inside. Yields the table's rows."""
    rows: dict[str, Times] = {}

    def tune(call: Call) -> Any:
        kind = tables.kind_of_call(call.operator, call.args)
        if kind not in rows:
            times, failures, seen = {PYTORCH: first_use.time_pytorch(call, THOROUGHLY)}, [], set()
            for path in call.candidates:
                plan = call.plan(path)
                if (launched := tuple(plan.outline)) in seen:  # its settings don't bear on this call
                    continue
                seen.add(launched)
                if failure := first_use.check(call, path, plan):
                    failures.append(failure)
                else:
                    times[repr(path)] = tables.microseconds(partial(plan, call.args), call.device, THOROUGHLY)
            rows[kind] = times
            report(call, times, failures)
        return call.body(*call.args, call.pytorch)

    with diverted(tune):
        yield rows
    forget_plans()
