"""What is known about the kernels on one card, in a file that many processes share."""

import functools
import importlib.metadata
import json
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import filelock
import torch

from fastvp.csrc.runtime import toolchain
from fastvp.runtime.torch_private import driver_version

#: Another process's check takes seconds. One that takes this long has hung, and is not waited for.
_PATIENCE = 120


@dataclass(frozen=True)
class Failure:
    """A check that failed, and the kernels in it that its operator had not proven before."""

    operator: str
    tiles: str
    suspects: dict[str, str]  # each kernel's name, by the digest of its binary
    fault: str
    fatal: bool = False

    def rules_out(self, binaries: set[str]) -> bool:
        """Another candidate may share the innocent among the suspects, but is not risked on a crash."""
        return bool(binaries & self.suspects.keys()) if self.fatal else binaries >= self.suspects.keys()

    def __str__(self) -> str:
        return f"{' or '.join(sorted(set(self.suspects.values())))} with {self.tiles} {self.fault}"


def cache_folder() -> Path:
    return toolchain.cache_folder().parent


def card_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "Triton's interpreter"


def package_version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def environment(device: torch.device) -> dict[str, object]:
    """Everything that could change a binary or how it runs."""
    package = Path(__file__).parents[2]
    files = [path for name in ("ops", "kernels", "csrc") for path in sorted((package / name).rglob("*.*"))]
    sources = [path.read_bytes() for path in files if path.suffix in (".py", ".cu", ".h")]
    driver: list[object] = [driver_version()] if device.type == "cuda" else []
    with suppress(OSError):
        driver.append(Path("/proc/driver/nvidia/version").read_text().partition("\n")[0])
    packages = "triton", "pytorch-triton", "cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12"
    switches = [name for name in sorted(os.environ) if name.startswith(("TRITON_", "PTXAS_", "DISABLE_"))]
    return {
        "card": card_name(device),
        "driver": driver,
        "torch": str(torch.__version__),
        **{name: package_version(name) for name in packages},
        "compiler": os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"),
        "switches": {name: os.environ[name] for name in switches if not name.endswith(("_DIR", "_HOME"))},
        "sources": toolchain.digest(sources),
    }


class Verdicts:
    """One environment's file. If it can't be written, this process keeps its verdicts to itself.

    Attributes:
        passed: For each operator, the name of each kernel that it has proven, by the digest of its binary.
        failures: The checks that failed.
        timings: What first use timed, in the format of a tuning table.
    """

    def __init__(self, device: torch.device) -> None:
        self.environment = environment(device)
        self.path = cache_folder() / "verdicts" / f"{toolchain.digest(self.environment)}.json"
        self.passed: dict[str, dict[str, str]] = {}
        self.failures: list[Failure] = []
        self.timings: dict[str, dict[str, float]] = {}
        self._threads, self._shared = threading.RLock(), False
        self._read(locked=False)

    def _read(self, locked: bool) -> None:
        with suppress(OSError, ValueError, KeyError, TypeError):  # a damaged file costs only a new check
            stored = json.loads(self.path.read_bytes())
            # Whoever has the lock and finds a check under way knows that its process died.
            failures = [Failure(**each) for each in stored["failures"] + stored["under way"] * locked]
            self.passed, self.failures, self.timings = (
                dict(stored["passed"]),
                failures,
                dict(stored["timings"]),
            )

    def write(self, *under_way: Failure) -> None:
        """Store the verdicts, and what is to be believed if this process dies before it writes again."""
        stored = {"environment": self.environment, "passed": self.passed, "timings": self.timings}
        stored |= {"failures": list(map(asdict, self.failures)), "under way": list(map(asdict, under_way))}
        if self._shared:
            try:
                with toolchain.publishing(self.path) as draft:
                    draft.write_text(json.dumps(stored, indent=1))
            except OSError:
                self._shared = False

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Take in what other processes have found, keep them waiting, and store the changes at the end."""
        with self._threads, ExitStack() as stack:
            self._shared = False
            with suppress(OSError, NotImplementedError):  # read-only, without locks, or hung
                self.path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(self.path.with_suffix(".lock"), _PATIENCE))
                self._shared = True
                self._read(locked=True)
            try:
                yield
            finally:
                self.write()

    def proven(self) -> dict[str, str]:
        """Every kernel that has passed in some operator."""
        return {key: name for kernels in self.passed.values() for key, name in kernels.items()}

    def against(self, binaries: set[str]) -> Failure | None:
        return next((failure for failure in self.failures if failure.rules_out(binaries)), None)

    def forget(self) -> None:
        with self.updating():
            self.passed, self.failures, self.timings = {}, [], {}


@functools.cache
def verdicts_of(device: torch.device) -> Verdicts:
    return Verdicts(device)
