"""`fastvp export`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from fastvp.cli.running import Run, option

FORMATS = ("onnx", "authors", "fastvp")
#: The longest rollout in one graph, which holds a copy of the network for each pass.
MOST_PASSES = 32


def export(
    run: Run,
    to: Annotated[
        str, typer.Option(metavar="FORMAT", help="onnx, authors (the MMVP authors' .pth) or fastvp.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The file to write.")],
    frames: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Frames that the ONNX graph predicts.")
    ] = None,
    ema: Annotated[
        bool, option("Other checkpoints", "Take the EMA weights of a file that holds both.", None, "--ema")
    ] = False,
    img_range: Annotated[
        int | None, option("Other checkpoints", "The authors' --img_range, if it can't be told.", "1|255")
    ] = None,
    preset: Annotated[
        str | None, option("Other checkpoints", "The model of a bare state dict.", "NAME", "--preset")
    ] = None,
) -> None:
    """Write a model as ONNX, for the MMVP authors' code, or in fastvp's own format."""
    from fastvp.models.checkpoint.files import find_checkpoint, load, save
    from fastvp.models.export.authors import export_authors
    from fastvp.models.export.onnx import export_onnx

    to = to.strip().lower()
    if to not in FORMATS:
        raise ValueError(f"--to must be one of {', '.join(FORMATS)}; got {to!r}")
    if frames and to != "onnx":
        raise ValueError("--frames is for --to onnx")
    model = load(run, config=preset, ema=ema, img_range=img_range)
    of_a_run = out.name in ("run.yaml", *(f"{name}.safetensors" for name in ("best", "last", "resume")))
    if out.exists() and (
        out.samefile(find_checkpoint(run)) or (of_a_run and out.with_name("run.yaml").exists())
    ):
        raise ValueError(f"{out} is the checkpoint itself, or part of a run; write it somewhere else")
    config = model.config
    if to == "onnx":
        if (frames or 0) > MOST_PASSES * config.out_frames:
            raise ValueError(
                f"--frames is at most {MOST_PASSES * config.out_frames} for this model; "
                "for a longer rollout, feed the graph's output back in"
            )
        print("tracing the model with free sizes, which can take a few minutes", file=sys.stderr)
        error = export_onnx(model, out, frames)
        shapes = [
            f"(batch, {n}, {config.channels}, height, width)"
            for n in (config.in_frames, frames or config.out_frames)
        ]
        print(f"wrote {out}: {' -> '.join(shapes)}")
        print(f"onnxruntime agrees with PyTorch to {error:.0e} at three other sizes")
    elif to == "authors":
        options = export_authors(model, out)
        print(f"wrote {out}, for the authors' main.py --resume with n_channel = {config.channels}, and:")
        print(options)
    else:
        save(model, out)
        print(f"wrote {out}")
