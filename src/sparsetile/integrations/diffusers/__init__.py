"""Sparse and 8-bit self-attention for diffusers' Wan video transformers. docs/guides/diffusers.md is the manual."""

from sparsetile.integrations.diffusers.wan import SparseAttention, dense_attention, sparse_attention

__all__ = ["SparseAttention", "dense_attention", "sparse_attention"]
