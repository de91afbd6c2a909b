"""Writing a file so that a crash leaves either the old one or the new one."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a hidden path beside `path`, with its suffix. What the block writes there replaces `path`.

    If the block raises, `path` is left as it was. Missing folders are made, a symbolic link is written
    through, and a replaced file keeps its permissions.
    """
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, "Expected a file name, and this is a folder", os.fspath(path))
    if Path(path).exists() and not Path(path).is_file():  # a device or a pipe, which a rename would destroy
        yield Path(path)
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".partial-{secrets.token_hex(6)}{Path(path).suffix}")
    try:
        temporary.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        mode = (target if target.exists() else temporary).stat().st_mode
        yield temporary
        _sync(temporary, os.O_RDWR)
        with suppress(PermissionError):  # some mounts have no modes
            temporary.chmod(mode)
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)
    with suppress(OSError):  # Windows and some network file systems can't sync a folder
        _sync(target.parent, os.O_RDONLY)
