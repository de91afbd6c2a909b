"""Narrow 3x3 convolutions in C++, for `fastvp.ops.conv3x3`."""
