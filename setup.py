"""Builds the CPU libraries where it can. One that fails is built on first use, or PyTorch runs its ops."""

import os
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

toolchain = runpy.run_path("csrc/runtime/toolchain.py")


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class BuildLibraries(build_ext):
    def run(self) -> None:
        if self.editable_mode:  # the sources may change, so they are built on first use
            return
        folder = Path(self.build_lib, "fastvp", "csrc")
        jobs = {
            folder / toolchain["library_name"](source.stem, isa): (source.stem, isa)
            for isa in toolchain["INSTRUCTION_SETS"]
            for source in sorted(Path("csrc").glob("*/*.cpp"))
        }
        for stale in set(folder.glob("*.so")) - set(jobs):
            stale.unlink()
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            builds = [
                pool.submit(toolchain["build"], *job, path) for path, job in jobs.items() if not path.exists()
            ]
        for build in builds:
            if build.exception():
                self.warn(f"a CPU library was left out: {build.exception()}")


class PlatformWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]  # the libraries use nothing of Python's or PyTorch's


# In the checkout these two are links, which an sdist does not carry.
LINKED = {"fastvp.kernels": "kernels", "fastvp.csrc": "csrc"}
FAMILIES = [f"{name}.{family}" for name, folder in LINKED.items() for family in find_packages(folder)]

setup(
    distclass=NativeDistribution,
    cmdclass={"build_ext": BuildLibraries, "bdist_wheel": PlatformWheel},
    packages=sorted({*find_packages(include=["fastvp*"]), *LINKED, *FAMILIES}),
    package_dir=LINKED,
    package_data={"fastvp": ["py.typed"], "fastvp.ops.core": ["tuned/*.json"], "": ["*.h", "*.cpp", "*.cu"]},
)
