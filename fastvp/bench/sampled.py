"""Cases made from each family's `samples.py`, so that a new op is benchmarked with no code here."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fastvp.bench.case import Case, Workload
from fastvp.ops.core.samples import Arguments, Sample, samples
from fastvp.runtime.torch_private import tree_leaves, tree_map_only


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


class _SampleCall(nn.Module):
    """Holds a sample's parameters and buffers. `forward` takes its other tensors, in the order of its arguments."""

    def __init__(self, sample: Sample, arguments: Arguments) -> None:
        super().__init__()
        self.call: Callable[..., Any] = sample.call
        #: The attributes that hold each argument's tensors.
        self.held: dict[str, list[str]] = {}
        for name in arguments.keys() & {*sample.parameters, *sample.buffers}:
            self.held[name] = [f"{name}_{index}" for index in range(len(_tensors(arguments[name])))]
        for name in sorted(self.held):
            for key, x in zip(self.held[name], _tensors(arguments[name]), strict=True):
                setattr(self, key, nn.Buffer(x) if name in sample.buffers else nn.Parameter(x))
        self.outline = tree_map_only(Tensor, lambda x: x.to("meta"), arguments)

    def forward(self, *inputs: Tensor) -> Any:
        given = iter(inputs)
        arguments: Arguments = {}
        for name, value in self.outline.items():
            source = iter([getattr(self, key) for key in self.held[name]]) if name in self.held else given
            if isinstance(value, list | tuple):
                arguments[name] = type(value)(next(source) if isinstance(x, Tensor) else x for x in value)
            else:
                arguments[name] = next(source) if isinstance(value, Tensor) else value
        return self.call(**arguments)


def sample(op: str, typical: bool = False) -> Workload:
    """An op's smallest sample, or its typical one, which has the models' widths."""
    found = samples()[op]
    arguments = found.arguments(**(found.typical if typical else {}))
    call = _SampleCall(found, arguments)
    inputs = [
        (name, x) for name, value in arguments.items() if name not in call.held for x in _tensors(value)
    ]
    axes = tuple(found.innermost.get(name) for name, _ in inputs)
    return Workload(call, [x for _, x in inputs], axes if any(axis is not None for axis in axes) else ())


def cases(prefix: str, typical: bool) -> list[Case]:
    """A case for every op, named `prefix/OP`."""
    return [
        Case(
            f"{prefix}/{op}",
            sample,
            dict(op=op, typical=typical),
            "backward" if found.differentiable else "forward",
        )
        for op, found in samples().items()
    ]
