"""Attention over a key-value cache, for decoding and chunked prefill."""
