"""Kernels that break each rule of the compile check, and their cures. Prints what the check finds, as JSON."""

import json

from tests.compile import __main__ as check  # first, to turn the interpreter off

# isort: split
import torch
import triton
import triton.language as tl

from fastvp.kernels.launch import launch
from fastvp.kernels.matrix import dot
from fastvp.runtime.launches import intercept
from tests.compile import kernel_costs
from tests.compile.launches import compilable

STEPS = 9


@triton.jit
def product(x, out, steps, FAULT: tl.constexpr):
    """The sum of `steps` products of 64x64 tiles, in which the left tile's last 16 columns are padding."""
    rows, columns = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    tile = rows * 64 + columns
    total, other = tl.zeros((64, 64), tl.float32), tl.zeros((64, 64), tl.float32)
    for step in range(steps):
        start = (step // 3 * 3 + (step + 1) % 3 if FAULT == "flattened" else step) * 8192
        if FAULT == "stray":
            a = tl.load(x + start + tile - 64, rows > 0, 0.0)
        elif FAULT == "clamped":
            a = tl.load(x + start + tl.maximum(rows - 1, 0) * 64 + columns, rows > 0, 0.0)
        else:
            a = tl.load(x + start + tile, columns < 48, 0.0)
        b = tl.load(x + start + 4096 + tile)
        if FAULT == "half rounded":
            a = (a.to(tl.int32, bitcast=True) + 0x1000).to(tl.float32, bitcast=True)
        total = (
            dot(a, b, total, "tf32") if FAULT == "rounded" else tl.dot(a, b, total, input_precision="tf32")
        )
        if FAULT == "shared tile":
            other = tl.dot(tl.full((16, 64), 1, b.dtype), b, tl.zeros((16, 64), tl.float32)).sum(0) + other
    if FAULT == "packed":
        tile = tl.inline_asm_elementwise("add.s16x2 $0, $1, $1;", "=r,r", [tile], tl.int32, True, 1)
    if FAULT == "atomic":
        tl.atomic_add(out + tile, total)
    else:
        tl.store(out + tile, total + other)


@triton.jit
def activated_product(x, out, steps, FAULT: tl.constexpr):
    """The left operand passes through registers, for its activation."""
    rows, depth, columns = tl.arange(0, 128)[:, None], tl.arange(0, 32), tl.arange(0, 32)[None, :]
    total = tl.zeros((128, 32), tl.float32)
    for step in range(9):  # ptxas serialises the products of a loop that may not run
        inside = (rows + step) % steps > depth[None, :] // 8
        a = tl.load(x + step * 8192 + rows * 32 + depth[None, :], inside, 0.0)
        b = tl.load(x + step * 8192 + 4096 + depth[:, None] * 32 + columns)
        a = tl.where(inside, tl.maximum(a.to(tl.float32) * 0.7 + 1, 0.0), 0.0).to(b.dtype)
        total = tl.dot(a, b, total)
    tl.store(out + rows * 32 + columns, total)


def planted(fault, dtype=torch.bfloat16, grid=(1,), **options):
    kernel = activated_product if fault == "registers" else product
    launches = []
    with intercept(launches.append):
        launch(
            kernel, grid, torch.empty(STEPS * 8192, dtype=dtype), torch.empty(4096), STEPS, fault, **options
        )
    return compilable(launches[0])


def faults(launch, architecture=90, precision="tf32"):
    found = check.check(check.Job(launch, architecture, precision, "planted"))[2] + check.grid_faults(launch)
    return " ".join(found)


if __name__ == "__main__":
    names = ("none", "packed", "shared tile", "registers", "flattened", "stray", "clamped")
    found = {name: faults(planted(name)) for name in names}
    found |= {name: faults(planted(name, torch.float32), 86) for name in ("half rounded", "rounded")}
    found["registers, one stage"] = faults(planted("registers", num_stages=1))
    found["flattened, 8 warps"] = faults(planted("flattened", num_warps=8))
    found["stray, one stage"] = faults(planted("stray", num_stages=1))
    found["limits"] = faults(planted("atomic", torch.float32, (1, 70_000), num_stages=6), 86, "float32")
    found["cost"] = kernel_costs.cost(planted("none", grid=(5,)).binary(90), 90)._asdict()
    print(json.dumps(found, indent=1))
