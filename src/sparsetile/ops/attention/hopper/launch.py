"""Turns a call into the `Params` of problem.cuh, and launches kernels on it."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from sparsetile.ops.attention.call import Call
from sparsetile.ops.attention.dropout import threshold
from sparsetile.ops.attention.hopper.configuration import TUNING
from sparsetile.runtime import driver
from sparsetile.runtime.kernel import Kernel
from sparsetile.runtime.parameters import address
from sparsetile.runtime.tensor_map import ALIGNMENT, TensorMapLayout

STORE_ROWS = 16
"""Each warp stores its own rows."""

_NO_BOUND = 1 << 30
_STREAMS = 1024  # STREAMS in planner.cuh
_stream_indices: dict[tuple[int, int], int] = {}
_next_stream_index = itertools.count()

_UNUSED: dict[str, Any] = {
    **dict.fromkeys(("grad_out_map", "dq_map", "dk_map", "dv_map"), b""),
    **dict.fromkeys(("grad_lse", "out", "grad_out", "delta", "dq_sums", "fuse", "fusing_keys", "tile_counter", "stream_index"), 0),
    **dict.fromkeys(("grad_batch_stride", "grad_token_stride", "grad_head_stride"), 0),
    **dict.fromkeys(("keep_batch_stride", "keep_head_stride", "keep_rows", "keep_columns", "slopes_batch_stride"), 0),
}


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
        q_shape, v_shape = call.q.shape, call.v.shape
        self.values = values = {
            **_UNUSED,
            "cu_seqlens_q": address(call.cu_seqlens_q),
            "cu_seqlens_k": address(call.cu_seqlens_k),
            "keep": address(call.keep),
            "lefts": address(call.lefts),
            "sinks": address(call.sinks),
            "slopes": address(call.alibi_slopes),
            "sink_logits": address(call.sink_logits),
            "seed_offset": address(call.seed_offset),
            "lse": lse.data_ptr(),
            "block_q": min(call.block_q, _NO_BOUND) or _NO_BOUND,
            "block_k": min(call.block_k, _NO_BOUND) or _NO_BOUND,
            "batch": call.batch,
            "heads": q_shape[-2],
            "kv_heads": v_shape[-2],
            "value_dim": v_shape[-1],
            "tokens_q": q_shape[-3],
            "tokens_k": v_shape[-3],
            "left": call.left,
            "right": _NO_BOUND if call.right < 0 else call.right,
            "sink_tokens": call.sink_tokens,
            "tail_tiles": TUNING.get("tail", 400) if call.right >= 0 else 0,
            "section_tiles": TUNING.get("section", 0),
            "scale": call.scale,
            "softcap": call.softcap,
            "dropout_scale": 1 / (1 - call.dropout),
            "dropout_threshold": threshold(call.dropout) if call.dropout else 0,
        }
        if call.keep is not None:
            (batch, heads, values["keep_rows"], values["keep_columns"]), strides = call.keep.shape, call.keep.stride()
            values["keep_batch_stride"] = strides[0] if batch > 1 else 0
            values["keep_head_stride"] = strides[1] if heads > 1 else 0
        if call.alibi_slopes is not None and call.alibi_slopes.shape[0] > 1:
            values["slopes_batch_stride"] = q_shape[-2]

    def map(self, field: str, tensor: Tensor, rows: int) -> Tensor:
        """Describes `tensor` in boxes of `rows` tokens. Returns it, or its copy if the copy engine needed one."""
        found, start = _layout(tensor.shape, tensor.stride(), rows), tensor.data_ptr()
        if found is None or start % ALIGNMENT or start < found[1]:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
            self._held.append(tensor)
            found, start = _layout(tensor.shape, tensor.stride(), rows), tensor.data_ptr()
            assert found is not None
        self.values[field] = found[0].at(start - found[1])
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
