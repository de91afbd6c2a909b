"""Windowed motion matrices on the CPU."""
