"""Time `fastvp train`, `eval` and `predict` from start to exit, on the auto and reference backends."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from fastvp.bench import results, table
from fastvp.bench.judge import relative_error
from fastvp.bench.measure import timing
from fastvp.models.checkpoint.files import load
from fastvp.models.presets import PRESETS

ROOT = Path(__file__).resolve().parents[1]
#: A preset and a frame size that it was not tuned to, by the name in the rows.
MODELS = {"mmvp": ("mmvp-ucf-mini", (144, 200)), "siam": ("siam-taxibj", (40, 56))}
BACKENDS = {"reference": "reference", "fastvp": "auto"}
#: The relative error allowed. Training amplifies rounding from step to step.
LIMITS = {"train": 0.2, "eval": 0.01, "predict": 0.02}
FRAMES = 120


def write_video(path: Path, channels: int, size: tuple[int, int]) -> None:
    """Waves that drift across the frame, as (T, C, H, W) bytes."""
    t, c, y, x = np.ogrid[:FRAMES, :channels, : size[0], : size[1]]
    np.save(path, (127 + 60 * np.sin((x + 2 * t) / 7 + c) + 60 * np.sin((y - t) / 5)).astype(np.uint8))


def run(arguments: list[str], log: Path) -> tuple[float, int]:
    """Seconds and peak resident bytes."""
    with log.open("w") as output:
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "fastvp", *arguments], stdout=output, stderr=output, cwd=ROOT
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise RuntimeError(" ".join(log.read_text().split())[-300:])
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def outcome(command: str, path: Path, size: tuple[int, int]) -> torch.Tensor:
    """What a command produced, as numbers to compare."""
    if command == "predict":
        return torch.from_numpy(np.load(path)).float()
    if command == "eval":
        return torch.tensor([json.loads(path.read_text())["subsets"]["all"]["model"]["mse"]])
    model = load(path / "last.safetensors").eval()
    shape = 1, model.config.in_frames, model.config.channels, *size
    with torch.no_grad():
        return model(torch.rand(shape, generator=torch.Generator().manual_seed(0)))


def measure(command: str, model: str, folder: Path, device: torch.device, options) -> results.Row:
    """`train` must be first: the others take the reference's run."""
    preset, size = MODELS[model]
    video, trained = folder / "video.npy", folder / "reference"
    recipe = f"--steps {options.steps} --batch-size 2 --size {size[0]}x{size[1]}"
    settings = {"train": recipe, "eval": "--no-lpips --on train", "predict": "--frames 12"}[command]
    facts = {name: dict(status="ok", dtype="float32", **results.stamp()) for name in BACKENDS}
    samples, truth = {name: [] for name in BACKENDS}, None
    for name in list(BACKENDS) * options.repeats:
        if facts[name]["status"] != "ok":
            continue
        out = folder / (name + {"train": "", "eval": ".json", "predict": ".npy"}[command])
        cache = folder / "cache"
        for stale in (out, cache):  # every run decodes the frames anew
            shutil.rmtree(stale, ignore_errors=True)
        paths = {
            "train": [preset, "--data", video, "--out", out, "--cache", cache, "--axes", "TCHW"],
            "eval": [trained, "--json", out, "--cache", cache],
            "predict": [trained, video, "--out", out],
        }[command]
        machine = ["--backend", BACKENDS[name], "--device", device.type, "--precision", "float32"]
        try:
            seconds, peak = run([command, *map(str, paths), *settings.split(), *machine], folder / "log")
        except RuntimeError as error:
            facts[name].update(status="failed", reason=str(error))
            continue
        got = outcome(command, out, size)
        truth = got if name == "reference" else truth
        if truth is None:
            facts[name].update(status="unchecked", reason="the reference did not run")
        elif (error := relative_error(got, truth)) > LIMITS[command]:
            facts[name].update(status="wrong", reason=f"the result is off by {error:.2g} of its size")
        else:
            samples[name].append(seconds)
            facts[name].update(error=error, first_call=samples[name][0])
            facts[name]["peak_bytes"] = peak if device.type == "cpu" else None
    return dict(
        workload=f"fastvp {command} {preset} {settings}",
        shapes=[list(np.load(video, mmap_mode="r").shape)],
        mode="command",
        dtype="float32",
        layout="contiguous",
        environment=results.environment(device),
        contenders={n: f | (timing(samples[n]) if f["status"] == "ok" else {}) for n, f in facts.items()},
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.commands", description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="merge each row into this file")
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--steps", type=int, default=20, help="training steps")
    parser.add_argument("--repeats", type=int, default=1, help="runs of each command on each backend")
    options = parser.parse_args()
    if min(options.steps, options.repeats) < 1:
        parser.error("--steps and --repeats must be at least 1")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if options.json:
        try:
            results.existing(options.json, results.device_name(device))
        except (ValueError, OSError) as error:
            parser.error(str(error))
    print(results.device_name(device), table.HEADER, sep="\n", flush=True)
    broken = False
    for model in options.model:
        with tempfile.TemporaryDirectory() as folder:
            preset, size = MODELS[model]
            write_video(Path(folder, "video.npy"), PRESETS[preset].config.channels, size)
            for command in LIMITS:
                name, row = (
                    f"command/{model}/{command}",
                    measure(command, model, Path(folder), device, options),
                )
                broken |= results.is_broken(row)
                if options.json:
                    results.merge(options.json, name, row)
                print(table.lines(name, row), flush=True)
    sys.exit(broken)


if __name__ == "__main__":
    main()
