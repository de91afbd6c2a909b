"""Which files under a path may be footage."""

import os
from pathlib import Path

from fastvp.data.filetypes import MEDIA, is_zarr
from fastvp.data.source import natural


def list_files(path: Path) -> list[Path]:
    """Every file at or under `path`, through links, without hidden ones or those of caches and runs.

    A Zarr store counts as one file.
    """
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if not path.is_dir():
        return [path]

    def refuse(error: OSError) -> None:
        if Path(error.filename).name != "lost+found":
            raise error

    def shown(names: list[str]) -> list[str]:
        return sorted((name for name in sorted(names) if not _is_hidden(name)), key=natural)

    files: list[Path] = []
    seen = set()
    for folder, folders, names in os.walk(path, onerror=refuse, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen or "CACHEDIR.TAG" in names:
            folders.clear()
            continue
        seen.add(real)
        if is_zarr(names):
            files.append(Path(folder))
            folders.clear()
            continue
        folders[:] = [name for name in shown(folders) if not _is_run(Path(folder, name))]
        files += [Path(folder, name) for name in shown(names)]
    return files


def would_read(path: str | os.PathLike[str], file: str | os.PathLike[str]) -> bool:
    """Whether a file, once written, would count as part of some data, and so change it.

    Args:
        path: the data, as given to `open_dataset`.
        file: the file, which need not exist.
    """
    root, target = Path(path).expanduser().resolve(), Path(file).expanduser().resolve()
    if root not in target.parents:
        return root == target
    inside = target.relative_to(root)
    folders = [root / folder for folder in inside.parents[:-1]]
    skipped = any(_is_run(folder) or (folder / "CACHEDIR.TAG").exists() for folder in folders)
    return target.suffix.lower() in MEDIA and not skipped and not any(map(_is_hidden, inside.parts))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _is_run(folder: Path) -> bool:
    """Whether training wrote this folder. A simulation's own run.yaml has no data fingerprint."""
    record = folder / "run.yaml"
    return os.path.isfile(record) and b"fingerprint:" in record.read_bytes()
