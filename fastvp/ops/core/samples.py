"""The format of a family's `samples.py`: seeded calls of its ops.

The contract suite, `fastvp doctor`, `fastvp tune`, the benchmarks and the first-use check all find an op
there. The file sets `SAMPLES`, a list of `Sample`, and if the family has GPU kernels also `MINIATURES`, which
`fastvp.ops.core.miniatures` describes. Run one op's tests with `pytest tests/contract -k NAME`.
"""

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastvp.runtime.torch_private import tree_map_only

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Sample:
    """Calls of one op. The contract suite adds seeds, dtypes, devices, strides and gradients."""

    #: The name of its `Op`.
    op: str
    #: The public function. It is called by keyword, and returns a tensor or a tuple of tensors and Nones.
    call: Callable[..., Any]
    #: Makes the keyword arguments: contiguous float32 CPU tensors, lists of them, and plain values. The first
    #: is a tensor, or a list of them. The defaults make about 20 passes forward and backward in Triton's
    #: interpreter, so they should launch a handful of programs. Every backend must serve them. Give the first
    #: tensor odd sizes, and a batch of 2 or 3.
    arguments: Callable[..., Arguments]
    #: Other settings of `arguments`, each checked once for values and gradients in float32: sizes that are 1,
    #: shorter than the filter or longer than a tile, and every option. One must be called "empty".
    variants: Mapping[str, Arguments]
    #: Settings for more than 65,535 images, each as small as can be. Without a GPU the Triton kernels are not
    #: run on them: their grids are checked against CUDA's limits.
    many: Arguments
    #: Settings for a small call with the widths that the models use.
    typical: Arguments = field(default_factory=dict)
    #: The axis that the models keep innermost in memory, for the arguments where it is not the last.
    innermost: Mapping[str, int] = field(default_factory=dict)
    #: The arguments that a module holds as parameters. They stay float32 under autocast.
    parameters: tuple[str, ...] = ()
    #: The arguments that get no gradient, stay float32 under autocast and may be updated in place, such as
    #: running statistics. Their values after the call are compared like outputs.
    buffers: tuple[str, ...] = ()
    #: False for an op that only serves inference. It is called under `torch.no_grad()`.
    differentiable: bool = True
    #: The variants that a backend may refuse with `BackendError`, as in `{"triton": ("wide",)}`.
    declines: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: The variants that are also checked in 16 bits, because rounding or underflow could hide in them.
    delicate: tuple[str, ...] = ()

    def typical_arguments(self, device: torch.device, dtype: torch.dtype) -> Arguments:
        """The typical call as a model makes it, always with the same values, and ready to be differentiated.

        In 16 bits the parameters and buffers stay float32, so the call needs autocast.
        """
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            arguments = self.arguments(**self.typical)

        def prepare(name: str, x: Tensor) -> Tensor:
            wide = name in self.parameters + self.buffers
            axis = self.innermost.get(name, -1)
            x = x.to(device, torch.promote_types(dtype, torch.float32) if wide else dtype)
            x = x.movedim(axis, -1).contiguous().movedim(-1, axis)
            return x.requires_grad_(self.differentiable and name not in self.buffers)

        return {
            name: tree_map_only(Tensor, lambda x, name=name: prepare(name, x), value)  # type: ignore[misc]
            for name, value in arguments.items()
        }


def sample_files() -> list[ModuleType]:
    """The `samples.py` of every family."""
    ops = importlib.import_module("fastvp.ops")
    families = [found.name for found in pkgutil.iter_modules(ops.__path__) if found.name != "core"]
    return [importlib.import_module(f"fastvp.ops.{family}.samples") for family in families]


def samples() -> dict[str, Sample]:
    """Every op's sample, by the op's name."""
    return {sample.op: sample for file in sample_files() for sample in file.SAMPLES}
