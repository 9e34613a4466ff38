"""Drop-in modules for programs written for Block-Sparse-Attention or FlashAttention-2."""

from sparsetile.compat._importer import install

__all__ = ["install"]
