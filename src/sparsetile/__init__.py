"""Sparse and fused transformer kernels for PyTorch."""

from sparsetile.checkpoints.api import load_sparse, save_sparse
from sparsetile.ops.attention.api import attention, attention_varlen, attention_with_cache
from sparsetile.ops.attention.block_mask import BlockMask
from sparsetile.ops.attention.cache_writing.api import write_cache
from sparsetile.ops.attention.dropout import dropout_mask, dropout_state
from sparsetile.ops.attention.key_rotation import key_rotation
from sparsetile.ops.attention.merge import merge_attention
from sparsetile.ops.attention.selection.api import select_blocks
from sparsetile.ops.attention.summaries.api import select_decoding_blocks, summarize_keys, update_summaries
from sparsetile.ops.moe.api import moe_smoothquant
from sparsetile.ops.moe.module import QuantizedExperts
from sparsetile.ops.softmax.api import softmax, softmax_backward
from sparsetile.ops.sparse24.api import sparse_linear, sparse_matmul
from sparsetile.ops.sparse24.module import SparseLinear
from sparsetile.ops.sparse24.pruning import is_2_4, prune_2_4
from sparsetile.ops.sparse24.weight import SparseWeight, compress_2_4
from sparsetile.pruning.api import sparsify
from sparsetile.pruning.training import densify, keep_2_4
from sparsetile.runtime.backends import use_backend
from sparsetile.runtime.tracing import trace

__version__ = "0.2.0.dev0"

__all__ = [
    "BlockMask",
    "QuantizedExperts",
    "SparseLinear",
    "SparseWeight",
    "attention",
    "attention_varlen",
    "attention_with_cache",
    "compress_2_4",
    "densify",
    "dropout_mask",
    "dropout_state",
    "is_2_4",
    "keep_2_4",
    "key_rotation",
    "load_sparse",
    "merge_attention",
    "moe_smoothquant",
    "prune_2_4",
    "save_sparse",
    "select_blocks",
    "select_decoding_blocks",
    "softmax",
    "softmax_backward",
    "sparse_linear",
    "sparse_matmul",
    "sparsify",
    "summarize_keys",
    "trace",
    "update_summaries",
    "use_backend",
    "write_cache",
]
