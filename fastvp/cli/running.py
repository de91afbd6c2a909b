"""The options that say how `train`, `eval` and `predict` run a model."""

from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fastvp.cli.options import data_options

if TYPE_CHECKING:
    from fastvp.data import DataOptions


def option(panel: str, text: str, metavar: str | None = None, *names: str) -> Any:
    """An option under a heading of the help."""
    return typer.Option(*names, metavar=metavar, help=text, rich_help_panel=panel)


def given_data_options(context: typer.Context, saved: "DataOptions") -> "DataOptions":
    """`saved`, overridden by the command's parameters of the same names. Only a field has a scale."""
    given = {field.name: context.params.get(field.name) for field in fields(saved)}
    return data_options(saved, **given | ({"standardise": True} if given["scale"] else {}))


Run = Annotated[
    Path,
    typer.Argument(
        metavar="RUN", help="A run folder, or a checkpoint: fastvp's, the MMVP authors' or OpenSTL's."
    ),
]
Frames = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Frames to predict; past the model's own number, by rollout."),
]
Size = Annotated[
    str | None,
    typer.Option(metavar="HxW", help="Or 'native'. Default: the size that the model was trained at."),
]
Device = Annotated[str, option("Machine", "auto, cpu, cuda or cuda:N.", "DEVICE", "--device")]
Backend = Annotated[str, option("Machine", "auto, fused or reference.", "NAME", "--backend")]
Precision = Annotated[str, option("Machine", "float32, bfloat16, or auto as in training.", "DTYPE")]
