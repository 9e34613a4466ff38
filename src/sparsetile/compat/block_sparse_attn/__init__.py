"""Block-Sparse-Attention's interface on sparsetile's kernels."""

from sparsetile.compat._importer import VERSIONS as _VERSIONS
from sparsetile.compat.block_sparse_attn import block_sparse_attn_interface, flash_attn_interface, utils  # noqa: F401
from sparsetile.compat.block_sparse_attn.block_sparse_attn_interface import *  # noqa: F403

__version__ = _VERSIONS["block_sparse_attn"]
__all__ = block_sparse_attn_interface.__all__
