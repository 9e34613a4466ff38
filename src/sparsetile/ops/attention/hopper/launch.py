"""Turns a call into the `Params` of problem.cuh, and launches kernels on it."""

import functools
import itertools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsetile.ops.attention.call import Call
from sparsetile.ops.attention.dropout import threshold
from sparsetile.ops.attention.hopper.configuration import TUNING
from sparsetile.runtime import driver
from sparsetile.runtime.kernel import Kernel
from sparsetile.runtime.parameters import layout_of
from sparsetile.runtime.tensor_map import ALIGNMENT, TensorMapLayout

STORE_ROWS = 16
"""Each warp stores its own rows."""

_NO_BOUND = 1 << 30
_STREAMS = 1024  # STREAMS in planner.cuh
_stream_indices: dict[tuple[int, int], int] = {}
_next_stream_index = itertools.count()

# Runs of `Call`'s fields. `Params` has the same names for these pointers.
_POINTERS = slice(Call._fields.index("sink_logits"), Call._fields.index("seed_offset") + 1)
_POINTER_FIELDS = Call._fields[_POINTERS]
_SCALARS = slice(Call._fields.index("block_q"), Call._fields.index("dropout") + 1)


@functools.lru_cache(maxsize=4096)
def _layout(shape: torch.Size, strides: tuple[int, ...], rows: int) -> tuple[TensorMapLayout, int] | None:
    """A tensor's map and how many bytes before the tensor it starts, or None if the copy engine cannot read it."""
    # The stride of a dimension of size 1 means nothing, and may be anything.
    steps = [2 * stride if size > 1 else ALIGNMENT for size, stride in zip(shape[:-1], strides, strict=False)]
    if strides[-1] != 1 or any(step % ALIGNMENT or not 0 < step < 2**40 for step in steps):
        return None
    (tokens, heads, dim), (token_step, head_step), box = shape[-3:], steps[-2:], (64, rows, 1, 1)
    if len(shape) == 4:
        return TensorMapLayout((dim, tokens, heads, shape[0]), (token_step, head_step, steps[0]), box), 0
    layout = TensorMapLayout((dim, tokens, heads, tokens + 1), (token_step, head_step, token_step), box)
    return layout, tokens * token_step


@functools.lru_cache(maxsize=4096)
def _tensor_map(shape: torch.Size, strides: tuple[int, ...], rows: int, start: int) -> bytes | None:
    """PyTorch's allocator hands out the same addresses again and again, so most calls find their maps here."""
    found = _layout(shape, strides, rows)
    if found is None or start % ALIGNMENT or start < found[1]:
        return None
    return found[0].at(start - found[1])


@functools.lru_cache(maxsize=1024)
def _numbers(q_shape: torch.Size, v_shape: torch.Size, scalars: tuple[Any, ...]) -> dict[str, Any]:
    """Every field, with those set that follow from the shapes and from `Call`'s scalars."""
    block_q, block_k, left, right, sink_tokens, scale, softcap, dropout = scalars
    return layout_of(Path(__file__).with_name("problem.cuh")).zeros | {
        "heads": q_shape[-2],
        "kv_heads": v_shape[-2],
        "value_dim": v_shape[-1],
        "tokens_q": q_shape[-3],
        "tokens_k": v_shape[-3],
        "block_q": min(block_q, _NO_BOUND) or _NO_BOUND,
        "block_k": min(block_k, _NO_BOUND) or _NO_BOUND,
        "left": left,
        "right": _NO_BOUND if right < 0 else right,
        "sink_tokens": sink_tokens,
        "scale": scale,
        "softcap": softcap,
        "dropout_scale": 1 / (1 - dropout),
        "dropout_threshold": threshold(dropout),
    }


def slots(call: Call, tokens: int, rows: int) -> int:
    """`Side::slots` in sequences.cuh: the tiles of one head."""
    if call.cu_seqlens_q is None:
        return call.q.shape[0] * -(-tokens // rows)
    return (tokens + (call.batch + 2) * (rows - 1)) // rows


class Launcher:
    """Holds one call's parameters, and the copies that they point to. Use it inside `driver.on_device`."""

    def __init__(self, call: Call, lse: Tensor) -> None:
        self.call = call
        self.device = call.q.get_device()
        self.stream = driver.current_stream(self.device)
        self._held: list[Tensor] = []
        self.values = values = _numbers(call.q.shape, call.v.shape, call[_SCALARS]).copy()
        values["batch"], values["lse"] = call.batch, lse.data_ptr()
        values["tail_tiles"] = TUNING.get("tail", 400) if call.right >= 0 else 0
        values["section_tiles"] = TUNING.get("section", 0)
        for field, tensor in zip(_POINTER_FIELDS, call[_POINTERS], strict=True):
            if tensor is not None:
                values[field] = tensor.data_ptr()
        if call.keep is not None:
            (batch, heads, values["keep_rows"], values["keep_columns"]), strides = call.keep.shape, call.keep.stride()
            values["keep_batch_stride"] = strides[0] if batch > 1 else 0
            values["keep_head_stride"] = strides[1] if heads > 1 else 0
        if call.alibi_slopes is not None and call.alibi_slopes.shape[0] > 1:
            values["slopes_batch_stride"] = values["heads"]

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
        if index >= _STREAMS or driver.is_capturing(self.stream):
            self._held.append(self.call.q.new_zeros(1, dtype=torch.int32))
            self.values["tile_counter"] = self._held[-1].data_ptr()
        self.values["stream_index"] = index
        self.run(kernel, min(tiles, driver.card(self.device).multiprocessors))
