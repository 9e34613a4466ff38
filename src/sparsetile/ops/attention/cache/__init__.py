"""Attention over a key-value cache, for decoding and chunked prefill."""

from .api import attention_with_cache

__all__ = ["attention_with_cache"]
