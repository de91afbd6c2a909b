"""Fused norms in C++, for `fastvp.ops.norm`."""
