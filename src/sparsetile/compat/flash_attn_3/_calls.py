"""From FlashAttention-3's arguments to `attention`, `attention_varlen` and `attention_with_cache`."""

from typing import Any

import torch
from torch import Tensor

from sparsetile import BlockMask, attention, attention_varlen, attention_with_cache
from sparsetile.compat._attend import Window, as_int, packing_of, score_options
from sparsetile.compat.flash_attn_3._fp8 import FP8, Descales, widened
from sparsetile.compat.flash_attn_3._pieces import Side, attend_in_pieces
from sparsetile.ops.attention.arguments import check_sequence_starts_form
from sparsetile.runtime import faults
from sparsetile.runtime.tensors import ALL_FLOATS, INDICES, check_tensor

Result = Tensor | tuple[Tensor, Tensor]


def check_layout(name: str, x: Any, starts_name: str, cu_seqlens: Tensor | None) -> None:
    check_tensor(name, x)
    if x.dim() != (4 if cu_seqlens is None else 3):
        layout = "(batch, tokens, heads, dim) without" if cu_seqlens is None else "(tokens, heads, dim) with"
        raise ValueError(f"{name} must be {layout} {starts_name}, got shape {tuple(x.shape)}")
    if cu_seqlens is not None:
        check_sequence_starts_form(starts_name, cu_seqlens, x.device)


def options_of(
    scale: float | None, causal: bool, window_size: Window, softcap: float, qv: Tensor | None, s_aux: Tensor | None
) -> dict[str, Any]:
    if qv is not None:
        raise NotImplementedError("sparsetile's FlashAttention-3 does not support qv, a second query for the values")
    if s_aux is not None:
        check_tensor("s_aux", s_aux, ALL_FLOATS)
    return score_options(scale, causal, window_size, softcap, None) | {"sink_logits": s_aux}


def chunk_size(attention_chunk: int) -> int:
    if (chunk := as_int("attention_chunk", attention_chunk)) < 0:
        raise ValueError(f"attention_chunk must be positive, or 0 for off; got {chunk}")
    return chunk


def attend(
    qkv: tuple[Tensor, ...],
    queries: Side,
    keys: Side,
    descales: Descales,
    attention_chunk: int,
    options: dict[str, Any],
    deterministic: bool,
    return_lse: bool,
) -> Result:
    (q, k, v), starts_q, starts_k = qkv, queries.cu_seqlens, keys.cu_seqlens
    check_layout("q", q, "cu_seqlens_q", starts_q)
    check_layout("k", k, "cu_seqlens_k", starts_k)
    check_layout("v", v, "cu_seqlens_k", starts_k)
    descales.check(q, k, starts_q)
    chunk = chunk_size(attention_chunk)
    if fp8 := q.dtype == FP8:
        q, k, v = descales.queries(widened("q", q), starts_q), widened("k", k), widened("v", v)
    options = options | {"deterministic": bool(deterministic)}
    whole = not chunk and queries.seqused is None and keys.seqused is None
    if whole and starts_q is None and starts_k is None:
        out, lse = attention(q, k, v, return_lse=True, **options)
    elif whole and starts_q is not None and starts_k is not None:
        packing = packing_of(starts_q, starts_k, queries.max_seqlen, keys.max_seqlen)
        out, lse = attention_varlen(q, k, v, *packing, return_lse=True, **options)
    else:
        out, lse = attend_in_pieces(q, k, v, queries, keys, chunk, options)
    if fp8:
        out = descales.result(out, starts_q)
    return (out, lse) if return_lse else out


def placement(
    page_table: Tensor | None, rows: Tensor | None, leftpad: Tensor | None, device: torch.device
) -> dict[str, Any]:
    """With pages, `rows` picks rows of the table. One that it lacks gets missing pages, a fault for the kernel."""
    for name, tensor, rank in (
        ("page_table", page_table, 2),
        ("cache_batch_idx", rows, 1),
        ("cache_leftpad", leftpad, 1),
    ):
        if tensor is not None:
            check_tensor(name, tensor, INDICES, device)
            if tensor.dim() != rank:
                raise ValueError(f"{name} must be {rank}-dimensional, got shape {tuple(tensor.shape)}")
    if page_table is not None and rows is not None:
        count = page_table.shape[0]
        padded = torch.nn.functional.pad(page_table, (0, 0, 0, 1), value=-1)
        page_table, rows = padded[torch.where((rows < 0) | (rows > count), count, rows)], None
    return {"block_table": page_table, "cache_rows": rows, "cache_starts": leftpad}


def _own_chunks(q: Tensor, k_cache: Tensor, totals: Tensor, chunk: int, options: dict[str, Any]) -> BlockMask:
    """`totals` are the lengths with the new tokens. Chunks count from a sequence's first key after its padding."""
    table, padding, starts_q = options["block_table"], options["cache_starts"], options.get("cu_seqlens_q")
    queries, longest = (q.shape[1], q.shape[1]) if starts_q is None else (starts_q.diff(), options["max_seqlen_q"])
    first = totals - queries if padding is None else totals - queries - padding
    starts = (first[:, None, None] + torch.arange(longest, device=q.device)) // chunk * chunk
    return BlockMask.from_ranges(starts, starts + chunk, k_cache.shape[1] * (1 if table is None else table.shape[1]))


def append_and_attend(
    q: Tensor,
    caches: tuple[Tensor, Tensor],
    k: Tensor | None,
    v: Tensor | None,
    lengths: Tensor,
    queries: Side,
    cu_seqlens_k_new: Tensor | None,
    place: dict[str, Any],
    chunk: int,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    options = options | place
    if queries.cu_seqlens is not None:
        options["cu_seqlens_q"], options["max_seqlen_q"] = (
            queries.cu_seqlens,
            as_int("max_seqlen_q", queries.max_seqlen),
        )
    if chunk:
        new = 0 if k is None else k.shape[1] if cu_seqlens_k_new is None else cu_seqlens_k_new.diff()
        options["block_mask"] = _own_chunks(q, caches[0], lengths + new, chunk, options)
    if k is None or cu_seqlens_k_new is None or cu_seqlens_k_new is queries.cu_seqlens:
        return attention_with_cache(q, *caches, lengths, k=k, v=v, return_lse=True, **options)
    # Packed new tokens can only be appended beside queries that are packed alike. So the keys stand in for the queries
    # of a first call, where each sees only itself.
    appending: dict[str, Any] = {"cu_seqlens_q": cu_seqlens_k_new, "max_seqlen_q": k.shape[0], **place}
    attention_with_cache(k, *caches, lengths, k=k, v=v, window=(0, 0), **appending)
    totals = lengths + cu_seqlens_k_new.diff()
    totals = torch.where((lengths < 0) & (totals != 0), -1, totals)  # A bad length stays one.
    with faults.postponed():
        return attention_with_cache(q, *caches, totals, return_lse=True, **options)
