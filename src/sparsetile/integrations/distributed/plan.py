"""Which tokens each process holds, and which heads it computes."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from sparsetile.integrations.distributed import balancing
from sparsetile.integrations.distributed.work import head_work
from sparsetile.ops.attention.call import Call


@dataclass(frozen=True)
class ContextPlan:
    """From `plan_context`. It gives right results with any mask; only the balance depends on the one it was made for.

    Attributes:
        group: The processes. Each tuple below has an entry for each of them, by its rank in the group.
        tokens_q, tokens_k: How many queries and keys it holds.
        heads: The query heads that it computes.
        loads: Its share of the work. These add up to 1.
    """

    group: dist.ProcessGroup = field(repr=False)
    tokens_q: tuple[int, ...]
    tokens_k: tuple[int, ...]
    heads: balancing.Hands
    loads: tuple[float, ...]


def gather(values: Tensor, group: dist.ProcessGroup) -> list[list[float]]:
    """Every process's `values`, on the host. Waits for the GPU."""
    everyone = [torch.empty_like(values) for _ in range(group.size())]
    dist.all_gather(everyone, values, group)
    return torch.stack(everyone).tolist()


def agreed_work(call: Call, group: dist.ProcessGroup, given: Sequence[float] | None = None) -> list[float]:
    """Each head's work. Processes that disagreed on it would deal differently, and then hang or mix heads up."""
    own = head_work(call).double() if given is None else torch.tensor(given, dtype=torch.float64, device=call.q.device)
    everyone = gather(own, group)
    for rank, work in enumerate(everyone):
        if work != everyone[0]:
            head = next(head for head, (a, b) in enumerate(zip(everyone[0], work, strict=True)) if a != b)
            raise ValueError(
                "block_mask, causal, window, sink_tokens and work must describe the whole sequence and be the same on "
                f"every rank, but head {head}'s work is {everyone[0][head]:.15g} on rank 0 "
                f"and {work[head]:.15g} on rank {rank}"
            )
    return everyone[0]


@torch.compiler.assume_constant_result
def _deal(work: tuple[float, ...], group_size: int, ranks: int) -> balancing.Hands:
    return balancing.deal(work, group_size, ranks)


def make_plan(
    group: dist.ProcessGroup, tokens_q: Sequence[int], tokens_k: Sequence[int], work: Sequence[float], kv_heads: int
) -> ContextPlan:
    hands = _deal(tuple(work), len(work) // operator.index(kv_heads) if work else 1, len(tokens_q))
    total = sum(work) or 1
    loads = tuple(sum([work[head] for head in hand]) / total for hand in hands)
    return ContextPlan(group, tuple(tokens_q), tuple(tokens_k), hands, loads)
