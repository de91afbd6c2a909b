"""What every replacement has in common."""

import functools
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from fastvp.nn.fusion import is_ordinary, own_class
from fastvp.ops.core.checks import compute_dtype
from fastvp.patching.errors import UnsupportedError
from fastvp.runtime.torch_private import suggest_memory_format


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
