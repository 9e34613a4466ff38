"""How much work each head of a call is."""

import torch
from torch import Tensor

from sparsetile.ops.attention import mask_parts
from sparsetile.ops.attention.call import SINKS_ONLY, Call

_BLOCK = 128  # for a call without a mask
_FAR = 2**40


def heads_differ(call: Call) -> bool:
    own_masks = any(part.shape[1] > 1 for part in call.mask.planes)
    return own_masks or call.lefts is not None or call.sinks is not None


def _kept_blocks(call: Call) -> tuple[Tensor, Tensor]:
    """Numbers of key blocks, and whether the mask keeps each. Both broadcast to `(B, H or Hkv, rows, n)`."""
    mask, device = mask_parts.with_own_rows(call.mask), call.q.device
    if mask.keep is not None and mask.listed and mask.ranges is None:
        return mask.keep, (mask.keep >= 0) & (mask.keep < mask_parts.LIST_END)
    columns = torch.arange(-(-call.max_seqlen_k // (call.block_k or _BLOCK)), device=device)[None, None, None]
    return columns, mask_parts.as_bytes(mask) != 0 if call.masked else torch.ones_like(columns, dtype=torch.bool)


def head_work(call: Call) -> Tensor:
    """int64 `(H,)`: the blocks that each head visits, plus one for each row of blocks, which even an empty row costs.

    A block is visited if the mask keeps it, and `causal` and the window leave any of it visible.
    """
    device, heads = call.q.device, call.q.shape[-2]
    block_q, block_k = call.block_q or _BLOCK, call.block_k or _BLOCK
    queries, keys = call.max_seqlen_q, call.max_seqlen_k
    top = torch.arange(keys - queries, keys, block_q, device=device)[:, None]  # the key that a row's first query is on
    furthest = (top + block_q).clamp(max=keys) - 1 + (_FAR if call.right < 0 else call.right)

    lefts = torch.full((heads,), call.left, device=device) if call.lefts is None else call.lefts.long()
    lefts = torch.where(lefts == SINKS_ONLY, -1, lefts.masked_fill(lefts < 0, _FAR))
    sinks = torch.full((heads,), call.sink_tokens, device=device) if call.sinks is None else call.sinks
    columns, kept = _kept_blocks(call)
    counts = torch.zeros(heads, dtype=torch.int64, device=device)
    for head in range(heads):  # One at a time: the sum widens its input.
        own_columns, own_kept = (x[:, head * x.shape[1] // heads] for x in (columns, kept))
        low = own_columns.long() * block_k
        high = (low + block_k).clamp(max=keys) - 1
        counts[head] = (own_kept & (low <= furthest) & ((high >= top - lefts[head]) | (low < sinks[head]))).sum()
    return (counts * (call.batch if len(kept) == 1 else 1)) + call.batch * len(top)
