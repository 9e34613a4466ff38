"""Sparse decoding: summaries of the keys in a KV cache, and the choice of blocks from them."""
