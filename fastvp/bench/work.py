"""The least work of a case and the reference's need of memory, from a pass over tensors that hold no data."""

import math
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastvp.bench.case import Case, Workload
from fastvp.bench.trial import tensors
from fastvp.ops.core.dispatch import backend
from fastvp.runtime.torch_private import TorchDispatchMode, tree_leaves

aten = torch.ops.aten
#: The parameters are read by both passes, their gradients written, and Adam reads four tensors and writes three.
_PARAMETER_TRIPS = {"forward": 1, "backward": 3, "step": 10}


@dataclass(frozen=True)
class Work:
    """The shapes of a case's outputs, and the least bytes and FLOPs that it takes."""

    outputs: list[torch.Size]
    bytes: int
    matrix_flops: float
    stencil_flops: float
    reference_bytes: int  # the most that the reference's float32 tensors hold at once in the forward pass


def _taps(size: int, taps: int, dilation: int) -> int:
    """The products along one axis of a "same" convolution that do not fall on padding."""
    return sum(max(0, size - abs(tap - taps // 2) * dilation) for tap in range(taps))


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.matrix = self.batched = self.stencil = 0.0
        self.live: dict[int, int] = {}
        self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is aten.convolution.default:
            x, weight, _, _, _, dilation, transposed, _, groups = args
            if groups > 1 and weight.shape[1] == 1:
                dilations = list(dilation) * (x.dim() - 2)  # one number may stand for every axis
                fine, coarse = (result, x) if transposed else (x, result)  # they differ under a stride
                taps = math.prod(map(_taps, fine.shape[2:], weight.shape[2:], dilations))
                self.stencil += 2.0 * coarse.numel() * taps / max(1, math.prod(fine.shape[2:]))
            else:
                self.matrix += 2.0 * (x if transposed else result).numel() * math.prod(weight.shape[1:])
        elif func in (aten.mm.default, aten.addmm.default):
            self.matrix += 2.0 * result.numel() * args[-1].shape[0]
        elif func is aten.bmm.default:
            self.batched += 2.0 * result.numel() * args[0].shape[-1]
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, Tensor)):
            if id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def count(case: Case, workload: Workload) -> Work:
    """Convolutions count as direct ones, composition as re-associated, and backward as twice forward."""
    empty = workload.to(torch.device("meta"), torch.float32, "contiguous")
    trains = case.mode != "forward"
    inputs = [x.requires_grad_(trains and not workload.frames) for x in empty.inputs]
    with backend("reference"), torch.set_grad_enabled(trains), _Counter() as counter:
        outputs = tensors(empty.module(*inputs))
    # Training reads the inputs again and writes their gradients, and reads the outputs' gradients.
    values = sum(x.numel() for x in inputs) * (1 + trains * (1 if workload.frames else 2))
    values += sum(y.numel() for y in outputs) * (1 + trains)
    moved = values * (4 if workload.frames else case.dtype.itemsize)
    moved += _PARAMETER_TRIPS[case.mode] * sum(p.nbytes for p in empty.module.parameters())
    matrix = counter.matrix + (counter.batched if workload.products is None else workload.products)
    passes = 3 if trains else 1
    return Work([y.shape for y in outputs], moved, passes * matrix, passes * counter.stencil, counter.peak)
