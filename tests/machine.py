"""Telling a backend that this machine lacks from one that is broken."""

import re
from contextlib import contextmanager

import pytest

from fastvp.ops.core.dispatch import BackendError

LACKING = re.compile(
    r"Triton is not installed|no C\+\+ compiler|cuda-bindings|runs on the CPU|need compute capability"
)


@contextmanager
def skip_if_lacking():
    """Skip the test if a backend is refused for want of a tool or a device. Any other refusal fails it."""
    try:
        yield
    except BackendError as error:
        if LACKING.search(str(error)):
            pytest.skip(str(error))
        raise
    except Exception as error:
        if type(error).__name__ == "InterpreterError" and "only 0-dimensional arrays" in str(error):
            pytest.skip("Triton 3.6's interpreter needs NumPy before 2.4")
        raise
