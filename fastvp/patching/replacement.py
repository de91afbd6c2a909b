"""What every replacement has in common."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch._prims_common import suggest_memory_format

from fastvp.ops.core.checks import compute_dtype
from fastvp.ops.core.dispatch import reference_only
from fastvp.patching.outline import outline


class UnsupportedError(Exception):
    """A module was recognised and must be left alone. The message says why."""


class Trial(NamedTuple):
    """One call on which a replacement must agree with the original."""

    shape: Sequence[int]
    training: bool
    magnitude: float = 1.0
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] | None = None
    required: bool = True  # false for a call that the original may refuse


class Replacement:
    """Another way to compute one module's forward. It holds no tensor or module: each call hands it one."""

    kind: ClassVar[str]
    #: Paths of the modules below that it does not bypass.
    called: ClassVar[tuple[str, ...]] = ()
    #: Attributes that may change without the check going stale.
    live: ClassVar[tuple[str, ...]] = ()

    def __init__(self, module: Any) -> None:
        """Raises UnsupportedError for a form that the ops don't compute."""
        self.outline = outline(module, self.called, self.live)

    @staticmethod
    def recognises(module: Any) -> bool:
        raise NotImplementedError

    def serves(self, module: Any, /, *args: Any, **kwargs: Any) -> bool:
        """Whether this call is ours. If not, it goes to the original forward."""
        if reference_only() or not args or not is_ordinary(args[0]):
            return False
        return self.outline.holds(module) and self.accepts(module, args[0], args[1:], kwargs)

    def accepts(self, module: Any, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        raise NotImplementedError

    def run(self, module: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def shrink(self, twin: Any) -> None:
        """Make a stand-in for the module cheap to check."""

    def trials(self, twin: Any) -> list[Trial]:
        raise NotImplementedError


def is_ordinary(x: object) -> bool:
    """Whether `x` is a dense floating-point tensor with values, and of no subclass that computes otherwise."""
    if not isinstance(x, Tensor) or type(x) not in (Tensor, nn.Parameter):
        return False
    return x.is_floating_point() and x.layout == torch.strided and not x.is_nested and x.numel() > 0


def fits(x: Tensor, conv: Any) -> bool:
    """Whether a convolution's weight is ordinary, and computes where and as `x` does."""
    weight = conv.weight
    return is_ordinary(weight) and weight.device == x.device and compute_dtype(weight) == compute_dtype(x)


def convolved_layout(x: Tensor, weight: Tensor) -> torch.memory_format:
    """The layout that PyTorch gives a convolution of `x`, on which a host's `.view` may rely."""
    layout = suggest_memory_format(x)
    return suggest_memory_format(weight) if layout == torch.contiguous_format else layout


def is_padded_3x3(conv: Any, stride: int = 1) -> bool:
    """Whether this is a plain `nn.Conv2d(..., 3, stride, padding=1)`."""
    if type(conv) is not nn.Conv2d or conv.padding not in ((1, 1), "same"):
        return False
    settings = conv.kernel_size, conv.stride, conv.dilation, conv.groups, conv.padding_mode
    return settings == ((3, 3), (stride, stride), (1, 1), 1, "zeros")
