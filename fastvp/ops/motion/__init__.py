"""Motion matrices. The kernels are in kernels/motion."""
