"""`fastvp tune`."""

from pathlib import Path
from typing import Annotated

import typer

from fastvp.cli.kernels import Presets, chosen_presets, compile_with_progress


def tune(
    presets: Presets = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="On one GPU. Default: the recipe's.")] = None,
    size: Annotated[str | None, typer.Option(metavar="HxW", help="Default: the preset's.")] = None,
    precision: Annotated[str, typer.Option(help="float32, bfloat16, or auto as in training.")] = "auto",
    device: Annotated[str, typer.Option(help="auto, cuda or cuda:N.")] = "auto",
    out: Annotated[Path | None, typer.Option(help="Also write the table into this folder.")] = None,
) -> None:
    """Check and time every GPU kernel's candidates beside PyTorch, and keep the table that dispatch reads."""
    from fastvp.diagnosis.presets import preset_passes
    from fastvp.ops.core import tables
    from fastvp.ops.core.backends import checks_kernels
    from fastvp.ops.core.first_use import Call, pytorch_wins
    from fastvp.ops.core.tuning import tuning
    from fastvp.ops.core.verdicts import Failure
    from fastvp.runs.recipes import RECIPES
    from fastvp.runs.values import parse_size
    from fastvp.runtime.devices import algorithms, choose_device
    from fastvp.runtime.memory import memory_advice
    from fastvp.runtime.precision import choose_dtype

    names, where = chosen_presets(presets), choose_device(device)
    dtype, frame = choose_dtype(precision, where), None if size is None else parse_size(size)
    if not checks_kernels(where):
        raise ValueError("tune times GPU kernels, and the device is the CPU, whose kernels need no tuning")

    def report(call: Call, times: tables.Times, failures: list[Failure]) -> None:
        kernels = {name: time for name, time in times.items() if name != tables.PYTORCH}
        best = min(kernels, key=kernels.__getitem__, default=None)
        ours = "no kernel" if best is None else f"{kernels[best]:,.0f} us"
        chosen = tables.PYTORCH if best is None or pytorch_wins(times, best) else best
        shape = "x".join(map(str, call.args[0].shape))
        print(
            f"  {call.operator} {shape}: {ours}, PyTorch {times[tables.PYTORCH]:,.0f} us; uses {chosen}",
            flush=True,
        )
        for failure in failures:
            print(f"    FAILED: {failure}", flush=True)

    path = tables.table_path(where)
    for number, name in enumerate(names, 1):
        print(f"{name} ({number} of {len(names)})", flush=True)
        run = preset_passes(name, where, dtype, batch_size or RECIPES[name].batch_size, frame)
        with algorithms(deterministic=False), memory_advice(where, "Lower --batch-size or --size."):
            compile_with_progress(run, where, every_candidate=True)
            with tuning(report) as rows:
                run()
        for target in [path] if out is None else [path, out / path.name]:
            tables.add_rows(target, rows)
    print(f"Wrote {path}")
