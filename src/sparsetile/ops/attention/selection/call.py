"""The description of a call of `select_blocks`, and its checks."""

from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from sparsetile.ops.attention import arguments, values
from sparsetile.ops.attention import call as attention
from sparsetile.ops.attention.cache_format import check_scale, scale_faults
from sparsetile.ops.attention.mask_parts import prefers_lists
from sparsetile.ops.attention.selection.cache import attention_over, cache_faults
from sparsetile.runtime.faults import Fault
from sparsetile.runtime.scalars import check_count, check_finite, check_flag, check_int
from sparsetile.runtime.tensors import ALL_FLOATS, INDICES, check_tensor

METHODS = ("antidiagonal", "pooled")
STRIDES = (8, 16)
LARGEST_BLOCK = 2**14
"""Whole blocks are scored, however short the sequence is."""

FILLER_KEYS = 128
"""A short group of keys is filled up with the mean of this many last keys. Zeros would make its score depend on an
offset that all keys share, which attention ignores, and copies of single keys would count a strong key twice."""

NO_CAP = 2**29
"""A `top_k` above the number of blocks in any row."""

BAD_CU_SEQLENS = tuple(
    Fault("select_blocks", f"cu_seqlens_{side}", f"that decrease, or that lie outside {side}'s tokens") for side in "qk"
)
BAD_MAX_SEQLEN = tuple(
    Fault("select_blocks", f"a max_seqlen_{side}", "below the length of a sequence") for side in "qk"
)
CACHE_FAULTS, BAD_SCALES = cache_faults("select_blocks"), scale_faults("select_blocks")
BAD_TOP_P = Fault("select_blocks", "a top_p", "that is not above 0 and at most 1")
BAD_TOP_K = Fault("select_blocks", "a top_k", "below 1")


def check_share(name: str, share: float) -> float:
    share = check_finite(name, share)
    if not 0 < share <= 1:
        raise ValueError(f"{name} must be above 0 and at most 1, got {share}")
    return share


def check_cap(name: str, cap: int | None) -> int:
    cap = NO_CAP if cap is None else check_int(name, cap)
    if cap < 1:
        raise ValueError(f"{name} must be at least 1, or None for no cap; got {cap}")
    return min(cap, NO_CAP)


def check_method(name: str, method: str) -> str:
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"{name} must be 'antidiagonal' or 'pooled', got {method!r}")
    return method


def _check_stride(name: str, stride: int) -> int:
    stride = check_int(name, stride)
    for allowed in STRIDES:
        if stride == allowed:
            return allowed
    raise ValueError(f"{name} must be 8 or 16, got {stride}")


class Call(NamedTuple):
    """The comments hold once the call is checked.

    Values that live on a GPU are unchecked. Back ends stay inside the tensors whatever those are, and then mark the
    rows of a head with a bad `top_p` or `top_k`, and of the sequences that attention would not take as sound.
    """

    q: Tensor  # (B, Sq, H, D), or (total_q, H, D) when packed
    k: Tensor
    cu_seqlens_q: Tensor | None  # (B + 1,) int32
    cu_seqlens_k: Tensor | None
    top_ps: Tensor | None  # (heads,) or (), of any float type; replaces `top_p`
    top_ks: Tensor | None  # the same in int32; the lower of it and `top_k` applies
    cache_seqlens: Tensor | None  # (B,), with the queries' own keys. k is then a KV cache, and only q may be packed
    block_table: Tensor | None
    k_scales: Tensor | None  # as in attention
    max_seqlen_q: int  # Sq itself unless packed
    max_seqlen_k: int  # with a KV cache, the tokens that one sequence can hold
    top_k: Annotated[int, check_cap]
    top_p: Annotated[float, check_share]  # 1 sets no limit
    method: Annotated[str, check_method]
    causal: bool
    lookahead: Annotated[bool, check_flag]
    share_heads: Annotated[bool, check_flag]
    return_scores: Annotated[bool, check_flag]
    block_q: int
    block_k: int
    stride: Annotated[int, _check_stride]
    scale: float
    k_scale: Annotated[float, check_scale]
    precision: str
    backend: str

    @property
    def reader(self) -> attention.Call:
        """Attention over the KV cache."""
        names = ("cu_seqlens_q", "cache_seqlens", "block_table", "k_scales", "k_scale", "max_seqlen_q")
        return attention_over(self.q, self.k, **{name: getattr(self, name) for name in names})

    @property
    def batch(self) -> int:
        return self.q.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1

    @property
    def heads(self) -> int:
        """Of the mask."""
        return (self.k if self.share_heads else self.q).shape[-2]

    @property
    def sharing(self) -> int:
        """How many query heads make one choice together."""
        return self.q.shape[-2] // self.heads if self.share_heads and self.q.shape[-2] else 1

    @property
    def longest_q(self) -> int:
        return min(self.max_seqlen_q, self.q.shape[-3])

    @property
    def longest_k(self) -> int:
        return min(self.max_seqlen_k, self.k.shape[-3]) if self.cache_seqlens is None else self.reader.longest_k

    @property
    def groups(self) -> tuple[int, int]:
        """How many queries and how many keys share a score. The pooled estimator's groups are the blocks."""
        return (self.block_q, self.block_k) if self.method == "pooled" else (self.stride, self.stride)

    @property
    def lag(self) -> int:
        """How far before a row's first query the queries that choose its blocks begin."""
        return 0 if self.lookahead else self.block_q - 1

    @property
    def mask_shape(self) -> tuple[int, int, int, int]:
        rows = (self.max_seqlen_q + self.block_q - 1) // self.block_q
        columns = (self.max_seqlen_k + self.block_k - 1) // self.block_k
        return self.batch, self.heads, rows, columns

    @property
    def width(self) -> int:
        """The most blocks that a row keeps, unless its estimate is NaN. Those that count first may exceed `top_k`."""
        forced = 2 + (self.block_q + self.block_k - 2) // self.block_k if self.causal else 0
        return max(self.top_k, forced)

    @property
    def listed(self) -> bool:
        return prefers_lists(self.width, self.mask_shape[3])

    @property
    def results(self) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """The shapes and dtypes of `MaskParts.keep`, `row_starts` and the scores. Those that do not apply are empty."""
        (batch, heads, rows, columns), starts = self.mask_shape, 0
        if self.cu_seqlens_q is not None:
            stored: Any = torch.sym_min(batch * rows, self.q.shape[0] // self.block_q + batch)  # `min` would recompile.
            batch, rows, starts = 1, stored, batch + 1
        width, dtype = (self.width, torch.int32) if self.listed else (columns, torch.uint8)
        scores = self.mask_shape if self.return_scores else (0,)
        return [((batch, heads, rows, width), dtype), ((starts,), torch.int32), (scores, torch.float32)]

    @property
    def has_pairs(self) -> bool:
        return 0 not in (self.batch, self.q.shape[-2], self.longest_q, self.longest_k)


_LENGTHS = Call._fields.index("max_seqlen_q")
_SCALE = Call._fields.index("scale")


def check(call: Call) -> Call:
    """Fills in the lengths and the default scale."""
    q, k = call.q, call.k
    if call.cache_seqlens is not None:
        reader = attention.check(call.reader)
        lengths = reader.max_seqlen_q, reader.max_seqlen_k
    else:
        arguments.check_qkv(q, k, k, packed=call.cu_seqlens_q is not None)
        lengths = q.shape[1], k.shape[1]
        if call.cu_seqlens_q is not None:
            packing = call.cu_seqlens_q, call.cu_seqlens_k, call.max_seqlen_q, call.max_seqlen_k
            lengths = arguments.check_packing(q.device, *packing)
    if call.cu_seqlens_q is not None:
        for name, length in zip(("max_seqlen_q", "max_seqlen_k"), lengths, strict=True):  # They size the mask.
            check_count(name, length, arguments.MAX_TOKENS)
    for name, each, dtypes in (("top_p", call.top_ps, ALL_FLOATS), ("top_k", call.top_ks, INDICES)):
        if each is not None:
            check_tensor(name, each, dtypes, q.device)
            if each.dim() and each.shape != (call.heads,):
                raise ValueError(f"{name} must be a number or have shape ({call.heads},), got {tuple(each.shape)}")
    fields = list(call)
    fields[_LENGTHS], fields[_LENGTHS + 1] = lengths
    fields[_SCALE] = arguments.score_scale(call.scale, q.shape[-1])
    return Call(*fields)  # type: ignore[arg-type]


def check_values(call: Call) -> None:
    """Reads the values, and so waits for the GPU."""
    if call.cache_seqlens is not None:
        values.check_values(call.reader)
    elif call.cu_seqlens_q is not None and call.cu_seqlens_k is not None:
        arguments.check_sequence_starts("q", call.cu_seqlens_q, call.q.shape[0], call.max_seqlen_q)
        arguments.check_sequence_starts("k", call.cu_seqlens_k, call.k.shape[0], call.max_seqlen_k)
    for head, share in enumerate([] if call.top_ps is None else call.top_ps.flatten().tolist()):
        if not 0 < share <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {share} for head {head}")
    for head, cap in enumerate([] if call.top_ks is None else call.top_ks.flatten().tolist()):
        if cap < 1:
            raise ValueError(f"top_k must be at least 1, got {cap} for head {head}")
