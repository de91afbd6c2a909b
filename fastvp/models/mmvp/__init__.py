"""MMVP and its private layers."""
