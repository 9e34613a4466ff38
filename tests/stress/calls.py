"""Calls that between them launch every kernel. Each function builds its inputs and returns the call, which gives a
tuple of tensors that repeat bit for bit, never waits for the GPU, and may run on several streams at once."""

from functools import partial
from operator import itemgetter
from typing import NamedTuple

import pytest
import torch
from torch.utils._pytree import tree_map

import sparsetile
from sparsetile import BlockMask
from sparsetile.compat.block_sparse_attn import block_sparse_attn_func
from sparsetile.compat.flash_attn.layers.rotary import apply_rotary_emb
from tests.ops.attention.masks import Masks, short_lists
from tests.ops.moe.oracle import FP8, INT8, float_weights
from tests.ops.sparse24.oracle import draw, draw_2_4
from tests.stress.guards import Guards


class Inputs(NamedTuple):
    device: torch.device
    copies: int = 1  # multiplies the heads, rows or tokens
    wild: int | None = None  # picks the out-of-range values that replace some lengths and indices
    guards: Guards | None = None

    def hold(self, values, written=False):
        values = values.to(self.device)
        return self.guards.place(f"{tuple(values.shape)}", values, written=written) if self.guards else values

    def randn(self, *shape, dtype=torch.float16, written=False):
        return self.hold(torch.randn(shape).to(dtype), written)

    def indices(self, values, end, dtype=torch.int32):
        """`end` is the first value that is too large."""
        values = torch.as_tensor(values).to(dtype).contiguous()
        if self.wild is not None:
            limits = torch.iinfo(dtype)
            bad = torch.tensor([end, limits.max, -1, end + 1000, limits.min, -(10**6), 2**30], dtype=dtype)
            places = torch.arange(self.wild % 2, values.numel(), 2)
            values.view(-1)[places] = bad[(places // 2 + self.wild // 2) % len(bad)]
        return self.hold(values)


def _both_passes(function, *inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, out.detach())


def _packed(make, queries, keys, dim):
    """`dim` may be a pair, for the keys and the values."""
    heads, dims = 2 * make.copies, (dim, dim) if isinstance(dim, int) else dim
    tensors = make.randn(queries, heads, dims[0]), *(make.randn(keys, heads // 2, size) for size in dims)
    return tensors, [make.indices([0, 30, 30, total - 3], total + 1) for total in (queries, keys)]


def _block_mask(make, block, queries, keys):
    rows, columns = -(-queries // block), -(-keys // block)
    indices = make.indices(torch.arange(columns).expand(3, 2 * make.copies, rows, -1), columns)
    counts = make.indices(torch.full(indices.shape[:-1], columns), columns + 1)
    return partial(BlockMask.from_indices, indices, counts, key_blocks=columns, block_size=block)


def _limited_attention(make, dim, queries, keys, build_mask, **options):
    tensors, bounds = _packed(make, queries, keys, dim)
    left, sinks = (make.indices([keys, 70] * make.copies, keys + 1) for _ in range(2))

    def attend(*qkv):
        limits = {"block_mask": build_mask and build_mask(), "window": (left, None), "sink_tokens": sinks}
        return sparsetile.attention_varlen(*qkv, *bounds, queries, keys, **limits, **options)

    return partial(_both_passes, attend, *tensors)


def _score_options(make):
    slopes = make.randn(2 * make.copies, dtype=torch.float32).abs() / 32
    return {"softcap": 3.0, "alibi_slopes": slopes, "dropout": 0.2, "seed_offset": make.hold(torch.tensor([7, 9]))}


def packed_attention(make, block=128, dim=128, **options):
    return _limited_attention(make, dim, 150, 200, _block_mask(make, block, 150, 200), deterministic=True, **options)


def attention_with_options(make):
    return packed_attention(make, 64, 56, **_score_options(make))


def _ranges(make, block, queries, keys):
    """Two for each query and key head. The kernel that stores them runs in every call."""
    starts = make.indices(torch.randint(keys // 2, (3, make.copies, queries)), keys + 1, torch.int64)
    ends = make.indices(torch.randint(keys // 2, keys, (queries,)), keys + 1)
    build = partial(BlockMask.from_ranges, seqlen_k=keys, block_size=block)
    return lambda: build(starts, ends) | build(ends, keys)


def _cut_mask(make, block, queries, keys):
    """It has bits, ranges, and whole blocks beside them."""
    masks = Masks(queries, keys, block, (3, 1), make.device)
    with sparsetile.use_backend("torch"):  # The union reads the ranges, which a pretended GPU would leave unset.
        bits, blocks = (BlockMask.of(known.parts) for known in (masks.bits(), masks.blocks(0.2)))
        mask = tree_map(make.hold, (bits & _ranges(make, block, queries, keys)()) | blocks)
    return lambda: mask


def _lists(make, block, queries, keys):
    rows, columns = -(-queries // block), -(-keys // block)
    indices = make.indices(torch.randint(columns, (3, 2 * make.copies, rows, columns // 4)), columns)
    with short_lists():
        mask = tree_map(make.hold, BlockMask.from_indices(indices, key_blocks=columns, block_size=block))
    return lambda: mask


def masked_attention(make, mask, block, keys=200, dim=128):
    return _limited_attention(make, dim, 150, keys, mask(make, block, 150, keys), deterministic=True)


def selected_attention(make, longest):
    """Each sequence stores its own rows, which are lists if the `longest` keys are many."""
    tensors, bounds = _packed(make, 150, 200, 128)
    packing = {"cu_seqlens_q": bounds[0], "cu_seqlens_k": bounds[1], "max_seqlen_q": 120, "max_seqlen_k": longest}

    def attend(q, k, v):
        mask = sparsetile.select_blocks(q, k, method="pooled", causal=True, top_k=3, block_size=64, **packing)
        return sparsetile.attention_varlen(q, k, v, **packing, block_mask=mask, causal=True, deterministic=True)

    return partial(_both_passes, attend, *tensors)


def _without_dq(results):
    """The sums of dQ, and those of a broadcast bias's gradient, come in any order."""
    return lambda: itemgetter(0, 2, 3)(results())


def declined_fusing(make):
    """The fused kernels are launched, and return at once because the mask is thin."""
    keep = torch.zeros(3, 2 * make.copies, 4, 9, dtype=torch.bool)
    keep[..., 0] = True
    return _limited_attention(make, 64, 450, 1100, partial(BlockMask.from_dense, make.hold(keep)))


def fused_backward(make, dim, mask=None, options=False):
    """The mask's indices stay valid, because a thinner mask would take the separate kernels."""
    queries, keys = 450, 1100
    build_mask = mask and mask(make._replace(wild=None), 128, queries, keys)
    chosen = _score_options(make) if options else {}
    return _without_dq(_limited_attention(make, dim, queries, keys, build_mask, **chosen))


def long_dense_attention(make):
    q, k, v = (make.randn(1, tokens, make.copies, 64) for tokens in (1601, 300, 300))
    return lambda: sparsetile.attention(q, k, v, return_lse=True)


def int8_attention(make, block, dim, with_options=False, mask=_block_mask):
    tensors, bounds = _packed(make, 150, 200, dim)
    build_mask, valid = mask(make, block, 150, 200), make.hold(torch.rand(3, 1, 1, 200) < 0.9)
    left, sinks = (make.indices([200, 70] * make.copies, 201) for _ in range(2))
    options = {"window": (left, None), "sink_tokens": sinks, "bias": valid, "precision": "int8", "return_lse": True}
    if with_options:
        options |= {"softcap": 3.0, "alibi_slopes": _score_options(make)["alibi_slopes"], "bias": make.randn(200)}
    return lambda: sparsetile.attention_varlen(*tensors, *bounds, 150, 200, block_mask=build_mask(), **options)


def attention_with_bias(make):
    tensors = *(make.randn(2, 50, make.copies, 40) for _ in "qkv"), make.randn(make.copies, 50, 50)
    return partial(_both_passes, lambda *x: sparsetile.attention(*x[:3], bias=x[3], deterministic=True), *tensors)


def packed_bias(make, dtype, broadcast=()):
    """The bias has odd sizes. It is the same along the `broadcast` dimensions."""
    tensors, bounds = _packed(make, 150, 200, 128)
    shape = [1 if dim in broadcast else size for dim, size in enumerate((3, 2 * make.copies, 117, 167))]

    def attend(q, k, v, bias):
        return sparsetile.attention_varlen(q, k, v, *bounds, 117, 167, bias=bias, deterministic=not summed)

    summed = bool(broadcast) and dtype != torch.bool
    if dtype == torch.bool:
        valid = make.hold((torch.rand(shape) < 0.9) & (torch.arange(167) < 120))
        return partial(_both_passes, partial(attend, bias=valid), *tensors)
    results = partial(_both_passes, attend, *tensors, make.randn(*shape, dtype=dtype))
    return _without_dq(results) if summed else results


def head_patterns(make):
    tensors, bounds = _packed(make, 150, 200, 128)
    types, streaming = make.indices([1, -1] * make.copies, 3 * make.copies), make.indices([1] * 4 * make.copies, 3)
    base = make.hold(torch.rand(3, make.copies, 2, 2) < 0.8)
    return lambda: (block_sparse_attn_func(*tensors, *bounds, types, streaming, base, 150, 200, is_causal=True),)


def mask_from_numbers(make):
    numbers = make.indices(torch.randint(2, (2 * make.copies, 5, 301)), 2)
    return lambda: (BlockMask.from_dense(numbers).keep,)


def _caches(make, pages, fp8):
    """Pages of 16 tokens, and the keywords for their scales."""
    caches = [make.randn(pages, 16, make.copies, 64, dtype=FP8 if fp8 else torch.float16, written=True) for _ in "kv"]
    return caches, {"k_scale": make.hold(torch.rand(make.copies) + 0.5), "v_scale": 0.25} if fp8 else {}


def paged_decoding(make, fp8=False, tokens=1):
    """Few sequences of a large capacity, so that the keys are split. The fp8 call is given its `out`."""
    heads, pages = make.copies, 64
    q, k, v = (make.randn(2, tokens, count, 64) for count in (4 * heads, heads, heads))
    caches, options = _caches(make, pages, fp8)
    lengths, table = make.indices([500, 37], 513), make.indices(torch.randperm(pages).view(2, -1), pages)
    options |= {"k": k, "v": v, "block_table": table, "return_lse": True}
    return lambda: sparsetile.attention_with_cache(
        q, *caches, lengths, out=q.new_empty(q.shape) if fp8 else None, **options
    )


def cache_writing(make, fp8):
    (caches, scales), (k, v) = _caches(make, 5, fp8), (make.randn(37, make.copies, 64) for _ in "kv")
    slots = make.indices(torch.randperm(80)[:37], 80, torch.int64)

    def write():
        sparsetile.write_cache(*caches, k, v, slots, **scales)
        return tuple(cache.new_empty(cache.shape).copy_(cache) for cache in caches)

    return write


def packed_prefill(make, precision=None):
    (q, k, v), (bounds, _) = _packed(make, 70, 70, 64)
    caches = [make.randn(4, 160, make.copies, 64, written=True) for _ in "kv"]
    lengths, starts = make.indices([100, 0, 17], 161, torch.int64), make.indices([5, 0, 17], 161)
    options = {"cache_rows": make.indices([3, 0, 1], 4), "cache_starts": starts, "causal": True, "return_lse": True}
    options["precision"] = precision
    return partial(
        sparsetile.attention_with_cache, q, *caches, lengths, k=k, v=v, cu_seqlens_q=bounds, max_seqlen_q=40, **options
    )


def selection(make, method):
    (q, k, _), bounds = _packed(make, 150, 500, 64)
    packing = {"cu_seqlens_q": bounds[0], "cu_seqlens_k": bounds[1], "max_seqlen_q": 120, "max_seqlen_k": 470}
    return lambda: (sparsetile.select_blocks(q, k, method=method, causal=True, block_size=64, **packing).keep,)


def long_selection(make):
    q, k = make.randn(1, 2064, 2 * make.copies, 40), make.randn(1, 4099, make.copies, 40)
    return lambda: (sparsetile.select_blocks(q, k, causal=True, stride=8, return_scores=True)[1],)


def scored_selection(make):
    (q, k, _), bounds = _packed(make, 150, 500, 64)
    options = {"cu_seqlens_q": bounds[0], "cu_seqlens_k": bounds[1], "max_seqlen_q": 120, "max_seqlen_k": 470}
    options |= {"method": "pooled", "block_size": 64, "share_heads": True, "return_scores": True}
    top_k = make.indices([3] * k.shape[1], 9)
    return lambda: (sparsetile.select_blocks(q, k, top_k=top_k, **options)[1],)


def cache_selection(make, method):
    (q, _, _), (bounds, _) = _packed(make, 150, 150, 64)
    cache, table = make.randn(96, 16, make.copies, 64), make.indices(torch.randperm(96).view(3, -1), 96)
    places = {"cache_seqlens": make.indices([500, 0, 137], 513), "block_table": table, "cu_seqlens_q": bounds}
    options = {"method": method, "causal": True, "block_size": 64, "max_seqlen_q": 120}
    return lambda: (sparsetile.select_blocks(q, cache, **places, **options).keep,)


def sparse_decoding(make):
    q, cache = make.randn(2, 1, 4 * make.copies, 64), make.randn(64, 16, make.copies, 64)
    places = {"cache_seqlens": make.indices([500, 437], 513)}
    places["block_table"] = make.indices(torch.randperm(64).view(2, -1), 64)
    slots = make.indices([5, 6, -1, 1023, 700], 1024, torch.int64)

    def choose():
        summaries = sparsetile.summarize_keys(cache)
        sparsetile.update_summaries(summaries, cache, slots)
        sparsetile.update_summaries(summaries, cache, new_tokens=20, **places)
        return summaries, sparsetile.select_decoding_blocks(q, cache, summaries, top_k=5, **places).keep

    return choose


def softmax(make, width):
    x, mask = make.randn(make.copies, 7, width), make.hold(torch.rand(7, width) < 0.8)
    return partial(_both_passes, partial(sparsetile.softmax, mask=mask, causal=True), x)


def rotary(make, packed):
    """The packed call is interleaved and in place."""
    x, tables = make.randn(*((70,) if packed else (3, 23)), 3 * make.copies, 72), [make.randn(64, 24) for _ in "cs"]
    offsets, bounds = make.indices([5, 0, 17], 64), make.indices([0, 30, 30, 67], 71) if packed else None
    return partial(_both_passes, lambda x: apply_rotary_emb(x.clone(), *tables, packed, packed, offsets, bounds), x)


def smoothquant(make, tokens, hidden, dtype=INT8, ids_dtype=torch.int32, experts=8):
    tokens *= make.copies
    x, smooth = make.randn(tokens, hidden), make.randn(experts, hidden, dtype=torch.float32)
    ids = make.indices(torch.randint(experts, (tokens, 3)), experts, ids_dtype)
    return partial(sparsetile.moe_smoothquant, x, smooth, ids, dtype=dtype)


def experts(make, tokens=9, sizes=(4, 256, 128), dtype=INT8):
    layer = sparsetile.QuantizedExperts.from_float(*float_weights(*sizes), None, dtype=dtype)
    tokens *= make.copies
    ids = make.indices(torch.randint(layer.experts, (tokens, 2)), layer.experts, torch.int64)
    inputs, layer = (make.randn(tokens, layer.hidden), ids, make.randn(tokens, 2)), layer.to(make.device)
    return lambda: (layer(*inputs),)


def sparse_gemm(make, tokens, dtype=torch.float16, row_major=False):
    weight = sparsetile.compress_2_4(draw_2_4(200 * make.copies, 2064, dtype)).to(make.device)
    x = make.hold(draw(2064, tokens, dtype=dtype) if row_major else draw(tokens, 2064, dtype=dtype))
    return lambda: (sparsetile.sparse_matmul(weight, x) if row_major else sparsetile.sparse_linear(x, weight),)


def sparse_gemm_in_waves(make):
    """Its blocks hold one tile's results while they multiply the next."""
    weight = sparsetile.compress_2_4(draw_2_4(2168 + 8 * make.copies, 1040, FP8)).to(make.device)
    x = make.hold(draw(3071, 1040, dtype=FP8))
    return lambda: (sparsetile.sparse_linear(x, weight),)


def quantized_sparse_layer(make):
    linear = torch.nn.Linear(528, 72 * make.copies).requires_grad_(False)
    sparsetile.prune_2_4(linear.weight, inplace=True)
    layer, x = sparsetile.SparseLinear.from_dense(linear, dtype=INT8).to(make.device), make.randn(70, 528)
    return lambda: (layer(x),)


BOTH, HOPPER, PORTABLE = ("hopper", "portable"), ("hopper",), ("portable",)
FUSED = {
    "fused-backward-64": (HOPPER, partial(fused_backward, dim=64, mask=_block_mask)),
    "fused-backward-128": (HOPPER, partial(fused_backward, dim=128)),
    "fused-backward-with-options": (HOPPER, partial(fused_backward, dim=120, mask=_block_mask, options=True)),
}
DECLINED = {"declined-fusing": (HOPPER, declined_fusing)}
WITH_INDICES = {
    **FUSED,
    **DECLINED,
    "packed-attention": (BOTH, packed_attention),
    "attention-with-options": (BOTH, attention_with_options),
    "ranges": (BOTH, partial(masked_attention, mask=_ranges, block=128)),
    "ranges-and-bits": (BOTH, partial(masked_attention, mask=_cut_mask, block=64)),
    "ranges-and-bits-in-any-order": (HOPPER, partial(fused_backward, dim=128, mask=_cut_mask)),
    "lists": (BOTH, partial(masked_attention, mask=_lists, block=64, keys=520)),
    "lists-in-any-order": (HOPPER, partial(fused_backward, dim=128, mask=_lists)),
    "own-rows": (BOTH, partial(selected_attention, longest=200)),
    "own-lists": (BOTH, partial(selected_attention, longest=40_000)),
    "head-dims-192-128": (BOTH, partial(packed_attention, dim=(184, 128))),
    "head-dims-192-128-in-small-blocks": (HOPPER, partial(packed_attention, block=64, dim=(192, 120))),
    "head-dims-192-128-in-any-order": (HOPPER, partial(fused_backward, dim=(192, 128))),
    "head-dim-256": (HOPPER, partial(packed_attention, dim=248)),
    "head-dim-256-in-small-blocks": (BOTH, partial(packed_attention, block=64, dim=256)),
    "head-dim-256-in-any-order": (HOPPER, partial(fused_backward, dim=256)),
    "bias": (BOTH, partial(packed_bias, dtype=torch.float16)),
    "broadcast-fp32-bias": (HOPPER, partial(packed_bias, dtype=torch.float32, broadcast=(0,))),
    "bool-bias": (HOPPER, partial(packed_bias, dtype=torch.bool, broadcast=(1,))),
    "key-padding": (HOPPER, partial(packed_bias, dtype=torch.bool, broadcast=(1, 2))),
    "bias-of-keys": (HOPPER, partial(packed_bias, dtype=torch.float16, broadcast=(1, 2))),
    "int8-ranges-and-bits": (BOTH, partial(int8_attention, block=128, dim=128, mask=_cut_mask)),
    "int8-attention": (BOTH, partial(int8_attention, block=128, dim=128)),
    "int8-attention-with-options": (BOTH, partial(int8_attention, block=64, dim=56, with_options=True)),
    "head-patterns": (HOPPER, head_patterns),
    "mask-from-numbers": (HOPPER, mask_from_numbers),
    "paged-decoding": (BOTH, paged_decoding),
    "fp8-decoding": (BOTH, partial(paged_decoding, fp8=True)),
    "speculative-decoding": (HOPPER, partial(paged_decoding, tokens=3)),
    "speculative-fp8-decoding": (HOPPER, partial(paged_decoding, fp8=True, tokens=3)),
    "cache-writing": (PORTABLE, partial(cache_writing, fp8=False)),
    "fp8-cache-writing": (PORTABLE, partial(cache_writing, fp8=True)),
    "packed-prefill": (BOTH, packed_prefill),
    "int8-prefill": (BOTH, partial(packed_prefill, precision="int8")),
    "antidiagonal-selection": (PORTABLE, partial(selection, method="antidiagonal")),
    "pooled-selection": (PORTABLE, partial(selection, method="pooled")),
    "scored-selection": (PORTABLE, scored_selection),
    "antidiagonal-cache-selection": (PORTABLE, partial(cache_selection, method="antidiagonal")),
    "pooled-cache-selection": (PORTABLE, partial(cache_selection, method="pooled")),
    "sparse-decoding": (PORTABLE, sparse_decoding),
    "smoothquant": (BOTH, partial(smoothquant, tokens=9, hidden=1096)),
    "ragged-smoothquant": (BOTH, partial(smoothquant, tokens=9, hidden=313, dtype=FP8, ids_dtype=torch.int64)),
    "smoothquant-in-many-chunks": (HOPPER, partial(smoothquant, tokens=300, hidden=1096, experts=64)),
    "smoothquant-by-token": (HOPPER, partial(smoothquant, tokens=1025, hidden=2056)),
    "ragged-smoothquant-by-token": (HOPPER, partial(smoothquant, tokens=1025, hidden=2055)),
    "experts": (BOTH, experts),
    "int8-grouped-gemm": (HOPPER, partial(experts, tokens=290, sizes=(3, 656, 144))),
    "fp8-grouped-gemm": (HOPPER, partial(experts, tokens=1025, sizes=(3, 656, 144), dtype=FP8)),
    "rotary": (PORTABLE, partial(rotary, packed=False)),
    "packed-rotary": (PORTABLE, partial(rotary, packed=True)),
}
CALLS = WITH_INDICES | {
    "long-dense-attention": (HOPPER, long_dense_attention),
    "long-selection": (HOPPER, long_selection),
    "attention-with-bias": (PORTABLE, attention_with_bias),
    "narrow-softmax": (BOTH, partial(softmax, width=33)),
    "softmax": (BOTH, partial(softmax, width=2048)),
    "wide-softmax": (BOTH, partial(softmax, width=40001)),
    "sparse-few-tokens": (BOTH, partial(sparse_gemm, tokens=5)),
    "sparse-many-tokens": (BOTH, partial(sparse_gemm, tokens=601)),
    "sparse-row-major": (BOTH, partial(sparse_gemm, tokens=136, row_major=True)),
    "sparse-fp8": (BOTH, partial(sparse_gemm, tokens=601, dtype=FP8)),
    "sparse-fp8-in-waves": (HOPPER, sparse_gemm_in_waves),
    "sparse-int8-layer": (BOTH, quantized_sparse_layer),
}


def each_of(calls):
    """Parametrises a test by `backend` and `build`."""
    found = [pytest.param(b, build, id=f"{name}-{b}") for name, (backends, build) in calls.items() for b in backends]
    return pytest.mark.parametrize(("backend", "build"), found, indirect=["backend"])


def differs(results, expected):
    """A bool on the device, so that asking does not wait for it."""
    pairs = zip(results, expected, strict=True)
    return torch.stack([(a.flatten().view(torch.uint8) != b.flatten().view(torch.uint8)).any() for a, b in pairs]).any()
