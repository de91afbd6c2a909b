"""SIAM and its private layers."""
