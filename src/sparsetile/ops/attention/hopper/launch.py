"""Turns a call into the `Params` of problem.cuh, and launches kernels on it."""

import functools
import itertools
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsetile.ops.attention.call import Call
from sparsetile.ops.attention.dropout import threshold
from sparsetile.ops.attention.hopper.kernels import STREAMS
from sparsetile.runtime import driver
from sparsetile.runtime.kernel import Kernel
from sparsetile.runtime.parameters import layout_of
from sparsetile.runtime.tensor_map import ALIGNMENT, TensorMapLayout

_NO_BOUND = 1 << 30
_WRAP = 1 << 30
_TAIL_TILES = 400  # about three for each multiprocessor; see `locate` in sequences.cuh
_stream_indices: dict[tuple[int, int], int] = {}
_next_stream_index = itertools.count()

# `Params` has the same names as `Call` for these pointers.
_POINTERS = tuple(
    (field, Call._fields.index(field))
    for field in Call._fields[Call._fields.index("sink_logits") : Call._fields.index("max_seqlen_q")]
)
_SCALARS = slice(Call._fields.index("block_q"), Call._fields.index("dropout") + 1)


@functools.lru_cache(maxsize=4096)
def _layout(shape: torch.Size, strides: tuple[int, ...], rows: int) -> TensorMapLayout | None:
    """None if the copy engine cannot read such a tensor. `Step::query_box` explains the form for packed ones."""
    # The stride of a dimension of size 1 means nothing, and may be anything.
    steps = [2 * stride if size > 1 else ALIGNMENT for size, stride in zip(shape[:-1], strides, strict=False)]
    if strides[-1] != 1 or any(step % ALIGNMENT or not 0 < step < 2**40 for step in steps):
        return None
    (tokens, heads, dim), (token_step, head_step), box = shape[-3:], steps[-2:], (64, rows, 1, 1, 1)
    if len(shape) == 4:
        return TensorMapLayout((dim, tokens, heads, shape[0], 1), (token_step, head_step, steps[0], ALIGNMENT), box)
    wrap_step = -token_step % (2**64 // _WRAP) + 2**64 // _WRAP  # _WRAP of these are -_WRAP tokens, modulo 2^64
    sizes = (dim, _WRAP, heads, tokens + 1, _WRAP + 1)
    return TensorMapLayout(sizes, (token_step, head_step, token_step, wrap_step), box)


@functools.lru_cache(maxsize=4096)
def _tensor_map(shape: torch.Size, strides: tuple[int, ...], rows: int, start: int) -> bytes | None:
    """PyTorch's allocator hands out the same addresses again and again, so most calls find their maps here."""
    layout = _layout(shape, strides, rows)
    return None if layout is None or start % ALIGNMENT else layout.at(start)


def fixed_values(call: Call) -> dict[str, Any]:
    """Every field of `Params`, with those set that follow from the call's shapes and numbers."""
    (tokens_q, heads, _), (tokens_k, kv_heads, value_dim) = call.q.shape[-3:], call.v.shape[-3:]
    values = layout_of(Path(__file__).with_name("problem.cuh")).zeros | {
        "batch": call.batch,
        "heads": heads,
        "kv_heads": kv_heads,
        "value_dim": value_dim,
        "tokens_q": tokens_q,
        "tokens_k": tokens_k,
        "wrap": _WRAP if call.packed else 0,
        "block_q": min(call.block_q, _NO_BOUND) or _NO_BOUND,
        "block_k": min(call.block_k, _NO_BOUND) or _NO_BOUND,
        "left": call.left,
        "right": _NO_BOUND if call.right < 0 else call.right,
        "sink_tokens": call.sink_tokens,
        "tail_tiles": 0 if call.right < 0 else _TAIL_TILES,
        "scale": call.scale,
        "inverse_scale": 1 / call.scale,
        "softcap": call.softcap,
        "dropout_scale": 1 / (1 - call.dropout),
        "dropout_threshold": threshold(call.dropout),
    }
    if call.keep is not None:
        (batch, planes, values["keep_rows"], values["keep_columns"]), strides = call.keep.shape, call.keep.stride()
        values["keep_batch_stride"] = strides[0] if batch > 1 else 0
        values["keep_head_stride"] = strides[1] if planes > 1 else 0
    if call.alibi_slopes is not None and call.alibi_slopes.shape[0] > 1:
        values["slopes_batch_stride"] = heads
    return values


def signature(call: Call) -> Hashable:
    """All that `fixed_values` and the choice of a forward kernel depend on."""
    q, starts, keep, slopes = call.q, call.cu_seqlens_q, call.keep, call.alibi_slopes
    return (
        q.shape,
        q.dtype,
        call.v.shape,
        call[_SCALARS],
        call.lefts is None,
        starts is None or starts.shape,
        keep is None or (keep.shape, keep.stride()),
        slopes is None or slopes.shape,
    )


def count_tiles(call: Call, tensor: Tensor, rows: int) -> int:
    """`Side::slots` in sequences.cuh, for all the heads of q or k."""
    tokens, heads, _ = tensor.shape[-3:]
    if call.packed:
        return (tokens + (call.batch + 2) * (rows - 1)) // rows * heads
    return call.batch * -(-tokens // rows) * heads


class Launcher:
    """Holds one call's parameters, and the copies that they point to. Use it inside `driver.on_device`."""

    __slots__ = ("_held", "call", "device", "stream", "values")

    def __init__(self, call: Call, device: int, fixed: dict[str, Any], lse: Tensor) -> None:
        self.call, self.device, self.stream = call, device, driver.current_stream(device)
        self._held: list[Tensor] = []
        self.values = values = fixed.copy()
        values["lse"] = lse.data_ptr()
        for field, at in _POINTERS:
            tensor: Any = call[at]
            if tensor is not None:
                values[field] = tensor.data_ptr()

    def map(self, field: str, tensor: Tensor, rows: int) -> Tensor:
        """Describes `tensor` in boxes of `rows` tokens. Returns it, or its copy if the copy engine needed one."""
        found = _tensor_map(tensor.shape, tensor.stride(), rows, tensor.data_ptr())
        if found is None:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
            self._held.append(tensor)
            found = _tensor_map(tensor.shape, tensor.stride(), rows, tensor.data_ptr())
        self.values[field] = found
        return tensor

    def run(self, kernel: Kernel, blocks: int) -> None:
        kernel.enqueue(self.device, self.stream, blocks, self.values)

    def run_persistent(self, kernel: Kernel, tiles: int) -> None:
        """One thread block on each multiprocessor. They draw tiles from a counter that no other running launch has."""
        key = self.device, self.stream
        index = _stream_indices.get(key)
        if index is None:
            index = _stream_indices.setdefault(key, next(_next_stream_index))
        # A graph may be replayed on any stream, beside other graphs that were captured on this one.
        if index >= STREAMS or driver.is_capturing(self.stream):
            self._held.append(self.call.q.new_zeros(1, dtype=torch.int32))
            self.values["tile_counter"] = self._held[-1].data_ptr()
        self.values["stream_index"] = index
        self.run(kernel, min(tiles, driver.card(self.device).multiprocessors))
