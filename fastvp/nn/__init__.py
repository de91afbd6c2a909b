"""Modules built on the ops."""

from fastvp.nn.dense import RRDB, DenseBlock
from fastvp.nn.depthwise import DepthwiseConv2d, InceptionDWConv3d
from fastvp.nn.mixers.modules import DaMiBlock, SpatialMixer, SpatiotemporalMixer, TemporalMixer
from fastvp.nn.motion import Compose, MotionMatrices
from fastvp.nn.predictor.module import MatrixPredictor

__all__ = [
    "RRDB",
    "Compose",
    "DaMiBlock",
    "DenseBlock",
    "DepthwiseConv2d",
    "InceptionDWConv3d",
    "MatrixPredictor",
    "MotionMatrices",
    "SpatialMixer",
    "SpatiotemporalMixer",
    "TemporalMixer",
]
