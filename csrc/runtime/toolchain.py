"""Compiling the CPU libraries, and the cache of everything that is compiled at run time.

`setup.py` runs this file on its own, so it imports the standard library only.
"""

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[1]

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq")
_X86 = platform.machine().lower() in ("x86_64", "amd64")

#: The instruction sets of this architecture, and the flags that select them.
INSTRUCTION_SETS: dict[str, tuple[str, ...]] = {
    **({"avx512": _AVX512, "avx2": _AVX2} if _X86 else {}),
    "portable": (),
}
FLAGS = (
    "-std=c++17",
    "-O3",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fPIC",
    "-fvisibility=hidden",
    "-shared",
)


class BuildError(RuntimeError):
    """Native code could not be compiled or loaded. The message is one line."""


def read_sources(name: str) -> dict[str, bytes]:
    """A file of csrc/ and every header there that the file includes, directly or not."""
    found: dict[str, bytes] = {}
    waiting = [name]
    while waiting:
        file = waiting.pop()
        if file not in found:
            found[file] = (SOURCES / file).read_bytes()
            waiting += re.findall(r'^\s*#\s*include\s*"(.+?)"', found[file].decode(), re.MULTILINE)
    return found


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def library_name(name: str, isa: str) -> str:
    """The file name of a build, which changes with the sources, the flags and the platform."""
    key = digest(
        read_sources(f"{name}/{name}.cpp"), FLAGS, INSTRUCTION_SETS[isa], sys.platform, platform.machine()
    )
    return f"lib{name}-{isa}-{key}.so"


def cache_folder() -> Path:
    """The user's cache of compiled code, which may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "fastvp" / "native"


@contextmanager
def publishing(path: Path) -> Iterator[Path]:
    """Yield a private path that is renamed to `path` on success, so no process sees half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        yield draft
        draft.replace(path)


def complaint(log: str) -> str:
    """The line of a compiler's output that says the most."""
    lines = log.strip().splitlines() or ["no message"]
    return next((line for line in lines if "error" in line.lower()), lines[-1]).strip()


def _compiler() -> list[str]:
    if os.environ.get("CXX", "").strip():
        command = shlex.split(os.environ["CXX"])
        if not shutil.which(command[0]):
            raise BuildError(f"no C++ compiler: CXX names {command[0]}, which was not found")
        return command
    for name in ("g++", "clang++", "c++"):
        if shutil.which(name):
            return [name]
    raise BuildError("no C++ compiler: install g++ or clang++, or name one in CXX")


def build(name: str, isa: str, path: Path) -> None:
    """Compile `name`.cpp into the library `path`, with OpenMP if the compiler has it."""
    command = [
        *_compiler(),
        *FLAGS,
        *INSTRUCTION_SETS[isa],
        f"-I{SOURCES}",
        str(SOURCES / name / f"{name}.cpp"),
    ]
    with publishing(path) as draft:
        for threads in (["-fopenmp"], []):
            done = subprocess.run([*command, *threads, "-o", draft], capture_output=True, errors="replace")
            if done.returncode == 0:
                return
            if not re.search(r"openmp|omp\.|l(ib)?[gi]?omp", done.stderr):
                break
        raise BuildError(f"{command[0]} failed on {name}.cpp: {complaint(done.stderr)}")
