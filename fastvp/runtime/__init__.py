"""Devices, precision, memory and files."""
