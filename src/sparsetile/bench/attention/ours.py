"""sparsetile's public functions, as the benchmarks call them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import sparsetile
from sparsetile.bench.attention.problem import Problem
from sparsetile.ops.attention.api import backend_of
from sparsetile.ops.attention.cache.api import attention_with_cache
from sparsetile.ops.attention.cache.call import CacheCall
from sparsetile.ops.attention.cache.operators import backend_name as cache_backend_name
from sparsetile.runtime.backends import forced_backend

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


def _cache_lengths(problem: Problem) -> Tensor:
    return torch.full((problem.case.batch,), problem.case.length, dtype=torch.int32, device=problem.device)


def with_cache(problem: Problem) -> Kernel:
    return partial(attention_with_cache, cache_seqlens=_cache_lengths(problem), precision=problem.case.precision)


def kernel_of(problem: Problem, deterministic: bool = False) -> Kernel:
    """The function that the case goes through."""
    if problem.case.entry == "attention_with_cache":
        return with_cache(problem)
    return (drop_in if problem.case.entry == "drop-in" else attention)(problem, deterministic)


def backend(problem: Problem) -> str:
    q, k, v, _ = problem.tensors
    if problem.case.entry != "attention_with_cache":
        return backend_of(q, k, v, **_keywords(problem))
    fields: dict[str, Any] = dict.fromkeys(CacheCall._fields)
    fields |= {"q": q, "k_cache": k, "v_cache": v, "cache_seqlens": _cache_lengths(problem), "max_seqlen_q": 1}
    return cache_backend_name(CacheCall(**fields)._replace(backend=forced_backend()))
