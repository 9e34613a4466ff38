"""Sparse self-attention for diffusers' Wan video transformers. docs/guides/diffusers.md is the manual."""

from sparsetile.integrations.diffusers.wan import SparseAttention, sparse_attention

__all__ = ["SparseAttention", "sparse_attention"]
