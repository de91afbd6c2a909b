"""Patterns that compile without a word, and that give wrong values or faults on a card.

Triton's interpreter sees none of them. Each detector takes a `Binary` and yields a sentence for each place.
"""

import itertools
import re

from tests.compile import ir, sass

_COPY = "ttg.async_copy_global_to_local"
_DIVISIONS = ("arith.divsi", "arith.divui", "arith.remsi", "arith.remui")
#: Operations that move a tensor's values about and change none.
_MOVES = ("tt.trans", "tt.reshape", "tt.broadcast", "tt.expand_dims", "tt.splat", "tt.join", "tt.split")


def float_atomics(binary):
    """Their order varies, and the last bits with it."""
    if re.search(r"\b(atom|red)\.\S*add\S*\.b?f\d\d", binary.ptx):
        yield "adds floats with atomics"


def packed_integers(binary):
    """LLVM narrows small indices into pairs of 16 bits, and ptxas 12.9 drops the constant of such an addition.

    See Triton issue 11581. Add the constant to a value whose range the compiler doesn't know.
    """
    if found := re.search(r"\w+(\.\w+)*\.[su]16x2\b", binary.ptx):
        yield f"uses packed 16-bit integers ({found[0]})"


def _ring(value):
    """The allocation of shared memory that a buffer is a view of."""
    views = ir.origins(value, lambda op: op.operands[:1] if op.name.startswith("ttg.memdesc_") else [])
    return next(views).owner


def refilled_buffers(binary):
    """A loop that leaves a wgmma pending needs one buffer more than it copies ahead.

    Triton allots too few when one loaded tile feeds two products (Triton issue 6691).
    """
    ahead = []  # the ring of each copy so far
    for operation in binary.ttgir.walk(_COPY, "scf.for"):
        if operation.name == _COPY:
            ahead.append(_ring(operation.operands[1]))
        elif any("pendings = 0" not in wait.text for wait in operation.walk("ttng.warp_group_dot_wait")):
            read = [_ring(tile) for dot in operation.walk("ttng.warp_group_dot") for tile in dot.operands[:2]]
            for ring in dict.fromkeys(read):
                copies = ahead.count(ring)
                if copies and copies >= (buffers := int(re.search(r"memdesc<(\d+)x", ring.text)[1])):
                    yield (
                        f"refills a buffer that a wgmma is reading ({ring.line}: {buffers} buffers, "
                        f"{copies} copies ahead)"
                    )


def overwritten_operands(binary):
    """A wgmma reads its left operand from registers until it is waited for (Triton issue 9433).

    `num_stages=1` waits for each product at once.
    """
    if not re.search(r"wgmma\.mma_async[^;]*\}, \{", binary.ptx):  # disassembling is slow
        return
    code = binary.sass
    order, start = [], 0
    for loop in sorted(sass.loops(code), key=lambda loop: loop.stop):  # twice, to follow the way back
        order += [*code[start : loop.stop], *code[loop.start : loop.stop]]
        start = loop.stop
    groups = [set()]  # the registers of each pending group of wgmmas; the last group is still open
    for instruction in [*order, *code[start:]]:
        address, opcode, operands = instruction
        if opcode.startswith("HGMMA"):
            if left := re.match(r"R(\d+)", operands[1]):
                groups[-1].update(range(int(left[1]), int(left[1]) + 4))
            if "gsb0" in operands:
                groups.append(set())
        elif opcode.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(operands[-1], 16) :]
        elif hit := instruction.written & set().union(*groups):
            yield f"overwrites R{min(hit)} of a pending wgmma ({opcode} at {address:#x})"
            return


def wide_flattened_loops(binary):
    """A product's loop that divides its counter into taps or pixels is miscompiled on 8 warps.

    PyTorch caps its own convolutions at 4 (PyTorch PR 177823).
    """
    if binary.warps < 8:
        return
    for loop in binary.ttir.walk("scf.for"):
        divided = (
            origin
            for division in loop.walk(*_DIVISIONS)
            for origin in ir.origins(division.operands[0], lambda operation: operation.operands)
        )
        if (dot := next(loop.walk("tt.dot"), None)) and loop.arguments[0] in divided:
            yield f"runs a flattened loop on {binary.warps} warps ({dot.line})"


def stray_copies(binary):
    """An asynchronous load can fault on sm_100 when a masked lane points outside its tensor (PyTorch PR 186440).

    Give masked lanes an address in range: `tl.where(mask, offset, 0)`. The programs at the grid's corners are traced.
    """
    copies = {copy.location: copy for copy in binary.ttgir.walk(_COPY)}
    if not copies:
        return
    corners = itertools.product(*({0, size - 1} for size in binary.grid))
    strays = set().union(*(binary.trace(corner).strays for corner in corners))
    for location in sorted(strays & set(copies)):
        lines = " from ".join(map(":".join, re.findall(r'([^/"]+)":(\d+)', location)))
        yield f"copies asynchronously from masked addresses out of range ({lines})"


def tf32_products(binary):
    """The products that run on float32 operands in TF32."""
    return [dot for dot in binary.ttir.walk("tt.dot") if re.search(r"= tf32 : tensor<[\dx]+xf32>", dot.text)]


def _is_rounded(operation):
    if operation.name == "tt.elementwise_inline_asm":
        return bool(re.search(r"cvt\.rna?\S*\.tf32", operation.text))
    if operation.name == "tt.bitcast":  # rounded as an integer
        return "i32" in operation.text
    return operation.name in ("arith.constant", "arith.extf")


def _integer_operands(operation):
    return operation.operands if operation.name.startswith("arith.") else []


def _unchanged(operation):
    """The operands whose values an operation passes on."""
    if operation.name != "arith.select":
        return operation.operands if operation.name in _MOVES else []
    sides = operation.operands[1:]
    for rounded, raw in (sides, sides[::-1]):  # a guard that leaves infinities and NaN as they are
        if rounded.owner.name == "tt.bitcast":
            bits = ir.origins(rounded.owner.operands[0], _integer_operands)
            if any(origin.owner.name == "tt.bitcast" and raw in origin.owner.operands for origin in bits):
                return [rounded]
    return sides


def truncated_tf32(binary):
    """Tensor cores cut float32 to TF32, which biases every product towards zero.

    Round both operands in the kernel, last: with `cvt.rna.tf32.f32`, or by adding 0x1000 to their bits.
    """

    for dot in tf32_products(binary):
        origins = [origin for operand in dot.operands[:2] for origin in ir.origins(operand, _unchanged)]
        if not all(_is_rounded(origin.owner) for origin in origins):
            yield f"truncates to TF32 without rounding ({dot.line})"


DETECTORS = (
    float_atomics,
    packed_integers,
    refilled_buffers,
    overwritten_operands,
    wide_flattened_loops,
    stray_copies,
    truncated_tf32,
)


def find(binary):
    """Every hazard in a binary, once each."""
    return list(dict.fromkeys(hazard for detector in DETECTORS for hazard in detector(binary)))
