"""Depthwise convolutions in C++ and CUDA, for `fastvp.ops.depthwise`."""
