"""The launches of the forward and backward passes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsetile.ops.attention import values as faults
from sparsetile.ops.attention.call import Call, laid_out
from sparsetile.ops.attention.dropout import threshold
from sparsetile.ops.attention.int8 import group_size, with_padding_hidden
from sparsetile.ops.attention.portable import backward_kernels, screen
from sparsetile.ops.attention.portable.backward_kernels import Upstream
from sparsetile.ops.attention.portable.cache import COPY_TILING, Cache, sparsetile_attention_append
from sparsetile.ops.attention.portable.cuts import Cuts, describe_cuts
from sparsetile.ops.attention.portable.forward_kernels import (
    Layout,
    Results,
    sparsetile_attention_combine,
    sparsetile_attention_forward,
)
from sparsetile.ops.attention.portable.fp8 import as_stored, cache_alignment, describe_scales
from sparsetile.ops.attention.portable.int8 import Grouping, Quantized, sparsetile_attention_quantize_keys
from sparsetile.ops.attention.portable.lists import Lists, list_blocks
from sparsetile.ops.attention.portable.philox import Dropout
from sparsetile.ops.attention.portable.problem import NO_BIAS, Problem, Side, make_rules
from sparsetile.ops.attention.portable.tiles import Configuration, View, alignment, configure, view
from sparsetile.ops.attention.portable.tiling import (
    MAX_SPLITS,
    Division,
    Tiling,
    choose_tiling,
    divide_decoding,
    family,
    has_few_queries,
    is_wide,
)
from sparsetile.runtime.form import Form
from sparsetile.runtime.plan import Plan, Steps
from sparsetile.runtime.triton_launch import TritonKernel, unspecialized
from sparsetile.runtime.triton_support import gpu_of

_BIAS_PROGRAMS_PER_SM = 4
_FEW_SPLITS = 16
_NO_CACHE = Cache()
_NO_TOKENS = Side(None, unspecialized(0, 0))


def _key_sizes(align: int, longest: int | None, k: Any, v: Any) -> tuple[int, ...]:
    """All that changes as the keys grow: three strides of k, those of v, and the two sizes of their Side.

    k and v each start with a shape and its strides. `longest` is the keys' greatest length, if that is not k's own.
    """
    shape, strides = k[0], (0, *k[1])[-4:-1] + (0, *v[1])[-4:-1]
    if longest is None:
        longest = shape[-3] if shape[0] else 0
    return unspecialized(*[stride // align for stride in strides], longest, shape[-3])


def _problem(steps: Steps, spec: Call, align: int, key_sizes: tuple[Any, ...]) -> Problem:
    heads, key_heads = spec.q.shape[-2], spec.k.shape[-2]
    sound = steps.empty((spec.batch,), torch.int8) if spec.packed else None
    dropout = None
    if spec.seed_offset is not None:
        dropout = Dropout(spec.seed_offset, unspecialized(threshold(spec.dropout)), 1 / (1 - spec.dropout))
    return Problem(
        view(spec.q, align),
        View(as_stored(spec.k), key_sizes[:3], None if spec.k.stride(-1) == 1 else spec.k.stride(-1)),
        View(as_stored(spec.v), key_sizes[3:6], None if spec.v.stride(-1) == 1 else spec.v.stride(-1)),
        Side(spec.cu_seqlens_q, unspecialized(spec.longest_q, spec.q.shape[-3]), sound),
        Side(spec.cu_seqlens_k, key_sizes[6:], None if spec.cached else sound),
        unspecialized(heads, heads // max(key_heads, 1)),
        make_rules(spec),
        dropout,
    )


def _screen(steps: Steps, spec: Call, problem: Problem, *targets: tuple[Form, int, int, float]) -> None:
    """Each target is a result, its side (0 for queries), its planes, and its value outside every sequence."""
    sides = (problem.queries,) if spec.cached else (problem.queries, problem.keys)
    flags = None  # Only a forward pass reports.
    if spec.out is None:
        flags = tuple(
            (faults.CU_SEQLENS[s].flag(steps.device), faults.MAX_SEQLEN[s].flag(steps.device)) for s in (0, 1)
        )
    tokens = spec.q.shape[0], spec.k.shape[0]
    sizes = [unspecialized(planes, form.numel() // max(planes * tokens[side], 1)) for form, side, planes, _ in targets]
    arguments = (
        sides,
        unspecialized(spec.batch),
        problem.queries.sound,
        flags,
        tuple(screen.Target(target[0], own) for target, own in zip(targets, sizes, strict=True)),
        len(sides),
        tuple((side, outside) for _, side, _, outside in targets),
    )
    programs = min(targets[0][0].numel() // (8 * screen.CHUNK) + 1, 2 * gpu_of(steps.device).sm_count)
    steps.launch(TritonKernel(screen.sparsetile_attention_screen), programs, arguments)


def _configure(spec: Call, kernel: str, align: int) -> tuple[Tiling, Configuration]:
    dims = spec.q.shape[-1], spec.v.shape[-1]
    blocks = (spec.block_k, spec.block_q) if kernel == "keys" else (spec.block_q, spec.block_k)
    biased, sm = spec.bias is not None, gpu_of(spec.q.device).sm
    heavy = (biased and kernel != "int8") or spec.dropout > 0
    tiling = choose_tiling(kernel, sm, dims, is_wide(spec), spec.precision == "tf32", heavy, blocks)
    return tiling, configure(dims, tiling, blocks, align, spec.precision, biased)._replace(transposed=kernel == "keys")


def _mask(steps: Steps, spec: Call, transposed: bool = False) -> tuple[Lists | None, Cuts | None]:
    if not spec.masked:
        return None, None
    return list_blocks(steps, spec, transposed), describe_cuts(steps, spec, transposed)


def _sizer(spec: Call, align: int) -> Callable[..., tuple[int, ...]]:
    own = spec.block_table is None and spec.cu_seqlens_k is None
    return functools.partial(_key_sizes, align, None if own else spec.longest_k)


def _fixed_key_sizes(spec: Call, align: int) -> tuple[int, ...]:
    return _sizer(spec, align)((spec.k.shape, spec.k.stride()), (spec.v.shape, spec.v.stride()))


def forward(spec: Call) -> Plan:
    """A KV cache that grows has a new shape in every step, so the keys' length and strides stay open in the plan."""
    new = () if spec.new_k is None or spec.new_v is None else (spec.new_k, spec.new_v)
    align, heads = cache_alignment(spec.k, spec.v, spec.q, *new), spec.q.shape[-2]
    if spec.batch and spec.longest_q and heads and (spec.cached or has_few_queries(spec)):
        division = divide_decoding(spec)
    else:
        tiling = _configure(spec, "int8" if spec.precision == "int8" else "forward", align)[0]
        division = Division(tiling, False, 1, False, heads, -(-spec.longest_q // tiling.own), 1)
    steps = Steps(spec)
    key_sizes = steps.numbers(_sizer(spec, align), spec.k, spec.v)
    spec = laid_out(steps, with_padding_hidden(steps, spec) if spec.precision == "int8" else spec)
    problem = _problem(steps, spec, align, key_sizes)
    results = out, lse = _out(steps, spec), steps.empty(spec.lse_shape, torch.float32)
    if not spec.batch:
        steps.do(lambda out, lse: (out.zero_(), lse.fill_(-math.inf)), out, lse)
        return _returning(steps, spec, out, lse)
    if (splits := division.splits) > 1:
        out, lse = steps.empty((splits, *out.shape), torch.float32), steps.empty((splits, *lse.shape), torch.float32)
    if spec.packed:
        rows = (lse, 0, splits * heads, -math.inf)
        _screen(steps, spec, problem, *([rows] if splits > 1 else [(out, 0, 1, 0.0), rows]))
    cache = _cache(steps, spec, problem, align) if spec.cached else _NO_CACHE
    _attend(steps, spec, problem, cache, division, align, out.seen_as(results[0].shape), lse)
    if splits > 1:
        _combine(steps, out, lse, *results)
    return _returning(steps, spec, *results)


def _out(steps: Steps, spec: Call) -> Form:
    """The kernels write contiguous results, so a caller's tensor with other strides gets a copy of one."""
    into: Any = spec.into
    if into is not None and into.is_contiguous():
        return into.seen_as(into.shape)
    return steps.empty(spec.out_shape, spec.q.dtype)


def _returning(steps: Steps, spec: Call, out: Form, lse: Form) -> Plan:
    if spec.into is not None and not spec.into.is_contiguous():
        steps.do(Tensor.copy_, spec.into, out)
    return steps.returning(out if spec.into is None else spec.into, lse)


def page_size_of(spec: Call) -> int:
    return 0 if spec.block_table is None else spec.k.shape[1]


@functools.cache
def _cache_flags(device: torch.device, paged: bool) -> tuple[Tensor, ...]:
    pages = (faults.BLOCK_TABLE, faults.SHARED_PAGE) if paged else (faults.CACHE_ROWS, faults.SHARED_ROW)
    return tuple(fault.flag(device) for fault in (faults.CACHE_SEQLENS, faults.CACHE_STARTS, *pages))


def _cache(steps: Steps, spec: Call, problem: Problem, align: int) -> Cache:
    """Describes the KV cache, and appends the new tokens to it."""
    pages = spec.cache_rows if spec.block_table is None else spec.block_table
    if pages is not None and not pages.numel():
        pages = None  # Such a cache holds no token, so no page is ever looked up.
    k, v, new, longest = spec.new_k, spec.new_v, _NO_TOKENS, 0
    if k is not None:
        longest = spec.longest_q if k.dim() == 3 else k.shape[1]
        new = problem.queries if k.dim() == 3 else Side(None, unspecialized(longest, longest))
    tiles, heads = -(-longest // COPY_TILING.own), spec.k.shape[2]
    cache = Cache(
        spec.cache_seqlens,
        spec.cache_starts,
        pages,
        (problem.keys.sizes[0], *unspecialized(spec.k.shape[0], 0 if pages is None else pages.stride(0), tiles)),
        new,
        steps.empty((spec.batch, tiles), torch.int8) if tiles and pages is not None else None,
        _cache_flags(steps.device, spec.block_table is not None),
        *describe_scales(spec, spec.k, faults.CACHE_SCALES),
    )
    if k is not None and v is not None and tiles:
        page_size = page_size_of(spec) if pages is not None else 0
        sizes = unspecialized(heads, spec.batch, (longest + page_size - 2) // page_size + 1 if page_size else 1)
        compiled_for = configure((k.shape[-1], v.shape[-1]), COPY_TILING, (0, 0), align, "ieee")
        arguments = cache, problem.k, problem.v, view(k, align), view(v, align), sizes, page_size, compiled_for
        steps.launch(TritonKernel(sparsetile_attention_append), spec.batch * heads * tiles, arguments)
    return cache


def open_cache(steps: Steps, spec: Call, align: int, resizable: bool = False) -> tuple[Problem, Cache]:
    """Appends the new tokens, for a plan that does not use this back end's forward kernel."""
    sizes = steps.numbers(_sizer(spec, align), spec.k, spec.v) if resizable else _fixed_key_sizes(spec, align)
    problem = _problem(steps, spec, align, sizes)
    if spec.packed:
        _screen(steps, spec, problem, (steps.empty((spec.q.shape[0],), torch.float32), 0, 1, 0.0))
    return problem, _cache(steps, spec, problem, align)


def append(steps: Steps, spec: Call, resizable: bool) -> Form | None:
    return open_cache(steps, spec, cache_alignment(spec.k, spec.v, spec.new_k, spec.new_v), resizable)[1].clashes


def _quantize(steps: Steps, spec: Call, problem: Problem, compiled_for: Configuration) -> tuple[Quantized, Grouping]:
    """The sizes hold for shorter keys too, so the plan may be resized."""
    size, width, (tokens, heads) = group_size(spec), compiled_for.width, spec.k.shape[-3:-1]
    groups = -(-spec.longest_k // size)
    slots = tokens // size + spec.batch if spec.packed else spec.batch * groups
    quantized = Quantized(
        steps.empty((*spec.k.shape[:-3], heads, tokens, width), torch.int8),
        steps.empty((heads, slots, width), spec.k.dtype),
        steps.empty((heads, slots), torch.float32),
        None if spec.bias is None else steps.empty((slots, size), torch.float32),
        unspecialized(slots, groups),
    )
    # Under wgmma, rows of 128 bytes give every operand the same swizzle; `choose_tiling` says why they need it.
    wgmma = family(gpu_of(steps.device).sm) == "hopper" and compiled_for.own >= 64
    grouping = Grouping(size, max(width, 128 if wgmma else 32), 16 if wgmma else 8)
    tiling = Tiling(size, size, 8 if size * width > 8192 else 4, 1)
    dims = compiled_for.dim, compiled_for.dim
    arguments = problem, quantized, size, configure(dims, tiling, (0, 0), compiled_for.align, compiled_for.precision)
    steps.launch(TritonKernel(sparsetile_attention_quantize_keys, tiling.warps), spec.batch * heads * groups, arguments)
    return quantized, grouping


def _attend(
    steps: Steps,
    spec: Call,
    problem: Problem,
    cache: Cache,
    division: Division,
    align: int,
    out: Form,
    lse: Form,
) -> None:
    """`out` has the shape of one split's."""
    tiling, decoding, pack, short, packs, tiles, splits = division
    precision = spec.precision
    if int8 := precision == "int8":  # A step lies within one group of keys, and P V is in the inputs' type.
        tiling = tiling._replace(step=min(tiling.step, group_size(spec)))
        precision = "fp16" if spec.q.dtype == torch.float16 else "bf16"
    page_size = 0 if cache.pages is None else page_size_of(spec)
    scattered = bool(page_size) and (page_size % tiling.step != 0 or spec.cache_starts is not None)
    # A tile holds `own // pack` tokens, so a block of the mask spans `pack` times as many tiles.
    dims, blocks = (spec.q.shape[-1], spec.v.shape[-1]), (spec.block_q * pack, spec.block_k)
    compiled_for = configure(dims, tiling, blocks, align, precision, spec.bias is not None)
    quantized, grouping = _quantize(steps, spec, problem, compiled_for) if int8 else (None, None)
    if int8:  # The bias is among the quantised keys now.
        problem = problem._replace(rules=problem.rules._replace(bias=NO_BIAS))
    arguments = (
        problem,
        cache,
        *_mask(steps, spec),
        spec.sink_logits,
        None if spec.sinks is None else faults.SINK_TOKENS.flag(steps.device),
        Results(view(out, align), lse, unspecialized(packs, tiles, splits, lse.numel() // splits)),
        quantized,
        grouping,
        Layout(decoding, pack, short, page_size, scattered),
        compiled_for,
    )
    kernel = TritonKernel(sparsetile_attention_forward, tiling.warps, tiling.stages)
    steps.launch(kernel, spec.batch * packs * tiles * splits, arguments)


def _combine(steps: Steps, outs: Form, lses: Form, out: Form, lse: Form) -> None:
    splits, rows, (tokens, heads, dim) = outs.shape[0], lse.numel(), out.shape[-3:]
    shape = (dim, _FEW_SPLITS, 128) if splits <= _FEW_SPLITS else (dim, MAX_SPLITS, 16)
    arguments = outs, lses, out, lse, unspecialized(splits, rows, tokens, heads), shape
    steps.launch(TritonKernel(sparsetile_attention_combine), rows * -(-dim // shape[2]), arguments)


def backward(spec: Call) -> Plan:
    steps = Steps(spec)
    spec = laid_out(steps, spec)
    assert spec.out is not None and spec.grad_out is not None
    # It is read once for each tile of keys, so wide loads repay a copy.
    grad_out = spec.grad_out if spec.grad_out.stride(-1) == 1 else steps.copy(spec.grad_out)
    dq, dk, dv = (steps.empty(x.shape, x.dtype) for x in (spec.q, spec.k, spec.v))
    delta = steps.empty(spec.lse_shape, torch.float32)
    float_bias = spec.bias is not None and spec.bias.dtype != torch.bool
    align = alignment(spec.q, spec.k, spec.v, grad_out)
    problem = _problem(steps, spec, align, _fixed_key_sizes(spec, align))
    gains = steps.empty(spec.lse_shape, torch.float32) if float_bias else None
    upstream = Upstream(view(grad_out, align), spec.lse, delta, gains)
    if spec.packed:
        rows = (delta, 0, spec.q.shape[1], 0.0)
        _screen(steps, spec, problem, (dq, 0, 1, 0.0), rows, (dk, 1, 1, 0.0), (dv, 1, 1, 0.0))

    def launch(kernel: Any, side: str, mask: tuple[Any, ...], *arguments: Any) -> None:
        """One program for each tile of that side."""
        tiling, compiled_for = _configure(spec, side, align)
        owner, longest = (spec.k, spec.longest_k) if side == "keys" else (spec.q, spec.longest_q)
        programs = spec.batch * owner.shape[-2] * -(-longest // tiling.own)
        arguments = problem, *mask, upstream, *arguments, compiled_for
        steps.launch(TritonKernel(kernel, tiling.warps, tiling.stages), programs, arguments)

    given = view(spec.out, align), spec.grad_lse, spec.sink_logits if float_bias else None
    by_row, by_column = _mask(steps, spec), _mask(steps, spec, transposed=True)
    launch(backward_kernels.sparsetile_attention_query_gradients, "queries", by_row, *given, view(dq, align))
    launch(backward_kernels.sparsetile_attention_key_gradients, "keys", by_column, view(dk, align), view(dv, align))
    if spec.bias_grad and spec.bias is not None:
        grad_bias = _bias_gradient(steps, spec, spec.bias, (problem, *by_row, upstream), align)
        return steps.returning(dq, dk, dv, delta, grad_bias)
    return steps.returning(dq, dk, dv, delta)


def _bias_gradient(steps: Steps, spec: Call, bias: Tensor, inputs: tuple[Any, ...], align: int) -> Form:
    """A small bias has too few tiles to fill the GPU, so its repeats are shared out to shards that are summed after."""
    queries, keys, shape, dtype = spec.longest_q, spec.longest_k, bias.shape, bias.dtype
    if not queries or not keys:
        return steps.full(shape, 0, dtype)
    tiling, compiled_for = _configure(spec, "queries", align)
    tiles = (spec.batch, spec.q.shape[-2], -(-queries // tiling.own), -(-keys // tiling.step))
    owned = [1 if size == 1 else count for size, count in zip(shape, tiles, strict=True)]
    repeats = [count // own for count, own in zip(tiles, owned, strict=True)]
    wanted = _BIAS_PROGRAMS_PER_SM * gpu_of(bias.device).sm_count
    shards = max(1, min(wanted // math.prod(owned), math.prod(repeats)))
    partial = steps.empty((shards, *owned[:2], owned[2] * tiling.own, owned[3] * tiling.step), torch.float32)
    sizes = unspecialized(*owned), unspecialized(*repeats), unspecialized(shards)
    kernel = TritonKernel(backward_kernels.sparsetile_attention_bias_gradient, tiling.warps)
    steps.launch(kernel, shards * math.prod(owned), (*inputs, partial, sizes, compiled_for))
    axes = [axis for axis in (3, 4) if shape[axis - 1] == 1] + [0] * (shards > 1)

    def finish(partial: Tensor) -> Tensor:
        total = (partial.sum(axes, keepdim=True) if axes else partial)[0, :, :, :queries, :keys]
        grad = (partial.new_empty if total.shape == shape else partial.new_zeros)(shape, dtype=dtype)
        grad[:, :, :queries, :keys] = total
        return grad

    return steps.make(shape, dtype, finish, partial)
