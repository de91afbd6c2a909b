"""`fastvp train`."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated

import typer

from fastvp.cli import options as shared
from fastvp.cli.running import Backend, Device, option


def train(
    context: typer.Context,
    preset: Annotated[
        str, typer.Argument(metavar="PRESET", help="A model and its recipe, such as mmvp-ucf.")
    ],
    data: Annotated[Path, typer.Option(metavar="PATH", help="A video, a folder, an array or a data set.")],
    out: Annotated[Path, typer.Option(metavar="RUN", help="The run's folder.")],
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the run in --out, if it has one. More steps extend it.")
    ] = False,
    init: Annotated[
        Path | None, typer.Option(metavar="CHECKPOINT", help="Start from this run's or checkpoint's model.")
    ] = None,
    fast: Annotated[
        bool, option("Recipe", "Learn in fewer steps than the published recipe, with Muon.", None, "--fast")
    ] = False,
    steps: Annotated[int | None, option("Recipe", "Steps to train, in place of epochs.", "N")] = None,
    epochs: Annotated[int | None, option("Recipe", "Passes over the training clips.", "N")] = None,
    size: Annotated[str | None, option("Recipe", "Frames are resized to this. Or 'native'.", "HxW")] = None,
    crop: Annotated[str | None, option("Recipe", "Train on random windows of this size.", "HxW")] = None,
    loss: Annotated[
        str | None, option("Recipe", "mse, l1, charbonnier, log-mse, ssim, or a sum: 'l1+0.2*ssim'.", "NAME")
    ] = None,
    rollout: Annotated[int | None, option("Recipe", "Train on N predicted frames, fed back in.", "N")] = None,
    batch_size: Annotated[int | None, option("Recipe", "Clips a step, over all processes.", "N")] = None,
    accumulate: Annotated[int | None, option("Recipe", "Split each batch into N passes.", "N")] = None,
    lr: Annotated[float | None, option("Recipe", "The peak learning rate.", "RATE")] = None,
    seed: Annotated[int | None, option("Recipe", "Of the weights, order and augmentation.", "N")] = None,
    precision: Annotated[str | None, option("Recipe", "auto, float32 or bfloat16.", "DTYPE")] = None,
    recompute: Annotated[
        bool | None, option("Recipe", "Trade time for memory, with the same results.")
    ] = None,
    deterministic: Annotated[bool | None, option("Recipe", "The same bits on every run on a GPU.")] = None,
    config: Annotated[Path | None, option("Recipe", "A YAML file of settings.", "FILE")] = None,
    assignments: Annotated[
        list[str] | None,
        option("Recipe", "Any setting, such as model.width=16. Repeatable.", "NAME=VALUE", "--set"),
    ] = None,
    device: Device = "auto",
    backend: Backend = "auto",
    graphs: Annotated[bool, option("Machine", "Replay the step as CUDA graphs where they help.")] = True,
    save_every: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Steps between saves. Default: by time.", rich_help_panel="Machine"
        ),
    ] = None,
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
    """Train a preset on a video, a folder of videos or frames, arrays, or a known data set."""
    from fastvp.data import DataOptions
    from fastvp.ops.core import dispatch
    from fastvp.runs.recipes import Recipe
    from fastvp.runs.settings import Settings, typed_settings
    from fastvp.training.fit import fit

    options = {
        field.name: context.params.get(field.name) for field in (*fields(Recipe), *fields(DataOptions))
    }
    Settings.of(preset.lower()).check_names(typed_settings(assignments or [], {}))
    settings = typed_settings(assignments or [], options | {"model.recompute": recompute})
    settings |= {"device": device, "graphs": graphs, "save_every": save_every}
    with dispatch.backend(backend):
        fit(preset, data, out=out, resume=resume, fast=fast, config=config, **settings)
