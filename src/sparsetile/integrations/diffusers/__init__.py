"""Sparse and 8-bit attention for diffusers' image and video transformers. docs/guides/diffusers.md is the manual."""

from sparsetile.integrations.diffusers.api import SparseAttention, dense_attention, sparse_attention

__all__ = ["SparseAttention", "dense_attention", "sparse_attention"]
