"""A pytest plugin for a GPU machine that has only the core dependencies.

A test that needs a missing extra is skipped. `--gpu-only` keeps the tests that use the GPU: those marked `gpu` or
given the `device` fixture.
"""

import re

import pytest

#: The import names of the `train`, `export` and `dev` extras.
EXTRAS = {
    *(
        "lightning",
        "av",
        "scipy",
        "PIL",
        "h5py",
        "yaml",
        "tensorboard",
        "matplotlib",
        "lpips",
        "xarray",
        "netCDF4",
    ),
    *(
        "zarr",
        "tifffile",
        "onnx",
        "onnxscript",
        "onnxruntime",
        "skimage",
        "skvideo",
        "huggingface_hub",
        "cv2",
        "imagecodecs",
    ),
}


def pytest_addoption(parser):
    parser.addoption("--gpu-only", action="store_true", help="run only the tests that use the GPU")


def pytest_collection_modifyitems(config, items):
    if config.option.gpu_only:
        items[:] = [item for item in items if item.get_closest_marker("gpu") or "device" in item.fixturenames]


def skip_if_extra_is_missing(report):
    """The report, as a skip if it failed for want of an extra."""
    missing = report.failed and re.search(r"No module named '(\w+)", str(report.longrepr))
    if missing and missing[1] in EXTRAS:
        report.outcome, report.longrepr = "skipped", (report.nodeid, 0, f"needs {missing[1]}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return skip_if_extra_is_missing((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return skip_if_extra_is_missing((yield))
