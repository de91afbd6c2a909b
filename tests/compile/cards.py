"""The limits of each NVIDIA architecture, from the table of compute capabilities in CUDA's programming guide."""

from typing import NamedTuple

#: The most programs along each axis of a grid.
GRID = (2**31 - 1, 65_535, 65_535)


class Card(NamedTuple):
    shared: int  # the most bytes of shared memory that a block may ask for
    warps: int  # resident on one multiprocessor
    blocks: int  # the same


CARDS = {
    80: Card(163 * 1024, 64, 32),  # A100
    86: Card(99 * 1024, 48, 16),  # RTX 30
    89: Card(99 * 1024, 48, 24),  # RTX 40, L40
    90: Card(227 * 1024, 64, 32),  # H100
    100: Card(227 * 1024, 64, 32),  # B200
    120: Card(99 * 1024, 48, 24),  # RTX 50
}
