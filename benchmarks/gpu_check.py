"""Check fastvp on a GPU, offline and straight from a checkout. Without a GPU the stages run on the CPU.

With no STAGE, the default ones run, within 9 minutes together. A named stage is stopped after 8 minutes. The
next stage runs whatever became of the last.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.stages import ROOT, Stage, note, run_all

STAGE_LIMIT, DEFAULT_LIMIT = 470, 520  # seconds, which leave time to start and to stop
PRESETS = ["mmvp-ucf", "siam-mnist", "siam-human"]


def stages(out: Path) -> dict[str, Stage]:
    """Every stage, in order. The default ones are those with reserved time."""
    python = [sys.executable, "-m"]
    alone = [*python, "pytest", "-v", "--tb=short", "-p", "no:cacheprovider", "-p", "benchmarks.gpu_tests"]
    pytest = [*alone, "-n", str(max(1, min(12, (os.cpu_count() or 1) * 3 // 4))), "-m", "not huge"]
    results = ["--json", str(out / "results.json")]
    bench = [*python, "fastvp", "bench", *results]

    def sanitize(tool: str, tests: str, reserved: int = 0) -> Stage:
        """Every kernel, forward and backward. Without the caching allocator each tensor has bounds of its own."""
        sanitizer = f"compute-sanitizer --tool {tool} --target-processes all --error-exitcode 1".split()
        sanitizer += ["--report-api-errors", "no"]  # PyTorch probes the driver with calls that may fail
        command = [
            *sanitizer,
            *pytest,
            "-m",
            "gpu and not huge",
            "-k",
            tests,
            "tests/contract/test_values.py",
        ]
        return Stage(command, "sanitizer.log", reserved, (("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"),))

    steps = [f"step/{preset}" for preset in PRESETS]
    headline = [*steps, "infer/mmvp-ucf/512"]
    layers = ["compose/*", "motion_matrices/*", "inception/*", "pair/*", "rrdb/*", "predictor/*"]
    large = ["step/mmvp-ucf/batch-*", "step/mmvp-ucf/1024", "infer/mmvp-ucf/1080p"]
    return {
        "tests": Stage([*pytest, "--gpu-only", "tests"], "tests.log", 140),
        "tune": Stage([*python, "fastvp", "tune", *PRESETS, "--out", str(out)], "tune.log", 140),
        "steps": Stage([*bench, *headline], "bench.log", 120),
        "sanitizer": sanitize("memcheck", "test_float32 or test_variant or test_16_bits", 100),
        "huge": Stage([*alone, "-m", "huge", "tests"], "tests.log"),
        "profile": Stage([*python, "benchmarks.profile_step", *steps], "profile.log"),
        "layers": Stage([*bench, *layers], "bench.log"),
        "models": Stage([*bench, "step/*", "infer/*", "stream/*"], "bench.log"),
        "compiled": Stage([*bench, "--full", *headline], "bench.log"),
        "compiled-large": Stage([*bench, "--full", *large], "bench.log"),
        "hosts": Stage([*bench, "host/*"], "bench.log"),
        "small": Stage(bench, "bench.log"),
        "sweep": Stage([*bench, "sweep/*"], "bench.log"),
        "commands": Stage([*python, "benchmarks.commands", *results], "bench.log"),
        "races": sanitize("racecheck", "test_float32 or test_16_bits"),
        "doctor": Stage([*python, "fastvp", "doctor"], "tests.log"),
        "suite": Stage([*pytest, "tests"], "tests.log"),
    }


def main() -> None:
    listing = ", ".join(name + "*" * bool(stage.reserved) for name, stage in stages(Path()).items())
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"{listing} (* runs by default)")
    parser.add_argument("--out", type=Path, default=ROOT / "runs" / "gpu-check", help="the output's folder")
    parser.add_argument("--limit", type=int, default=STAGE_LIMIT, metavar="SECONDS", help="for each stage")
    options = parser.parse_args()
    out = options.out.resolve()
    known = stages(out)
    if unknown := [name for name in options.stages if name not in known]:
        parser.error(f"there is no stage {unknown[0]!r}; choose from {', '.join(known)}")
    probe = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else 'no GPU')"
    device = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True).stdout.strip()
    note(out, f"{device or 'PyTorch does not start'}; output in {out}")
    if options.stages:
        sys.exit(not run_all({name: known[name] for name in options.stages}, out, each=options.limit))
    default = {name: stage for name, stage in known.items() if stage.reserved}
    sys.exit(not run_all(default, out, DEFAULT_LIMIT, options.limit))


if __name__ == "__main__":
    main()
