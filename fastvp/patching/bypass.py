"""Replacements that do not run the host's code, and so must be shown to equal it."""

import contextlib
import math
import operator
import warnings
import weakref
from collections import deque
from collections.abc import Collection
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fastvp.nn.fusion import fusion_enabled
from fastvp.ops.core.checks import compute_dtype
from fastvp.patching import probe, trace
from fastvp.patching.errors import UnsupportedError
from fastvp.patching.outline import REPLACEMENT, take_outline
from fastvp.patching.probe import Call, Trial
from fastvp.patching.replacement import Replacement, has_values

#: The latest bypasses, so that identical modules share one check.
_CHECKED: deque["Bypass"] = deque(maxlen=32)
#: How many more times each module may be checked again without a pause.
_CHECKS_LEFT: "weakref.WeakKeyDictionary[nn.Module, float]" = weakref.WeakKeyDictionary()


class Bypass(Replacement):
    """A replacement that does not run the host's code, and so is checked against it first.

    It serves a call only while everything that this code can read is as it was at the check.
    """

    #: Paths of the modules below that it calls as the host does.
    called: ClassVar[tuple[str, ...]] = ()
    #: Attributes that every call sets anew.
    written: ClassVar[tuple[str, ...]] = ()
    #: The operations that the host's code may use. These can't tell one input's size from another's.
    allowed: ClassVar[Collection[str]] = trace.LAYERS

    def __init__(self, module: Any) -> None:
        self.read_settings(module)
        self.outline, self.snapshot = take_outline(module, self.called, self.written)
        self.skeleton = probe.skeleton(module)
        #: The steps of each call on which the host's code was found equal.
        self.paths = probe.check(self)
        if not self.snapshot.holds():
            raise UnsupportedError("its forward writes to a global, a closure or its class")
        super().__init__(module)

    def read_settings(self, module: Any) -> None:
        """Note what `run` needs. Raises UnsupportedError for a form that the ops don't compute."""

    def accepts(self, module: Any, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether the ops take this input, and these further arguments."""
        raise NotImplementedError

    def shrink(self, twin: Any) -> None:
        """Make a stand-in for the module cheap to check."""

    def trials(self, twin: Any) -> list[Trial]:
        """The calls on which a shrunken stand-in is checked."""
        raise NotImplementedError

    def holds(self, module: nn.Module, hooks_matter: bool = True) -> bool:
        """Whether nothing that the host's code reads has changed and, if `hooks_matter`, no hook is in the way."""
        return self.outline.holds(module, hooks_matter) and self.snapshot.holds()

    @classmethod
    def of(cls, module: nn.Module) -> Replacement:
        for known in tuple(_CHECKED):
            alike = type(known) is cls and known.holds(module, hooks_matter=False)
            if alike and _shapes(module) == _shapes(known.skeleton):
                return known
        _CHECKED.appendleft(replacement := cls(module))
        return replacement

    def is_blocked(self, module: nn.Module) -> bool:
        return not self.holds(module)

    def serves(self, module: Any, /, *args: Any, **kwargs: Any) -> bool:
        if not (fusion_enabled() and args and has_values(args[0]) and self.holds(module)):
            return False
        return self.accepts(module, args[0], args[1:], kwargs)


def _shapes(module: nn.Module) -> list[torch.Size]:
    return [x.shape for x in (*module.parameters(), *module.buffers())]


_SIZED: "weakref.WeakValueDictionary[int, SizedBypass]" = weakref.WeakValueDictionary()


@torch.compiler.assume_constant_result
def _takes_checked_path(token: int, *call: Any) -> bool:
    """`torch.compile` runs this as it traces, and can pass it constants only."""
    return _SIZED[token].takes_checked_path(Call(*call))


class SizedBypass(Bypass):
    """A bypass of code that reads its input's size, and so is checked again for each new kind of call.

    Such a host keeps settings in a dictionary that its training script goes on filling, so a change is checked
    afresh, and does not end the patch.
    """

    allowed = trace.MODELS
    #: A check takes seconds. This many may follow each other, and then one in every `CALLS_PER_CHECK` calls.
    CHECKS_IN_A_ROW, CALLS_PER_CHECK = 3, 500

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.verdicts: dict[Call, bool] = {}
        self.token = id(self)
        _SIZED[self.token] = self

    def shapes_like(self, twin: Any, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
        """Input shapes for the shrunken stand-in, one of which should take the path that `shape` takes."""
        raise NotImplementedError

    def takes_checked_path(self, call: Call) -> bool:
        """Whether the host's code does the same for this call as for a small one on which it was found equal."""
        if call not in self.verdicts:
            try:
                probe.check_call(self, call)
                self.verdicts[call] = True
            except UnsupportedError as error:
                self.verdicts[call] = False
                message = (
                    f"the patched {self.kind} runs its own forward on inputs of shape {call.shape}: {error}"
                )
                warnings.warn(message, stacklevel=2)
        return self.verdicts[call]

    def current(self, module: nn.Module) -> Replacement:
        # What is stored on one of DataParallel's replicas is lost after the call.
        if torch.compiler.is_compiling() or not fusion_enabled() or getattr(module, "_is_replica", False):
            return self
        left = min(self.CHECKS_IN_A_ROW, _CHECKS_LEFT.get(module, math.inf) + 1 / self.CALLS_PER_CHECK)
        renews = left >= 1 and not self.holds(module, hooks_matter=False)
        _CHECKS_LEFT[module] = left - renews
        if renews:
            with contextlib.suppress(UnsupportedError):
                vars(module)[REPLACEMENT] = self.of(module)
        return vars(module)[REPLACEMENT]

    def serves(self, module: Any, /, *args: Any, **kwargs: Any) -> bool:
        if not super().serves(module, *args, **kwargs):
            return False
        x, *others = args
        if not all(value is None or isinstance(value, bool) for value in (*others, *kwargs.values())):
            return False
        shape = tuple([operator.index(size) for size in x.shape])
        form = shape, x.dtype, compute_dtype(x), x.device, module.training
        return _takes_checked_path(self.token, *form, tuple(others), tuple(kwargs.items()))
