"""Depthwise convolutions. The kernels are in csrc/depthwise."""
