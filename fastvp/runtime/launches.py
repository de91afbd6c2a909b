"""The one way by which work reaches a GPU, from Triton and from CUDA, and a hook to watch it."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, Self


class Launch(Protocol):
    """One call of one kernel."""

    @property
    def name(self) -> str: ...

    @property
    def grid(self) -> tuple[int, ...]: ...

    @property
    def args(self) -> tuple[Any, ...]:
        """Tensors, numbers and Nones, in the kernel's order."""

    @property
    def binary(self) -> str:
        """A text that is equal only for launches that run the same machine code."""

    def _replace(self, *, args: tuple[Any, ...]) -> Self:
        """The same launch with other arguments. In place of a tensor, its `dtype` and `data_ptr()` will do."""

    def compile(self) -> object:
        """Compile for the current device, into the cache. Several threads may do so at once."""

    def starter(self) -> Callable[[Sequence[Any]], None]:
        """A function that queues this launch on the current stream, with other tensors in `args`.

        On a GPU a tensor may be given by its address. The function keeps none of this launch's tensors.
        """


class _Handlers(threading.local):
    current: Callable[[Any], None] | None = None


_handlers = _Handlers()


def submit(launch: Launch) -> None:
    """Queue a launch on the current stream, unless its grid is empty."""
    if not all(launch.grid):
        return
    if _handlers.current is None:
        launch.starter()(launch.args)
    else:
        _handlers.current(launch)


def intercepted() -> bool:
    """Whether this thread's launches go to a handler."""
    return _handlers.current is not None


@contextmanager
def intercept(handler: Callable[[Any], None]) -> Iterator[None]:
    """Hand this thread's launches to `handler`, and run none: to plan them, or to compile them with no GPU."""
    previous, _handlers.current = _handlers.current, handler
    try:
        yield
    finally:
        _handlers.current = previous
