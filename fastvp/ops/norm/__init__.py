"""Fused norms. The kernels are in kernels/norm and csrc/norm."""
