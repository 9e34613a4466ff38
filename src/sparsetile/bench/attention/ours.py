"""sparsetile's public functions, as the benchmarks call them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import sparsetile
from sparsetile.bench.attention.problem import Problem
from sparsetile.ops.attention.api import backend_of

Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Attention on a problem's q, k and v. The result is laid out like q."""


def _keywords(problem: Problem) -> dict[str, Any]:
    case = problem.case
    keywords = {"causal": case.causal, "dropout": case.dropout, "precision": case.precision, "block_mask": None}
    if problem.keep is None:
        return keywords
    return keywords | {"block_mask": sparsetile.BlockMask.from_dense(problem.for_every_head(problem.keep), case.block)}


def attention(problem: Problem, deterministic: bool = False) -> Kernel:
    return partial(sparsetile.attention, **_keywords(problem), deterministic=deterministic)


def drop_in(problem: Problem, deterministic: bool = False) -> Kernel:
    """The varlen drop-in, which builds its mask in every call."""
    from sparsetile.compat.block_sparse_attn import block_sparse_attn_func

    case, device = problem.case, problem.device
    assert problem.keep is not None
    starts = torch.arange(case.batch + 1, dtype=torch.int32, device=device) * case.length
    head_types = torch.ones(case.heads, dtype=torch.int32, device=device)
    mask = (starts, starts, head_types, None, problem.for_every_head(problem.keep), case.length, case.length)
    options: dict[str, Any] = {"p_dropout": case.dropout, "deterministic": deterministic, "is_causal": case.causal}

    def kernel(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out: Any = block_sparse_attn_func(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), *mask, **options)
        return out.view_as(q)

    return kernel


def with_cache(problem: Problem) -> Kernel:
    case = problem.case
    lengths = torch.full((case.batch,), case.length, dtype=torch.int32, device=problem.device)
    return partial(sparsetile.attention_with_cache, cache_seqlens=lengths, precision=case.precision)


def kernel_of(problem: Problem, deterministic: bool = False) -> Kernel:
    """The function that the case goes through."""
    if problem.case.entry == "attention_with_cache":
        return with_cache(problem)
    return (drop_in if problem.case.entry == "drop-in" else attention)(problem, deterministic)


def backend(problem: Problem) -> str:
    return backend_of(*problem.tensors[:3], **_keywords(problem))
