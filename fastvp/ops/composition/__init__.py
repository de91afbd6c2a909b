"""Composition along motion matrices. The kernels are in kernels/composition."""
