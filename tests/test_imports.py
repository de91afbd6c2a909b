import ast
import re
import subprocess
import sys
from importlib.util import resolve_name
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


def imported(path, root=ROOT):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = ".".join(path.relative_to(root).parts[:-1])
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_relative_imports_are_seen(tmp_path):
    path = tmp_path / "fastvp" / "ops" / "core" / "planted.py"
    path.parent.mkdir(parents=True)
    path.write_text("from ...cli import app\nfrom ... import training\nfrom . import checks")
    assert list(imported(path, tmp_path)) == ["fastvp.cli.app", "fastvp.training", "fastvp.ops.core.checks"]


def test_private_names_of_pytorch_stay_in_one_module():
    sources = [path for name in ("fastvp", "kernels", "csrc") for path in (ROOT / name).rglob("*.py")]
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]")
    users = {path.name for path in sources if private.search(path.read_text(encoding="utf-8"))}
    assert users == {"torch_private.py"}


def test_every_family_has_the_same_name_in_every_tree():
    def folders(tree):
        return {path.parent.name for path in (ROOT / tree).glob("*/*.py")} - {"core", "runtime"}

    families = folders("fastvp/ops")
    assert folders("kernels") | folders("csrc") <= families == folders("tests/ops")
    for name in ("reference.py", "samples.py"):
        assert {path.parent.name for path in (ROOT / "fastvp/ops").glob(f"*/{name}")} - {"core"} == families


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
extras = "lightning xarray netCDF4 zarr tifffile onnx av PIL h5py yaml matplotlib lpips scipy tensorboard"
for name in ["triton", *extras.split()]:
    sys.modules[name] = None
import torch, fastvp, fastvp.cli
model = fastvp.create_model("mmvp-ucf-mini", width=4)
model(torch.rand(1, 4, 3, 64, 64)).sum().backward()
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)
