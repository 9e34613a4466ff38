"""The all-to-alls between "my tokens of all heads" and "all tokens of my heads", and the attention between them."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import all_to_all_single_autograd

from sparsetile.integrations.distributed import shards
from sparsetile.integrations.distributed.plan import ContextPlan
from sparsetile.ops.attention import operation
from sparsetile.ops.attention.api import mask_fields
from sparsetile.ops.attention.block_mask import BlockMask
from sparsetile.ops.attention.call import Call

Selector = Callable[[Tensor, Tensor], BlockMask]


def _trade(x: Tensor, rows: Sequence[int], widths: Sequence[int], group: dist.ProcessGroup) -> list[Tensor]:
    """Sends process r its `rows[r]` rows of x `(sum(rows), B, widths[own], D)`, and returns what each one sent here."""
    own, batch, dim = dist.get_rank(group), x.shape[1], x.shape[3]
    sent = [count * batch * widths[own] * dim for count in rows]
    received = [rows[own] * batch * width * dim for width in widths]
    parts = all_to_all_single_autograd(x.contiguous().flatten(), received, sent, group).split(received)
    return [part.view(rows[own], batch, width, dim) for part, width in zip(parts, widths, strict=True)]


def _to_heads(x: Tensor, hands: Sequence[Sequence[int]], tokens: Sequence[int], group: dist.ProcessGroup) -> Tensor:
    """From `(B, own tokens, all heads, D)` to `(B, all tokens, own heads, D)`. Several hands may hold one head."""
    by_head = shards.pick(x.permute(2, 0, 1, 3), 0, [head for hand in hands for head in hand])
    parts = _trade(by_head, [len(hand) for hand in hands], tokens, group)
    return torch.cat(parts, 2).permute(1, 2, 0, 3)


def _to_tokens(x: Tensor, hands: Sequence[Sequence[int]], plan: ContextPlan) -> Tensor:
    """From `(B, all queries, own heads, D)` to `(B, own queries, all heads, D)`."""
    parts = _trade(x.transpose(0, 1), plan.tokens_q, [len(hand) for hand in hands], plan.group)
    by_head: dict[int, Tensor] = {}
    for hand, part in zip(hands, parts, strict=True):
        by_head.update(zip(hand, part.transpose(0, 1).unbind(2), strict=True))
    if not by_head:
        return parts[0].transpose(0, 1)
    return torch.stack([by_head[head] for head in range(len(by_head))], 2)


def attend(call: Call, plan: ContextPlan, with_lse: bool, select: Selector | None = None) -> tuple[Tensor, Any]:
    """`(out, lse or None)` for this process's queries.

    `call` has this process's tokens of q, k and v, and the lengths and options of the whole sequence.
    """
    rank, heads = dist.get_rank(plan.group), call.q.shape[2]
    # `operator.index` keeps torch.compile from treating these as symbols.
    group_size = operator.index(heads // call.k.shape[2]) if heads else 1
    hands = [[operator.index(head) for head in hand] for hand in plan.heads]
    own, key_hands = hands[rank], [sorted({head // group_size for head in hand}) for hand in hands]
    read = shards.key_heads(own, group_size)
    repeats = [key_hands[rank].index(head) for head in read]
    q = _to_heads(call.q, hands, plan.tokens_q, plan.group)
    k, v = (shards.pick(_to_heads(x, key_hands, plan.tokens_k, plan.group), 2, repeats) for x in (call.k, call.v))

    def own_heads(option: Tensor, _: int | None, dim: int | None) -> Tensor:
        if dim is None or (option.shape[dim] == 1 and heads != 1):
            return option
        picked = own if option.shape[dim] == heads else read
        shared = option.stride(dim) == 0 and not option.requires_grad  # An expanded mask stays one plane.
        return shards.pick(option, dim, range(len(picked)) if shared else picked)

    local = shards.cut_options(call, own_heads)._replace(q=q, k=k, v=v)
    if select is not None and own:
        local = local._replace(**mask_fields(select(q.detach(), k.detach()), call.right == 0))
    out, lse = operation.FORWARD(local)
    out = _to_tokens(out, hands, plan)
    return out, _to_tokens(lse.mT[..., None], hands, plan)[..., 0].mT.contiguous() if with_lse else None
