"""Choosing the blocks that matter from the queries and keys themselves."""

from .api import select_blocks

__all__ = ["select_blocks"]
