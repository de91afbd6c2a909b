"""Fused norms in Triton, for `fastvp.ops.norm`."""
