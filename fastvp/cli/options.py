"""The data options that `train`, `eval` and `predict` share. Each is None unless the user gives it."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from fastvp.data import DataOptions


def _option(name: str, metavar: str | None, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text, rich_help_panel="Data", show_default=False)


ValueRange = Annotated[
    str | None, _option("--value-range", "LOW,HIGH", "The stored values that stand for 0 and 1.")
]
Axes = Annotated[str | None, _option("--axes", "ORDER", "An array's axis order, such as THWC or NTCHW.")]
ArrayKey = Annotated[str | None, _option("--array-key", "KEY", "Which array of a file that holds several.")]
Standardise = Annotated[
    bool | None,
    _option("--standardise", None, "Treat the data as a physical field: standardised, never clipped."),
]
FieldScale = Annotated[
    str | None, _option("--scale", "MEAN,STD", "A field's mean and deviation. Default: its training frames'.")
]
Split = Annotated[
    str | None,
    _option("--split", "HOW", "auto (default), video, time or official; or train or test, for all of it."),
]
SplitSeed = Annotated[int | None, _option("--split-seed", "N", "Chooses the held-out videos. Default: 0.")]
Lists = Annotated[
    Path | None, _option("--lists", "FOLDER", "The split lists, if they are not with the data.")
]
Cache = Annotated[
    Path | None,
    _option("--cache", "FOLDER", "Where decoded frames go. Default: $FASTVP_CACHE or ~/.cache/fastvp."),
]
FrameStride = Annotated[int | None, _option("--frame-stride", "N", "Take every Nth frame. Default: 1.")]
SceneCuts = Annotated[
    bool | None,
    _option("--scene-cuts/--no-scene-cuts", None, "Let no clip cross a cut. Default: on for mmvp-local."),
]
MaskMissing = Annotated[
    bool | None,
    _option(
        "--mask-missing", None, "Mask every missing value, rather than leave out the frames that have any."
    ),
]
FrameOrder = Annotated[
    str | None,
    _option(
        "--frame-order", "HOW", "Which number in a file's name counts frames, from 1; or ymd, dmy or mdy."
    ),
]
Clip = Annotated[
    int | None, _option("--clip", "N", "Which video or clip, from 0, if the input holds several.")
]


def data_options(saved: "DataOptions | None" = None, **given: Any) -> "DataOptions":
    """`saved`, or the defaults, overridden by the options that were given, named as `DataOptions` fields."""
    from fastvp.data import DataOptions

    return replace(
        saved or DataOptions(), **{name: value for name, value in given.items() if value is not None}
    )
