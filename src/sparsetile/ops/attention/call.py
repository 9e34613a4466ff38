"""The description of an attention call, forward or backward, with a KV cache or without, and its checks."""

import math
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from sparsetile.ops.attention import arguments, cache_format, mask_parts
from sparsetile.ops.attention.arguments import MAX_TOKENS, UNBOUNDED, check_precision, check_softcap, sum_dtype
from sparsetile.ops.attention.cache_format import FP8, check_scale, scales_of
from sparsetile.ops.attention.dropout import check_probability
from sparsetile.ops.attention.mask_parts import MaskParts
from sparsetile.runtime.plan import Steps
from sparsetile.runtime.scalars import check_count
from sparsetile.runtime.tensors import INDICES, check_tensor, check_writable

PAGE_MULTIPLE = 16

SINKS_ONLY = -(2**31)
"""An entry of `Call.lefts` for a head with no local window: it acts as the bound `c + 1 <= j`."""

NO_INT8_BACKWARD = 'precision="int8" is for inference, and has no backward pass; train without it'

_NOT_GIVEN: Any = None
"""The default of a scalar that the checks fill in."""


class Call(NamedTuple):
    """Query `i` of a sequence sits on key `c = i + keys - queries`. It sees key `j` when the mask keeps that
    pair, `j <= c + right`, and `j >= c - left` or `j < sink_tokens`.

    The comments hold once the call is checked. Every tensor is on q's device, and may have any strides.
    """

    q: Tensor  # (B, Sq, H, D), or (total_q, H, D) when packed
    k: Tensor  # (B, Sk, Hkv, D) or (total_k, Hkv, D); a KV cache is (rows, capacity, Hkv, D) or (pages, page, Hkv, D)
    v: Tensor  # the same with Dv
    bias: Tensor | None = None  # float or bool, 4-D; each size is that of (B, H, max_seqlen_q, max_seqlen_k) or 1
    sink_logits: Tensor | None = None  # (H,) fp32, or float64 with float64 inputs
    alibi_slopes: Tensor | None = None  # (B or 1, H), typed as sink_logits
    cu_seqlens_q: Tensor | None = None  # (B + 1,) int32; None unless packed
    cu_seqlens_k: Tensor | None = None
    keep: Tensor | None = None  # this and the next five are the mask's tensors, which `MaskParts` explains
    row_starts: Tensor | None = None
    cuts: Tensor | None = None
    bits: Tensor | None = None
    ranges: Tensor | None = None
    range_bounds: Tensor | None = None
    lefts: Tensor | None = None  # (H,) int32; replaces `left`. Every negative value but SINKS_ONLY hides nothing
    sinks: Tensor | None = None  # (H,) int32; replaces `sink_tokens`
    seed_offset: Tensor | None = None  # (2,) int64; None exactly when dropout is 0

    # Only with a KV cache. The indices are int32 or int64.
    cache_seqlens: Tensor | None = None  # (B,), without the new tokens
    new_k: Tensor | None = None  # (B, new, Hkv, D), or (total_q, Hkv, D) packed as q is
    new_v: Tensor | None = None
    block_table: Tensor | None = None  # (B, pages of a sequence)
    cache_rows: Tensor | None = None  # (B,); never with a table
    cache_starts: Tensor | None = None  # (B,)
    k_scales: Tensor | None = None  # (1,) or (Hkv,) fp32, only with fp8 caches; replaces `k_scale`
    v_scales: Tensor | None = None
    into: Tensor | None = None  # shaped and typed as the result. A plan writes to it, and returns it as its `out`

    # Only in a backward pass.
    out: Tensor | None = None
    lse: Tensor | None = None
    grad_out: Tensor | None = None
    grad_lse: Tensor | None = None
    bias_grad: bool = False

    max_seqlen_q: int = _NOT_GIVEN  # Sq unless packed; then possibly an overestimate, even one above total_q
    max_seqlen_k: int = _NOT_GIVEN  # with a KV cache, the tokens that one sequence can hold
    block_q: int = 0  # of the mask: 16, 32 or a multiple of 64; 0 without one
    block_k: int = 0
    mask_q: int = -1
    mask_k: int = -1
    mask_width: int = 0
    left: int = UNBOUNDED  # or 0 to 2**29
    right: int = UNBOUNDED  # likewise; causal is 0
    sink_tokens: int = 0  # 0 to 2**29
    backend: str = ""  # the back end that the user forced, or "" for the fastest
    may_use_int8: bool = False  # the environment variable asks for it, in place of `precision`, where it is faster
    k_scale: Annotated[float, check_scale] = 1.0  # a value in an fp8 cache times its scale is the real one
    v_scale: Annotated[float, check_scale] = 1.0

    # The scalar options. Each is a keyword of the public functions, with this default and this check.
    scale: float = _NOT_GIVEN  # any finite number, 0 and negative ones too
    softcap: Annotated[float, check_softcap] = _NOT_GIVEN  # 0 is off
    dropout: Annotated[float, check_probability] = 0.0
    precision: Annotated[str, check_precision] = _NOT_GIVEN
    deterministic: bool = False

    @property
    def packed(self) -> bool:
        return self.cu_seqlens_q is not None

    @property
    def cached(self) -> bool:
        return self.cache_seqlens is not None

    @property
    def fp8(self) -> bool:
        return self.k.dtype == FP8

    @property
    def batch(self) -> int:
        return self.q.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1

    @property
    def masked(self) -> bool:
        return self.keep is not None or self.ranges is not None

    @property
    def mask(self) -> MaskParts:
        return MaskParts(*[getattr(self, name) for name in mask_parts.OF_CALL])

    @property
    def longest_q(self) -> int:
        """A packed sequence that is longer, even if only than its mask, is a fault."""
        longest = min(self.max_seqlen_q, self.q.shape[-3])
        return min(longest, self.mask.lengths[0]) if self.packed and self.masked else longest

    @property
    def longest_k(self) -> int:
        if self.cache_seqlens is None:
            longest = min(self.max_seqlen_k, self.k.shape[-3])
            return min(longest, self.mask.lengths[1]) if self.packed and self.masked else longest
        pages, size = self.k.shape[:2]
        return 0 if not pages else size if self.block_table is None else size * self.block_table.shape[1]

    @property
    def keys_seen(self) -> int:
        """About how many keys a query of the longest sequence sees on average, as far as the host knows the mask."""
        keys = self.longest_k
        if self.right >= 0:
            keys = min(keys, keys - min(self.longest_q, keys) // 2 + self.right)
            if self.left >= 0 and self.sinks is None:
                keys = min(keys, self.sink_tokens + self.left + self.right)
        return min(keys, self.mask_width * self.block_k or keys)

    @property
    def has_pairs(self) -> bool:
        return 0 not in self.q.shape and 0 not in self.k.shape and self.batch > 0

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.q.shape[:-1], self.v.shape[-1])

    @property
    def lse_shape(self) -> tuple[int, ...]:
        shape = self.q.shape
        return (shape[1], shape[0]) if self.packed else (shape[0], shape[2], shape[1])


INPUTS = Call._fields.index("cache_seqlens")
"""This many of the fields, the first ones, are the tensors that forward and backward both read."""

OPTIONS = Call._fields[Call._fields.index("scale") :]

_LENGTHS = Call._fields.index("max_seqlen_q")
_SCALE = Call._fields.index("scale")
_VECTORS = tuple(
    Call._fields.index(name)
    for name in (
        *("sink_logits", "alibi_slopes", "cu_seqlens_q", "cu_seqlens_k", "lefts", "sinks", "seed_offset"),
        *("row_starts", "bits", "ranges", "range_bounds"),
        *("cache_seqlens", "cache_rows", "cache_starts", "k_scales", "v_scales", "out", "lse", "grad_lse"),
    )
)


class Gradients(NamedTuple):
    """Contiguous tensors, with the shapes and dtypes of the inputs."""

    q: Tensor
    k: Tensor
    v: Tensor
    delta: Tensor  # sum(grad_out * out) - grad_lse for each row, shaped and typed as lse; gives sink_logits' gradient
    bias: Tensor = _NOT_GIVEN  # unless `bias_grad`, it is empty or a plan leaves it out


def laid_out(steps: Steps, spec: Call) -> Call:
    """The spec with the layouts that kernels expect: contiguous vectors, and contiguous planes of the mask."""
    for at in _VECTORS:
        form: Any = spec[at]
        if form is not None and not form.is_contiguous():
            spec = spec._replace(**{Call._fields[at]: steps.copy(form)})  # type: ignore[arg-type]
    for name in ("keep", "cuts"):
        planes = getattr(spec, name)
        if planes is not None and not planes.is_contiguous() and planes.stride()[2:] != (planes.shape[3], 1):
            spec = spec._replace(**{name: steps.copy(planes)})  # type: ignore[arg-type]
    if (table := spec.block_table) is not None and table.stride(1) != 1:
        spec = spec._replace(block_table=steps.copy(table))
    return spec


_SIZED_BY_KEYS = frozenset(map(Call._fields.index, ("bias", "keep", "ranges", "cu_seqlens_k", "block_table")))
_LENGTH_CLASS = 256


def with_rounded_keys(forms: dict[int, Any]) -> dict[int, Any] | None:
    """`Operation`'s `alike` for decoding: k and v as if their length were rounded up, and they were contiguous.

    That holds while no other tensor is sized by the keys, and their strides are aligned and fit in 32 bits.
    """
    if 0 not in forms or 1 not in forms or 2 not in forms or not _SIZED_BY_KEYS.isdisjoint(forms):
        return None
    q_shape, (k_shape, k_strides, *k_rest), (v_shape, v_strides, *v_rest) = forms[0][0], forms[1], forms[2]
    if len(q_shape) != 4 or q_shape[1] > 16 or len(k_shape) != 4 or len(v_shape) != 4 or k_shape[1] != v_shape[1]:
        return None
    (batch, tokens, heads, dim), (v_batch, _, v_heads, v_dim), strides = k_shape, v_shape, k_strides[:3] + v_strides[:3]
    rounded = tokens + -tokens % _LENGTH_CLASS
    vector = 16 if k_rest[0] is FP8 else 8
    if k_strides[3] != 1 or v_strides[3] != 1 or math.gcd(dim, v_dim, *strides) % vector or not min(strides) > 0:
        return None
    if max(strides) >= 2**30 or (tokens <= _LENGTH_CLASS and INPUTS not in forms):
        return None
    k = (batch, rounded, heads, dim), (rounded * heads * dim, heads * dim, dim, 1), *k_rest
    v = (v_batch, rounded, v_heads, v_dim), (rounded * v_heads * v_dim, v_heads * v_dim, v_dim, 1), *v_rest
    return None if k == forms[1] and v == forms[2] else {1: k, 2: v}


def check(call: Call) -> Call:
    """Fills in the lengths and the default scale."""
    q, k = call.q, call.k
    if call.cached:
        _check_caches(call)
        batch, queries = _count_queries(call)
        keys = _check_addressing(call, batch)
        if call.new_k is not None or call.new_v is not None:
            _check_new_tokens(call, batch)
        if call.into is not None:
            _check_into(call, call.into)
    elif call.packed:
        arguments.check_qkv(q, k, call.v, packed=True)
        queries, keys = arguments.check_packing(q.device, call.cu_seqlens_q, call.cu_seqlens_k, *call[_LENGTHS:][:2])
        batch = call.batch
    else:
        arguments.check_qkv(q, k, call.v, packed=False)
        batch, queries, keys = q.shape[0], q.shape[1], k.shape[1]
    _check_score_tensors(call, (batch, q.shape[-2], queries, keys))
    if call.precision == "int8":
        _check_int8(call)
    if call.out is not None:
        _check_backward(call)
    fields: list[Any] = list(call)
    fields[_LENGTHS], fields[_LENGTHS + 1] = queries, keys
    fields[_SCALE] = arguments.score_scale(call.scale, q.shape[-1])
    return Call(*fields)


def _check_score_tensors(call: Call, scores: tuple[int, int, int, int]) -> None:
    q, (batch, heads, _, _) = call.q, scores
    if call.masked:
        mask_parts.check(call.mask, q.device, scores, call.k.shape[-2], (call.packed, call.cu_seqlens_k is not None))
    for name, per_head in (("window's left bound", call.lefts), ("sink_tokens", call.sinks)):
        if per_head is not None:
            check_tensor(name, per_head, (torch.int32,), q.device)
            if per_head.shape != (heads,):
                raise ValueError(f"{name} must be an int or have shape ({heads},), got {tuple(per_head.shape)}")
    if call.bias is not None:
        check_tensor("bias", call.bias, device=q.device)
        shape = call.bias.shape
        if len(shape) != 4 or any(got != 1 and got != size for got, size in zip(shape, scores, strict=True)):
            raise ValueError(f"bias must broadcast to (B, H, Sq, Sk) = {scores}, got shape {tuple(shape)}")
    if call.sink_logits is not None:
        check_tensor("sink_logits", call.sink_logits, (sum_dtype(q),), q.device)
        if call.sink_logits.shape != (heads,):
            raise ValueError(f"sink_logits must have shape ({heads},), got {tuple(call.sink_logits.shape)}")
    if call.alibi_slopes is not None:
        check_tensor("alibi_slopes", call.alibi_slopes, (sum_dtype(q),), q.device)
        shape = call.alibi_slopes.shape
        if len(shape) != 2 or shape[1] != heads or (shape[0] != 1 and shape[0] != batch):
            raise ValueError(f"alibi_slopes must have shape ({heads},) or ({batch}, {heads}), got {tuple(shape)}")


def _check_int8(call: Call) -> None:
    if call.q.dtype == torch.float64:
        raise TypeError('precision="int8" takes float16, bfloat16 or float32 tensors, got float64')
    if call.dropout:
        raise ValueError(f'precision="int8" is for inference, and takes no dropout; got dropout={call.dropout}')
    if call.out is not None:
        raise RuntimeError(NO_INT8_BACKWARD)


def _check_backward(call: Call) -> None:
    q = call.q
    for names, shape, dtype in (
        (("out", "grad_out"), call.out_shape, q.dtype),
        (("lse",) if call.grad_lse is None else ("lse", "grad_lse"), call.lse_shape, sum_dtype(q)),
    ):
        for name in names:
            tensor = getattr(call, name)
            check_tensor(name, tensor, (dtype,), q.device)
            if tensor.shape != shape:
                raise ValueError(f"{name} must have shape {shape}, got {tuple(tensor.shape)}")


def _check_caches(call: Call) -> None:
    q = call.q
    check_tensor("q", q, arguments.ALL_FLOATS)
    if len(q.shape) != (3 if call.packed else 4):
        layout = "(tokens, heads, dim) with cu_seqlens_q" if call.packed else "(batch, tokens, heads, dim)"
        raise ValueError(f"q must be {layout}, got shape {tuple(q.shape)}")
    if q.shape[-3] > MAX_TOKENS:
        raise ValueError(f"q may have at most {MAX_TOKENS} tokens, got {q.shape[-3]}")
    cache_format.check_caches(call.k, call.v, scales_of(call), q)
    if call.k.shape[3] != q.shape[-1]:
        raise ValueError(f"k_cache must have q's head dim {q.shape[-1]}, got {call.k.shape[3]}")
    arguments.check_heads(q.shape[-2], call.k.shape[2])


def _check_into(call: Call, into: Tensor) -> None:
    check_tensor("out", into, (call.q.dtype,), call.q.device)
    if into.shape != call.out_shape:
        raise ValueError(f"out must have shape {call.out_shape}, got {tuple(into.shape)}")
    check_writable("out", into)


def _count_queries(call: Call) -> tuple[int, int]:
    """The batch size and the longest count of queries, in a call with a KV cache."""
    if call.cu_seqlens_q is None:
        return call.q.shape[0], call.q.shape[1]
    arguments.check_sequence_starts_form("cu_seqlens_q", call.cu_seqlens_q, call.q.device)
    return call.batch, check_count("max_seqlen_q", call.max_seqlen_q)


def _check_addressing(call: Call, batch: int) -> int:
    """Returns the capacity of one sequence."""
    device, (pages, capacity, _, _), table = call.q.device, call.k.shape, call.block_table
    for name, tensor in (
        ("cache_seqlens", call.cache_seqlens),
        ("cache_starts", call.cache_starts),
        ("cache_rows", call.cache_rows),
    ):
        if tensor is not None:
            check_tensor(name, tensor, INDICES, device)
            if tensor.shape != (batch,):
                raise ValueError(f"{name} must have shape ({batch},), one for each sequence, got {tuple(tensor.shape)}")
    if table is not None:
        if call.cache_rows is not None:
            raise ValueError("cache_rows is for a contiguous cache; with a paged one, pick the rows of block_table")
        check_tensor("block_table", table, INDICES, device)
        if table.dim() != 2 or table.shape[0] != batch:
            raise ValueError(f"block_table must have shape ({batch}, pages of a sequence), got {tuple(table.shape)}")
        if capacity == 0 or capacity % PAGE_MULTIPLE:
            raise ValueError(f"k_cache's page size must be a positive multiple of {PAGE_MULTIPLE}, got {capacity}")
        capacity = capacity * table.shape[1]
    elif call.cache_rows is None and pages != batch:
        raise ValueError(
            f"k_cache must have {batch} rows, one for each sequence, got {pages}; "
            "pick rows with cache_rows, or pages with block_table"
        )
    if capacity > MAX_TOKENS:
        raise ValueError(f"k_cache may hold at most {MAX_TOKENS} tokens of a sequence, got {capacity}")
    return capacity


def _check_new_tokens(call: Call, batch: int) -> None:
    q, k, v = call.q, call.new_k, call.new_v
    if k is None or v is None:
        raise ValueError("k and v must be given together")
    for name, new, cache in (("k", k, call.k), ("v", v, call.v)):
        check_tensor(name, new, (q.dtype,), q.device)
        shape, (_, _, heads, dim) = new.shape, cache.shape
        sequences_match = shape[0] == batch if len(shape) == 4 else len(shape) == q.dim() and shape[0] == q.shape[0]
        if not sequences_match or shape[-2] != heads or shape[-1] != dim:
            packed = f" or ({q.shape[0]}, {heads}, {dim})" if q.dim() == 3 else ""
            raise ValueError(
                f"{name} must have shape ({batch}, new tokens, {heads}, {dim}){packed}, got {tuple(shape)}"
            )
        strides = cache.stride()
        if 0 in strides and any(stride == 0 and size > 1 for size, stride in zip(cache.shape, strides, strict=True)):
            raise ValueError(f"{name}_cache is expanded, so its slots share memory; clone it to append to it")
    if k.shape[:-1] != v.shape[:-1]:
        raise ValueError(f"v must have k's tokens and heads, {tuple(k.shape[:-1])}, got {tuple(v.shape[:-1])}")
