"""Turns a pattern for each head (dense, streaming or block-sparse) into a block mask and into token windows.

On a GPU this is one small kernel, head_patterns.cu. The PyTorch version here serves every other case.
"""

import functools
import logging
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsetile.ops.attention import arguments
from sparsetile.ops.attention.call import SINKS_ONLY, UNBOUNDED
from sparsetile.runtime import compiler, driver
from sparsetile.runtime.checks import checks_values, skips_dispatcher
from sparsetile.runtime.kernel import Kernel
from sparsetile.runtime.parameters import address, layout_of
from sparsetile.runtime.registration import register
from sparsetile.runtime.scalars import check_count
from sparsetile.runtime.tensors import INDICES, check_tensor

BLOCK = 128

PROGRAM = compiler.Program(Path(__file__).with_suffix(".cu"))
_KERNEL = Kernel(PROGRAM, "head_patterns", threads=256)
_ENTRIES_IN_SHARE = 16384  # Of a plane, for one thread block: four runs of 16 for each thread.
_MAX_ENTRIES = 2**30  # Of a plane. The kernel counts them in 32 bits.
_MAX_BOUND = 2**30


class Patterns(NamedTuple):
    """The registered operator's arguments, in order."""

    types: Tensor  # (H,): 0 dense, negative streaming, 1 the next plane of `base`, m >= 2 its plane m - 1
    streaming: Tensor | None  # (2H,): each head's sink and local sizes
    base: Tensor | None  # (B or 1, planes, rows, cols), with at least one plane
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    rows: int
    cols: int
    causal: bool
    in_tokens: bool  # the streaming sizes count tokens, and so give windows, not blocks

    @property
    def tensors(self) -> tuple[Any, ...]:
        return self[:5]

    @property
    def has_blocks(self) -> bool:
        return self.base is not None or (self.streaming is not None and not self.in_tokens)

    @property
    def has_windows(self) -> bool:
        return self.streaming is not None and self.in_tokens


def _allocate(p: Patterns) -> list[Tensor]:
    """`keep` if it has blocks, then `lefts` and `sinks` if it has windows."""
    types, results = p.types, []
    heads = types.shape[0]
    if p.has_blocks:
        results.append(types.new_empty(p.cu_seqlens_q.shape[0] - 1, heads, p.rows, p.cols, dtype=torch.bool))
    if p.has_windows:
        results += types.new_empty(heads, dtype=torch.int32), types.new_empty(heads, dtype=torch.int32)
    return results


def _plane_numbers(types: Tensor) -> Tensor:
    return torch.where(types == 1, (types == 1).cumsum(0), types.long()) - 1


def _streaming_blocks(p: Patterns, streaming: Tensor) -> Tensor:
    sink, local = streaming.long().reshape(-1, 2, 1, 1).unbind(1)
    queries, keys = (cu.long().diff().clamp(0, _MAX_BOUND).view(-1, 1, 1, 1) for cu in (p.cu_seqlens_q, p.cu_seqlens_k))
    rows, cols = (torch.arange(n, device=streaming.device) for n in (p.rows, p.cols))
    if p.causal:
        ahead, behind = (keys - queries).clamp(min=0), (queries - keys).clamp(min=0)
        end = (ahead + BLOCK - 1) // BLOCK + 1 + rows[:, None] - behind // BLOCK
    else:
        end = (keys + BLOCK - 1) // BLOCK
    return (cols < sink) | ((cols < end) & (cols >= end - local))


def build_in_torch(p: Patterns) -> list[Tensor]:
    results, types = _allocate(p), p.types
    if p.has_blocks:
        keep, kinds = results[0].fill_(True), types[:, None, None]
        if p.base is not None:
            planes = p.base[:, _plane_numbers(types).clamp(0, p.base.shape[1] - 1)]
            keep &= planes.bool() | (kinds <= 0)
        if p.streaming is not None and not p.in_tokens:
            keep &= _streaming_blocks(p, p.streaming) | (kinds >= 0)
    if p.streaming is not None and p.in_tokens:
        sink, local = p.streaming.clamp(0, _MAX_BOUND).reshape(-1, 2).unbind(1)
        results[-2].copy_(torch.where(types < 0, torch.where(local == 0, SINKS_ONLY, local - 1), UNBOUNDED))
        results[-1].copy_(torch.where(types < 0, sink, 0))
    return results


def as_kernel_reads(p: Patterns) -> Patterns:
    """Tensors that already have the kernel's types and layouts are kept."""
    base = p.base
    if base is not None and (base.dtype != torch.bool or base.stride()[2:] != (p.cols, 1)):
        base = base.bool().contiguous()
    types, streaming = arguments.as_int32(p.types), None if p.streaming is None else arguments.as_int32(p.streaming)
    starts = arguments.as_int32(p.cu_seqlens_q), arguments.as_int32(p.cu_seqlens_k)
    return Patterns(types, streaming, base, *starts, p.rows, p.cols, p.causal, p.in_tokens)


class Builder:
    """The kernel's launch, for any tensors with the shapes and strides of those in `as_kernel_reads(p)`."""

    def __init__(self, p: Patterns) -> None:
        sequences, heads = p.cu_seqlens_q.shape[0] - 1, p.types.shape[0]
        shares = p.rows * p.cols // _ENTRIES_IN_SHARE + 1 if p.has_blocks else 1
        self._keep_shape = (sequences, heads, p.rows, p.cols) if p.has_blocks else None
        self._has_windows = p.has_windows
        self._blocks = (sequences if p.has_blocks else 1) * heads * shares
        sizes = {"heads": heads, "rows": p.rows, "cols": p.cols, "causal": p.causal, "shares": shares}
        self._fixed = layout_of(PROGRAM.path).zeros | sizes
        if p.base is not None:
            (batch, planes, _, _), strides = p.base.shape, p.base.stride()
            self._fixed.update(planes=planes, base_batch_stride=strides[0] * (batch > 1), base_plane_stride=strides[1])

    def run(
        self, device: int, types: Tensor, streaming: Tensor | None, base: Tensor | None, *starts: Tensor
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """`keep`, `lefts` and `sinks`. Use it inside `driver.on_device`."""
        keep = lefts = sinks = None
        values = self._fixed.copy()
        values["types"], values["streaming"], values["base"] = types.data_ptr(), address(streaming), address(base)
        values["cu_seqlens_q"], values["cu_seqlens_k"] = starts[0].data_ptr(), starts[1].data_ptr()
        if self._keep_shape:
            keep = types.new_empty(self._keep_shape, dtype=torch.bool)
            values["keep"] = keep.data_ptr()
        if self._has_windows:
            lefts, sinks = torch.empty_like(types), torch.empty_like(types)
            values["lefts"], values["sinks"] = lefts.data_ptr(), sinks.data_ptr()
        _KERNEL.enqueue(device, driver.current_stream(device), self._blocks, values)
        return keep, lefts, sinks


def build_in_kernel(p: Patterns) -> list[Tensor]:
    p, device = as_kernel_reads(p), p.types.get_device()
    with driver.on_device(device):
        return [result for result in Builder(p).run(device, *p.tensors) if result is not None]


@functools.cache
def _kernel_loads() -> bool:
    reason = "this is no CUDA build of PyTorch" if torch.version.cuda is None else compiler.unavailable()
    if reason:
        logging.getLogger("sparsetile").info("head patterns are built in PyTorch, which is slower: %s", reason)
    return not reason


def _check_values(p: Patterns) -> None:
    types = p.types.cpu()
    planes = 0 if p.base is None else p.base.shape[1]
    for head, (kind, plane) in enumerate(zip(types.tolist(), _plane_numbers(types).tolist(), strict=True)):
        if kind > 0 and plane >= planes:
            found = "is None or empty" if p.base is None else f"has only {planes}"
            raise ValueError(f"head_mask_type gives head {head} plane {plane}, but base_blockmask {found}")
    if p.streaming is None and (types < 0).any():
        raise ValueError(f"head_mask_type {types.tolist()} marks streaming heads, but streaming_info is None")
    if p.streaming is not None and (p.streaming.cpu().reshape(-1, 2)[types < 0] < 0).any():
        raise ValueError(f"streaming_info must be at least 0 for streaming heads, got {p.streaming.tolist()}")


def runs_in_kernel(p: Patterns) -> bool:
    fits = 0 < p.rows * p.cols <= _MAX_ENTRIES and p.types.shape[0] > 0 and p.cu_seqlens_q.shape[0] > 1
    return fits and (p.has_blocks or p.has_windows) and p.types.is_cuda and _kernel_loads()


def _build(p: Patterns) -> list[Tensor]:
    if checks_values(p.types):
        _check_values(p)
    return build_in_kernel(p) if runs_in_kernel(p) else build_in_torch(p)


def _shapes(*fields: Any) -> list[Tensor]:
    return _allocate(Patterns(*fields))


def _check_vector(name: str, vector: Tensor, device: torch.device, size: int, meaning: str) -> None:
    check_tensor(name, vector, INDICES, device)
    if vector.shape != (size,):
        raise ValueError(f"{name} must have shape ({size},), {meaning}; got {tuple(vector.shape)}")


def _checked_base(base: Tensor, device: torch.device, batch: int, rows: int, cols: int) -> Tensor | None:
    check_tensor("base_blockmask", base, device=device)
    shape = base.shape
    if len(shape) != 4 or (shape[0] != batch and shape[0] != 1) or shape[2] != rows or shape[3] != cols:
        raise ValueError(
            f"base_blockmask must have shape ({batch}, block-sparse heads, {rows}, {cols}): the batch, and the maximum "
            f"lengths in blocks of {BLOCK}; got {tuple(shape)}"
        )
    return base if shape[1] else None


def checked_patterns(
    q: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    types: Tensor,
    streaming: Tensor | None,
    base: Tensor | None,
    causal: bool,
    in_tokens: bool,
) -> Patterns:
    check_tensor("q", q)
    if q.dim() != 3:
        raise ValueError(f"q must be (tokens, heads, dim), got shape {tuple(q.shape)}")
    if in_tokens and not causal:
        raise ValueError("exact_streaming needs is_causal=True")
    device, heads = q.device, q.shape[1]
    cu_seqlens_q = arguments.sequence_starts("cu_seqlens_q", cu_seqlens_q, device)
    batch = cu_seqlens_q.shape[0] - 1
    _check_vector("cu_seqlens_k", cu_seqlens_k, device, batch + 1, "like cu_seqlens_q")
    _check_vector("head_mask_type", types, device, heads, "one entry for each query head")
    if streaming is not None:
        _check_vector("streaming_info", streaming, device, 2 * heads, "a sink and a local size for each query head")
    rows = (check_count("max_seqlen_q_", max_seqlen_q) + BLOCK - 1) // BLOCK
    cols = (check_count("max_seqlen_k_", max_seqlen_k) + BLOCK - 1) // BLOCK
    if base is not None:
        base = _checked_base(base, device, batch, rows, cols)
    return Patterns(types, streaming, base, cu_seqlens_q, cu_seqlens_k, rows, cols, causal, in_tokens)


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


_HEAD_PATTERNS = register(
    "head_patterns(Tensor types, Tensor? streaming, Tensor? base, Tensor cu_seqlens_q, Tensor cu_seqlens_k, "
    "SymInt rows, SymInt cols, bool causal, bool in_tokens) -> Tensor[]",
    lambda *fields: _build(Patterns(*fields)),
    _shapes,
)
