"""What a module was like when its replacement was checked, so that any call can tell whether it still is."""

from collections.abc import Collection
from types import BuiltinFunctionType, FunctionType, NoneType
from typing import Any, NamedTuple

from torch import nn

from fastvp.nn import fusion
from fastvp.patching.swap import ATTRIBUTE, own_class

#: The predictor reads these at each call, and calls those that it can't fuse.
NORMS = (nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_BOOKKEEPING = {*vars(nn.Module()), "_compiled_call_impl", ATTRIBUTE}
_SIMPLE = (NoneType, bool, int, float, str, FunctionType, BuiltinFunctionType)


def attributes(module: nn.Module) -> dict[str, Any]:
    """What a module holds besides its parameters, buffers, children and hooks."""
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}


def is_unhooked(module: nn.Module) -> bool:
    """Whether calling `module` runs its class's forward and nothing else."""
    return fusion.fusion_enabled() and fusion.is_unhooked(module)


def _is_simple(value: Any) -> bool:
    return all(map(_is_simple, value)) if type(value) is tuple else type(value) in _SIMPLE


class Outline(NamedTuple):
    """A module's class and settings, and those of the modules below it that a replacement bypasses."""

    kinds: tuple[type, ...]
    settings: tuple[tuple[str, Any], ...]
    size: int
    children: tuple[tuple[str, "Outline"], ...]

    def holds(self, module: nn.Module) -> bool:
        """Whether nothing has changed, and no bypassed module has a hook."""
        for name, value in self.settings:
            now = getattr(module, name, Outline)
            if type(now) is not type(value) or now != value:
                return False
        for name, inner in self.children:
            child = module._modules.get(name)
            if child is None or own_class(child) not in inner.kinds or not is_unhooked(child):
                return False
            if (isinstance(child, nn.Sequential) and len(child) != inner.size) or not inner.holds(child):
                return False
        return True


def outline(module: nn.Module, called: Collection[str], live: Collection[str], prefix: str = "") -> Outline:
    """Leaves out the modules whose paths are in `called`, and the attributes whose names are in `live`."""
    if type(module) in NORMS:
        return Outline(NORMS, (), 0, ())
    settings = [item for item in attributes(module).items() if item[0] not in live and _is_simple(item[1])]
    children = [
        (name, outline(child, called, live, f"{prefix}{name}."))
        for name, child in module._modules.items()
        if child is not None and prefix + name not in called
    ]
    return Outline((own_class(module),), tuple(settings), len(module._modules), tuple(children))
