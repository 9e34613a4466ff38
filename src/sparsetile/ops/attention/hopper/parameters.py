"""Turns a spec into the `Params` of problem.cuh."""

import functools
import itertools
import struct
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsetile.ops.attention import values as faults
from sparsetile.ops.attention.call import Call
from sparsetile.ops.attention.dropout import threshold
from sparsetile.ops.attention.hopper.kernels import STREAMS
from sparsetile.ops.attention.mask_building.turning import lists_by_column, spans_of_keys
from sparsetile.runtime import driver, private
from sparsetile.runtime.form import ALIGNMENT, broadcast_strides
from sparsetile.runtime.kernel import Kernel
from sparsetile.runtime.parameters import layout_of
from sparsetile.runtime.plan import Steps, Word
from sparsetile.runtime.tensor_map import TensorMap, TensorMapLayout, byte_strides

_PROBLEM = Path(__file__).with_name("problem.cuh")
_NO_BOUND = 1 << 30
WRAP = 1 << 30
_TAIL_TILES = 400  # about three for each SM; see `locate` in tile_scheduler.cuh
_SEARCHED_QUERIES = 2**16  # A tile of keys looks at the bounds of this many queries' ranges in little time.
_NULL = Word(0)

_stream_counters: dict[tuple[int, int], tuple[Word, Word]] = {}
_next_stream_index = itertools.count()


def wrap_step(token_step: int) -> int:
    """WRAP of these steps go back by WRAP tokens, modulo 2^64."""
    return -token_step % (2**64 // WRAP) + 2**64 // WRAP


@functools.lru_cache(maxsize=4096)
def _layout(shape: tuple[int, ...], strides: tuple[int, ...], rows: int) -> TensorMapLayout | None:
    """None if TMA cannot read such a tensor. `Step::query_box` explains the form for packed ones."""
    steps = byte_strides(shape[:-1], strides[:-1])
    if strides[-1] != 1 or steps is None:
        return None
    (tokens, heads, dim), (token_step, head_step), box = shape[-3:], steps[-2:], (64, rows, 1, 1, 1)
    if len(shape) == 4:
        return TensorMapLayout((dim, tokens, heads, shape[0], 1), (token_step, head_step, steps[0], ALIGNMENT), box)
    sizes = (dim, WRAP, heads, tokens + 1, WRAP + 1)
    return TensorMapLayout(sizes, (token_step, head_step, token_step, wrap_step(token_step)), box)


def count_tiles(spec: Call, tensor: Tensor, rows: int) -> int:
    """`Sequences::slots` in scheduler.cuh, for all the heads of q or k."""
    tokens, heads, _ = tensor.shape[-3:]
    if spec.packed:
        return (tokens + (spec.batch + 2) * (rows - 1)) // rows * heads
    return spec.batch * -(-tokens // rows) * heads


def _tile_counter(place: tuple[int, int]) -> tuple[Word, Tensor | Word]:
    """The index of a context's stream, and a counter of the run's own if it cannot use that stream's.

    Kernels on one stream never overlap, so they can share a counter. Each context has its own stream 0. But a graph may
    be replayed on any stream, beside other graphs that were captured on this one.
    """
    shared = _stream_counters.get(place) or _stream_counters.setdefault(place, (Word(next(_next_stream_index)), _NULL))
    if shared[0] < STREAMS and not (place[1] and driver.is_capturing(place[1])):
        return shared
    return shared[0], private.empty_on_gpu((1,), (1,), torch.int32).zero_()


class Parameters:
    """The values for a plan's launches. A field of `Params` that has the name of a field of `Call` gets its value."""

    def __init__(self, steps: Steps, spec: Call) -> None:
        self._steps, self._spec = steps, spec
        (tokens_q, heads, _), (tokens_k, kv_heads, value_dim) = spec.q.shape[-3:], spec.v.shape[-3:]
        self.values: dict[str, Any] = {
            **layout_of(_PROBLEM).zeros,
            **spec._asdict(),
            "bias": None,
            "batch": spec.batch,
            "heads": heads,
            "kv_heads": kv_heads,
            "value_dim": value_dim,
            "tokens_q": tokens_q,
            "tokens_k": tokens_k,
            "max_seqlen_q": spec.longest_q,
            "max_seqlen_k": spec.longest_k,
            "wrap": WRAP if spec.packed else 0,
            "block_q": min(spec.block_q, _NO_BOUND) or _NO_BOUND,
            "block_k": min(spec.block_k, _NO_BOUND) or _NO_BOUND,
            "right": _NO_BOUND if spec.right < 0 else spec.right,
            "tail_tiles": 0 if spec.right < 0 and not spec.mask.cuts_blocks else _TAIL_TILES,
            "inverse_scale": 1 / spec.scale,
            "dropout_scale": 1 / (1 - spec.dropout),
            "dropout_threshold": threshold(spec.dropout),
        }
        if not spec.cached:  # Each launch leaves the counter at zero for the next.
            self.values["stream_index"], self.values["tile_counter"] = steps.for_stream(_tile_counter, 2)
        if spec.masked:
            self._describe_mask()
        if spec.alibi_slopes is not None and spec.alibi_slopes.shape[0] > 1:
            self.values["slopes_batch_stride"] = heads

    def strides(self, form: Any, unit: int = 1) -> bytes:
        """A `longlong3` for `Step::plane`, from a tensor's first two dimensions. It counts `unit` elements as one."""
        batch, head = (stride // unit for stride in broadcast_strides(form)[:2])
        return struct.pack("<3q", batch, *((head, 0) if form.shape[1] == self.values["heads"] else (0, head)))

    def _describe_mask(self) -> None:
        mask, values = self._spec.mask, self.values
        if (keep := mask.keep) is not None:
            values.update(keep_rows=keep.shape[2], keep_columns=keep.shape[3])
            values["keep_strides"] = self.strides(keep)
        for name in ("bits", "ranges", "range_bounds"):  # They are read 16 bytes at a time.
            if values[name] is not None and values[name].data_ptr() % ALIGNMENT:
                values[name] = self._steps.copy(values[name])
        if keep is not None and not keep.numel():  # It would have a null address, which stands for no mask.
            values["keep"] = self._steps.empty((1,), keep.dtype)
        if mask.listed:
            values.update(keep=None, lists=values["keep"])
        if mask.row_starts is not None:
            values["row_starts_stride"] = int(mask.row_starts.shape[0] > 2)
        if mask.cuts is not None and mask.bits is not None:
            values["last_cut"] = mask.bits.shape[0] - 1
            values.update(cut_columns=mask.cuts.shape[3], cut_strides=self.strides(mask.cuts))
        if (bounds := mask.range_bounds) is not None:
            values.update(range_count=bounds.shape[2], range_groups=bounds.shape[3])
            values["range_strides"] = self.strides(bounds, 4)

    def turn_mask_around(self) -> None:
        """For the kernels that keep tiles of keys."""
        mask, steps, values = self._spec.mask, self._steps, self.values
        if mask.listed:
            lists = lists_by_column(steps, mask.keep, mask.shape[3])
            values.update(lists=lists, keep_columns=mask.shape[3], keep_strides=self.strides(lists))
        elif mask.keep is None and mask.mask_q > _SEARCHED_QUERIES:
            spans = spans_of_keys(steps, mask)
            values.update(spans=spans, span_strides=self.strides(spans, 2), strips=spans.shape[3])

    def report_faults(self) -> None:
        device = self._spec.q.device
        if self._spec.packed:
            for side, offsets, longest in zip("qk", faults.CU_SEQLENS, faults.MAX_SEQLEN, strict=True):
                self.values[f"bad_cu_seqlens_{side}"] = offsets.flag(device)
                self.values[f"bad_max_seqlen_{side}"] = longest.flag(device)
        if self._spec.sinks is not None:
            self.values["bad_sink_tokens"] = faults.SINK_TOKENS.flag(device)

    def map(self, field: str, form: Any, rows: int) -> Any:
        """Describes a tensor in boxes of `rows` tokens. Returns it, or its copy if TMA needs one."""
        layout = _layout(form.shape, form.stride(), rows)
        if layout is None or form.data_ptr() % ALIGNMENT:
            return self.map(field, self._steps.copy(form), rows)
        self.values[field] = TensorMap(form, layout)
        return form

    def launch(self, kernel: Kernel, blocks: int) -> None:
        self._steps.launch(kernel, blocks, self.values)

    def launch_persistent(self, kernel: Kernel, tiles: int) -> None:
        """One thread block on each SM. They draw tiles from a counter that no other running launch has."""
        self.launch(kernel, min(tiles, driver.gpu(self._spec.q.get_device()).sm_count))
