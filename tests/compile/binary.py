"""A compiled Triton kernel in the forms that the detectors and the cost listing read."""

import re
from functools import cached_property
from pathlib import Path

from triton.runtime.cache import get_cache_manager

from tests.compile import ir, sass, trace


def _run_time(types, values):
    """The values that are not compiled in, with tuples flattened as Triton flattens them."""
    for kind, value in zip(types, values, strict=True):
        if isinstance(kind, tuple):
            yield from _run_time(kind, value)
        elif kind != "constexpr":
            yield value


class Binary:
    """A compiled kernel and one launch of it.

    Args:
        compiled: Triton's `CompiledKernel`.
        arguments: The launch's arguments by name, with a `Pointer` for each tensor.
        grid: The launch's grid.
    """

    def __init__(self, compiled, arguments, grid):
        self.compiled, self.grid = compiled, grid
        self.ptx, self.warps = compiled.asm["ptx"], compiled.metadata.num_warps
        signature = compiled.src.signature
        self.arguments = list(_run_time(signature.values(), map(arguments.get, signature)))

    @cached_property
    def ttir(self):
        return ir.parse(self.compiled.asm["ttir"])

    @cached_property
    def ttgir(self):
        return ir.parse(self.compiled.asm["ttgir"])

    @cached_property
    def sass(self):
        """Disassembling takes as long as compiling, so the listing is kept in Triton's cache."""
        cache = get_cache_manager(self.compiled.hash)
        path = cache.get_file("listing.sass")
        path = path or cache.put(sass.dump(self.compiled.asm["cubin"], "-sass"), "listing.sass")
        return sass.parse(Path(path).read_text())

    @cached_property
    def resources(self):
        """Registers a thread, bytes of stack (where spills go) and bytes of shared memory."""
        report = sass.dump(self.compiled.asm["cubin"], "-res-usage")
        registers, stack, static = (
            max(map(int, re.findall(rf"\b{name}:(\d+)", report))) for name in ("REG", "STACK", "SHARED")
        )
        return registers, stack, static + self.compiled.metadata.shared

    def trace(self, program):
        """What the program at this index of the grid does."""
        return trace.run(self.ttir, self.arguments, self.grid, program)
