"""The launches: pool if the estimator does, score and choose for each band, and then mark the rows of bad values."""

import math
from functools import partial

import torch
from torch import Tensor

from sparsetile.ops.attention.mask_parts import LIST_END
from sparsetile.ops.attention.portable.cache import Cache
from sparsetile.ops.attention.portable.fp8 import as_stored, describe_scales
from sparsetile.ops.attention.portable.problem import Side
from sparsetile.ops.attention.portable.screen import sparsetile_attention_screen
from sparsetile.ops.attention.portable.tiles import LOG2_E, alignment, configure, view
from sparsetile.ops.attention.portable.tiling import Tiling
from sparsetile.ops.attention.selection.call import (
    BAD_CU_SEQLENS,
    BAD_MAX_SEQLEN,
    BAD_SCALES,
    BAD_TOP_K,
    BAD_TOP_P,
    CACHE_FAULTS,
    Call,
)
from sparsetile.ops.attention.selection.portable.cache import describe_cache
from sparsetile.ops.attention.selection.portable.choosing import (
    Limits,
    Target,
    sparsetile_choose_blocks,
    sparsetile_mark_bad_rows,
)
from sparsetile.ops.attention.selection.portable.scoring import Work, sparsetile_pool_blocks, sparsetile_score_groups
from sparsetile.ops.attention.selection.portable.tiling import (
    Scorer,
    bands,
    choose_layout,
    is_streamed,
    may_have_short_groups,
    split_off_edges,
)
from sparsetile.ops.attention.selection.rows import row_starts
from sparsetile.runtime.plan import Plan, Steps
from sparsetile.runtime.triton_launch import TritonKernel, unspecialized
from sparsetile.runtime.triton_support import gpu_of

_NO_CACHE = Cache()


def plan(call: Call, scorer: Scorer | None) -> Plan:
    steps = Steps(call)
    shape, dtype = call.results[0]
    keep, starts = steps.full(shape, LIST_END if call.listed else 0, dtype), None
    sound = None if call.cu_seqlens_q is None else steps.empty((call.batch,), torch.int8)
    queries = Side(steps.contiguous(call.cu_seqlens_q), unspecialized(call.longest_q, call.q.shape[-3]), sound)
    keys = Side(steps.contiguous(call.cu_seqlens_k), unspecialized(call.longest_k, call.k.shape[-3]), sound)
    cache, page_size = _NO_CACHE, 0
    if call.cache_seqlens is not None:
        cache, page_size = describe_cache(steps, call.reader, CACHE_FAULTS)
        cache = cache._replace(k_scale=describe_scales(call.reader, call.k, BAD_SCALES)[0])
    if sound is not None:  # Attention's own kernel decides which sequences are sound.
        flags = tuple([(BAD_CU_SEQLENS[s].flag(steps.device), BAD_MAX_SEQLEN[s].flag(steps.device)) for s in (0, 1)])
        sides = (queries, keys) if call.cache_seqlens is None else (queries,)
        screening = sides, unspecialized(call.batch), sound, flags, None, len(sides), ()
        steps.launch(TritonKernel(sparsetile_attention_screen), 1, screening)
        share = partial(row_starts, block=call.block_q, longest=call.mask_shape[2], stored=shape[2])
        starts = steps.make(*call.results[1], share, call.cu_seqlens_q, sound)
    scores = steps.full(call.mask_shape, 0, torch.float32) if call.return_scores else None
    target = Target(keep, starts, unspecialized(*shape[1:]), scores, unspecialized(*call.mask_shape[2:]))
    limits = Limits(
        _for_each_head(steps, call.top_ps, call.heads, torch.float32),
        _for_each_head(steps, call.top_ks, call.heads, torch.int32),
    )
    if call.has_pairs:
        _select(steps, call, target, queries, keys, limits, cache, page_size, scorer)
    if any(values is not None for values in (sound, *limits, call.cache_seqlens)):
        faults = Limits(BAD_TOP_P.flag(steps.device), BAD_TOP_K.flag(steps.device))
        arguments = target, sound, limits, faults, cache, page_size
        steps.launch(TritonKernel(sparsetile_mark_bad_rows, warps=1), call.batch * call.heads, arguments)
    others = zip((starts, scores), call.results[1:], strict=True)
    return steps.returning(keep, *(steps.empty(*form) if result is None else result for result, form in others))


def _for_each_head(steps: Steps, values: Tensor | None, heads: int, dtype: torch.dtype) -> Tensor | None:
    if values is None or (values.dtype == dtype and values.stride() == (1,)):
        return values
    copy = steps.empty((heads,), dtype)
    steps.do(Tensor.copy_, copy, values)
    return copy


def _select(
    steps: Steps,
    call: Call,
    target: Target,
    queries: Side,
    keys: Side,
    limits: Limits,
    cache: Cache,
    page_size: int,
    scorer: Scorer | None,
) -> None:
    q, k, precision, scale = call.q, as_stored(call.k), call.precision, call.scale * LOG2_E
    if call.method == "pooled":
        q = _means(steps, q, queries, call.batch, call.longest_q, call.block_q, call.lag, _NO_CACHE, 0)
        k = _means(steps, k, keys, call.batch, call.longest_k, call.block_k, 0, cache, page_size)
        precision = "ieee"
    else:
        scale /= call.stride
    align, (heads, dim) = alignment(q, k), q.shape[-2:]
    layout = choose_layout(call, gpu_of(steps.device).sm, is_streamed(q, k))
    (tiling, geometry), all_bands = layout, list(bands(call, layout))
    geometry = geometry._replace(page_size=page_size)
    spec = configure((dim, dim), tiling, (0, 0), align, precision)
    space = steps.empty((max(map(layout.values, all_bands)),), torch.float32)
    fillers = None if geometry.pooled else steps.empty((all_bands[0].planes, spec.width), k.dtype)
    score = TritonKernel(sparsetile_score_groups, tiling.warps, tiling.stages)
    choose, cap = TritonKernel(sparsetile_choose_blocks, warps=1), unspecialized(call.top_k)
    for band in all_bands:
        work = Work(queries, keys, unspecialized(heads, heads // k.shape[-2]), unspecialized(*band), space, cache)
        windows, filling = [layout.window(band)], fillers if may_have_short_groups(call, layout, band) else None
        if scorer is not None:
            (inner, windows), filling = split_off_edges(call, layout, band), fillers
            scorer(steps, call, layout, band, inner, space, scale)
        for window in windows:
            arguments = view(q, align), view(k, align), filling, work, unspecialized(*window), scale, geometry, spec
            steps.launch(score, band.planes * window.query_tiles * window.key_tiles, arguments)
        choices = band.planes // call.sharing * band.rows
        steps.launch(choose, choices, (work, target, limits, call.top_p, cap, geometry, spec))


def _means(
    steps: Steps,
    tokens: Tensor,
    side: Side,
    batch: int,
    longest: int,
    block: int,
    lag: int,
    cache: Cache,
    page_size: int,
) -> Tensor:
    """fp32 `(B, blocks, heads, D)`, for blocks that begin `lag` tokens early."""
    (heads, dim), blocks, align = tokens.shape[-2:], math.ceil(longest / block), alignment(tokens)
    means = steps.empty((batch, blocks, heads, dim), torch.float32)
    spec = configure((dim, dim), Tiling(block, min(block, 32 if dim <= 128 else 16), 4, 1), (0, 0), align, "ieee")
    arguments = view(tokens, align), side, cache, means, unspecialized(blocks, heads), lag, page_size, spec
    steps.launch(TritonKernel(sparsetile_pool_blocks), batch * blocks * heads, arguments)
    return means
