"""What the commands share for preparing GPU kernels."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    import torch

Presets = Annotated[list[str] | None, typer.Argument(metavar="[PRESET]...", help="Default: all of them.")]


def chosen_presets(names: list[str] | None) -> list[str]:
    """The presets that were named, or all. An unknown name is refused before any work."""
    from fastvp.models.presets import configure, list_models

    for name in names or ():
        configure(name)
    return list(dict.fromkeys(names or list_models()))


def compile_with_progress(
    run: Callable[[], object], device: "torch.device", every_candidate: bool = False
) -> None:
    """`compile_ahead`, with a counter on the terminal."""
    from fastvp.ops.core.tuning import compile_ahead

    def show(done: int, total: int) -> None:
        if sys.stderr.isatty():
            print(
                f"\rCompiling kernels: {done} of {total}",
                end="\n" * (done == total),
                file=sys.stderr,
                flush=True,
            )
        elif done == 1 or done == total or done % 20 == 0:
            print(f"Compiling kernels: {done} of {total}", file=sys.stderr, flush=True)

    compile_ahead(run, device, every_candidate, show)
