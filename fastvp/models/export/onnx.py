"""A model as an ONNX graph whose batch, height and width are free."""

import copy
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fastvp.models.base import VideoPredictor
from fastvp.models.checkpoint.edits import unwrapped
from fastvp.ops.core.dispatch import backend
from fastvp.runtime.files import atomic_write

OPSET = 18
#: The most that onnxruntime's output may differ from PyTorch's, relative to its norm.
TOLERANCE = 1e-3
_FREE_AXES = {0: "batch", 3: "height", 4: "width"}


class _WithHorizon(nn.Module):
    def __init__(self, model: VideoPredictor, horizon: int | None) -> None:
        super().__init__()
        self.model, self.horizon = model, horizon

    def forward(self, frames: Tensor) -> Tensor:
        return self.model(frames) if self.horizon is None else self.model(frames, self.horizon)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter reports on its own internals, and on packages that the models don't use."""
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "onnxscript", "onnx_ir")]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def _clips(model: VideoPredictor, batch: int, height: int, width: int) -> Tensor:
    """A random texture that drifts a pixel a frame.

    Between unrelated frames every match is a near tie, so a model that tracks would magnify rounding errors.
    """
    count, generator = model.config.in_frames, torch.Generator().manual_seed(0)
    shape = batch, model.config.channels, height + count + 2, width + count + 2
    texture = nn.functional.avg_pool2d(torch.rand(shape, generator=generator, device="cpu"), 3, 1)
    return torch.stack([texture[..., t : t + height, t : t + width] for t in range(count)], 1)


def _graph(module: _WithHorizon) -> Any:
    # No grid of the example is 1 patch across and no two sizes agree, or the exporter would take that for a rule.
    multiple = module.model.multiple
    example = _clips(module.model, 2, 5 * multiple - 1, 7 * multiple - 1)
    program = torch.onnx.export(
        module,
        (example,),
        input_names=["frames"],
        output_names=["predicted"],
        dynamic_shapes=(_FREE_AXES,),
        opset_version=OPSET,
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    graph = program.model_proto
    for axis, name in _FREE_AXES.items():
        graph.graph.output[0].type.tensor_type.shape.dim[axis].dim_param = name
    for node in graph.graph.node:  # stack traces, with the paths of this machine
        del node.metadata_props[:]
    return graph


def _worst_error(session: Any, module: _WithHorizon) -> float:
    """Compare the two at sizes that the exporter did not see: padded, unpadded, and of a single patch."""
    multiple, errors = module.model.multiple, []
    for shape in (1, 2 * multiple, 3 * multiple), (3, 3 * multiple + 1, multiple + 3), (1, 1, multiple - 1):
        frames = _clips(module.model, *shape)
        wanted = module(frames)
        found = torch.from_numpy(session.run(None, {"frames": frames.numpy()})[0])
        error = (
            float((found - wanted).norm() / wanted.norm().clamp(min=1e-12))
            if found.shape == wanted.shape
            else 1
        )
        if not error <= TOLERANCE:
            raise ValueError(f"the ONNX graph is off by {error:.2g} for frames {tuple(frames.shape)}")
        errors.append(error)
    return max(errors)


def export_onnx(model: nn.Module, path: str | os.PathLike[str], horizon: int | None = None) -> float:
    """Write a model's eval-mode pass as one ONNX file, once onnxruntime has agreed with it at three other sizes.

    The graph maps `frames` (batch, T, C, height, width) to `predicted` (batch, horizon, C, height, width), both
    float32, and holds the padding and the crop. It needs the `export` extra.

    Args:
        model: A model of fastvp. It is left as it is.
        path: The file to write.
        horizon: How many frames the graph predicts. Default: the model's own number.

    Returns:
        The largest relative error that onnxruntime showed.
    """
    import onnxruntime
    import onnxscript  # noqa: F401 (its absence should be reported before any work)

    model = unwrapped(model)
    if not isinstance(model, VideoPredictor):
        raise TypeError(f"model must be a model of fastvp; got {type(model).__name__}")
    model.check_horizon(horizon)
    module = _WithHorizon(copy.deepcopy(model), horizon).to("cpu", torch.float32).eval()
    with atomic_write(path) as temporary, torch.no_grad(), backend("reference"), _quiet():
        content = _graph(module).SerializeToString()
        error = _worst_error(
            onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"]), module
        )
        temporary.write_bytes(content)
    return error
