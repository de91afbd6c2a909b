import os
import subprocess
import sys
from pathlib import Path

import pytest

from fastvp.csrc.runtime import cpu

BELOW = {"avx512": ["avx2", "default"], "avx2": ["default"], "portable": []}


@pytest.mark.parametrize("capability", BELOW[cpu.instruction_set()])
def test_lower_instruction_sets_keep_the_contract(capability):
    run = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            "tests/contract/test_values.py",
            "-k",
            "native and cpu",
        ],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "ATEN_CPU_CAPABILITY": capability},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-4000:]
