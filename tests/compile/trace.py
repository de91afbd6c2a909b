"""Runs one program of a kernel without its data, to learn what it loads, stores and multiplies.

The integer and pointer arithmetic of the TTIR is carried out in NumPy. A float tensor is reduced to where it may be
non-zero, which tells padding from real products. Any value that depends on the data is None.
"""

import functools
import math
import re
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

#: Each tensor gets an address range of this many bytes, and its storage starts in the middle of it.
_SPACING = 1 << 48
_ARITHMETIC = {
    "addi": np.add,
    "subi": np.subtract,
    "muli": np.multiply,
    "divsi": lambda a, b: (a - np.fmod(a, b)) // b,
    "remsi": np.fmod,
    "divui": np.floor_divide,
    "remui": np.remainder,
    "andi": np.bitwise_and,
    "ori": np.bitwise_or,
    "xori": np.bitwise_xor,
    "shli": np.left_shift,
    "shrsi": np.right_shift,
    "shrui": np.right_shift,
    "minsi": np.minimum,
    "minui": np.minimum,
    "maxsi": np.maximum,
    "maxui": np.maximum,
    "addf": np.logical_or,
    "subf": np.logical_or,
    "mulf": np.logical_and,
}
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


@dataclass
class Trace:
    """What one program does.

    Attributes:
        loaded: Bytes of the loads' unmasked lanes.
        stored: The same for stores.
        multiplies: The multiply-adds of every `tl.dot`.
        useful: Those in which neither factor is padding.
        trips: How often the body of each loop ran, by its operation.
        strays: The locations of loads with an address, masked or not, that is not known to be in its tensor's storage.
    """

    loaded: int = 0
    stored: int = 0
    multiplies: int = 0
    useful: int = 0
    trips: Counter = field(default_factory=Counter)
    strays: set = field(default_factory=set)


@functools.cache
def _types(operation):
    """The shape, element type and element's bits of each type that the operation's line ends with."""
    found = re.findall(
        r"(?:tensor<((?:\d+x)*))?(?:!tt\.ptr<)?([a-z]+(\d+))", operation.text.rpartition(" : ")[2]
    )
    return [(tuple(map(int, shape.split("x")[:-1])), name, int(bits)) for shape, name, bits in found]


def multiplies(dot):
    """The multiply-adds of a `tt.dot`."""
    (left, _, _), (right, _, _), *_ = _types(dot)
    return math.prod(left) * right[-1]


def _wrap(value, bits, signed=True):
    """The value as an integer of that width."""
    if bits == 1:
        return (value & 1).astype(bool)
    return value if bits == 64 else value.astype(f"{'i' if signed else 'u'}{bits // 8}").astype(np.int64)


def _constant(operation):
    literal = re.match(r"(?:dense<)?([^\s>]+)", operation.text)[1]
    shape, name, _ = _types(operation)[-1] if " : " in operation.text else ((), "i1", 1)
    if literal in ("true", "false"):
        return np.broadcast_to(literal == "true", shape)
    if name.startswith("i"):
        return np.broadcast_to(np.int64(literal), shape)
    return np.broadcast_to(literal.startswith("0x") or float(literal) != 0, shape)


def _compute(operation, operands):
    """The result of an operation that touches no memory, from known operands."""
    name, text = operation.name.partition(".")[2], operation.text
    if name == "constant":
        return _constant(operation)
    if name == "make_range":
        return np.arange(*(int(re.search(rf"{end} = (\d+)", text)[1]) for end in ("start", "end")))
    types = _types(operation)
    if not types:
        return None
    (_, _, first_bits), (shape, _, bits) = types[0], types[-1]
    if name in _ARITHMETIC:
        if name.endswith("ui"):
            operands = [_wrap(operand, bits, signed=False) for operand in operands]
        result = _ARITHMETIC[name](*operands)
        return result if result.dtype == bool else _wrap(result, bits)
    if name == "cmpi":
        predicate = text.partition(",")[0]
        if predicate.startswith("u"):
            operands = [_wrap(operand, bits, signed=False) for operand in operands]
        return _COMPARISONS[predicate[-2:]](*operands)
    match name:
        case "addptr":
            return operands[0] + operands[1] * max(1, first_bits // 8)
        case "select":
            return np.where(*operands)
        case "splat" | "broadcast":
            return np.broadcast_to(operands[0], shape)
        case "expand_dims" | "reshape":
            return operands[0].reshape(shape)
        case "trans":
            return operands[0].transpose(
                [int(axis) for axis in re.search(r"i32: (.*?)>", text)[1].split(",")]
            )
        case "join":
            return np.stack(operands, -1)
        case "extui":
            return _wrap(operands[0].astype(np.int64), first_bits, signed=False).astype(np.int64)
        case "extsi" | "trunci":
            return _wrap(operands[0].astype(np.int64), bits)
        case "bitcast" if "ptr" in text:
            return operands[0]
        case "extf" | "truncf" | "negf" | "elementwise_inline_asm" if types[-1][1].startswith(("f", "bf")):
            return operands[0].astype(bool)
    return None


class _Program:
    def __init__(self, grid, program, storages):
        self.grid, self.program, self.storages = grid, program, storages
        self.values, self.trace = {}, Trace()

    def run(self, region):
        """Run a region, and return what it yields."""
        label = None  # the block that a branch has jumped to
        for operation in region:
            if label is not None:
                label = None if (operation.name, operation.text) == ("label", label) else label
                continue
            operands = [self.values.get(operand) for operand in operation.operands]
            if operation.name in ("scf.yield", "tt.return"):
                return operands
            if operation.name in ("cf.br", "cf.cond_br"):
                targets = re.findall(r"\^\w+", operation.text)
                label = targets[0] if len(targets) == 1 or operands[0] else targets[1]
                continue
            self.values.update(zip(operation.results, self.step(operation, operands), strict=False))
        return []

    def step(self, operation, operands):
        match operation.name:
            case "scf.for":
                return self.loop(operation, *operands)
            case "scf.if":  # a branch on the data counts as taken
                regions = operation.regions if operands[0] is None or operands[0] else operation.regions[1:]
                return self.run(regions[0]) if regions else []
            case "tt.get_program_id" | "tt.get_num_programs":
                numbers = self.program if operation.name.endswith("id") else self.grid
                return [np.int64(numbers["xyz".index(operation.text[0])])]
            case "tt.load":
                return [self.load(operation, *operands)]
            case "tt.store":
                self.trace.stored += self.moved(operation, *operands[2:])
                return []
            case "tt.dot":
                self.dot(operation, *operands[:2])
                return [None]
            case "arith.select" if operands[0] is None and not _types(operation)[-1][1].startswith("i"):
                known = operands[1] is not None and operands[2] is not None and "ptr" not in operation.text
                return [operands[1] | operands[2] if known else None]
            case "arith.select" if "f" in _types(operation)[-1][1] and "ptr" not in operation.text:
                return [np.where(*(True if operand is None else operand for operand in operands))]
        known = all(operand is not None for operand in operands) and not operation.regions
        return [_compute(operation, operands)] if known and len(operation.results) == 1 else []

    def loop(self, operation, start, end, step, *carried):
        if start is None or end is None:
            return [None] * len(carried)
        for counter in np.arange(start, end, step):
            self.values.update(zip(operation.arguments, (counter, *carried), strict=True))
            carried = self.run(operation.regions[0])
            self.trace.trips[operation] += 1
        return carried

    def moved(self, operation, mask=None):
        shape, _, bits = _types(operation)[0]
        return (math.prod(shape) if mask is None else int(np.count_nonzero(mask))) * max(1, bits // 8)

    def load(self, operation, addresses, mask=None, other=None):
        self.trace.loaded += self.moved(operation, mask)
        if addresses is None:
            self.trace.strays.add(operation.location)
        else:
            tensor = np.clip(addresses // _SPACING, 0, len(self.storages) - 1)
            offsets = addresses - tensor * _SPACING - _SPACING // 2
            if np.any((offsets < 0) | (offsets >= self.storages[tensor])):
                self.trace.strays.add(operation.location)
        if mask is None or _types(operation)[0][1].startswith("i"):
            return None
        return mask if other is None else mask | other

    def dot(self, operation, a, b):
        shapes = [shape for shape, _, _ in _types(operation)[:2]]
        a, b = (np.broadcast_to(True if x is None else x, s) for x, s in zip((a, b), shapes, strict=True))
        self.trace.multiplies += multiplies(operation)
        self.trace.useful += int((a.sum(-2) * b.sum(-1)).sum())


def run(function, arguments, grid, program):
    """Trace one program.

    Args:
        function: The kernel's parsed TTIR.
        arguments: Its run-time arguments: numbers, and pointers with an `offset` into a `storage`, in bytes.
        grid: The launch's grid.
        program: The program's index along each axis of the grid.
    """
    storages = np.array([getattr(argument, "storage", 0) for argument in arguments])
    state = _Program((*grid, 1, 1), (*program, 0, 0), storages)
    for number, (value, argument) in enumerate(zip(function.arguments, arguments, strict=True)):
        if hasattr(argument, "storage"):
            state.values[value] = np.int64(number * _SPACING + _SPACING // 2 + argument.offset)
        else:
            state.values[value] = np.int64(argument) if type(argument) is int else np.bool_(argument)
    with np.errstate(all="ignore"):  # masked lanes may divide by zero
        state.run(function.regions[0])
    return state.trace
