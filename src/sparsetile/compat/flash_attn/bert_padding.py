"""Between padded batches and packed tokens."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def __getattr__(name: str) -> Any:
    """Programs take einops' two functions from here, because the original imports them."""
    if name not in ("rearrange", "repeat"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import einops

    return getattr(einops, name)


def index_first_axis(values: Tensor, indices: Tensor) -> Tensor:
    return values.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows of zeros, with `values` in the rows `indices`."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_copy_(0, indices.long(), values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Pack the tokens of `hidden_states (B, S, ...)` that `attention_mask (B, S)` marks. This waits for the GPU.

    Returns the tokens, their indices in the flattened batch, cu_seqlens, the longest length and each sequence's
    length. Tokens that `unused_mask` marks are packed too, and counted everywhere but in the last value.
    """
    for name, mask in (("attention_mask", attention_mask), ("unused_mask", unused_mask)):
        if mask is not None and (mask.dim() != 2 or mask.shape != hidden_states.shape[:2]):
            raise ValueError(
                f"{name} must have the (batch, length) of hidden_states, {tuple(hidden_states.shape[:2])}; "
                f"got {tuple(mask.shape)}"
            )
    used = attention_mask.bool()
    packed = used if unused_mask is None else used | unused_mask.bool()
    lengths = packed.sum(1, dtype=torch.int32)
    indices = packed.flatten().nonzero().squeeze(1)
    cu_seqlens = F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    longest = int(lengths.max()) if lengths.numel() else 0
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    return tokens, indices, cu_seqlens, longest, used.sum(1, dtype=torch.int32)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undo `unpad_input`. Padding is 0."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))
