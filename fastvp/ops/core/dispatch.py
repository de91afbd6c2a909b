"""Which implementation serves a call."""

import importlib.util
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

#: Takes an op's arguments, of which the first is a tensor. Returns why it can't serve them, or None.
Predicate = Callable[..., str | None]

IMPLEMENTATIONS = ("triton", "native", "torch", "reference")
BACKENDS = ("auto", "fused", *IMPLEMENTATIONS)
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
OPS: dict[str, "Op"] = {}


class BackendError(RuntimeError):
    """The selected backend can't serve a call."""


class _State:
    # Process-wide, like torch.backends' flags: autograd's and DataParallel's threads must see it.
    backend = "auto"
    log: list[tuple[str, str]] | None = None
    has_triton = importlib.util.find_spec("triton") is not None
    interpreting = os.environ.get("TRITON_INTERPRET") == "1"


state = _State()


@contextmanager
def _selected(name: str) -> Iterator[None]:
    previous, state.backend = state.backend, name
    try:
        yield
    finally:
        state.backend = previous


def backend(name: str) -> Any:
    """Select the implementation of every op, for the whole process, inside a `with` block.

    "auto" takes the fastest that can serve each call. "fused" takes the device's own fast path and raises
    rather than fall back. "reference" is plain PyTorch in the papers' order. "triton", "native" and "torch"
    name one implementation, for the ops that have it.
    """
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}; got {name!r}")
    return _selected(name)


@contextmanager
def record() -> Iterator[list[tuple[str, str]]]:
    """Collect (op, implementation) for every eager call inside a `with` block."""
    log: list[tuple[str, str]] = []
    previous, state.log = state.log, log
    try:
        yield log
    finally:
        state.log = previous


def reference_only() -> bool:
    """Whether all work goes through plain PyTorch: by choice, or because a graph is being exported."""
    return (
        state.backend == "reference"
        or torch.compiler._is_exporting_flag  # in torch 2.11, is_exporting() is true under torch.compile too
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


def dtype_reason(x: Tensor, *_: Any) -> str | None:
    """The predicate of a PyTorch path, and the first test of every kernel."""
    return None if x.dtype in KERNEL_DTYPES else f"{x.dtype} runs through the reference"


@torch.compiler.assume_constant_result
def _gpu_reason(device: torch.device) -> str | None:
    if torch.version.hip is not None:
        return "the Triton kernels are built for NVIDIA GPUs"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "the Triton kernels need compute capability 8.0 or later"
    return None


def triton_reason(x: Tensor, *_: Any) -> str | None:
    """The part of a predicate that all Triton kernels share."""
    if not state.has_triton:
        return "Triton is not installed"
    if x.device.type == "cuda":
        return _gpu_reason(x.device) or dtype_reason(x)
    if x.device.type != "cpu" or not state.interpreting:
        return f"Triton needs a CUDA device, and the input is on {x.device.type}"
    if x.dtype == torch.bfloat16:
        return "Triton's interpreter can't compute in bfloat16"
    return dtype_reason(x)


class Op:
    """The implementations of one op, in order of preference. The reference is last and serves any call.

    `slower(implementation, *args)` may give a reason for "auto" to pass over one that could serve the call.
    On the CPU, "auto" also leaves a first argument of fewer than `least` elements to the reference, except in
    float16, where a softmax over a whole matrix underflows.
    """

    def __init__(
        self, name: str, slower: Predicate | None = None, least: int = 0, **predicates: Predicate
    ) -> None:
        self.name, self.slower, self.least, self.predicates = name, slower, least, predicates
        OPS[name] = self

    def _is_tiny(self, x: Tensor) -> bool:
        return x.is_cpu and self.least > 0 and x.numel() < self.least and x.dtype != torch.float16

    def passed_over(self, implementation: str, *args: Any) -> str | None:
        """Why "auto" would not give this call to an implementation, or None if it would."""
        reason = self.predicates[implementation](*args)
        if reason is None and implementation == "triton" and args[0].device.type == "cpu":
            return "Triton's interpreter is for checking kernels, not for speed"
        if reason is None and self._is_tiny(args[0]):
            return "the reference has the least overhead on so small an input"
        if reason is None and self.slower is not None:
            return self.slower(implementation, *args)
        return reason

    def choose(self, *args: Any) -> str:
        """Name the implementation that serves this call under the selected backend."""
        chosen = self.peek(*args)
        if not torch.compiler.is_compiling() and state.log is not None:
            state.log.append((self.name, chosen))
        return chosen

    def peek(self, *args: Any) -> str:
        """`choose`, for a caller that only plans ahead: nothing is recorded."""
        if reference_only():
            return "reference"
        wanted = self._own(args[0].device.type) if state.backend == "fused" else state.backend
        if wanted in self.predicates:
            reason = self.predicates[wanted](*args)
            if reason is not None:
                raise BackendError(f"{self.name} can't run on the {state.backend!r} backend: {reason}")
            return wanted
        if wanted != "torch" and not self._is_tiny(args[0]):
            for implementation in self.predicates:
                if self.passed_over(implementation, *args) is None:
                    return implementation
        return "reference"

    def _own(self, device: str) -> str:
        """The implementation that "fused" means on a kind of device."""
        order: tuple[str, ...] = ("torch",)
        if device == "cuda":
            order = ("triton", "torch", "native")  # beside either of the others, "native" is for the CPU only
        elif device == "cpu":
            order = ("triton", "native", "torch") if state.interpreting else ("native", "torch")
        for implementation in order:
            if implementation in self.predicates:
                return implementation
        return next(iter(self.predicates))
