"""Checks and conversions of single arguments, which attention and `select_blocks` share."""

from typing import Any

import torch
from torch import Tensor

from sparsetile.runtime import environment, private
from sparsetile.runtime.checks import needs_gradient
from sparsetile.runtime.scalars import check_count, check_finite, check_int
from sparsetile.runtime.tensors import ALL_FLOATS, INDICES, check_tensor

MAX_HEAD_DIM = 512

MAX_TOKENS = 2**29
"""Of one sequence, or of one packed tensor. Positions and window bounds then add up within 32 bits."""

FEW_QUERIES = 16
"""Up to this many of a sequence make a decoding step, which is bound by reading its keys."""

UNBOUNDED = -1
"""A window bound that hides nothing."""

LARGEST_EXACT_LSE = 256.0
"""A bias such as -1e9 can give a row so large a log-sum-exp that rounding takes the logarithm of the sum out of it.
Above this magnitude, backward adds up such a row's probabilities again, and divides by their sum."""

PRECISIONS = ("ieee", "tf32", "fp16", "bf16", "int8")

Window = tuple[int | Tensor | None, int | None]

OWN_PRECISION = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float64: "ieee"}

_NO_CAP = 2.0**64
"""A cap this large changes no score below 2^52, and the kernels' arithmetic would overflow near fp32's limit."""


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
        check_head_dim(name, shape[-1])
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


def check_head_dim(name: str, dim: int) -> None:
    if not 1 <= dim <= MAX_HEAD_DIM:
        raise ValueError(f"{name}'s head dim must be from 1 to {MAX_HEAD_DIM}, got {dim}")


def check_heads(heads: int, kv_heads: int) -> None:
    if heads % kv_heads if kv_heads else heads:
        raise ValueError(
            f"q's {heads} heads must be a multiple of the {kv_heads} heads of k and v; heads come after tokens, "
            "so transpose a (batch, heads, tokens, dim) tensor"
        )


def as_int32(tensor: Any) -> Any:
    """An int64 tensor is clamped, so that a huge value cannot wrap around to a valid one. All else stays as it is."""
    if isinstance(tensor, Tensor) and tensor.dtype == torch.int64 and tensor.layout == torch.strided:
        return tensor.clamp(-1, 2**31 - 1).to(torch.int32)
    return tensor


def check_sequence_starts_form(name: str, cu_seqlens: Any, device: torch.device) -> None:
    check_tensor(name, cu_seqlens, INDICES, device)
    if cu_seqlens.dim() != 1 or cu_seqlens.shape[0] < 1:
        raise ValueError(f"{name} must have shape (batch + 1,), got {tuple(cu_seqlens.shape)}")


def check_packing(
    device: torch.device, cu_seqlens_q: Any, cu_seqlens_k: Any, max_seqlen_q: Any, max_seqlen_k: Any
) -> tuple[int, int]:
    """Returns the two maximum lengths."""
    check_sequence_starts_form("cu_seqlens_q", cu_seqlens_q, device)
    check_sequence_starts_form("cu_seqlens_k", cu_seqlens_k, device)
    entries = cu_seqlens_q.shape[0]
    if cu_seqlens_k.shape[0] != entries:
        raise ValueError(f"cu_seqlens_k must have {entries} entries like cu_seqlens_q, got {cu_seqlens_k.shape[0]}")
    return check_count("max_seqlen_q", max_seqlen_q), check_count("max_seqlen_k", max_seqlen_k)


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


def is_block_size(size: int) -> bool:
    return size == 16 or size == 32 or (size > 0 and size % 64 == 0)


def _bound(name: str, value: int | None) -> int:
    bound = UNBOUNDED if value is None else check_int(name, value)
    return bound if 0 <= bound < MAX_TOKENS else UNBOUNDED


def check_causal(causal: bool) -> bool:
    if isinstance(causal, Tensor) or causal not in (False, True):
        raise TypeError(f"causal must be True or False, got {type(causal).__name__}")
    return bool(causal)


def _per_head(name: str, value: Tensor) -> Tensor:
    check_tensor(name, value, INDICES)
    return as_int32(value)


def window_bounds(window: Window) -> tuple[Tensor | None, int, int]:
    """`Call`'s `lefts`, `left` and `right`."""
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window must be a (left, right) pair, got {window!r}")
    left, right = window[0], _bound("window's right bound", window[1])
    if isinstance(left, Tensor) and left.dim():
        return _per_head("window's left bound", left), UNBOUNDED, right
    return None, _bound("window's left bound", left), right  # type: ignore[arg-type]


def sink_counts(sink_tokens: int | Tensor) -> tuple[Tensor | None, int]:
    """`Call`'s `sinks` and `sink_tokens`."""
    if isinstance(sink_tokens, Tensor) and sink_tokens.dim():
        return _per_head("sink_tokens", sink_tokens), 0
    return None, min(check_count("sink_tokens", sink_tokens), MAX_TOKENS)  # type: ignore[arg-type]


def bias_planes(bias: Tensor) -> Tensor:
    check_tensor("bias", bias, (*ALL_FLOATS, torch.bool))
    return bias if bias.dim() >= 4 else bias[(None,) * (4 - bias.dim())]


def sum_dtype(q: Tensor) -> torch.dtype:
    return torch.float64 if q.dtype == torch.float64 else torch.float32


def slope_rows(alibi_slopes: Tensor, q: Tensor) -> Tensor:
    check_tensor("alibi_slopes", alibi_slopes, ALL_FLOATS)
    if needs_gradient(alibi_slopes):
        raise ValueError("alibi_slopes receives no gradient; detach it, or learn the slopes through `bias`")
    return (alibi_slopes[None] if alibi_slopes.dim() == 1 else alibi_slopes).to(sum_dtype(q))


def sink_scores(sink_logits: Tensor, q: Tensor) -> Tensor:
    check_tensor("sink_logits", sink_logits, ALL_FLOATS)
    return sink_logits.to(sum_dtype(q))


def score_scale(scale: float | None, head_dim: int) -> float:
    return head_dim**-0.5 if scale is None else check_finite("scale", scale)


def check_softcap(name: str, softcap: float | None) -> float:
    softcap = 0.0 if softcap is None else check_finite(name, softcap)
    if softcap < 0:
        raise ValueError(f"{name} must be positive, or None or 0 for off; got {softcap}")
    return softcap if softcap < _NO_CAP else 0.0


def check_precision(name: str, precision: str) -> str:
    if precision not in PRECISIONS:
        raise ValueError(f"{name} must be one of {', '.join(PRECISIONS)}; got {precision!r}")
    return precision


@private.constant_when_compiled
def _fp32_precision(cuda: bool) -> str:
    setting = (torch.backends.cuda.matmul if cuda else torch.backends.mkldnn.matmul).fp32_precision  # type: ignore[attr-defined]
    return setting if setting in PRECISIONS else "ieee"


def default_precision(q: Tensor) -> str:
    return OWN_PRECISION.get(q.dtype) or _fp32_precision(q.is_cuda)


def operand_precision(precision: str | None, q: Tensor) -> str:
    """The argument, else the environment variable, else the default for q's dtype."""
    if precision is not None:
        return precision
    precision = environment.read("SPARSETILE_ATTENTION_PRECISION")
    # A variable set for a whole program must not make tensors with a wider range overflow.
    if not precision or (precision == "fp16" and q.dtype != torch.float16):
        return default_precision(q)
    return check_precision("SPARSETILE_ATTENTION_PRECISION", precision)
