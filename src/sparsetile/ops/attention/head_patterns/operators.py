"""Registers the patterns with PyTorch, and hands each call to a back end."""

from torch import Tensor

from sparsetile.ops.attention.head_patterns.arguments import check_values
from sparsetile.ops.attention.head_patterns.call import Patterns
from sparsetile.ops.attention.head_patterns.cuda import build_in_kernel, runs_in_kernel
from sparsetile.ops.attention.head_patterns.torch_backend import build_in_torch
from sparsetile.runtime.checks import checks_values, skips_dispatcher
from sparsetile.runtime.registration import register


def head_patterns(p: Patterns) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """`keep (B, H, rows, cols)`, `lefts (H,)` and `sinks (H,)`. Those that would hide nothing are None.

    Where values are not checked, a plane number past the last is the last, a negative size is 0, and a head is dense
    if the tensor that it needs is None.
    """
    direct = skips_dispatcher(*p.tensors)
    if not direct and p.base is None and p.streaming is None:
        return None, None, None
    results = _build(p) if direct else _HEAD_PATTERNS(*p)
    keep = results[0] if p.has_blocks else None
    return (keep, results[-2], results[-1]) if p.has_windows else (keep, None, None)


def _build(p: Patterns) -> list[Tensor]:
    if checks_values(p.types):
        check_values(p)
    return build_in_kernel(p) if runs_in_kernel(p) else build_in_torch(p)


_HEAD_PATTERNS = register(
    "head_patterns(Tensor types, Tensor? streaming, Tensor? base, Tensor cu_seqlens_q, Tensor cu_seqlens_k, "
    "SymInt rows, SymInt cols, bool causal, bool in_tokens) -> Tensor[]",
    lambda *fields: _build(Patterns(*fields)),
    lambda *fields: Patterns(*fields).allocate(),
)
