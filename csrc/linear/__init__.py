"""Linear layers in C++, for `fastvp.ops.linear`."""
