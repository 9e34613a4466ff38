"""Turns a mask function that no rule describes into a `BlockMask`.

transformers' own parts each give a query one run of keys, which holds the query's own key unless it is empty. So do
their unions and intersections, and `from_ranges` takes the result. Any other function is asked about every pair.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from transformers import masking_utils

from sparsetile import BlockMask
from sparsetile.integrations.transformers import closures, traced
from sparsetile.integrations.transformers.closures import MaskFunction, cell, code_of, is_readable
from sparsetile.ops.attention.arguments import MAX_TOKENS

Run = tuple[Tensor, Tensor]
"""Each query's first key, and the key after its last. An empty run starts after the query, and ends at or before it."""


class Request(NamedTuple):
    """The pairs that transformers wants a mask for. Functions count positions from the first token ever cached."""

    batch: int
    queries: int
    slots: int
    q_offset: int | Tensor
    kv_offset: int
    real: Tensor | None  # (B, positions): False for padding, which the caller hides
    is_own: bool  # whether the model has added a function, which may need vmap and may number its sequences freely
    device: torch.device | str


def mask_of(function: MaskFunction, request: Request) -> BlockMask | None:
    """None where the answer would take a wait that graph capture forbids, or a tracer other than Dynamo."""
    own = torch.arange(request.queries, device=request.device)[None] + request.q_offset
    if (run := _run(function, own, request)) is not None:
        starts, ends = (side[:, None] - request.kv_offset for side in run)
        return BlockMask.from_ranges(starts, ends, request.slots)

    def keep(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        indices = b, h, i + request.q_offset, j + request.kv_offset
        if not request.is_own:
            return function(*[index.view(1, 1, 1, 1) for index in indices]).bool()
        with TransformGetItemToIndex():
            return function(*indices).bool()

    if torch.compiler.is_dynamo_compiling():
        return traced.from_function(keep, request.queries, request.slots, request.batch, request.device)
    if not is_readable(own):
        return None
    return BlockMask.from_function(keep, request.queries, request.slots, batch=request.batch, device=request.device)


def _run(function: MaskFunction, own: Tensor, request: Request) -> Run | None:
    """For the queries at positions `own (B or 1, queries)`."""
    code = code_of(function)
    if function is masking_utils.causal_mask_function:
        return own - MAX_TOKENS, own + 1
    if function is masking_utils.bidirectional_mask_function:
        return own - MAX_TOKENS, own + MAX_TOKENS
    if code is closures.LOOK_BACK and (window := cell(function, "sliding_window")) > 0:
        return own - (window - 1), own + MAX_TOKENS
    if code is closures.LOOK_AROUND and (window := cell(function, "sliding_window")) >= 0:
        return own - window, own + (window + 1)
    if code is closures.CHUNKED:
        size = cell(function, "chunk_size")
        first = own - (own - cell(function, "left_padding").to(own.device)[:, None]) % size
        return first, first + size
    if code is closures.PACKED:
        sequences = cell(function, "packed_sequence_mask").to(own.device)
        return runs_of(sequences, own) if not request.is_own or are_runs(sequences, request.real) else None
    if code is closures.BLOCKWISE:
        return _blocks(cell(function, "block_sequence_ids").to(own.device), own, request.real)
    if code is closures.BY_POSITION:  # It comes only with packing. In one sequence, positions run as indices do.
        positions = _at(cell(function, "position_ids").to(own.device), own)
        run = _run(cell(function, "mask_function"), positions, request)
        return None if run is None else (run[0] + own - positions, run[1] + own - positions)
    if code is closures.AND or code is closures.OR:
        parts = [_run(part, own, request) for part in cell(function, "mask_functions")]
        runs = [run for run in parts if run is not None]
        if runs and len(runs) == len(parts):
            return functools.reduce(overlap if code is closures.AND else _union, runs)
    return None


def overlap(a: Run, b: Run) -> Run:
    return torch.maximum(a[0], b[0]), torch.minimum(a[1], b[1])


def _union(a: Run, b: Run) -> Run:
    return torch.minimum(a[0], b[0]), torch.maximum(a[1], b[1])


def _at(rows: Tensor, own: Tensor) -> Tensor:
    return rows.take_along_dim(own, 1)


def _run_numbers(labels: Tensor) -> Tensor:
    return F.pad(labels[:, 1:] != labels[:, :-1], (1, 0)).cumsum(1)


def runs_of(labels: Tensor, own: Tensor) -> Run:
    """The run of equal `labels (B, positions)` in which each query lies."""
    numbers = _run_numbers(labels).contiguous()
    wanted = _at(numbers, own).contiguous()
    return torch.searchsorted(numbers, wanted), torch.searchsorted(numbers, wanted, right=True)


def are_runs(labels: Tensor, counted: Tensor | None = None) -> bool:
    """Whether the `counted` tokens of each label are known to lie in one run of it. Waits for the device."""
    if not is_readable(labels):
        return False
    counted = torch.ones_like(labels) if counted is None else _as_wide(counted, labels)
    rows = torch.stack(torch.broadcast_tensors(labels.long(), _run_numbers(labels), counted.long()), 1).cpu().numpy()
    return all(len(np.unique(names[kept > 0])) == len(np.unique(numbers[kept > 0])) for names, numbers, kept in rows)


def _as_wide(rows: Tensor, labels: Tensor) -> Tensor:
    return F.pad(rows, (0, labels.shape[1] - rows.shape[1]))


def _blocks(labels: Tensor, own: Tensor, real: Tensor | None) -> Run | None:
    """The tokens of an image or a prefix see each other. A negative label belongs to no block."""
    if not are_runs(labels, labels >= 0 if real is None else (labels >= 0) & _as_wide(real, labels)):
        return None
    (starts, ends), inside = runs_of(labels, own), _at(labels, own) >= 0
    return starts.where(inside, own + 1), ends.where(inside, own)
