"""`fastvp eval`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from fastvp.cli import options as shared
from fastvp.cli.running import Backend, Device, Frames, Precision, Run, Size, given_data_options, option

#: The default batch holds about this many pixels over all of its frames, and at most this many clips.
BATCH_PIXELS, BATCH_CLIPS = {"cpu": 1 << 20, "cuda": 1 << 23}, 32


def evaluate(
    context: typer.Context,
    run: Run,
    data: Annotated[Path | None, typer.Option(metavar="PATH", help="Default: the run's own data.")] = None,
    json_file: Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Also write JSON.")] = None,
    frames: Frames = None,
    size: Size = None,
    on: Annotated[str, option("Scores", "The clips to score: test, val or train.", "CLIPS")] = "test",
    convention: Annotated[str, option("Scores", "standard, mmvp or openstl.", "NAME")] = "standard",
    lpips: Annotated[bool, option("Scores", "Score LPIPS, whose AlexNet is downloaded once.")] = True,
    lpips_weights: Annotated[
        Path | None, option("Scores", "torchvision's AlexNet weights, in place of the download.", "FILE")
    ] = None,
    batch_size: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Clips at once. Default: by size.", rich_help_panel="Machine"),
    ] = None,
    device: Device = "auto",
    backend: Backend = "auto",
    precision: Precision = "float32",
    value_range: shared.ValueRange = None,
    axes: shared.Axes = None,
    array_key: shared.ArrayKey = None,
    standardise: shared.Standardise = None,
    scale: shared.FieldScale = None,
    split: shared.Split = None,
    split_seed: shared.SplitSeed = None,
    lists: shared.Lists = None,
    cache: shared.Cache = None,
) -> None:
    """Score a model per predicted step and per difficulty, beside repeating the last frame."""
    from fastvp.data import open_dataset
    from fastvp.metrics import format_scores
    from fastvp.metrics.perceptual import Unavailable, load_lpips
    from fastvp.metrics.scorer import find_convention
    from fastvp.ops.core import dispatch
    from fastvp.runs.trained import open_trained
    from fastvp.runtime.files import atomic_write
    from fastvp.runtime.memory import memory_advice
    from fastvp.runtime.precision import choose_dtype
    from fastvp.training.evaluation import score
    from fastvp.training.processes import launch
    from fastvp.training.progress import Display

    find_convention(convention)
    if on not in ("test", "val", "train"):
        raise ValueError(f"--on is test, val or train; got {on!r}")
    if json_file and (json_file.is_dir() or (json_file.is_file() and json_file.suffix.lower() != ".json")):
        raise FileExistsError(f"--json replaces only a .json file, and {json_file} exists")
    trained = open_trained(run, size)
    model, record = trained.model, trained.record
    if data is None:
        if record is None:
            raise ValueError(f"{run} is not a run folder, so it names no data; pass --data PATH")
        data = Path(record.path)
    config, horizon = model.config, frames or model.config.out_frames
    reading = given_data_options(context, trained.options)

    with dispatch.backend(backend), launch(device) as fabric:
        display = Display(fabric.is_global_zero)
        dtype = choose_dtype(precision, fabric.device)
        dataset = open_dataset(
            data,
            in_frames=config.in_frames,
            out_frames=horizon,
            channels=config.channels,
            size=trained.size,
            options=reading,
        )
        display.say(dataset.describe())
        if record and record.fingerprint != dataset.fingerprint:
            display.say("this is not the run's own data and split, so nothing keeps its training frames out")
        clips, (height, width) = dataset.require(on), dataset.size
        network, reason = None, "another process could not load it"
        try:
            if not lpips or dataset.scale:
                raise Unavailable("it is for pictures, not fields" if lpips else "--no-lpips was given")
            network = load_lpips((config.channels, height, width), lpips_weights).to(fabric.device)
        except Unavailable as error:
            reason = str(error)
        fitting = BATCH_PIXELS[fabric.device.type] // ((config.in_frames + horizon) * height * width)
        batch_size = batch_size or max(1, min(BATCH_CLIPS, fitting))
        advice = f"lower --batch-size (now {batch_size}), or " if batch_size > 1 else ""
        advice += f"lower --size (now {height}x{width}) or --frames (now {horizon})"
        with display, memory_advice(fabric.device, f"To use less: {advice}"):
            scores = score(
                fabric,
                model.to(fabric.device),
                clips,
                range(len(clips)),
                horizon=horizon,
                batch_size=batch_size,
                dtype=dtype,
                scale=dataset.scale,
                convention=convention,
                lpips=network,
                after_batch=lambda done, *_: display.update(done, f"scored {done:.0%}", len(clips)),
            )
        reasons = {"ssim": "it needs frames of at least 7x7 pixels", "lpips": reason}
        missing = {
            name: why for name, why in reasons.items() if scores["subsets"]["all"]["model"][name] is None
        }
        result = {"format": 1, "run": str(run), "data": str(data), "fingerprint": dataset.fingerprint}
        result |= {"split": on, "size": [height, width], "in_frames": config.in_frames, "out_frames": horizon}
        result |= {"precision": str(dtype).removeprefix("torch."), "missing": missing, **scores}
        display.say(f"\n{len(clips):,} {on} clips; {format_scores(result)}")
        if json_file and fabric.is_global_zero:
            with atomic_write(json_file) as path:
                path.write_text(json.dumps(result, indent=1, allow_nan=False) + "\n")
