"""Autograd ops. Each checks its arguments, then runs the implementation that `fastvp.backend` selects."""

from fastvp.ops.composition.compose import compose
from fastvp.ops.composition.stream_compose import stream_compose
from fastvp.ops.composition.warp import warp
from fastvp.ops.conv3x3.dense_block import dense_block, rrdb
from fastvp.ops.conv3x3.norm_conv import norm_conv
from fastvp.ops.core.dispatch import record
from fastvp.ops.depthwise.dwconv2d import dwconv2d
from fastvp.ops.depthwise.dwconv3d import dwconv3d
from fastvp.ops.depthwise.dwconv_transpose import dwconv_transpose2d, dwconv_transpose3d
from fastvp.ops.depthwise.inception_dwconv3d import inception_dwconv3d
from fastvp.ops.linear.mlp import mlp
from fastvp.ops.motion.motion_matrices import motion_matrices
from fastvp.ops.motion.resize_matrices import resize_matrices
from fastvp.ops.norm.batch_norm_act import batch_norm_act
from fastvp.ops.norm.group_norm_silu import group_norm_silu

__all__ = [
    "batch_norm_act",
    "compose",
    "dense_block",
    "dwconv2d",
    "dwconv3d",
    "dwconv_transpose2d",
    "dwconv_transpose3d",
    "group_norm_silu",
    "inception_dwconv3d",
    "mlp",
    "motion_matrices",
    "norm_conv",
    "record",
    "resize_matrices",
    "rrdb",
    "stream_compose",
    "warp",
]
