"""The files of one `predict`: none of them is an input, and none replaces an old file until all are written."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from torch import Tensor

from fastvp.data import would_read
from fastvp.output.formats import Display, sequence_writer, write_png
from fastvp.runtime.files import atomic_write


class Outputs(ExitStack):
    """A `with` block that collects temporary files, and puts them in place if it ends without an error.

    Args:
        source: The input, which no output may be or lie in.
        footage: The data that the run was trained on, which a new file must not join.
    """

    def __init__(self, source: Path, footage: Path | None) -> None:
        super().__init__()
        self._source, self._footage = source, footage
        self._taken: set[Path] = set()

    def check(self, path: Path) -> None:
        """Refuse a path that is taken, or that would change the input or the training data."""
        real, source = path.resolve(), self._source
        if real in self._taken:
            raise ValueError(f"two outputs would go to {path}; give each its own name")
        inside = source.resolve() in (*real.parents, *(path.parent.resolve() / path.name).parents)
        if inside or (path.exists() and source.exists() and path.samefile(source)):
            raise ValueError(f"{path} is {'in ' if inside else ''}the input; write it somewhere else")
        if self._footage and would_read(self._footage, path):
            raise ValueError(
                f"{path} would become part of the run's training data, {self._footage}; write it somewhere else"
            )

    def add(self, path: Path) -> Path:
        """The temporary file to write for `path`."""
        self.check(path)
        self._taken.add(path.resolve())
        return self.enter_context(atomic_write(path))

    def write_frames(self, out: Path, frames: Iterable[tuple[str, Tensor]], display: Display) -> list[Path]:
        """Write frames as they come, and return the files that they went to.

        Args:
            out: The file. Its suffix names the format.
            frames: Each (C, H, W), after the ending that its file's name gets if it is a PNG.
            display: How they are shown.
        """
        if out.suffix.lower() != ".png":
            with sequence_writer(self.add(out), display) as write:
                for _, frame in frames:
                    write(frame)
            return [out]
        files = []
        for ending, frame in frames:
            files.append(out.with_stem(out.stem + ending))
            write_png(self.add(files[-1]), frame, display)
        return files
