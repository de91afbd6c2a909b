"""Compiling a model's GPU kernels on all cores, before its first batch would compile them one by one."""

import copy

import torch
from torch import Tensor, nn

from fastvp.ops.core.backends import checks_kernels
from fastvp.ops.core.tuning import compile_ahead
from fastvp.runtime.precision import autocast
from fastvp.training.progress import Display
from fastvp.training.rollout import roll_out


def compile_kernels(model: nn.Module, clips: Tensor, in_frames: int, dtype: torch.dtype, shown: bool) -> None:
    """Compile what a pass needs, and its backward pass if gradients are on. The model is left as it is.

    Args:
        model: one that can be copied.
        clips: a batch (B, T + T', C, H, W) on the model's device.
        in_frames: T.
        dtype: that the model computes in.
        shown: whether to show progress.
    """
    device = clips.device
    if not checks_kernels(device):
        return

    def run() -> None:
        with autocast(device, dtype):
            predicted = roll_out(copy.deepcopy(model), clips[:, :in_frames], clips[:, in_frames:])
        if predicted.requires_grad:
            predicted.float().square().mean().backward()

    with Display(shown) as display:
        compile_ahead(
            run,
            device,
            progress=lambda done, total: display.update(done / total, f"compiled {done}/{total} kernels"),
        )
