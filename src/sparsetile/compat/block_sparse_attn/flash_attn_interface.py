"""A second name for `block_sparse_attn_interface`: the original's releases spread their functions over both."""

from sparsetile.compat.block_sparse_attn.block_sparse_attn_interface import *  # noqa: F403
from sparsetile.compat.block_sparse_attn.block_sparse_attn_interface import __all__, _get_block_size  # noqa: F401
