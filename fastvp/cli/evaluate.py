"""`fastvp eval`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from fastvp.cli import options as shared
from fastvp.cli.running import Backend, Device, Frames, Precision, Size, given_data_options, option


def evaluate(
    context: typer.Context,
    runs: Annotated[
        list[Path],
        typer.Argument(metavar="RUN...", help="Run folders or checkpoints. Several are put in one table."),
    ],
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
    frame_stride: shared.FrameStride = None,
    scene_cuts: shared.SceneCuts = None,
    frame_order: shared.FrameOrder = None,
    mask_missing: shared.MaskMissing = None,
    split: shared.Split = None,
    split_seed: shared.SplitSeed = None,
    lists: shared.Lists = None,
    cache: shared.Cache = None,
) -> None:
    """Score a model per predicted step and per difficulty, or compare several, beside repeating the last frame."""
    from fastvp.metrics import format_comparison, format_scores
    from fastvp.metrics.scorer import find_convention
    from fastvp.ops.core import dispatch
    from fastvp.runs.trained import check_horizon, open_trained
    from fastvp.runtime.files import atomic_write
    from fastvp.runtime.precision import choose_dtype
    from fastvp.training.processes import launch
    from fastvp.training.progress import Display
    from fastvp.training.scoring import Scoring
    from fastvp.training.unseen import Entry, common_data, open_unseen

    find_convention(convention)
    on = on.lower()
    if on not in ("test", "val", "train"):
        raise ValueError(f"--on is test, val or train; got {on!r}")
    if json_file and (json_file.is_dir() or (json_file.is_file() and json_file.suffix.lower() != ".json")):
        raise FileExistsError(f"--json replaces only a .json file, and {json_file} exists")
    opened = {run: open_trained(run, size) for run in runs}
    entries = [
        Entry(run, trained, given_data_options(context, trained.options)) for run, trained in opened.items()
    ]
    data = data or common_data(entries)
    horizon = frames or min(trained.model.config.out_frames for trained in opened.values())
    check_horizon(horizon)

    with dispatch.backend(backend), launch(device) as processes:
        display = Display(processes.is_first)
        dtype = choose_dtype(precision, processes.device)
        scoring = Scoring(processes, on, horizon, dtype, convention, lpips, lpips_weights, batch_size)
        datasets = open_unseen(entries, data, horizon, on)
        for summary in dict.fromkeys(dataset.describe() for dataset in datasets):
            display.say(summary)
        results = []
        for entry, dataset in zip(entries, datasets, strict=True):
            record = entry.trained.record
            if record and record.fingerprint != dataset.fingerprint:
                display.say(f"{entry.path}: this is not the run's own data and split")
            names = {"format": 1, "run": str(entry.path), "data": str(data)}
            results.append(names | scoring.run(entry.trained.model, dataset))
        if len(results) == 1:
            heading, table = f"{len(datasets[0].require(on)):,} {on} clips", format_scores(results[0])
        else:
            heading, table = f"{on} clips, means up to frame +{horizon}", format_comparison(results)
        display.say(f"\n{heading}; {table}")
        if json_file and processes.is_first:
            content = results[0] if len(results) == 1 else {"format": 1, "runs": results}
            with atomic_write(json_file) as path:
                path.write_text(json.dumps(content, indent=1, allow_nan=False) + "\n")
