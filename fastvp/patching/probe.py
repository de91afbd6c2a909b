"""The check that a replacement computes what the original does.

Both run on stand-ins: copies of the module with random float64 weights on the CPU, and no hooks. So the verdict
does not depend on the model's weights, dtype or device, rounding is too small to hide a difference, and the
model itself is never called. Each function's `replacement` is a `Bypass`.
"""

import functools
import random
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fastvp.nn.fusion import own_class
from fastvp.ops.core import dispatch
from fastvp.patching.errors import UnsupportedError
from fastvp.patching.outline import attributes
from fastvp.patching.trace import Trace
from fastvp.runtime.torch_private import FakeTensors, tree_flatten, tree_leaves, tree_map

TOLERANCE = 1e-8
#: A check saves and restores the random state, which all threads share.
_ONE_AT_A_TIME = threading.Lock()

Result = TypeVar("Result")

#: The steps of one call of the host's code. See `Trace`.
Path = tuple[tuple[Any, ...], ...]


class Trial(NamedTuple):
    """One call on which a replacement must agree with the original."""

    shape: Sequence[int]
    training: bool
    magnitude: float = 1.0
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] | None = None


class Call(NamedTuple):
    """All that a forward can learn of a call without reading its input's values."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    compute_dtype: torch.dtype
    device: torch.device
    training: bool
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]


class _LocalNorm(nn.BatchNorm2d):
    """Stands in for SyncBatchNorm, which would talk to other processes."""

    def _check_input_dim(self, input: Tensor) -> None:
        pass


def _stand_in(value: Any, made: dict[int, Any], dtype: torch.dtype, device: torch.device | str) -> Any:
    """A copy of a module or tensor, whose tensors hold no values yet. `made` has the copies so far, by id."""
    if id(value) in made or not isinstance(value, Tensor | nn.Module):
        return made.get(id(value), value)
    if isinstance(value, Tensor):
        if value.is_floating_point():
            made[id(value)] = torch.empty(value.shape, dtype=dtype, device=device)
        else:
            made[id(value)] = torch.zeros(value.shape, dtype=value.dtype, device=device)
        return made[id(value)]
    twin: Any = object.__new__(_LocalNorm if isinstance(value, nn.SyncBatchNorm) else own_class(value))
    made[id(value)] = twin
    nn.Module.__init__(twin)
    held = {name: dict(vars(value)[name]) for name in ("_parameters", "_buffers", "_modules")}
    held |= {name: item for name, item in attributes(value).items() if name != "forward"}
    vars(twin).update(tree_map(lambda item: _stand_in(item, made, dtype, device), held))
    return twin


def skeleton(module: nn.Module) -> nn.Module:
    """A copy of the module that takes no memory, from which stand-ins are made."""
    with _attempt("no copy of it could be made"):
        return _stand_in(module, {}, torch.float32, "meta")


def _state(module: nn.Module) -> list[Any]:
    return [(m._parameters, m._buffers, attributes(m)) for m in module.modules()]


def _floats(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor) and x.is_floating_point()]


def _draw(twin: nn.Module, generator: torch.Generator) -> list[Tensor]:
    """Fill a stand-in so that every layer matters to the result. Returns its trainable tensors."""
    trained = []
    for module in twin.modules():
        for x in _floats(module._buffers):
            x.uniform_(0.5, 1.5, generator=generator)
        for x in _floats([module._parameters, attributes(module)]):
            bound = (3 / x[0].numel()) ** 0.5 if x.dim() > 1 and x.numel() else 1.0
            x.detach().uniform_(-bound, bound, generator=generator)
            trained.append(x.requires_grad_())
    return trained


def _random_state() -> tuple[Tensor, Any, Any]:
    return torch.get_rng_state(), random.getstate(), np.random.get_state()


@contextmanager
def _isolated() -> Iterator[None]:
    """Set aside the modes of the whole process, and put back the random state."""
    before = _random_state()
    try:
        with (
            torch.autograd.set_detect_anomaly(False),
            dispatch.backend("auto"),
            dispatch.record(),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        torch.set_rng_state(before[0])
        random.setstate(before[1])
        np.random.set_state(before[2])


def _in_own_thread(function: Callable[..., Result]) -> Callable[..., Result]:
    """A new thread has none of the caller's modes: grad mode, autocast, a checkpoint's hooks, dispatch modes."""

    @functools.wraps(function)
    def run(*args: Any) -> Result:
        with _ONE_AT_A_TIME, ThreadPoolExecutor(1) as thread:
            return thread.submit(function, *args).result()

    return run


def _miniature(replacement: Any) -> Any:
    twin = _stand_in(replacement.skeleton, {}, torch.float64, "cpu")
    replacement.shrink(twin)
    return twin


def _observe(forward: Callable[..., Any], replacement: Any, trial: Trial) -> tuple[dict[str, Any], Trace]:
    """All that one call of `forward` does, keyed by what a difference in it would mean, and its trace."""
    twin = _miniature(replacement)
    generator = torch.Generator().manual_seed(0)
    trained = _draw(twin, generator)
    for module in twin.modules():
        module.training = trial.training
    leaf = torch.randn(trial.shape, dtype=torch.float64, generator=generator).requires_grad_()
    x = leaf * trial.magnitude
    trace = Trace(twin, x)
    with trace.recording(replacement.called):
        result = forward(twin, x, *trial.args, **trial.kwargs or {})
    outputs = [y for y in _floats(result) if y.requires_grad]
    seeds = [torch.randn(y.shape, dtype=y.dtype, generator=generator) for y in outputs]
    gradients = torch.autograd.grad(outputs, [leaf, *trained], seeds, allow_unused=True) if outputs else ()
    return {
        "returns something else": result,
        "has other gradients": gradients,
        "draws random numbers": _random_state(),
        "writes to its input or its own state": (x, _state(twin)),
    }, trace


def _agree(first: Any, second: Any) -> bool:
    (ours, our_form), (theirs, their_form) = tree_flatten(first), tree_flatten(second)
    largest = max((x.abs().max().item() for x in _floats(theirs) if x.numel()), default=0.0)

    def same(a: Any, b: Any) -> bool:
        if a is b or (isinstance(a, nn.Module) and isinstance(b, nn.Module)):
            return True
        if not isinstance(a, Tensor) or not isinstance(b, Tensor):
            return type(a) is type(b) and np.array_equal(a, b)
        if (a.shape, a.dtype, a.requires_grad) != (b.shape, b.dtype, b.requires_grad):
            return False
        if not b.is_floating_point() or b.numel() == 0:
            return torch.equal(a, b)
        # A gradient that is zero but for rounding, as of a bias before a norm, has no scale of its own.
        return bool((a - b).abs().max() <= TOLERANCE * (b.abs().max() + 1e-4 * largest))

    return our_form == their_form and all(map(same, ours, theirs))


@contextmanager
def _attempt(failure: str) -> Iterator[None]:
    try:
        with _isolated():
            yield
    except Exception as error:  # the host's code may raise anything
        first_line = str(error).partition("\n")[0]
        raise UnsupportedError(f"{failure} ({type(error).__name__}: {first_line})") from error


def _compare(replacement: Any, trial: Trial) -> Path:
    with _attempt("its own forward fails on a small input"):
        theirs, their_trace = _observe(type(replacement.skeleton).forward, replacement, trial)
    with _attempt("its parts do not fit together as ours do"):
        ours, our_trace = _observe(replacement.run, replacement, trial)
    for difference, seen in theirs.items():
        if not _agree(ours[difference], seen):
            mode = "train" if trial.training else "eval"
            raise UnsupportedError(f"it is a look-alike: in {mode} mode its forward {difference}")
    their_trace.require(replacement.allowed, our_trace)
    return tuple(their_trace.steps)


@_in_own_thread
def check(replacement: Any) -> set[Path]:
    """The paths of the replacement's trials. Raises UnsupportedError unless it equals the original on all."""
    with _attempt("no small copy of it could be made"):
        trials = replacement.trials(_miniature(replacement))
    return {_compare(replacement, trial) for trial in trials}


def _path_of(replacement: Any, call: Call) -> Path:
    """The steps of the host's code for a call of the real size, run on tensors that have no memory."""
    autocast = (
        torch.autocast(call.device.type, call.compute_dtype) if call.compute_dtype != call.dtype else None
    )
    with _attempt("its own forward can't be traced"), FakeTensors(), autocast or nullcontext():
        twin = _stand_in(replacement.skeleton, {}, call.dtype, call.device)
        for module in twin.modules():
            module.training = call.training
        x = torch.empty(call.shape, dtype=call.dtype, device=call.device)
        trace = Trace(twin, x)
        with trace.recording(replacement.called):
            twin.forward(x, *call.args, **dict(call.kwargs))
    return tuple(trace.steps)


@_in_own_thread
def check_call(replacement: Any, call: Call) -> None:
    """Raise UnsupportedError unless the host's code takes a path on which it equals the replacement.

    A path that is new is tried on small calls like this one, and added to the replacement's.
    """
    path, reason = _path_of(replacement, call), "its code takes another path at this size than at a small one"
    if path in replacement.paths:
        return
    with _attempt("no small copy of it could be made"):
        shapes = replacement.shapes_like(_miniature(replacement), call.shape)
    for shape in dict.fromkeys(shapes):
        try:
            trial = Trial(shape, call.training, 1.0, call.args, dict(call.kwargs))
            replacement.paths.add(_compare(replacement, trial))
        except UnsupportedError as error:
            reason = str(error)
        if path in replacement.paths:
            return
    raise UnsupportedError(reason)
