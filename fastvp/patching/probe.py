"""The check that a replacement computes what the original does.

Both run on stand-ins: copies of the module with random float64 weights on the CPU, and no hooks. So the verdict
does not depend on the model's weights, dtype or device, rounding is too small to hide a difference, and the
model itself is never called.
"""

import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map

from fastvp.ops.core import dispatch
from fastvp.patching.outline import attributes
from fastvp.patching.replacement import Replacement, Trial, UnsupportedError
from fastvp.patching.swap import own_class

TOLERANCE = 1e-8


class _LocalNorm(nn.BatchNorm2d):
    """Stands in for SyncBatchNorm, which would talk to other processes."""

    def _check_input_dim(self, input: Tensor) -> None:
        pass


def _stand_in(value: Any, made: dict[int, Any]) -> Any:
    """A copy of a module or tensor whose floating-point values are still to be drawn."""
    if id(value) in made or not isinstance(value, Tensor | nn.Module):
        return made.get(id(value), value)
    if isinstance(value, Tensor):
        if value.is_floating_point():
            made[id(value)] = torch.empty(value.shape, dtype=torch.float64)
        else:
            known = torch.zeros(value.shape, dtype=value.dtype) if value.is_meta else value
            made[id(value)] = known.to("cpu", copy=True)
        return made[id(value)]
    twin: Any = object.__new__(_LocalNorm if isinstance(value, nn.SyncBatchNorm) else own_class(value))
    made[id(value)] = twin
    nn.Module.__init__(twin)
    held = {name: dict(vars(value)[name]) for name in ("_parameters", "_buffers", "_modules")}
    held |= {name: item for name, item in attributes(value).items() if name != "forward"}
    vars(twin).update(tree_map(lambda item: _stand_in(item, made), held))
    return twin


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
    """Set aside the caller's modes, and put back the random state."""
    before = _random_state()
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autograd.set_detect_anomaly(False),
            torch.device("cpu"),
            dispatch.backend("auto"),
            dispatch.record(),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        torch.set_rng_state(before[0])
        random.setstate(before[1])
        np.random.set_state(before[2])


def _miniature(module: nn.Module, replacement: Replacement) -> Any:
    twin = _stand_in(module, {})
    replacement.shrink(twin)
    return twin


def _observe(forward: Callable[..., Any], twin: nn.Module, trial: Trial) -> dict[str, Any]:
    """All that one call of `forward` does, by what a difference in it would mean."""
    generator = torch.Generator().manual_seed(0)
    trained = _draw(twin, generator)
    for module in twin.modules():
        module.training = trial.training
    leaf = torch.randn(trial.shape, dtype=torch.float64, generator=generator).requires_grad_()
    x = leaf * trial.magnitude
    result = forward(twin, x, *trial.args, **trial.kwargs or {})
    outputs = [y for y in _floats(result) if y.requires_grad]
    pulls = [torch.randn(y.shape, dtype=y.dtype, generator=generator) for y in outputs]
    gradients = torch.autograd.grad(outputs, [leaf, *trained], pulls, allow_unused=True) if outputs else ()
    return {
        "returns something else": result,
        "has other gradients": gradients,
        "draws random numbers": _random_state(),
        "writes to its input or its own state": (x, _state(twin)),
    }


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


def check(module: nn.Module, replacement: Replacement) -> None:
    """Raise UnsupportedError unless `replacement` does what the module's own forward does."""
    with _attempt("no small copy of it could be made"):
        trials = replacement.trials(_miniature(module, replacement))
    base: Any = own_class(module)
    for trial in trials:
        try:
            with _attempt("its own forward fails on a small input"):
                theirs = _observe(base.forward, _miniature(module, replacement), trial)
        except UnsupportedError:
            if trial.required:
                raise
            continue
        with _attempt("its parts do not fit together as ours do"):
            ours = _observe(replacement.run, _miniature(module, replacement), trial)
        for difference, seen in theirs.items():
            if not _agree(ours[difference], seen):
                mode = "train" if trial.training else "eval"
                raise UnsupportedError(f"it is a look-alike: in {mode} mode its forward {difference}")


def signature(module: nn.Module) -> str:
    """Equal for two modules whose stand-ins are alike, so that one check serves both."""

    def describe(x: Any) -> Any:
        if isinstance(x, Tensor):
            return x.shape if x.is_floating_point() else id(x)
        return x if isinstance(x, int | float | str | None) else id(x)

    parts = [(name, id(own_class(m))) for name, m in module.named_modules(remove_duplicate=False)]
    return repr((parts, tree_map(describe, _state(module))))
