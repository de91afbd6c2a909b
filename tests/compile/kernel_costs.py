"""What a launch costs, read from its machine code and from a trace of some of its programs."""

import math
import random
from typing import NamedTuple

from tests.compile import sass, trace
from tests.compile.cards import CARDS

#: This many programs are traced, and stand for the whole grid.
SAMPLED_PROGRAMS = 8
_MMAS = ("HMMA", "HGMMA", "UTCHMMA")


class Cost(NamedTuple):
    """The cost of one launch.

    Attributes:
        loop: The instructions of the loop that issues the most, or of the whole kernel if it has none.
        mmas: The tensor-core instructions among them.
        issued: An estimate of the instructions that all its warps issue. Every branch counts as taken.
        multiplies: The multiply-adds of its `tl.dot`s.
        useful: Those in which neither factor is masked padding.
        requested: The bytes that its loads and stores ask for.
        least: The bytes of the tensors that it is given, each counted once.
        occupancy: The warps that can be resident, as a share of the most that the card holds.
    """

    loop: int
    mmas: int
    issued: float
    multiplies: float
    useful: float
    requested: float
    least: int
    occupancy: float


def occupancy(architecture, warps, registers, shared):
    """Registers are allotted by warp in units of 256, and the driver takes 1 KB of shared memory a block."""
    card = CARDS[architecture]
    by_registers = 4 * (16384 // (256 * math.ceil(registers / 8))) // warps
    by_shared = (card.shared + 1024) // (shared + 1024)
    return min(by_registers, by_shared, card.blocks, card.warps // warps) * warps / card.warps


def _programs(grid):
    count = math.prod(grid)
    for number in random.Random(0).sample(range(count), min(count, SAMPLED_PROGRAMS)):
        yield tuple(number // math.prod(grid[:axis]) % size for axis, size in enumerate(grid))


def _largest(items, count, size):
    """The `count` largest items, in their order."""
    chosen = sorted(items, key=size, reverse=True)[:count]
    return [item for item in items if item in chosen]


def _repeats(binary, traces):
    """How often a warp issues each instruction, and the loops of the machine code.

    Those are paired in order with the loops of the IR: first those that multiply, then the others. The compiler
    unrolls short loops and adds small ones, so the surplus on either side is dropped.
    """
    code, pairs = binary.sass, []
    trips = {loop: sum(t.trips[loop] for t in traces) / len(traces) for loop in binary.ttir.walk("scf.for")}
    compiled = {loop: binary.warps * sum(code[at].multiplies for at in loop) for loop in sass.loops(code)}
    on_tensor_cores = any(instruction.multiplies for instruction in code)
    written = {loop: on_tensor_cores * sum(map(trace.multiplies, loop.walk("tt.dot"))) for loop in trips}
    for multiplies in (True, False):
        sources = [loop for loop in written if bool(written[loop]) == multiplies]
        loops = _largest([loop for loop in compiled if bool(compiled[loop]) == multiplies], len(sources), len)
        pairs += zip(loops, _largest(sources, len(loops), trips.get), strict=True)
    repeats = [1.0] * len(code)
    for loop, source in sorted(pairs, key=lambda pair: -len(pair[0])):
        unrolled = max(1, compiled[loop] // written[source]) if written[source] else 1
        repeats[loop.start : loop.stop] = [trips[source] / unrolled] * len(loop)
    return repeats, [loop for loop, _ in pairs]


def cost(binary, architecture):
    """The `Cost` of a binary's launch."""
    traces = [binary.trace(program) for program in _programs(binary.grid)]
    programs = math.prod(binary.grid)
    repeats, loops = _repeats(binary, traces)
    main = max(loops, key=lambda loop: sum(repeats[loop.start : loop.stop]), default=range(len(repeats)))
    registers, _, shared = binary.resources
    tensors = {argument for argument in binary.arguments if hasattr(argument, "storage")}

    def total(figure):
        return programs * sum(map(figure, traces)) / len(traces)

    return Cost(
        loop=len(main),
        mmas=sum(binary.sass[index].opcode.startswith(_MMAS) for index in main),
        issued=programs * binary.warps * sum(repeats),
        multiplies=total(lambda each: each.multiplies),
        useful=total(lambda each: each.useful),
        requested=total(lambda each: each.loaded + each.stored),
        least=sum(tensor.size for tensor in tensors),
        occupancy=occupancy(architecture, binary.warps, registers, shared),
    )


def untraced_cost(cubin, resources, warps, architecture):
    """The `Cost` of a CUDA kernel, which has no IR to trace: its longest innermost loop, and its occupancy."""
    code = sass.parse(sass.dump(cubin, "-sass"))
    loops = sass.loops(code)
    innermost = [loop for loop in loops if not any(other != loop and other.start in loop for other in loops)]
    share = occupancy(architecture, warps, resources.registers, resources.shared)
    return Cost(len(max(innermost, key=len, default=code)), 0, 0, 0, 0, 0, 0, share)
