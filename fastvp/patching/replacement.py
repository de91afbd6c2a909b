"""What every replacement has in common, and the two kinds that bypass a host's own code."""

import contextlib
import functools
import math
import operator
import warnings
import weakref
from collections import deque
from collections.abc import Collection
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from fastvp.nn.fusion import fusion_enabled, is_ordinary, own_class
from fastvp.ops.core.checks import compute_dtype
from fastvp.patching import probe, trace
from fastvp.patching.errors import UnsupportedError
from fastvp.patching.outline import REPLACEMENT, take_outline
from fastvp.patching.probe import Call, Trial
from fastvp.runtime.torch_private import suggest_memory_format

#: The latest bypasses, so that identical modules share one check.
_CHECKED: deque["Bypass"] = deque(maxlen=32)
#: How many more times each module may be checked again without a pause.
_CHECKS_LEFT: "weakref.WeakKeyDictionary[nn.Module, float]" = weakref.WeakKeyDictionary()


class Replacement:
    """Another way to compute one module's forward.

    It holds neither the module nor its tensors, so copies and identical modules share one.
    """

    #: What the report calls such a module.
    kind: ClassVar[str]
    #: False for one that came from a pickle, whose check does not hold in this process.
    checked = False

    def __init__(self, module: Any) -> None:
        """Raises UnsupportedError for a module that it can't be shown to equal."""
        self.checked = True

    @staticmethod
    def recognises(module: Any) -> bool:
        """Whether the module looks like one of this kind."""
        raise NotImplementedError

    @classmethod
    def of(cls, module: nn.Module) -> "Replacement":
        """A replacement for `module`. Raises UnsupportedError if there is none."""
        return cls(module)

    def is_blocked(self, module: nn.Module) -> bool:
        """Whether a hook keeps it from running for now."""
        return False

    def current(self, module: nn.Module) -> "Replacement":
        """The replacement to ask about the module's next call."""
        return self

    def serves(self, module: Any, /, *args: Any, **kwargs: Any) -> bool:
        """Whether this call is ours. If not, it goes to the original forward."""
        raise NotImplementedError

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """What the module's forward would return."""
        raise NotImplementedError

    def restored(self, module: nn.Module) -> "Replacement | None":
        """The replacement for a module that was just copied or unpickled, or None to run the original."""
        if self.checked:
            return self
        try:
            return self.of(module)
        except (UnsupportedError, AttributeError):  # in a cycle of references, a child may still be blank
            return None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {}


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


def has_values(x: object) -> bool:
    """Whether `x` is an ordinary tensor that is not empty."""
    return isinstance(x, Tensor) and is_ordinary(x) and x.numel() > 0


def fits(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """Whether a convolution's weight and bias are ordinary, and compute where and as `x` does."""
    if bias is not None and not (fits(x, bias) and bias.dim() == 1):
        return False
    return has_values(weight) and weight.device == x.device and compute_dtype(weight) == compute_dtype(x)


@torch.compiler.assume_constant_result
def _cpu_keeps_layout_in_3d(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 or _tried_layout_in_3d(dtype)


@functools.cache
def _tried_layout_in_3d(dtype: torch.dtype) -> bool:
    """oneDNN keeps channels-last and PyTorch's fallback does not. Which one runs depends on the processor."""
    x = torch.ones(2, 2, 2, 2, 2, dtype=dtype, device="cpu").to(memory_format=torch.channels_last_3d)
    return not torch.conv3d(x, x.new_ones(2, 1, 3, 3, 3), padding=1, groups=2).is_contiguous()


def convolved_layout(x: Tensor, weight: Tensor) -> torch.memory_format:
    """The layout that PyTorch gives a convolution of `x`, on which a host's `.view` may rely."""
    if x.dim() == 5 and x.is_cpu and not _cpu_keeps_layout_in_3d(compute_dtype(x)):
        return torch.contiguous_format
    layout = suggest_memory_format(x)
    return suggest_memory_format(weight) if layout == torch.contiguous_format else layout


def is_padded_3x3(conv: Any, stride: int = 1) -> bool:
    """Whether this is built as `nn.Conv2d(..., 3, stride, padding=1)`, whatever hooks it has for now."""
    if own_class(conv) is not nn.Conv2d or conv.padding not in ((1, 1), "same"):
        return False
    settings = conv.kernel_size, conv.stride, conv.dilation, conv.groups, conv.padding_mode
    return settings == ((3, 3), (stride, stride), (1, 1), 1, "zeros")
