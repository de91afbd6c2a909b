"""What a module was like when its replacement was checked, so that any call can tell whether it still is."""

import inspect
from collections.abc import Collection
from typing import Any

from torch import nn

from fastvp.nn.fusion import is_unhooked, own_class
from fastvp.patching.snapshot import MISSING, Snapshot, is_library, matches

#: The attribute in which a patched module holds its replacement.
REPLACEMENT = "_fastvp_replacement"
#: The predictor reads these at each call, and calls those that it can't fuse.
NORMS = (nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_BOOKKEEPING = {*vars(nn.Module()), "_compiled_call_impl", REPLACEMENT}
#: Pruning keeps a layer's weight as a plain attribute, and DataParallel's replicas do too.
_READ_AT_EACH_CALL = ("weight", "bias")
#: A convolution with zero padding keeps these, and its forward does not read them.
_UNREAD_BY_LAYERS = (
    "in_channels",
    "out_channels",
    "kernel_size",
    "transposed",
    "_reversed_padding_repeated_twice",
)


def attributes(module: nn.Module) -> dict[str, Any]:
    """What a module holds besides its parameters, buffers, children and hooks."""
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}


class Outline:
    """A module's class and settings, and those of the modules below it that a replacement bypasses.

    It holds no module or tensor, so a copy of the module can share it.

    Args:
        module: The module as it is now.
        snapshot: Takes the snapshots of its settings, and gathers what its classes' code reads.
        called: Paths of the modules below that the replacement calls, which are left out.
        written: Attributes that every call sets anew, which are left out.
    """

    def __init__(
        self, module: nn.Module, snapshot: Snapshot, called: Collection[str], written: Collection[str]
    ) -> None:
        kind = own_class(module)
        self.kinds: tuple[type, ...] = NORMS if kind in NORMS else (kind,)
        self.settings: list[tuple[str, Any]] = []
        #: What the code finds on the class, or does not find at all, until the module is given its own.
        self.defaults: list[tuple[str, Any]] = []
        self.methods: list[str] = []
        self.names = list(module._modules)
        self.children: list[tuple[str, Outline | None]] = []
        if kind in NORMS:
            return
        snapshot.add_class(kind)
        for name, value in attributes(module).items():
            unread = _UNREAD_BY_LAYERS if is_library(kind) else (name,)
            if name not in (*written, *_READ_AT_EACH_CALL) and (
                name not in unread or snapshot.reads(name, value)
            ):
                self.settings.append((name, snapshot.of(value)))
        if not is_library(kind):
            self._add_defaults(module, snapshot, written)
        for name, child in module._modules.items():
            if name not in called:
                below = [path.removeprefix(f"{name}.") for path in called if path.startswith(f"{name}.")]
                self.children.append(
                    (name, None if child is None else Outline(child, snapshot, below, written))
                )

    def _add_defaults(self, module: nn.Module, snapshot: Snapshot, written: Collection[str]) -> None:
        kind = own_class(module)
        names = {name for name in snapshot.names if hasattr(kind, name) and not hasattr(nn.Module, name)}
        if snapshot.reflects():
            names |= {name for name in snapshot.strings if hasattr(kind, name) or not hasattr(module, name)}
        for name in sorted(names - {*vars(module), *written}):
            value = inspect.getattr_static(kind, name, MISSING)
            if hasattr(value, "__get__"):
                self.methods.append(name)
            else:
                self.defaults.append((name, snapshot.of(value)))

    def holds(self, module: nn.Module, hooks_matter: bool = True) -> bool:
        """Whether nothing has changed and, if `hooks_matter`, no bypassed module has a hook."""
        held, children = module.__dict__, module._modules
        if own_class(module) not in self.kinds or list(children) != self.names:
            return False
        for name, expected in self.settings:
            if not matches(expected, held.get(name, MISSING)):
                return False
        for name, expected in self.defaults:
            if not matches(expected, getattr(module, name, MISSING)):
                return False
        for name in self.methods:
            if name in held:
                return False
        for name, inner in self.children:
            child = children[name]
            if child is None or inner is None:
                if child is not None or inner is not None:
                    return False
            elif (hooks_matter and not is_unhooked(child)) or not inner.holds(child, hooks_matter):
                return False
        return True


def take_outline(
    module: nn.Module, called: Collection[str], written: Collection[str]
) -> tuple[Outline, Snapshot]:
    """The module's outline, and the snapshot of what its code reads from globals, closures and classes."""
    earlier = Snapshot()
    while True:
        snapshot = Snapshot(earlier)
        snapshot.covered |= {id(part) for part in module.modules()}
        outline = Outline(module, snapshot, called, written)
        if (snapshot.names, snapshot.strings) == (earlier.names, earlier.strings):
            return outline, snapshot
        earlier = snapshot
