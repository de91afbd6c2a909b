"""`fastvp predict`."""

import math
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fastvp.cli import options as shared
from fastvp.cli.kernels import compile_with_progress
from fastvp.cli.running import Backend, Device, Frames, Precision, Run, Size, given_data_options, option

if TYPE_CHECKING:
    from torch import Tensor

    from fastvp.data.reading import VideoReader
    from fastvp.output.outputs import Outputs
    from fastvp.output.prediction import Forecaster


def _pixel(patch: str | None, height: int, width: int) -> tuple[int, int]:
    """The row and column that --patch names."""
    if patch is None:
        return height // 2, width // 2
    match = re.fullmatch(r"(\d+)\s*,\s*(\d+)", patch.strip(" ()"))
    if not match or int(match[1]) >= width or int(match[2]) >= height:
        raise ValueError(f"--patch takes a pixel X,Y, from 0,0 to {width - 1},{height - 1}; got {patch!r}")
    return int(match[2]), int(match[1])


def _plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _compile_kernels(forecaster: "Forecaster", size: tuple[int, int]) -> None:
    """On a GPU, compile together the kernels that the first prediction would compile one by one."""
    import torch

    from fastvp.ops.core.backends import checks_kernels
    from fastvp.runtime.precision import autocast

    model, device = forecaster.model, forecaster.device
    if checks_kernels(device):  # in eval mode the pass changes nothing in the model
        frames = torch.zeros(1, model.config.in_frames, model.config.channels, *size, device=device)
        with autocast(device, forecaster.dtype):
            compile_with_progress(lambda: model(frames), device)


def _from_the_end(
    forecaster: "Forecaster",
    video: "VideoReader",
    outputs: "Outputs",
    out: Path,
    horizon: int,
    hold_back: int | None,
    figures: dict[str, Path],
    patch: str | None,
) -> tuple[str, list[Path]]:
    """Write the frames that follow the video, and the figures. Returns a summary and the frames' files."""
    import torch

    from fastvp.data import to_float
    from fastvp.output.figures import draw_comparison, draw_heat_map
    from fastvp.output.pictures import limits_of
    from fastvp.output.prediction import display_of
    from fastvp.output.progress import with_progress

    config = forecaster.model.config
    count, needed = config.in_frames, config.in_frames + (hold_back or 0)
    held = (horizon if "--figure" in figures else 0) if hold_back is None else hold_back
    tail = video.last(count + held, at_least=needed, fill=math.nan)
    if len(tail) < needed:
        extra = f", and --hold-back {hold_back} more" if hold_back else ""
        raise ValueError(f"{video.name} has {len(tail)} frames; the model observes {count}{extra}")
    height, width = tail.shape[-2:]
    y, x = _pixel(patch, height, width)
    drawn = {name: outputs.add(path) for name, path in figures.items()}
    masked = to_float(tail[: count + horizon])
    known = masked.nan_to_num()
    past, truth = (forecaster.in_units(part) for part in (known[:count], known[count:]))
    limits = limits_of(past, video.is_field)

    predicted = with_progress(forecaster.following(masked[:count], horizon), horizon)
    kept = list(islice(predicted, horizon if "--figure" in drawn else config.out_frames if drawn else 0))
    endings = (f"_{step:03d}" if horizon > 1 else "" for step in range(1, horizon + 1))
    frames = zip(endings, chain(kept, predicted), strict=True)
    files = outputs.write_frames(out, frames, display_of(video, limits))
    if "--figure" in drawn:
        draw_comparison(drawn["--figure"], past, torch.stack(kept), truth, limits)
    if "--heatmap" in drawn:
        future, motion = (
            torch.cat([truth, torch.stack(kept)[len(truth) :]]),
            forecaster.patch_motion(known[:count], y, x),
        )
        draw_heat_map(drawn["--heatmap"], past[-1], future, motion, limits)
    held = len(tail) - count
    start = f"with the input's last {held} held back" if held else "after the input's end"
    return f"predicted {_plural(horizon, 'frame')} at {height}x{width}, {start}", files


def _along_the_video(
    forecaster: "Forecaster", video: "VideoReader", outputs: "Outputs", out: Path, ahead: int, compare: bool
) -> tuple[str, list[Path]]:
    """Write a prediction of each frame that has enough before it. Returns a summary and the files."""
    import torch

    from fastvp.data import to_float
    from fastvp.output.pictures import UNIT, limits_of
    from fastvp.output.prediction import display_of, side_by_side
    from fastvp.output.progress import with_progress

    is_array, limits = out.suffix.lower() == ".npy", UNIT
    if video.is_field and not is_array:  # one scale for the whole video takes a pass of its own
        extremes = torch.tensor([float(x) for frame in video for x in frame.pixels.aminmax()])
        limits = limits_of(forecaster.in_units(extremes), is_field=True)
    first = forecaster.model.config.in_frames + ahead - 1
    written = 0

    def frames() -> Iterator[tuple[str, "Tensor"]]:
        nonlocal written
        for frame, predicted in forecaster.along(with_progress(video, video.length), ahead):
            written += 1
            if compare:
                truth = forecaster.in_units(to_float(frame.pixels))
                predicted = side_by_side(truth, predicted, frame.mask, limits[0])
            yield f"_{frame.index:06d}", predicted
        if not written:
            raise ValueError(
                f"{video.name} has no {first + 1} consecutive frames: {first} come before the first prediction"
            )

    files = outputs.write_frames(out, frames(), display_of(video, limits))
    summary = f"predicted {_plural(written, 'frame')} at {video.size[0]}x{video.size[1]}, each {ahead} ahead"
    return f"{summary}: all but the first {first}, at the start and after any gap", files


def predict(
    context: typer.Context,
    run: Run,
    source: Annotated[Path, typer.Argument(metavar="INPUT", help="A video, a folder of frames or an array.")],
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="The predicted frames: .mp4, .gif, .png or .npy.")
    ],
    frames: Frames = None,
    size: Size = None,
    hold_back: Annotated[
        int | None,
        typer.Option(
            min=0,
            metavar="N",
            help="Start N frames before the input's end. Default: 0; --frames with --figure.",
        ),
    ] = None,
    every_frame: Annotated[
        bool,
        option(
            "Along the video",
            "Predict each frame of the input, from --frames before it (default 1).",
            None,
            "--every-frame",
        ),
    ] = False,
    side_by_side: Annotated[
        bool,
        option("Along the video", "Write the truth, the prediction and the error.", None, "--side-by-side"),
    ] = False,
    figure: Annotated[
        Path | None, option("Figures", "Draw the frames beside their targets, with error maps.", "FILE")
    ] = None,
    heatmap: Annotated[Path | None, option("Figures", "Draw where MMVP moves a patch.", "FILE")] = None,
    patch: Annotated[
        str | None, option("Figures", "A pixel of that patch. Default: the centre.", "X,Y")
    ] = None,
    device: Device = "auto",
    backend: Backend = "auto",
    precision: Precision = "float32",
    clip: shared.Clip = None,
    value_range: shared.ValueRange = None,
    axes: shared.Axes = None,
    array_key: shared.ArrayKey = None,
    standardise: shared.Standardise = None,
    scale: shared.FieldScale = None,
    frame_stride: shared.FrameStride = None,
    frame_order: shared.FrameOrder = None,
    mask_missing: shared.MaskMissing = None,
) -> None:
    """Predict the frames that follow a video, a folder of frames or an array, or predict all along it."""
    import torch

    from fastvp.data import open_video
    from fastvp.models.base import VideoPredictor
    from fastvp.ops.core import dispatch
    from fastvp.output.figures import check_figure
    from fastvp.output.formats import check_format
    from fastvp.output.outputs import Outputs
    from fastvp.output.prediction import Forecaster
    from fastvp.runs.trained import check_horizon, open_trained
    from fastvp.runtime.devices import choose_device
    from fastvp.runtime.memory import memory_advice
    from fastvp.runtime.precision import choose_dtype

    check_horizon(frames)
    check_format(out)
    figures = {name: path for name, path in (("--figure", figure), ("--heatmap", heatmap)) if path}
    for name, path in figures.items():
        check_figure(name, path)
    if patch and not heatmap:
        raise ValueError("--patch chooses the patch of a heat map; add --heatmap FILE")
    if side_by_side and not every_frame:
        raise ValueError("--side-by-side goes with --every-frame; for one prediction, use --figure FILE")
    if every_frame and (figures or hold_back is not None):
        raise ValueError(f"{next(iter(figures), '--hold-back')} is for one prediction, not for --every-frame")
    target = choose_device(device)
    dtype = choose_dtype(precision, target)
    trained = open_trained(run, size)
    model, config = trained.model, trained.model.config
    if heatmap and type(model).patch_motion is VideoPredictor.patch_motion:
        raise ValueError(f"--heatmap draws MMVP's motion matrices, and {run} holds a {type(model).__name__}")
    reading = given_data_options(context, trained.options)
    outputs = Outputs(source, Path(trained.record.path) if trained.record and trained.record.path else None)
    for path in (out, *figures.values()):
        outputs.check(path)

    advice = f"To use less: lower --size or --frames{', or drop --heatmap' if heatmap else ''}"
    with outputs, dispatch.backend(backend), memory_advice(target, advice), torch.no_grad():
        video = open_video(
            source,
            channels=config.channels,
            size=trained.size,
            options=reading,
            clip=clip,
            needed=config.in_frames,
        )
        forecaster = Forecaster(model.to(target), target, dtype, reading.scale if video.is_field else None)
        _compile_kernels(forecaster, video.size)
        if every_frame:
            summary, files = _along_the_video(forecaster, video, outputs, out, frames or 1, side_by_side)
        else:
            horizon = frames or config.out_frames
            summary, files = _from_the_end(
                forecaster, video, outputs, out, horizon, hold_back, figures, patch
            )
    names = [
        str(files[0]) if len(files) == 1 else f"{files[0]} to {files[-1].name}",
        *map(str, figures.values()),
    ]
    print(f"{summary}\nwrote {', '.join(names)}")
