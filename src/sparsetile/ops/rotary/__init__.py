"""Rotary position embedding, which the FlashAttention-2 drop-in offers."""
