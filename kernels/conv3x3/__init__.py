"""Narrow 3x3 convolutions in Triton, for `fastvp.ops.conv3x3`."""
