"""Linear layers. The kernels are in csrc/linear."""
