"""Context parallelism on ordinary tensors: each process holds a run of every sequence's tokens."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from sparsetile.integrations.distributed import exchange, shards
from sparsetile.integrations.distributed.plan import ContextPlan, agreed_work, gather, make_plan
from sparsetile.ops.attention import arguments, int8, operation
from sparsetile.ops.attention.api import check_keywords, describe
from sparsetile.ops.attention.arguments import Window
from sparsetile.ops.attention.block_mask import BlockMask
from sparsetile.ops.attention.call import Call
from sparsetile.runtime.checks import autocast
from sparsetile.runtime.scalars import check_finite

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_SHARED_SIZES = ("batch size", "number of query heads", "number of key heads", "head dim", "value dim", "dtype")


def context_parallel_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    plan: ContextPlan | None = None,
    block_mask: BlockMask | exchange.Selector | None = None,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """`sparsetile.attention` over sequences whose tokens are split among processes, in the order of their ranks.

    Every process of the group calls it, with its own tokens of q, k and v, and gets its own queries' result. Masks
    and all other options describe the whole sequence and all heads, and are the same on every process.

    Args:
        group: The processes; by default those of `plan`, or all.
        plan: From `plan_context`. Without one the call makes its own, which waits for the GPU.
        block_mask: A `BlockMask`, or a function that makes one from the q and k of this process's heads.
        options: The other keywords of `sparsetile.attention`.
    """
    q, k, v = _checked(q, k, v)
    select = block_mask if callable(block_mask) else None
    options["block_mask"] = block_mask if select is None else None
    if plan is None:
        group = _members(group)
        tokens_q, tokens_k = _gather_lengths(q, k, v, group)
        call = _whole_call(q, k, v, tokens_q, tokens_k, options)
        plan = make_plan(group, tokens_q, tokens_k, agreed_work(call, group), k.shape[2])
    else:
        _check_plan(plan, q, k, group)
        call = _whole_call(q, k, v, plan.tokens_q, plan.tokens_k, options)
    out, lse = exchange.attend(shards.with_own_dropout(call, dist.get_rank()), plan, return_lse, select)
    return (out, lse) if return_lse else out


def plan_context(
    q: Tensor,
    k: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    block_mask: BlockMask | None = None,
    causal: bool = False,
    window: Window | None = None,
    sink_tokens: int | Tensor = 0,
    work: Sequence[float] | Tensor | None = None,
) -> ContextPlan:
    """Learn every process's length, and deal the heads out by their work. All processes call it; it waits for the GPU.

    Only the shapes of q and k matter. `work`, a number for each query head, replaces the count of visited blocks.
    """
    q, k, _ = _checked(q, k, k)
    group = _members(group)
    tokens_q, tokens_k = _gather_lengths(q, k, k, group)
    options = {"block_mask": block_mask, "causal": causal, "window": window, "sink_tokens": sink_tokens}
    call = _whole_call(q, k, k, tokens_q, tokens_k, options)
    given = None if work is None else _given_work(work, q.shape[2])
    return make_plan(group, tokens_q, tokens_k, agreed_work(call, group, given), k.shape[2])


def _checked(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    if any(isinstance(x, DTensor) for x in (q, k, v)):
        raise TypeError("q, k and v must be ordinary tensors; give DTensors to sparsetile.attention, after register()")
    q, k, v = autocast(q, k, v)
    arguments.check_qkv(q, k, v, packed=False)
    return q, k, v


def _members(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    if not dist.is_initialized():
        raise RuntimeError("context parallelism needs torch.distributed.init_process_group() to have been called")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            "group must be a ProcessGroup that this process belongs to, such as mesh.get_group(name); "
            f"got {type(group).__name__}"
        )
    return group


def _gather_lengths(q: Tensor, k: Tensor, v: Tensor, group: dist.ProcessGroup) -> tuple[list[int], list[int]]:
    """Each process's numbers of queries and keys. If any other size differs between them, all of them raise."""
    sizes = [q.shape[0], q.shape[2], k.shape[2], q.shape[3], v.shape[3], _DTYPES.index(q.dtype), q.shape[1], k.shape[1]]
    everyone = gather(torch.tensor(sizes, device=q.device), group)
    *shared, tokens_q, tokens_k = ([int(size) for size in column] for column in zip(*everyone, strict=True))
    for name, values in zip(_SHARED_SIZES, shared, strict=True):
        if len(set(values)) > 1:
            shown = [_DTYPES[value] for value in values] if name == "dtype" else values
            raise ValueError(f"q, k and v must have the same {name} on every rank, got {shown}")
    return tokens_q, tokens_k


def _whole_call(
    q: Tensor, k: Tensor, v: Tensor, tokens_q: Sequence[int], tokens_k: Sequence[int], options: dict[str, Any]
) -> Call:
    """Checks the options against the whole sequence, so that every process refuses a call before any of them sends."""
    whole_q, whole_k, whole_v = (
        x.new_empty(()).expand(x.shape[0], sum(tokens), x.shape[2], x.shape[3])
        for x, tokens in ((q, tokens_q), (k, tokens_k), (v, tokens_k))
    )
    check_keywords("context_parallel_attention", options)
    call = operation.FORWARD.checked(describe(whole_q, whole_k, whole_v, **options))
    return int8.sparing_training(call._replace(q=q, k=k, v=v))


def _check_plan(plan: ContextPlan, q: Tensor, k: Tensor, group: dist.ProcessGroup | None) -> None:
    if not isinstance(plan, ContextPlan):
        raise TypeError(f"plan must come from plan_context, got {type(plan).__name__}")
    if group is not None and group is not plan.group:
        raise ValueError("plan was made for another group; leave `group` out, or make a plan for it")
    rank = dist.get_rank(plan.group)
    planned = plan.tokens_q[rank], plan.tokens_k[rank], sum([len(hand) for hand in plan.heads])
    if planned != (q.shape[1], k.shape[1], q.shape[2]):
        raise ValueError(
            f"plan was made for {planned[0]} queries, {planned[1]} keys and {planned[2]} heads on rank {rank}, "
            f"got {q.shape[1]}, {k.shape[1]} and {q.shape[2]}; make a new one with plan_context"
        )


def _given_work(work: Sequence[float] | Tensor, heads: int) -> list[float]:
    values = work.tolist() if hasattr(work, "tolist") else work
    if not isinstance(values, Sequence) or len(values) != heads:
        raise ValueError(f"work must hold a number for each of the {heads} query heads, got {values!r}")
    numbers = [check_finite("each entry of work", value) for value in values]
    if any(number < 0 for number in numbers):
        raise ValueError(f"work must not be negative, got {numbers}")
    return numbers
