"""Sparse and fused transformer kernels for PyTorch."""

from sparsetile.ops.attention.api import attention, attention_varlen
from sparsetile.ops.attention.block_mask import BlockMask
from sparsetile.ops.attention.cache import attention_with_cache
from sparsetile.ops.attention.dropout import dropout_mask, dropout_state
from sparsetile.ops.attention.merge import merge_attention
from sparsetile.ops.moe.api import moe_smoothquant
from sparsetile.ops.moe.module import QuantizedExperts
from sparsetile.runtime.backends import use_backend

__version__ = "0.1.0"

__all__ = [
    "BlockMask",
    "QuantizedExperts",
    "attention",
    "attention_varlen",
    "attention_with_cache",
    "dropout_mask",
    "dropout_state",
    "merge_attention",
    "moe_smoothquant",
    "use_backend",
]
