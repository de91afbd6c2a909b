"""Builds, loads and launches the C++ and CUDA code."""
