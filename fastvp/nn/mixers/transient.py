"""Making a cheap activation again in the backward pass instead of keeping it."""

import functools
import operator
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from fastvp.ops.core import dispatch

#: Gives a tensor to the backward pass.
Source = Callable[[], Tensor]


def _kept(tensor: Tensor) -> Source:
    """Hold a tensor as autograd would: with no graph, and refusing it once it has been written to."""
    alias, version = tensor.detach(), tensor._version

    def source() -> Tensor:
        if alias._version != version:
            raise RuntimeError(
                "a tensor needed for gradient computation was modified by an inplace operation"
            )
        return alias

    return source


def _remade(make: Callable[..., Tensor], sources: Sequence[Source], like: Tensor) -> Source:
    device, backend = like.device.type, dispatch.state.backend
    half = like.dtype if like.dtype.itemsize == 2 else None

    @functools.cache  # for as long as a graph node that needs the value is alive
    def source() -> Tensor:
        casts = nullcontext() if device == "meta" else torch.autocast(device, half, half is not None, False)
        with torch.no_grad(), casts, dispatch.backend(backend):
            return make(*(each() for each in sources))

    return source


def with_transients(body: Callable[[Callable[..., Tensor]], Tensor]) -> Tensor:
    """Run `body(transient)`, where `transient(make, *inputs)` is `make(*inputs)`, kept by no op in `body`.

    Backward calls `make` again, so it must read no tensor but its inputs, and return a new one. Unlike an
    activation checkpoint, this does not run the value's consumer a second time. Inside `torch.compile`, a
    checkpoint or offloading, those decide what is kept.
    """
    if (
        torch.compiler.is_compiling()
        or not torch.is_grad_enabled()
        or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    ):
        return body(lambda make, *inputs: make(*inputs))
    made: dict[torch.UntypedStorage, Source] = {}

    def pack(tensor: Tensor) -> Source:
        source = made.get(tensor.untyped_storage())
        if source is None:
            return _kept(tensor)
        view = tensor.shape, tensor.stride(), tensor.storage_offset()
        return lambda: source().as_strided(*view)

    def transient(make: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        value = make(*inputs)
        made[value.untyped_storage()] = _remade(make, [pack(x) for x in inputs], value)
        return value

    try:
        with saved_tensors_hooks(pack, operator.call):
            return body(transient)
    finally:
        made.clear()  # the graph holds `pack`, and would hold the values through it
