import ast
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
LAYERS = [
    {"runtime"},
    {"interfaces"},
    {"kernels", "csrc"},
    {"ops"},
    {"nn"},
    {"models", "patching"},
    {"data", "metrics"},
    {"runs"},
    {"training", "output", "diagnosis"},
    {"bench"},
    {"cli"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    upward, seen = [], set()
    for entry in (ROOT / "fastvp").iterdir():
        if entry.stem.startswith("__") or entry.name == "py.typed":
            continue
        seen.add(entry.stem)
        for path in entry.rglob("*.py") if entry.is_dir() else [entry]:
            for name in imported(path):
                package, part, *_ = [*name.split("."), ""]
                if package == "fastvp" and LEVEL.get(part, len(LAYERS)) > LEVEL[entry.stem]:
                    upward.append(f"{path.relative_to(ROOT)} imports {name}")
    assert seen == set(LEVEL)
    assert upward == []


def test_core_needs_no_extra_and_no_triton():
    script = """
import sys
for name in "triton lightning av PIL h5py yaml matplotlib lpips scipy tensorboard".split():
    sys.modules[name] = None
import torch, fastvp, fastvp.cli
model = fastvp.create_model("mmvp-ucf-mini", width=4)
model(torch.rand(1, 4, 3, 64, 64)).sum().backward()
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)
