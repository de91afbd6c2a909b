"""The `fastvp` command."""

import signal
import sys
from collections import Counter
from typing import Any

import typer
from safetensors import SafetensorError
from typer.core import TyperCommand

from fastvp.cli import bench, doctor, evaluate, export, predict, train, tune
from fastvp.ops.core.dispatch import BackendError

#: The modules that each extra of the package brings.
EXTRAS = {
    "train": {
        *("lightning", "av", "PIL", "h5py", "yaml", "tensorboard", "matplotlib", "scipy"),
        *("xarray", "netCDF4", "zarr", "tifffile", "imagecodecs"),
    },
    "export": {"onnx", "onnx_ir", "onnxruntime", "onnxscript"},
}
_USER_FAULTS = (ValueError, OSError, BackendError, MemoryError, FloatingPointError, SafetensorError)


class _Command(TyperCommand):
    """Refuses an option that takes one value and is given two, of which the parser would keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given: list[Any] = self.make_parser(ctx).parse_args(list(args))[2]
        for option, count in Counter(given).items():
            if count > 1 and not (option.multiple or (option.is_flag and not option.secondary_opts)):
                raise ValueError(f"{option.opts[0]} is given {count} times, and takes one value")
        return super().parse_args(ctx, args)


app = typer.Typer(
    help="Train, score and benchmark video predictors on fused kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command(cls=_Command)(train.train)
app.command("eval", cls=_Command)(evaluate.evaluate)
app.command(cls=_Command)(predict.predict)
app.command(cls=_Command)(export.export)
app.command(cls=_Command)(bench.bench)
app.command(cls=_Command)(tune.tune)
app.command(cls=_Command)(doctor.doctor)


def _stop(number: int, _: object) -> None:
    """Leave through every `finally`, which removes temporary files. A second signal must not cut that short."""
    if not isinstance(sys.exception(), SystemExit):
        raise SystemExit(128 + number)


def main() -> None:
    """Run a command. A fault in what the user gave ends with its message and no traceback."""
    stops = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]
    stops = [number for number in stops if signal.getsignal(number) == signal.SIG_DFL]  # nohup ignores SIGHUP
    try:
        for number in stops:
            signal.signal(number, _stop)
        app(prog_name="fastvp")
    except ModuleNotFoundError as error:
        for extra, modules in EXTRAS.items():
            if (error.name or "").partition(".")[0] in modules:
                advice = f"In fastvp's folder, run: pip install '.[{extra}]'"
                sys.exit(f"error: this command needs {error.name}. {advice}")
        raise
    except _USER_FAULTS as error:
        sys.exit(f"error: {error}")
    finally:
        for number in stops:
            signal.signal(number, signal.SIG_DFL)
