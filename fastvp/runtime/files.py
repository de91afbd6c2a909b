"""Writing a file so that a crash leaves either the old one or the new one, and a failure names it."""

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
def naming(path: str | os.PathLike[str], *aliases: Path) -> Iterator[None]:
    """Make a failed write in the block, such as on a full disk, an OSError that names `path`.

    Args:
        path: The file that the block writes, as the user knows it.
        aliases: Temporary names of that file. An error that names any other file is left as it is.
    """
    try:
        yield
    except OSError as error:
        if error.errno is None or error.filename not in (None, *aliases, *map(os.fspath, aliases)):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a hidden path beside `path`, with its suffix. What the block writes there replaces `path`.

    If the block raises, `path` is left as it was. Missing folders are made, a symbolic link is written
    through, and a replaced file keeps its permissions. A failed write names `path`.
    """
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, "Expected a file name, and this is a folder", os.fspath(path))
    if Path(path).exists() and not Path(path).is_file():  # a device or a pipe, which a rename would destroy
        with naming(path):
            yield Path(path)
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".partial-{secrets.token_hex(6)}{Path(path).suffix}")
    try:
        with naming(path, temporary):
            temporary.touch(exist_ok=False)
            mode = (target if target.exists() else temporary).stat().st_mode
            yield temporary
            _sync(temporary, os.O_RDWR)
            with suppress(PermissionError):  # some mounts have no modes
                temporary.chmod(mode)
            os.replace(temporary, target)
    finally:
        with suppress(OSError):
            temporary.unlink()
    with suppress(OSError):  # Windows and some network file systems can't sync a folder
        _sync(target.parent, os.O_RDONLY)
