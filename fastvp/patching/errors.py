"""The error that makes `patch` skip a module."""


class UnsupportedError(Exception):
    """A module was recognised and must be left alone. The message says why."""
