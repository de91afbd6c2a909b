"""The `fastvp` command."""

import sys

import typer

from fastvp.cli import bench, doctor, evaluate, predict, train
from fastvp.ops.core.dispatch import BackendError

TRAIN_EXTRA = {"lightning", "av", "PIL", "h5py", "yaml", "tensorboard", "matplotlib", "scipy"}

app = typer.Typer(
    help="Train, score and benchmark video predictors on fused kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(train.train)
app.command("eval")(evaluate.evaluate)
app.command()(predict.predict)
app.command()(bench.bench)
app.command()(doctor.doctor)


def main() -> None:
    """Run a command. A fault in what the user gave ends with its message and no traceback."""
    try:
        app(prog_name="fastvp")
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in TRAIN_EXTRA:
            raise
        sys.exit(f"error: this command needs {error.name}. In fastvp's folder, run: pip install '.[train]'")
    except (ValueError, OSError, BackendError, MemoryError, FloatingPointError) as error:
        sys.exit(f"error: {error}")
