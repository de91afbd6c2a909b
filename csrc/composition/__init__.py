"""Warping on the CPU."""
