"""Between padded batches and packed tokens."""

from torch import Tensor

from sparsetile.compat.flash_attn import bert_padding as _padding
from sparsetile.compat.flash_attn.bert_padding import index_first_axis, index_put_first_axis, pad_input

__all__ = ["index_first_axis", "index_put_first_axis", "pad_input", "unpad_input"]


def unpad_input(hidden_states: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    """The marked tokens, their indices in the flattened batch, cu_seqlens and the longest length. Waits for the GPU."""
    return _padding.unpad_input(hidden_states, attention_mask)[:4]
