"""How much work each head of a call is."""

import torch
from torch import Tensor

from sparsetile.ops.attention.call import SINKS_ONLY, Call

_BLOCK = 128  # for a call without a mask
_FAR = 2**40


def heads_differ(call: Call) -> bool:
    own_masks = call.keep is not None and call.keep.shape[1] > 1
    return own_masks or call.lefts is not None or call.sinks is not None


def head_work(call: Call) -> Tensor:
    """int64 `(H,)`: the blocks that each head visits, plus one for each row of blocks, which even an empty row costs.

    A block is visited if the mask keeps it, and `causal` and the window leave any of it visible.
    """
    device, heads = call.q.device, call.q.shape[-2]
    block_q, block_k = call.block_q or _BLOCK, call.block_k or _BLOCK
    queries, keys = call.max_seqlen_q, call.max_seqlen_k
    top = torch.arange(keys - queries, keys, block_q, device=device)[:, None]  # the key that a row's first query is on
    bottom = (top + block_q).clamp(max=keys) - 1
    low = torch.arange(0, keys, block_k, device=device)
    high = (low + block_k).clamp(max=keys) - 1
    reached = low <= bottom + (_FAR if call.right < 0 else call.right)

    lefts = torch.full((heads,), call.left, device=device) if call.lefts is None else call.lefts.long()
    lefts = torch.where(lefts == SINKS_ONLY, -1, lefts.masked_fill(lefts < 0, _FAR))
    sinks = torch.full((heads,), call.sink_tokens, device=device) if call.sinks is None else call.sinks
    keep = reached[None, None] if call.keep is None else call.keep != 0
    counts = torch.zeros(heads, dtype=torch.int64, device=device)
    for head, planes in enumerate(keep.expand(-1, heads, -1, -1).unbind(1)):  # One at a time: the sum widens its input.
        counts[head] = (planes & reached & ((high >= top - lefts[head]) | (low < sinks[head]))).sum()
    return (counts * (call.batch if len(keep) == 1 else 1)) + call.batch * len(top)
