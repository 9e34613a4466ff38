"""`write_cache`: new keys and values go to the slots of a KV cache that the caller names."""
