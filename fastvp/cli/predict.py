"""`fastvp predict`."""

import re
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from fastvp.cli import options as shared
from fastvp.cli.running import Backend, Device, Frames, Precision, Run, Size, given_data_options, option


def _check_outputs(outputs: list[Path], source: Path) -> None:
    seen = set()
    for path in outputs:
        real = path.resolve()
        if real in seen:
            raise ValueError(f"two outputs would go to {path}; give each its own name")
        seen.add(real)
        inside = source.resolve() in (*real.parents, *(path.parent.resolve() / path.name).parents)
        if inside or (path.exists() and source.exists() and path.samefile(source)):
            raise ValueError(f"{path} is {'in ' if inside else ''}the input; write it somewhere else")


def _pixel(patch: str | None, height: int, width: int) -> tuple[int, int]:
    """The row and column that --patch names."""
    if patch is None:
        return height // 2, width // 2
    match = re.fullmatch(r"(\d+)\s*,\s*(\d+)", patch.strip(" ()"))
    if not match or int(match[1]) >= width or int(match[2]) >= height:
        raise ValueError(f"--patch takes a pixel X,Y, from 0,0 to {width - 1},{height - 1}; got {patch!r}")
    return int(match[2]), int(match[1])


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
) -> None:
    """Predict the frames that follow a video, a folder of frames or an array."""
    import torch

    from fastvp.data import read_frames, to_float
    from fastvp.models.mmvp.model import MMVP
    from fastvp.ops.core import dispatch
    from fastvp.output.figures import check_figure, draw_comparison, draw_heat_map
    from fastvp.output.formats import frame_files, write_frames
    from fastvp.output.pictures import limits_of
    from fastvp.runs.trained import open_trained
    from fastvp.runtime.devices import choose_device
    from fastvp.runtime.files import atomic_write
    from fastvp.runtime.memory import memory_advice
    from fastvp.runtime.precision import autocast, choose_dtype

    target = choose_device(device)
    dtype = choose_dtype(precision, target)
    trained = open_trained(run, size)
    model, config = trained.model, trained.model.config
    horizon = frames or config.out_frames
    files = frame_files(out, horizon)
    figures = {name: path for name, path in (("--figure", figure), ("--heatmap", heatmap)) if path}
    for name, path in figures.items():
        check_figure(name, path)
    outputs = [*files, *figures.values()]
    _check_outputs(outputs, source)
    if heatmap and not isinstance(model, MMVP):
        raise ValueError(f"--heatmap draws MMVP's motion matrices, and {run} holds a {type(model).__name__}")
    if patch and not heatmap:
        raise ValueError("--patch chooses the patch of a heat map; add --heatmap FILE")
    reading = given_data_options(context, trained.options)

    advice = f"To use less: lower --size or --frames{', or drop --heatmap' if heatmap else ''}"
    with ExitStack() as written, dispatch.backend(backend), memory_advice(target, advice), torch.no_grad():
        held = (horizon if figure else 0) if hold_back is None else hold_back
        wanted = config.in_frames + held
        video, rate = read_frames(
            source, channels=config.channels, size=trained.size, last=wanted, options=reading, clip=clip
        )
        if len(video) < config.in_frames + (hold_back or 0):
            extra = f", and --hold-back {hold_back} more" if hold_back else ""
            raise ValueError(
                f"{source} has {len(video)} frames; the model observes {config.in_frames}{extra}"
            )
        height, width = video.shape[-2:]
        y, x = _pixel(patch, height, width)
        partial = {path: written.enter_context(atomic_write(path)) for path in outputs}
        known = to_float(video[: config.in_frames + horizon])
        observed = known[None, : config.in_frames].to(target)
        with autocast(target, dtype):
            predicted = model.to(target)(observed, horizon)[0].float().cpu()
            matrices = model.matrices(observed) if heatmap and isinstance(model, MMVP) else None
        if not predicted.isfinite().all():
            raise FloatingPointError("the model predicted values that are not finite")

        units = reading.scale if video.is_floating_point() else None
        if units:
            known, predicted = (part * units[1] + units[0] for part in (known, predicted))
        else:
            predicted = predicted.clamp(0, 1)
        past, truth = known[: config.in_frames], known[config.in_frames :]
        limits = limits_of(past, is_field=bool(units))
        write_frames([partial[path] for path in files], predicted, rate, limits)
        if figure:
            draw_comparison(partial[figure], past, predicted, truth, limits)
        if heatmap and matrices:
            side = (height + -height % model.multiple) // matrices.grid[0]
            rows = matrices.future[0].unflatten(1, matrices.grid).unflatten(3, matrices.grid)
            cell, future = (y // side, x // side), torch.cat([truth, predicted[len(truth) :]])
            draw_heat_map(partial[heatmap], past[-1], future, rows[:, *cell].cpu(), cell, side, limits)

    held = len(video) - config.in_frames
    start = f"with the input's last {held} held back" if held else "after the input's end"
    print(f"predicted {horizon} frame{'s' * (horizon > 1)} at {height}x{width}, {start}")
    names = [str(out) if len(files) == 1 else f"{files[0]} to {files[-1].name}", *map(str, figures.values())]
    print(f"wrote {', '.join(names)}")
