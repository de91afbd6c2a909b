"""`fastvp train`."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from fastvp.cli import options as shared
from fastvp.cli.running import Backend, Device, given_data_options, option


def train(
    context: typer.Context,
    preset: Annotated[
        str, typer.Argument(metavar="PRESET", help="A model and its recipe, such as mmvp-ucf.")
    ],
    data: Annotated[Path, typer.Option(metavar="PATH", help="A video, a folder, an array or a data set.")],
    out: Annotated[Path, typer.Option(metavar="RUN", help="The run's folder.")],
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the run in --out, if it has one.")
    ] = False,
    steps: Annotated[int | None, option("Recipe", "Steps to train, in place of epochs.", "N")] = None,
    epochs: Annotated[int | None, option("Recipe", "Passes over the training clips.", "N")] = None,
    size: Annotated[str | None, option("Recipe", "Frames are resized to this.", "HxW")] = None,
    batch_size: Annotated[int | None, option("Recipe", "Clips a step, over all processes.", "N")] = None,
    accumulate: Annotated[int | None, option("Recipe", "Split each batch into N passes.", "N")] = None,
    lr: Annotated[float | None, option("Recipe", "The peak learning rate.", "RATE")] = None,
    seed: Annotated[int | None, option("Recipe", "Of the weights, order and augmentation.", "N")] = None,
    precision: Annotated[str | None, option("Recipe", "auto, float32 or bfloat16.", "DTYPE")] = None,
    recompute: Annotated[
        bool | None, option("Recipe", "Trade time for memory, with the same results (MMVP).")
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
    split: shared.Split = None,
    split_seed: shared.SplitSeed = None,
    lists: shared.Lists = None,
    cache: shared.Cache = None,
) -> None:
    """Train a preset on a video, a folder of videos or frames, arrays, or a known data set."""
    from fastvp.data import open_dataset
    from fastvp.ops.core import dispatch
    from fastvp.runs.folder import Record, RunFolder
    from fastvp.runs.settings import Settings, gather
    from fastvp.runtime.devices import algorithms
    from fastvp.runtime.memory import memory_advice
    from fastvp.training.loop import Training
    from fastvp.training.processes import launch, on_first

    settings = Settings.of(preset)
    given = {
        "steps": steps,
        "epochs": epochs,
        "size": size,
        "batch_size": batch_size,
        "accumulate": accumulate,
    }
    given |= {"seed": seed, "precision": precision, "deterministic": deterministic}
    changes = gather(config, assignments or [], {**given, "lr": lr, "model.recompute": recompute})
    folder = RunFolder(out)

    with dispatch.backend(backend), launch(device) as fabric, ExitStack() as stack:

        def claim() -> Record | None:
            stack.enter_context(folder.lock())
            return folder.previous(resume)

        previous = on_first(fabric, claim)
        if previous and previous.settings.preset != preset:
            raise ValueError(f"can't resume {out} as {preset}: its preset is {previous.settings.preset}")
        settings = (previous.settings if previous else settings).override(changes)
        settings = replace(settings, data=given_data_options(context, settings.data))
        if previous:
            previous.check_resumes(settings)
        model = settings.model
        dataset = open_dataset(
            data,
            in_frames=model.in_frames,
            out_frames=model.out_frames,
            channels=model.channels,
            size=settings.recipe.size,
            options=settings.data,
        )
        fabric.print(dataset.describe(), flush=True)
        record = Record(settings, str(data.absolute()), dataset.fingerprint, dataset.scale)
        if record.fingerprint != on_first(fabric, lambda: (previous or record).fingerprint):
            other = f"the run's, which was {previous.path}" if previous else "the first process's"
            raise ValueError(f"the data in {data} is not {other}: the frames or their split differ")

        with (
            algorithms(settings.recipe.deterministic),
            memory_advice(fabric.device, settings.memory_advice()),
        ):
            training = Training(fabric, folder, settings, dataset, graphs)
            if previous:
                training.resume()
            on_first(fabric, lambda: folder.begin(record))
            training.run(save_every)
