"""Recognising what a path holds. Each layout's `find` turns a request into a source, or into None."""

import os
from pathlib import Path

from fastvp.data.layouts import footage, human, kth, mnist, taxibj, ucf, ucf_clips, weather
from fastvp.data.listing import list_files
from fastvp.data.options import DataOptions
from fastvp.data.source import Request, Source

_PUBLISHED = (ucf, ucf_clips, kth, mnist, taxibj, weather, human)


def recognise(path: Path, channels: int, clip_length: int, options: DataOptions) -> tuple[Request, Source]:
    """A published data set where its names are found, and otherwise the user's own footage."""
    path = Path(os.path.abspath(path.expanduser()))
    request = Request(path, list_files(path), channels, clip_length, options)
    sources = [source for layout in _PUBLISHED if (source := layout.find(request))]
    if len(sources) > 1:
        raise ValueError(
            f"{path} holds {' and '.join(source.kind for source in sources)}; give the path of one"
        )
    return request, sources[0] if sources else footage.find(request)
