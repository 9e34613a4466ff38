"""Drop-in modules for programs written for Block-Sparse-Attention, FlashAttention-2 or -3, or SageAttention."""

from sparsetile.compat._importer import install

__all__ = ["install"]
