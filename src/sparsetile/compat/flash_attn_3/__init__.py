"""FlashAttention-3's interface on sparsetile's kernels. As in the original, the functions are in a submodule."""

from sparsetile.compat._importer import VERSIONS as _VERSIONS
from sparsetile.compat.flash_attn_3 import flash_attn_interface

__version__ = _VERSIONS["flash_attn_3"]
__all__ = ["flash_attn_interface"]
