"""Checks the arguments that `select_blocks` does not share with `attention`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sparsetile.ops.attention.arguments import check_sequence_starts, sum_dtype
from sparsetile.ops.attention.selection.call import METHODS, NO_CAP, STRIDES, SelectionCall
from sparsetile.runtime.scalars import check_finite, check_int
from sparsetile.runtime.tensors import ALL_FLOATS, check_tensor

DEFAULT_TOP_P = 0.9

_PACKING = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")


def is_packed(*packing: Tensor | int | None) -> bool:
    missing = [name for name, value in zip(_PACKING, packing, strict=True) if value is None]
    if 0 < len(missing) < len(_PACKING):
        raise ValueError(f"packed sequences need all of {', '.join(_PACKING)}; got no {' and no '.join(missing)}")
    return not missing


def estimator(method: str) -> str:
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"method must be 'antidiagonal' or 'pooled', got {method!r}")
    return method


def looks_ahead(lookahead: bool) -> bool:
    if not isinstance(lookahead, bool):
        raise TypeError(f"lookahead must be True or False, got {lookahead!r}")
    return lookahead


def group_size(stride: int) -> int:
    stride = check_int("stride", stride)
    for allowed in STRIDES:
        if stride == allowed:
            return allowed
    raise ValueError(f"stride must be 8 or 16, got {stride}")


def cap(top_k: int | None) -> int:
    if top_k is None:
        return NO_CAP
    top_k = check_int("top_k", top_k)
    if top_k < 1:
        raise ValueError(f"top_k must be at least 1, or None for no cap; got {top_k}")
    return min(top_k, NO_CAP)


def _share(value: float) -> float:
    value = check_finite("top_p", value)
    if not 0 < value <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1, got {value}")
    return value


def shares(top_p: float | Sequence[float] | Tensor | None, top_k: int | None, q: Tensor) -> tuple[Tensor | None, float]:
    """`top_ps` and `top_p`."""
    heads, dtype = q.shape[-2], sum_dtype(q)
    if top_p is None:
        return None, DEFAULT_TOP_P if top_k is None else 1.0
    if isinstance(top_p, Tensor):
        check_tensor("top_p", top_p, ALL_FLOATS, q.device)
        if top_p.dim() and top_p.shape != (heads,):
            raise ValueError(f"top_p must be a number or have shape ({heads},), got {tuple(top_p.shape)}")
        return top_p.detach().to(dtype).expand(heads).contiguous(), 1.0
    if isinstance(top_p, (list, tuple)):
        if len(top_p) != heads:
            raise ValueError(f"top_p must be a number or hold one for each of the {heads} heads, got {len(top_p)}")
        # Filled in on the device: a copy from the host would wait for it, and could not be captured in a graph.
        values = [q.new_full((), _share(value), dtype=dtype) for value in top_p]
        return torch.stack(values) if values else None, 1.0
    return None, _share(top_p)  # type: ignore[arg-type]


def check_values(call: SelectionCall) -> None:
    """Reads the values, and so waits for the GPU."""
    if call.cu_seqlens_q is not None and call.cu_seqlens_k is not None:
        check_sequence_starts("q", call.cu_seqlens_q, call.q.shape[0], call.max_seqlen_q)
        check_sequence_starts("k", call.cu_seqlens_k, call.k.shape[0], call.max_seqlen_k)
    for head, share in enumerate([] if call.top_ps is None else call.top_ps.tolist()):
        if not 0 < share <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {share} for head {head}")
