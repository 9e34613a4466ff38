"""The patterns in one small kernel, for any CUDA card."""

import functools
import logging
from pathlib import Path

import torch
from torch import Tensor

from sparsetile.ops.attention.arguments import as_int32
from sparsetile.ops.attention.head_patterns.call import Patterns
from sparsetile.runtime import compiler, driver
from sparsetile.runtime.kernel import Kernel
from sparsetile.runtime.parameters import address, layout_of

PROGRAM = compiler.Program(Path(__file__).with_name("head_patterns.cu"))
_KERNEL = Kernel(PROGRAM, "sparsetile_head_patterns", threads=256)
_ENTRIES_IN_SHARE = 16384  # Of a plane, for one thread block: four runs of 16 for each thread.
_MAX_ENTRIES = 2**30  # Of a plane. The kernel counts them in 32 bits.


def as_kernel_reads(p: Patterns) -> Patterns:
    """Tensors that already have the kernel's types and layouts are kept."""
    base = p.base
    if base is not None and (base.dtype != torch.bool or base.stride()[2:] != (p.cols, 1)):
        base = base.bool().contiguous()
    types, streaming = as_int32(p.types), None if p.streaming is None else as_int32(p.streaming)
    starts = as_int32(p.cu_seqlens_q), as_int32(p.cu_seqlens_k)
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


def runs_in_kernel(p: Patterns) -> bool:
    fits = 0 < p.rows * p.cols <= _MAX_ENTRIES and p.types.shape[0] > 0 and p.cu_seqlens_q.shape[0] > 1
    return fits and (p.has_blocks or p.has_windows) and p.types.is_cuda and _kernel_loads()
