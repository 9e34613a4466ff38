"""Checks the arguments of the attention functions, and brings them into the forms that `Call` describes."""

import torch
from torch import Tensor

from sparsetile.ops.attention.block_mask import BlockMask
from sparsetile.ops.attention.call import MAX_TOKENS, PRECISIONS, UNBOUNDED
from sparsetile.runtime import environment
from sparsetile.runtime.scalars import check_count, check_finite, check_int
from sparsetile.runtime.tensors import ALL_FLOATS, INDICES, check_tensor

MAX_HEAD_DIM = 256

Window = tuple[int | Tensor | None, int | None]

_OWN_PRECISION = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float64: "ieee"}


def check_qkv(q: Tensor, k: Tensor, v: Tensor, packed: bool) -> None:
    if isinstance(q, Tensor) and q.is_nested:
        raise TypeError("q must be a dense tensor, not a nested one; attention_varlen takes sequences")
    check_tensor("q", q, ALL_FLOATS)
    device, same = q.device, (q.dtype,)
    check_tensor("k", k, same, device)
    check_tensor("v", v, same, device)
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    rank = 3 if packed else 4
    for name, shape in (("q", q_shape), ("k", k_shape), ("v", v_shape)):
        if len(shape) != rank:
            layout = "(tokens, heads, dim)" if packed else "(batch, tokens, heads, dim)"
            raise ValueError(f"{name} must be {layout}, got shape {tuple(shape)}")
        if not 1 <= shape[-1] <= MAX_HEAD_DIM:
            raise ValueError(f"{name}'s head dim must be from 1 to {MAX_HEAD_DIM}, got {shape[-1]}")
        if shape[-3] > MAX_TOKENS:
            raise ValueError(f"{name} may have at most {MAX_TOKENS} tokens, got {shape[-3]}")
    if k_shape[-1] != q_shape[-1]:
        raise ValueError(f"k must have q's head dim {q_shape[-1]}, got {k_shape[-1]}")
    if k_shape[0] != v_shape[0] or k_shape[-3] != v_shape[-3] or k_shape[-2] != v_shape[-2]:
        raise ValueError(
            f"v must have k's shape but for the head dim, {tuple(k_shape[:-1])}, got {tuple(v_shape[:-1])}"
        )
    if not packed and k_shape[0] != q_shape[0]:
        raise ValueError(f"k and v must have q's batch size {q_shape[0]}, got {k_shape[0]}")
    check_heads(q_shape[-2], k_shape[-2])


def check_heads(heads: int, kv_heads: int) -> None:
    if heads % kv_heads if kv_heads else heads:
        raise ValueError(
            f"q's {heads} heads must be a multiple of the {kv_heads} heads of k and v; heads come after tokens, "
            "so transpose a (batch, heads, tokens, dim) tensor"
        )


def as_int32(tensor: Tensor) -> Tensor:
    """Contiguous, and clamped so that a huge int64 cannot wrap around to a valid value."""
    if tensor.dtype != torch.int32:
        tensor = tensor.clamp(-1, 2**31 - 1).to(torch.int32)
    return tensor.contiguous()


def sequence_starts(name: str, cu_seqlens: Tensor, device: torch.device) -> Tensor:
    check_tensor(name, cu_seqlens, INDICES, device)
    if cu_seqlens.dim() != 1 or cu_seqlens.shape[0] < 1:
        raise ValueError(f"{name} must have shape (batch + 1,), got {tuple(cu_seqlens.shape)}")
    return as_int32(cu_seqlens)


def packing(
    device: torch.device, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int
) -> tuple[Tensor, Tensor, int, int]:
    starts_q = sequence_starts("cu_seqlens_q", cu_seqlens_q, device)
    starts_k = sequence_starts("cu_seqlens_k", cu_seqlens_k, device)
    entries = starts_q.shape[0]
    if starts_k.shape[0] != entries:
        raise ValueError(f"cu_seqlens_k must have {entries} entries like cu_seqlens_q, got {starts_k.shape[0]}")
    return starts_q, starts_k, check_count("max_seqlen_q", max_seqlen_q), check_count("max_seqlen_k", max_seqlen_k)


def check_sequence_starts(side: str, cu_seqlens: Tensor, tokens: int, max_seqlen: int) -> None:
    """Reads the values, and so waits for the GPU. `side` is "q" or "k"."""
    starts = cu_seqlens.cpu()
    lengths = starts.long().diff()
    if (lengths < 0).any():
        at = int((lengths < 0).nonzero()[0])
        raise ValueError(
            f"cu_seqlens_{side} must not decrease, but entry {at} is {starts[at]} and the next {starts[at + 1]}"
        )
    if starts[0] < 0 or starts[-1] > tokens:
        raise ValueError(f"cu_seqlens_{side} must lie within {side}'s {tokens} tokens, got {starts[0]} to {starts[-1]}")
    if (lengths > max_seqlen).any():
        raise ValueError(f"max_seqlen_{side} must be at least the longest sequence, {lengths.max()}, got {max_seqlen}")


def mask_blocks(
    mask: BlockMask | None, device: torch.device, shape: tuple[int, int, int, int], causal: bool
) -> tuple[Tensor | None, int, int]:
    """`keep`, `block_q` and `block_k`. `shape` is that of the scores, `(B, H, Sq, Sk)`."""
    if mask is None:
        return None, 0, 0
    if not isinstance(mask, BlockMask):
        raise TypeError(
            f"block_mask must be a sparsetile.BlockMask, got {type(mask).__name__}; "
            "build one with BlockMask.from_dense or BlockMask.from_flex"
        )
    keep, (block_q, block_k), (batch, heads, queries, keys) = mask.keep, mask.block_size, shape
    if keep.dtype != torch.bool or keep.dim() != 4:
        raise TypeError(
            f"block_mask.keep must be a 4-D bool tensor, got {keep.dim()}-D {keep.dtype}; use BlockMask.from_dense"
        )
    if keep.device != device:
        raise ValueError(f"block_mask must be on {device} like q, got {keep.device}; use block_mask.to(q.device)")
    rows, columns = (queries + block_q - 1) // block_q, (keys + block_k - 1) // block_k
    got = keep.shape
    if got[2] != rows or got[3] != columns or (got[0] != 1 and got[0] != batch) or (got[1] != 1 and got[1] != heads):
        raise ValueError(
            f"block_mask must have shape ({batch}, {heads}, {rows}, {columns}) for {queries} queries and {keys} keys "
            f"in blocks of {block_q} x {block_k}, where batch and heads may be 1; got {tuple(got)}"
        )
    if mask.needs_causal and not causal:
        raise ValueError("block_mask came from a causal FlexAttention mask, so it needs causal=True")
    return keep, block_q, block_k


def _per_head(name: str, value: Tensor, device: torch.device, heads: int) -> Tensor:
    check_tensor(name, value, INDICES, device)
    if value.shape != (heads,):
        raise ValueError(f"{name} must be an int or have shape ({heads},), got {tuple(value.shape)}")
    return as_int32(value)


def _bound(name: str, value: int | None) -> int:
    bound = UNBOUNDED if value is None else check_int(name, value)
    return bound if 0 <= bound < MAX_TOKENS else UNBOUNDED


def check_causal(causal: bool) -> bool:
    if isinstance(causal, Tensor) or causal not in (False, True):
        raise TypeError(f"causal must be True or False, got {type(causal).__name__}")
    return bool(causal)


def window_bounds(
    window: Window | None, causal: bool, device: torch.device, heads: int
) -> tuple[Tensor | None, int, int]:
    """`lefts`, `left` and `right`."""
    causal = check_causal(causal)
    if window is None:
        return None, UNBOUNDED, 0 if causal else UNBOUNDED
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window must be a (left, right) pair, got {window!r}")
    left, right = window[0], _bound("window's right bound", window[1])
    if isinstance(left, Tensor) and left.dim():
        return _per_head("window's left bound", left, device, heads), UNBOUNDED, 0 if causal else right
    return None, _bound("window's left bound", left), 0 if causal else right  # type: ignore[arg-type]


def sink_counts(sink_tokens: int | Tensor, device: torch.device, heads: int) -> tuple[Tensor | None, int]:
    """`sinks` and `sink_tokens`."""
    if isinstance(sink_tokens, Tensor) and sink_tokens.dim():
        return _per_head("sink_tokens", sink_tokens, device, heads), 0
    return None, min(check_count("sink_tokens", sink_tokens), MAX_TOKENS)  # type: ignore[arg-type]


def score_bias(bias: Tensor | None, q: Tensor, shape: tuple[int, int, int, int]) -> Tensor | None:
    if bias is None:
        return None
    check_tensor("bias", bias, (*ALL_FLOATS, torch.bool), q.device)
    planes = bias[(None,) * (4 - bias.dim())]
    if bias.dim() > 4 or any(got != 1 and got != size for got, size in zip(planes.shape, shape, strict=True)):
        raise ValueError(f"bias must broadcast to (B, H, Sq, Sk) = {shape}, got shape {tuple(bias.shape)}")
    return planes


def sum_dtype(q: Tensor) -> torch.dtype:
    return torch.float64 if q.dtype == torch.float64 else torch.float32


def slopes(alibi_slopes: Tensor | None, q: Tensor, batch: int, heads: int) -> Tensor | None:
    if alibi_slopes is None:
        return None
    check_tensor("alibi_slopes", alibi_slopes, ALL_FLOATS, q.device)
    rows = alibi_slopes[None] if alibi_slopes.dim() == 1 else alibi_slopes
    if rows.dim() != 2 or rows.shape[1] != heads or (rows.shape[0] != 1 and rows.shape[0] != batch):
        raise ValueError(
            f"alibi_slopes must have shape ({heads},) or ({batch}, {heads}), got {tuple(alibi_slopes.shape)}"
        )
    if alibi_slopes.requires_grad and torch.is_grad_enabled():
        raise ValueError("alibi_slopes receives no gradient; detach it, or learn the slopes through `bias`")
    return rows.to(sum_dtype(q)).contiguous()


def sink_scores(sink_logits: Tensor | None, q: Tensor, heads: int) -> Tensor | None:
    if sink_logits is None:
        return None
    check_tensor("sink_logits", sink_logits, ALL_FLOATS, q.device)
    if sink_logits.shape != (heads,):
        raise ValueError(f"sink_logits must have shape ({heads},), got {tuple(sink_logits.shape)}")
    return sink_logits.to(sum_dtype(q)).contiguous()


def score_scale(scale: float | None, head_dim: int) -> float:
    return head_dim**-0.5 if scale is None else check_finite("scale", scale)


def score_cap(softcap: float | None) -> float:
    softcap = 0.0 if softcap is None else check_finite("softcap", softcap)
    if softcap < 0:
        raise ValueError(f"softcap must be positive, or None or 0 for off; got {softcap}")
    return softcap


def _fp32_precision(cuda: bool) -> str:
    setting = (torch.backends.cuda.matmul if cuda else torch.backends.mkldnn.matmul).fp32_precision  # type: ignore[attr-defined]
    return setting if setting in PRECISIONS else "ieee"


# What `torch.compiler.assume_constant_result` does, less its import of the compiler, which is slow.
_fp32_precision._dynamo_marked_constant = True  # type: ignore[attr-defined]


def default_precision(q: Tensor) -> str:
    return _OWN_PRECISION.get(q.dtype) or _fp32_precision(q.is_cuda)


def operand_precision(precision: str | None, q: Tensor) -> str:
    """The argument, else the environment variable, else the default for q's dtype."""
    source = "precision"
    if precision is None:
        source, precision = "SPARSETILE_ATTENTION_PRECISION", environment.SPARSETILE_ATTENTION_PRECISION
        # A variable set for a whole program must not make tensors with a wider range overflow.
        if not precision or (precision == "fp16" and q.dtype != torch.float16):
            return default_precision(q)
    if precision not in PRECISIONS:
        raise ValueError(f"{source} must be one of {', '.join(PRECISIONS)}; got {precision!r}")
    return precision
