"""Narrow 3x3 convolutions. The kernels are in kernels/conv3x3 and csrc/conv3x3."""
