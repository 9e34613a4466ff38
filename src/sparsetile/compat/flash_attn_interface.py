"""The name under which most programs import FlashAttention-3."""

from sparsetile.compat.flash_attn_3.flash_attn_interface import *  # noqa: F403
