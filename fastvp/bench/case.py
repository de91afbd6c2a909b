"""What is measured: a workload, and how it is run."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

Layout = Literal["contiguous", "channels-last", "strided"]
#: No gradients and eval mode; forward and backward; or the training step, with its loss and optimiser.
Mode = Literal["forward", "backward", "step"]


def _arrange(x: Tensor, layout: Layout, channels: int | None) -> Tensor:
    if layout == "strided":
        return torch.cat([x, x[..., :1]], -1)[..., :-1]
    if layout == "channels-last" and channels is not None:
        return x.movedim(channels, -1).clone(memory_format=torch.contiguous_format).movedim(-1, channels)
    return x


@dataclass
class Workload:
    """A module and its inputs. Builders make them contiguous, in float32, on the CPU."""

    module: nn.Module
    inputs: list[Tensor]
    #: The channel axis of each input. None, or no entry, is an input with one layout.
    channels: tuple[int | None, ...] = ()
    #: The inputs are frames, which stay float32 and need no gradient.
    frames: bool = False
    #: The forward FLOPs of the re-associated matrix ops, which replace the reference's batched products.
    products: float | None = None
    #: What fastvp, and not the baselines, does to the module before the first call.
    prepare: Callable[[nn.Module], object] | None = None

    def to(self, device: torch.device, dtype: torch.dtype, layout: Layout) -> "Workload":
        """A copy whose inputs have this dtype and layout. Parameters stay float32, for autocast."""
        module = copy.deepcopy(self.module).to(device)
        for weight in module.parameters():
            if layout == "channels-last" and weight.dim() > 3:
                weight.data = _arrange(weight.data, layout, 1)
        axes = dict(enumerate(self.channels))
        inputs = [
            _arrange(x.to(device, x.dtype if self.frames else dtype), layout, axes.get(index)).detach()
            for index, x in enumerate(self.inputs)
        ]
        return replace(self, module=module, inputs=inputs)


@dataclass(frozen=True)
class Case:
    """One row of the results."""

    name: str
    builder: Callable[..., Workload]
    settings: Mapping[str, Any]
    mode: Mode = "backward"
    dtype: torch.dtype = torch.float32
    layout: Layout = "contiguous"
    #: How long to repeat the calls for, over all contenders.
    seconds: float = 1.0
    #: Settings at which the result is checked if the reference does not fit at the real ones.
    smaller: Mapping[str, Any] = field(default_factory=dict)
    #: Settings that fastvp gets and the baselines do not. They must leave the results as they are.
    extras: Mapping[str, Any] = field(default_factory=dict)
    #: Whether both sides may also run in float32, so that each is timed in its best precision.
    any_precision: bool = False
    #: False if a call depends on Python state, which a CUDA graph would not replay.
    graphs: bool = True
    #: The seed that a sweep's case was drawn from.
    seed: int | None = None

    @property
    def group(self) -> str:
        """Which set the case is in: small, sweep, host or large."""
        first = self.name.partition("/")[0]
        return first if first in ("small", "sweep", "host") else "large"

    def build(self, extras: bool = False) -> Workload:
        """The workload, with or without fastvp's extra settings. Its values are the same on every call."""
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            workload = self.builder(**self.settings, **(self.extras if extras else {}))
        workload.module.train(self.mode != "forward")
        return workload

    def describe(self) -> str:
        """The builder and its settings, as one line."""
        settings = (
            f"{name}={'x'.join(map(str, value)) if isinstance(value, tuple) else value}"
            for name, value in {**self.settings, **self.extras}.items()
        )
        return " ".join([self.builder.__name__, *settings])
