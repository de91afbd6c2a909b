"""Motion matrices in Triton, for `fastvp.ops.motion`."""
