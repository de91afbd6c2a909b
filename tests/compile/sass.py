"""A kernel's machine code (SASS), read with the cuobjdump in Triton's wheel."""

import math
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import triton

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+ )?([\w.]+) ?(.*?) ?;")


class Instruction(NamedTuple):
    address: int
    opcode: str  # with its modifiers: "LDS.64"
    operands: list[str]

    @property
    def multiplies(self):
        """The multiply-adds of one warp in a tensor-core instruction; 0 in any other."""
        if shape := re.match(r"HGMMA\.(\d+)x(\d+)x(\d+)", self.opcode):
            return math.prod(map(int, shape.groups())) // 4  # four warps share it
        shape = re.match(r"HMMA\.168(\d+)", self.opcode)
        return 16 * 8 * int(shape[1]) if shape else 0

    @property
    def written(self):
        """The numbers of the general registers that it writes."""
        name, *modifiers = self.opcode.split(".")
        operands = self.operands
        if name in ("SHFL", "LOP3"):  # these may name a predicate first
            operands = [operand for operand in operands if not operand.startswith("P")]
        first = re.fullmatch(r"R(\d+)", operands[0])
        if not first:
            return set()
        if name == "LDSM":
            count = int(modifiers[-1]) if modifiers[-1] in ("2", "4") else 1
        elif "128" in modifiers:
            count = 4
        else:
            count = 2 if name == "CS2R" or {"64", "WIDE"} & set(modifiers) else 1
        return set(range(int(first[1]), int(first[1]) + count))


def dump(cubin, *options):
    """What cuobjdump prints for a binary."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "kernel.cubin"
        path.write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, *options, path]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def parse(text):
    """The instructions of a listing, without the padding at its end."""
    return [
        Instruction(int(address, 16), opcode, operands.split(", "))
        for address, opcode, operands in _LINE.findall(text)
        if opcode != "NOP"
    ]


def loops(code):
    """Each loop as a range of indices into `code`, an outer one before those inside it."""
    index = {instruction.address: number for number, instruction in enumerate(code)}
    ends = {}
    for number, (address, opcode, operands) in enumerate(code):
        if opcode.startswith("BRA") and (target := int(operands[-1], 16)) < address and target in index:
            ends[index[target]] = number + 1
    return [range(start, end) for start, end in sorted(ends.items())]
