"""Putting a replacement on one module, and taking it off.

The instance moves to a subclass of its own class, of the same name. A `forward` stored on the instance would
stay bound to the original in every copy of its `__dict__`, such as DataParallel's replicas.
"""

import functools
from typing import Any

from torch import nn

from fastvp.nn.fusion import own_class
from fastvp.patching.outline import REPLACEMENT


def replacement_of(module: nn.Module) -> Any:
    """The module's replacement, brought up to date where its kind allows, or None if it is not patched."""
    replacement = getattr(module, REPLACEMENT, None)
    return None if replacement is None else replacement.current(module)


@functools.cache
def _subclass(base: Any) -> Any:
    @functools.wraps(base.forward)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        replacement = replacement_of(self)
        if replacement is not None and replacement.serves(self, *args, **kwargs):
            return replacement.run(self, *args, **kwargs)
        return base.forward(self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (base,), *base.__reduce_ex__(self, max(protocol, 2))[2:]

    def set_state(self: nn.Module, state: dict[str, Any]) -> None:
        base.__setstate__(self, state)
        if (replacement := vars(self).get(REPLACEMENT)) is not None:
            vars(self)[REPLACEMENT] = replacement.restored(self)

    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    methods = {"forward": forward, "__reduce_ex__": reduce, "__setstate__": set_state}
    return type(base)(base.__name__, (base,), names | methods | {"_fastvp_base": base, REPLACEMENT: None})


def _blank(base: type) -> Any:
    """An empty patched module, for pickle and `copy` to fill. Pickles name this function."""
    return object.__new__(_subclass(base))


def install(module: nn.Module, replacement: object) -> None:
    """Make the module's calls go to `replacement` first."""
    module.__class__ = _subclass(own_class(module))
    vars(module)[REPLACEMENT] = replacement


def remove(module: nn.Module) -> None:
    """Undo `install`. A subclass that a parametrization has put on top stays, and calls the original."""
    vars(module).pop(REPLACEMENT, None)
    if own_class(module) is not type(module):
        module.__class__ = own_class(module)
