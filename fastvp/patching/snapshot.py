"""Snapshots of the Python values that a host's code can read, to tell later whether one has changed.

A snapshot starts from a function and follows the names in its bytecode to globals, closures, defaults and the
attributes of objects, and on through the functions that it finds there. It stops at PyTorch, NumPy and Python's own
pure modules. Comparing one traces under `torch.compile`, which then guards on the same values.
"""

import dis
import functools
from collections.abc import Callable, Iterator
from enum import Enum
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastvp.patching.errors import UnsupportedError

#: Stands for a name that has no value.
MISSING = "<missing>"
#: Packages whose functions depend on their arguments alone, but for `_AMBIENT`. Random draws show in the check.
_LIBRARIES = {"torch", "numpy", "math", "builtins", "operator", "_operator", "itertools", "functools"}
_LIBRARIES |= {"_functools", "typing", "collections", "copy", "contextlib", "abc", "enum", "fastvp", "einops"}
#: PyTorch's questions about the process, whose answers no snapshot holds.
_AMBIENT = {
    name
    for owner in (torch, torch.cuda, torch.distributed, torch.backends.cudnn)
    for name in vars(owner)
    if name.startswith(("is_", "get_", "are_", "memory_", "mem_")) and not hasattr(Tensor, name)
} - {"is_tensor", "is_storage", "memory_format"}
#: Python's own ways to reach state without naming it.
_UNWATCHABLE = {"globals", "eval", "exec", "open", "__import__"}
#: Code that uses one of these can read an attribute without naming it.
_REFLECTION = {"getattr", "hasattr", "vars", "__dict__", "attrgetter"}
#: Methods that run without being named.
_IMPLICIT = {"forward", "_conv_forward", "__call__", "__getattr__", "__getitem__", "__bool__", "__float__"}
_SCALARS = (NoneType, bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_CONSTANTS = (Enum, range, slice, MemberDescriptorType, np.ufunc, np.dtype, torch.memory_format, torch.layout)
#: The flag of a class that a `class` statement could have made.
_DEFINED_AT_RUN_TIME = 1 << 9
#: A larger container costs too much to compare at every call.
LARGEST = 1000


def is_library(value: Any) -> bool:
    """Whether a Python module, class or function belongs to a package that is taken on trust."""
    if isinstance(value, FunctionType):
        home = value.__globals__.get("__name__")
    else:
        home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return str(home).partition(".")[0] in _LIBRARIES


class Expected:
    """The snapshot of a value that `==` can't compare. This base matches anything of one type."""

    def __init__(self, kind: type) -> None:
        self.kind: Any = kind

    def matches(self, value: Any) -> bool:
        return isinstance(value, self.kind)


def matches(expected: Any, value: Any) -> bool:
    """Whether `value` is what `Snapshot.of` saw."""
    if isinstance(expected, Expected):
        return expected.matches(value)
    return type(value) is type(expected) and value == expected


class _Array(Expected):
    def __init__(self, array: Any) -> None:
        self.kind, self.contents = type(array), (array.shape, array.tobytes())

    def matches(self, value: Any) -> bool:
        if torch.compiler.is_compiling():  # the compiler takes arrays for tensors, and shows no values
            return True
        return type(value) is self.kind and (value.shape, value.tobytes()) == self.contents


class _Items(Expected):
    def __init__(self, kind: type, items: list[Any]) -> None:
        self.kind, self.items = kind, items

    def matches(self, value: Any) -> bool:
        if type(value) is not self.kind or len(value) != len(self.items):
            return False
        return all(map(matches, self.items, value))


class _Entries(Expected):
    def __init__(self, kind: type, entries: list[tuple[Any, Any]]) -> None:
        self.kind, self.entries = kind, entries

    def matches(self, value: Any) -> bool:
        if type(value) is not self.kind or len(value) != len(self.entries):
            return False
        return all(key in value and matches(expected, value[key]) for key, expected in self.entries)


class _Fields(Expected):
    def __init__(self, kind: type, fields: list[tuple[str, Any]]) -> None:
        self.kind, self.fields = kind, fields

    def matches(self, value: Any) -> bool:
        if type(value) is not self.kind:
            return False
        return all(matches(expected, getattr(value, name, MISSING)) for name, expected in self.fields)


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)


@functools.lru_cache(maxsize=1024)
def _words(code: CodeType) -> tuple[frozenset[str], frozenset[str], frozenset[str]]:
    """The names that a function uses, those of them that are globals, and its strings that could be names."""
    parts = list(_nested_code(code))
    steps = [step for part in parts for step in dis.get_instructions(part)]
    for step in steps:
        if step.opname == "IMPORT_NAME" and step.argval.partition(".")[0] not in _LIBRARIES:
            raise UnsupportedError(f"its code imports `{step.argval}` as it runs")
    strings = (text for part in parts for text in part.co_consts if isinstance(text, str))
    return (
        frozenset(name for part in parts for name in part.co_names),
        frozenset(step.argval for step in steps if step.opname == "LOAD_GLOBAL"),
        frozenset(filter(str.isidentifier, strings)),
    )


def _reader(cell: CellType) -> Callable[[], Any]:
    """A function that returns the cell's contents. `torch.compile` can trace this, and not `cell_contents`."""
    return FunctionType((lambda: cell).__code__, globals(), closure=(cell,))


def _hides_state(kind: type) -> bool:
    """Whether instances keep state outside their attributes, as an iterator or a random generator does."""
    if issubclass(kind, ModuleType | SimpleNamespace | MethodType | functools.partial):
        return False
    return any(
        not base.__flags__ & _DEFINED_AT_RUN_TIME
        or isinstance(vars(base).get("__new__"), BuiltinFunctionType)
        for base in kind.__mro__[:-1]
    )


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else type(value) in _SCALARS


class Snapshot:
    """Takes snapshots, and gathers the state outside any instance that the code in them can read.

    Which attributes matter depends on the code that is found, and attributes lead to more code. So take snapshots
    again, with the names of the last round, until `names` stops growing.

    Attributes:
        names: Every name that the code found so far uses.
        strings: Its string constants, which `getattr` may use as names.
        globals: (namespace, name, expected) for each global that it reads.
        attributes: (owner, name, expected) for each attribute of a class or function.
        cells: (function that reads it, expected) for each variable of a closure.
    """

    def __init__(self, earlier: "Snapshot | None" = None) -> None:
        self.names: set[str] = set(_IMPLICIT if earlier is None else earlier.names)
        self.strings: set[str] = set(() if earlier is None else earlier.strings)
        self.globals: list[tuple[dict[str, Any], str, Any]] = []
        self.attributes: list[tuple[Any, str, Any]] = []
        self.cells: list[tuple[Callable[[], Any], Any]] = []
        #: The ids of objects that are covered already.
        self.covered: set[Any] = set()

    def holds(self) -> bool:
        """Whether the globals, closures and class attributes are as they were."""
        for namespace, name, expected in self.globals:
            if not matches(expected, namespace.get(name, MISSING)):
                return False
        for owner, name, expected in self.attributes:
            if not matches(expected, getattr(owner, name, MISSING)):
                return False
        return all(matches(expected, read()) for read, expected in self.cells)

    def reflects(self) -> bool:
        """Whether the code can read attributes that it does not name."""
        return not _REFLECTION.isdisjoint(self.names)

    def reads(self, name: str, value: Any) -> bool:
        """Whether the code may read an attribute."""
        if name in self.names:
            return True
        if not self.reflects() or name.startswith("__"):
            return False
        return name in self.strings or _is_plain(value) or type(value) in (list, dict)

    def _is_new(self, key: Any) -> bool:
        new = key not in self.covered
        self.covered.add(key)
        return new

    def _watch(self, owner: Any, name: str) -> None:
        self.attributes.append((owner, name, self.of(getattr(owner, name, MISSING))))

    def add_class(self, kind: type) -> None:
        """Watch the methods and attributes that the code may read from a class and its bases."""
        for base in kind.__mro__:
            if base in (nn.Module, object) or not self._is_new(id(base)):
                continue
            held = vars(base)
            if is_library(base):
                names = held.keys() & {"forward", "_conv_forward"}
            else:
                names = {name for name, value in held.items() if self.reads(name, value)} - {"__init__"}
                if self.reflects():
                    names |= {name for name in self.strings if not hasattr(base, name)}
            for name in sorted(names):
                self._watch(base, name)

    def _add_function(self, function: FunctionType) -> None:
        if not self._is_new(id(function)):
            return
        if is_library(function):
            self.of(getattr(function, "__wrapped__", None))  # a decorator, such as `torch.no_grad()`
            return
        names, globals_, strings = _words(function.__code__)
        if ambient := sorted((names & _AMBIENT) | (globals_ & _UNWATCHABLE)):
            raise UnsupportedError(f"its code calls `{ambient[0]}`, whose result may change")
        self.names |= names
        self.strings |= strings
        namespace = function.__globals__
        for name in sorted(globals_ & namespace.keys()):
            value = namespace[name]
            if not (isinstance(value, ModuleType) and is_library(value)) and self._is_new(
                (id(namespace), name)
            ):
                self.globals.append((namespace, name, self.of(value)))
        self.attributes.append((function, "__code__", function.__code__))  # reloading code swaps it
        for name in "__defaults__", "__kwdefaults__":
            if getattr(function, name):
                self._watch(function, name)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":
                self.cells.append((_reader(cell), self.of(cell.cell_contents)))

    def _of_object(self, value: Any) -> Expected:
        if not self._is_new(id(value)):
            return Expected(object)
        kind = type(value)
        if _hides_state(kind):
            raise UnsupportedError(f"its code reads a {kind.__name__}, whose state can't be watched")
        self.add_class(kind)
        if isinstance(value, nn.Module):
            names = list(vars(value))
        elif isinstance(value, MethodType):
            names = ["__func__", "__self__"]
        elif isinstance(value, functools.partial):
            names = ["func", "args", "keywords"]
        else:
            names = [name for name, item in getattr(value, "__dict__", {}).items() if self.reads(name, item)]
            names += [name for name in getattr(kind, "__slots__", ()) if name in self.names]
        return _Fields(kind, [(name, self.of(getattr(value, name, MISSING))) for name in names])

    def of(self, value: Any) -> Any:
        """A snapshot of `value`, for `matches`. Raises UnsupportedError for a value that can't be watched."""
        if isinstance(value, float) and value != value:
            return _Array(np.float64(value))
        if _is_plain(value):
            return value
        if isinstance(value, Tensor):  # the check makes sure that the replacement reads it at every call
            return Expected(Tensor)
        if isinstance(value, np.ndarray | np.generic | list | tuple | set | frozenset | dict):
            return self._of_container(value)
        if isinstance(value, FunctionType):
            self._add_function(value)
        elif isinstance(value, type):
            self.add_class(value)
        elif isinstance(value, property):
            self.of(value.fget)
            return Expected(property)
        elif isinstance(value, BuiltinFunctionType):
            if not is_library(value) or value.__name__ in _AMBIENT:
                raise UnsupportedError(f"its code may call `{value.__name__}`, whose result may change")
        elif not (isinstance(value, _CONSTANTS) or (isinstance(value, ModuleType) and is_library(value))):
            return self._of_object(value)
        return value

    def _of_container(self, value: Any) -> Any:
        if (value.size if isinstance(value, np.ndarray | np.generic) else len(value)) > LARGEST:
            raise UnsupportedError(
                f"its code reads a {type(value).__name__} too large to compare at every call"
            )
        if isinstance(value, np.ndarray | np.generic):
            return _Array(value)
        if isinstance(value, set | frozenset):
            return value.copy()
        inside = ("inside", id(value))
        if not self._is_new(inside):  # it holds itself
            return Expected(object)
        try:
            if isinstance(value, dict):
                return _Entries(type(value), [(key, self.of(item)) for key, item in value.items()])
            return _Items(type(value), [self.of(item) for item in value])
        finally:
            self.covered.remove(inside)
