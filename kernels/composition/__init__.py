"""Composition along motion matrices in Triton, for `fastvp.ops.composition`."""
