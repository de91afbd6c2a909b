"""The papers' figures: frames beside targets with error maps, and MMVP's motion heat map."""

import io
from pathlib import Path

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from fastvp.models.base import PatchMotion
from fastvp.output.pictures import Limits, spread, to_pictures
from fastvp.runtime.files import naming

FORMATS = (".png", ".pdf", ".svg", ".jpg", ".jpeg")
MOST_COLUMNS, MOST_HEAT_MAPS = 10, 4
PANEL_INCHES = 2.0


def check_figure(option: str, path: Path) -> None:
    """Require a suffix that a figure can be saved under."""
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"{option} must end in {', '.join(FORMATS)}; got {path}")


def _grid(rows: int, columns: int, picture: np.ndarray) -> tuple[Figure, np.ndarray]:
    """Hidden panels of a picture's shape, with about a dot for each of its pixels."""
    height, width = picture.shape[:2]
    aspect = min(3.0, max(0.4, height / width))
    size = (columns * PANEL_INCHES + 1.3, rows * (PANEL_INCHES * aspect + 0.35) + 0.1)
    figure = Figure(size, dpi=min(300, max(120, width / PANEL_INCHES)), layout="compressed")
    panels = figure.subplots(rows, columns, squeeze=False)
    for panel in panels.flat:
        panel.set(xticks=[], yticks=[], visible=False)
    return figure, panels


def _show(panel: Axes, picture: np.ndarray, title: str) -> None:
    panel.set_visible(True)
    panel.imshow(picture)
    panel.set_title(title, fontsize=9)


def _save(figure: Figure, path: Path) -> None:
    content = io.BytesIO()  # on a full disk, Matplotlib's PDF writer fails with an AttributeError
    figure.savefig(content, format=path.suffix[1:].lower(), dpi=figure.dpi)
    with naming(path):
        path.write_bytes(content.getbuffer())


def draw_comparison(path: Path, observed: Tensor, predicted: Tensor, targets: Tensor, limits: Limits) -> None:
    """Rows of observed frames, targets, predictions and errors. There may be fewer targets, or none."""
    steps = spread(len(predicted), MOST_COLUMNS)
    known = [step for step in steps if step < len(targets)]
    seen = list(range(len(observed)))[-MOST_COLUMNS:]
    rows = [("observed", observed, seen, 1 - len(observed))]
    rows += [("target", targets, known, 1)] if known else []
    rows += [("predicted", predicted, steps, 1)]
    count, picture = len(rows) + bool(known), to_pictures(observed[:1])[0]
    if len(steps) == 1:  # rows of one panel go side by side
        figure, grid = _grid(2, max(len(seen), count - 1), picture)
        panels = [grid[0], *grid[1, : count - 1, None]]
    else:
        figure, grid = _grid(count, max(len(seen), len(steps)), picture)
        panels = list(grid)
    for row, (name, frames, shown, first) in zip(panels, rows, strict=False):
        row[0].set_ylabel(name)
        for panel, step, picture in zip(row, shown, to_pictures(frames[shown], limits), strict=False):
            _show(panel, picture, f"t{step + first:+d}".removesuffix("+0"))
    if known:
        errors = (predicted[known] - targets[known]).abs()
        errors = errors.mean(1) if errors.shape[1] == 3 else torch.cat(errors.unbind(1), -1)
        panels[-1][0].set_ylabel("error")
        for panel, error in zip(panels[-1], errors.numpy(), strict=False):
            panel.set_visible(True)
            image = panel.imshow(error, cmap="inferno", vmin=0, vmax=float(errors.max()) or 1)
        figure.colorbar(image, ax=list(grid[-1]), label="absolute error", aspect=10, pad=0.02)
    _save(figure, path)


def draw_heat_map(path: Path, last: Tensor, future: Tensor, motion: PatchMotion, limits: Limits) -> None:
    """The last observed frame (C, H, W) with a patch marked, and where it goes in the `future` (T', C, H, W)."""
    logits, side, patch, (top, left) = motion
    if last.shape[0] != 3:
        last, future = last.mean(0, keepdim=True), future.mean(1, keepdim=True)
    steps = spread(min(len(future), len(logits)), MOST_HEAT_MAPS)
    picture = to_pictures(last[None], limits)[0]
    figure, (panels,) = _grid(1, 1 + len(steps), picture)
    _show(panels[0], picture, "last observed frame")
    corner = (patch[1] - 0.5, patch[0] - 0.5)
    panels[0].add_patch(Rectangle(corner, side, side, fill=False, edgecolor="red", linewidth=1.5))
    shares = logits[steps].flatten(1).float().softmax(1).view(-1, *logits.shape[1:]).numpy()
    extent = (left - 0.5, left + logits.shape[2] * side - 0.5, top + logits.shape[1] * side - 0.5, top - 0.5)
    for panel, step, frame, share in zip(
        panels[1:], steps, to_pictures(future[steps], limits), shares, strict=True
    ):
        _show(panel, frame, f"its motion to t+{step + 1}")
        bounds = {"xlim": panel.get_xlim(), "ylim": panel.get_ylim()}  # the grid also covers the padding
        image = panel.imshow(
            share, "inferno", alpha=0.65, extent=extent, vmin=shares.min(), vmax=shares.max()
        )
        panel.set(**bounds)
    figure.colorbar(image, ax=list(panels), label="share", aspect=10, pad=0.02)
    _save(figure, path)
