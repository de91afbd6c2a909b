"""Transient activations: cheap ones that the backward pass makes again, so that they need not be kept."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from fastvp.ops.core import dispatch
from fastvp.runtime import memory
from fastvp.runtime.torch_private import has_saved_tensor_hooks, write_count

#: Gives a saved tensor to the backward pass.
Source = Callable[[], Tensor]

#: Memory is short when it can't hold this many more of a mixer's widest activation. A training step of a
#: SIAM preset keeps about half as many.
HEADROOM = 128
#: A need below this many bytes is not worth asking the system about.
_NEGLIGIBLE_BYTES = 2**28


def _free_bytes(device: torch.device) -> int | None:
    """The memory that PyTorch can still allocate on a device, or None if that is unknown."""
    if device.type != "cuda":
        return memory.available() if device.type == "cpu" else None
    allocated = torch.cuda.memory_allocated(device)
    if torch.cuda.is_current_stream_capturing():  # ask the driver nothing during a capture
        return torch.cuda.get_device_properties(device).total_memory - allocated
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - allocated


def _memory_is_short(device: torch.device, activation_bytes: int) -> bool:
    needed = HEADROOM * activation_bytes
    free = _free_bytes(device) if needed > _NEGLIGIBLE_BYTES else None
    return free is not None and free < needed


def _kept(tensor: Tensor) -> Source:
    """Hold a tensor as autograd would: with no graph, and refusing it once it has been written to."""
    alias, version = tensor.detach(), write_count(tensor)

    def source() -> Tensor:
        if write_count(alias) != version:
            raise RuntimeError(
                "a tensor needed for gradient computation was modified by an inplace operation"
            )
        return alias

    return source


def _remade(make: Callable[..., Tensor], sources: Sequence[Source], like: Tensor) -> Source:
    """Call `make` again on first demand, on the backend and in the dtype that gave `like`."""
    device, backend = like.device.type, dispatch.state.backend
    half = like.dtype if like.dtype.itemsize == 2 else None

    @functools.cache  # for as long as a graph node that needs the value is alive
    def source() -> Tensor:
        casts = nullcontext() if device == "meta" else torch.autocast(device, half, half is not None, False)
        with torch.no_grad(), casts, dispatch.backend(backend):
            return make(*(each() for each in sources))

    return source


class Transients:
    """Where a mixer names its transient activations. This one keeps them, as autograd does."""

    dropped = False

    def mark(self, value: Tensor, make: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Return `value`, which is `make(*inputs)`. `make` must read no other tensor, and return a new one."""
        return value


class _Dropped(Transients):
    dropped = True

    def __init__(self) -> None:
        self.sources: dict[torch.UntypedStorage, Source] = {}

    def mark(self, value: Tensor, make: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        self.sources[value.untyped_storage()] = _remade(make, [self.pack(x) for x in inputs], value)
        return value

    def pack(self, tensor: Tensor) -> Source:
        """What autograd holds in place of a tensor that an op saves."""
        source = self.sources.get(tensor.untyped_storage())
        if source is None:
            return _kept(tensor)
        view = tensor.shape, tensor.stride(), tensor.storage_offset()
        return lambda: source().as_strided(*view)


def should_drop(x: Tensor, expansion: int, asked: bool) -> bool:
    """Whether a mixer should drop its transient activations: if asked to, or if memory is short.

    Inside `torch.compile`, a checkpoint or offloading, those decide what is kept.

    Args:
        x: The mixer's input.
        expansion: The size of its widest activation, in multiples of `x`.
        asked: The mixer's `recompute` setting.
    """
    if torch.compiler.is_compiling() or not torch.is_grad_enabled() or has_saved_tensor_hooks():
        return False
    return asked or _memory_is_short(x.device, x.nbytes * expansion)


@contextmanager
def dropping() -> Iterator[Transients]:
    """A block in which no op keeps a marked activation.

    Unlike an activation checkpoint, this does not run the activation's consumer a second time.
    """
    transients = _Dropped()
    try:
        with saved_tensors_hooks(transients.pack, operator.call):
            yield transients
    finally:
        transients.sources.clear()  # the graph holds `pack`, and would hold the values through it
