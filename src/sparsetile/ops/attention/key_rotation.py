"""A rotation of queries and keys for fp8 caches. docs/guides/sparse-decoding.md shows its use."""

import torch
from torch import Tensor

from sparsetile.ops.attention.arguments import MAX_HEAD_DIM
from sparsetile.ops.attention.int8 import rotation
from sparsetile.runtime.scalars import check_int


def key_rotation(head_dim: int) -> Tensor:
    """An orthogonal matrix `R` that spreads a large channel over many. `q @ R` and `k @ R` have the scores of q and k.

    Returns:
        fp32 `(head_dim, head_dim)` on the CPU. It is made of Hadamard matrices, whose size is the largest power of two
        that divides `head_dim`.
    """
    if not 1 <= (head_dim := check_int("head_dim", head_dim)) <= MAX_HEAD_DIM:
        raise ValueError(f"head_dim must be from 1 to {MAX_HEAD_DIM}, got {head_dim}")
    size = head_dim & -head_dim
    block = rotation(max(size, 64), "cpu")[:size, :size]  # A corner of such a matrix is one too.
    return torch.block_diag(*[block * size**-0.5] * (head_dim // size))
