"""Triton's printed IR (TTIR and TTGIR) as a tree of operations."""

import re
from dataclasses import dataclass, field

_VALUE = re.compile(r"%[\w.$-]+(?:#\d+)?")
_OPERATION = re.compile(r'(?:(%[^=]+) = )?"?([\w.]+)"?(.*)')
_LOCATION = re.compile(r" loc\((#loc\d*)\)$")


@dataclass(eq=False)
class Operation:
    """One line of the IR, with the regions that it opens.

    Attributes:
        name: Such as "tt.load". A block's label is an operation named "label".
        text: The rest of the line.
        location: The chain of source lines that it came from, which is the same in TTIR and TTGIR.
        arguments: The values that a function or a loop gives its body. A loop's counter is the first.
    """

    name: str
    text: str
    location: str = ""
    operands: list["Value"] = field(default_factory=list)
    results: list["Value"] = field(default_factory=list)
    arguments: list["Value"] = field(default_factory=list)
    regions: list[list["Operation"]] = field(default_factory=list)

    def walk(self, *names):
        """The operations inside this one, in the order of the text: all, or those with these names."""
        for region in self.regions:
            for operation in region:
                if not names or operation.name in names:
                    yield operation
                yield from operation.walk(*names)

    @property
    def line(self):
        """The innermost source line, as FILE:NUMBER."""
        found = re.search(r'([^/"]+)":(\d+)', self.location)
        return f"{found[1]}:{found[2]}" if found else "an unknown line"


@dataclass(eq=False)
class Value:
    """A result or an argument of `owner`."""

    owner: Operation

    def sources(self):
        """What a loop or a branch passes on as this value, or nothing for any other value."""
        owner = self.owner
        if owner.name not in ("scf.for", "scf.if") or self in owner.arguments[:1]:
            return []
        index = owner.results.index(self) if self in owner.results else owner.arguments.index(self) - 1
        initial = [owner.operands[3 + index]] if owner.name == "scf.for" else []
        return initial + [region[-1].operands[index] for region in owner.regions]


def origins(value, through):
    """The values that `value` comes from, looking back through loops, branches and what `through` allows.

    `through(operation)` gives the operands to look at in place of its result. With none, the result is an origin.
    """
    seen, waiting = {value}, [value]
    while waiting:
        value = waiting.pop()
        earlier = value.sources() or (through(value.owner) if value in value.owner.results else [])
        if not earlier:
            yield value
        waiting += [each for each in earlier if each not in seen]
        seen.update(earlier)


def parse(text):
    """The kernel's function."""
    aliases = dict(re.findall(r"^(#loc\d*) = loc\((.*)\)$", text, re.MULTILINE))

    def expand(location):
        return re.sub(r"#loc\d*", lambda alias: expand(aliases[alias[0]]), location)

    def define(operation, names):
        made = {name: Value(operation) for name in names}
        values.update(made)  # a name comes back only after its first use has gone out of scope
        return list(made.values())

    values, stack = {}, [Operation("file", "", regions=[[]])]
    for line in map(str.strip, text.splitlines()):
        if not line or line.startswith(("#", "//")):
            continue
        if line.startswith("}"):
            stack[-1].regions.append([]) if line.endswith("{") else stack.pop()
            continue
        if line.startswith("^"):
            operation = Operation("label", re.match(r"\^\w+", line)[0])
            operation.arguments = define(operation, _VALUE.findall(line))
            stack[-1].regions[-1].append(operation)
            continue
        alias = _LOCATION.search(line)
        results, name, rest = _OPERATION.match(line[: alias.start()] if alias else line).groups()
        operation = Operation(name, rest.strip(), expand(alias[1]) if alias else "")
        rest = re.sub(r'"[^"]*"', "", rest)
        arguments = re.findall(r"(%[\w.$-]+)(?::| =)", rest) if line.endswith("{") else []
        operation.operands = [values[used] for used in _VALUE.findall(rest) if used not in arguments]
        operation.arguments = define(operation, arguments)
        for result, count in re.findall(r"(%[\w.$-]+)(?::(\d+))?", results or ""):
            names = [f"{result}#{index}" for index in range(int(count))] if count else [result]
            operation.results += define(operation, names)
        stack[-1].regions[-1].append(operation)
        if line.endswith("{"):
            operation.regions.append([])
            stack.append(operation)
    return next(stack[0].walk("tt.func"))
