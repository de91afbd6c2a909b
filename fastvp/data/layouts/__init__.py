"""Recognising what a path holds. Each layout's `find` turns a request into a source, or into None."""

import os
from pathlib import Path

from fastvp.data.layouts import footage, human, kth, mnist, pairs, ucf, ucf_clips, weather
from fastvp.data.listing import list_files
from fastvp.data.options import DataOptions
from fastvp.data.source import Request, Source
from fastvp.data.values import with_mask

_PUBLISHED = (ucf, ucf_clips, kth, mnist, pairs, weather, human)


def recognise(path: Path, channels: int, clip_length: int, options: DataOptions) -> tuple[Request, Source]:
    """A published data set where there is proof of one, and otherwise the user's own footage."""
    path = Path(os.path.abspath(path.expanduser()))
    request = Request(path, list_files(path), channels, clip_length, options)
    sources = [source for layout in _PUBLISHED if (source := layout.find(request))]
    if len(sources) > 1:
        raise ValueError(
            f"{path} holds {' and '.join(source.kind for source in sources)}; give the path of one"
        )
    source = sources[0] if sources else footage.find(request)
    source.is_field = source.is_field or options.is_field
    source.videos = [with_mask(video, options) for video in source.videos]
    for option, value in {"--axes": options.axes, "--array-key": options.array_key}.items():
        if (
            value and not source.takes_array_options
        ):  # no error, since a run carries its options to other data
            source.notes.append(f"{option} has nothing to apply to in this {source.kind}")
    return request, source
