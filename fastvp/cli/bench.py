"""`fastvp bench`."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer


def bench(
    cases: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[CASE]...", help="Names or globs, such as 'sweep/*'. Default: the small cases."
        ),
    ] = None,
    json: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Merge each row into this file as it is measured.")
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="Add the large cases and compiled baselines.")] = False,
    list_: Annotated[bool, typer.Option("--list", help="List the cases and measure nothing.")] = False,
    contender: Annotated[
        list[str] | None,
        typer.Option(
            "--contender", "-c", metavar="NAME", help="Time only these: a name or glob. Repeatable."
        ),
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(min=0, help="How long to repeat each row's calls. Default: 1 to 5.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Draws the shapes of 'sweep/*'. Each row records it.")] = 0,
    cpu: Annotated[bool, typer.Option("--cpu", help="Measure the CPU, even if there is a GPU.")] = False,
    worst: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Print a file's rows, worst first, and measure nothing."),
    ] = None,
) -> None:
    """Time each op and model beside the reference, tuned PyTorch and the floor."""
    import torch

    from fastvp.bench import results, table
    from fastvp.bench.cases import all_cases, matching, select
    from fastvp.bench.contenders import choose_names
    from fastvp.bench.measure import measure

    if worst is not None:
        owner, rows = results.read(worst)
        rows = results.worst_first({name: rows[name] for name in matching(list(rows), cases or ["*"])})
        print(owner, table.HEADER, *(table.lines(name, row) for name, row in rows.items()), sep="\n")
        return
    if seconds is not None and not math.isfinite(seconds):
        raise ValueError(f"--seconds must be a finite number; got {seconds}")
    device = torch.device("cuda" if torch.cuda.is_available() and not cpu else "cpu")
    chosen = select(device, cases or (), full, seed)
    if list_:
        for case in chosen if cases or full else all_cases(device, seed):
            print(
                f"{case.name:<30}{case.mode}, {results.dtype_name(case.dtype)}, {case.layout}: {case.describe()}"
            )
        return
    names = [choose_names(case, device, contender or (), full) for case in chosen]
    environment = results.environment(device)
    if json is not None:
        results.existing(json, environment["device"])
    print(f"{environment['device']}, PyTorch {environment['torch']}", table.HEADER, sep="\n", flush=True)
    broken = []
    for case, wanted in zip(chosen, names, strict=True):
        row = measure(case if seconds is None else replace(case, seconds=seconds), device, wanted)
        broken += [case.name] * results.is_broken(row)
        if json is not None:
            row = results.merge(json, case.name, row)
        print(table.lines(case.name, row), flush=True)
    print(table.LEGEND)
    if broken:
        raise SystemExit(f"error: fastvp failed or gave a wrong result in {', '.join(broken)}")
