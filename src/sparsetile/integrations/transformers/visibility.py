"""Which keys each query of a forward pass sees, in the form that the cheapest exact call takes."""

import functools
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetile import BlockMask
from sparsetile.integrations.transformers.closures import is_readable
from sparsetile.integrations.transformers.functions import Run, overlap, runs_of
from sparsetile.integrations.transformers.rules import Rule

DECODED_TOKENS = 16
"""A call with up to this many queries is a decoding step."""


class Spans(NamedTuple):
    """Each row's keys are one run of slots, and its last query sits on the last of them."""

    starts: Tensor | None  # (B,)
    ends: Tensor


class Side(NamedTuple):
    """The queries or the keys of all rows, as packed sequences."""

    cu_seqlens: Tensor
    longest: int
    order: Tensor | None = None  # the token to put in each place, so that padding comes last; None moves nothing
    places: Tensor | None = None  # its inverse


class Masks(NamedTuple):
    """What `attention` needs beside `causal` and `window`, or in their place unless `is_aligned`."""

    block_mask: BlockMask | None
    bias: Tensor | None  # (B, 1, 1, slots), for padding that is not known to be free of holes


class Visibility(NamedTuple):
    """It takes memory for each token, not for each pair."""

    rule: Rule
    batch: int
    queries: int
    slots: int  # the keys that a layer receives, a static cache's unused ones included
    diagonal: int | Tensor  # the slot that query 0 sits on; a static cache knows it on the device only
    real: Tensor | None = None  # (B, slots): False for padding
    # The same, as the kernels take it. At most one is set, and none if a layer need only cut off the unused slots.
    spans: Spans | None = None
    texts: Side | None = None
    masks: Masks | None = None


def arrange(seen: Visibility, static: bool, device: torch.device | str) -> Visibility:
    """Drops a padding mask that hides nothing, and adds spans, texts or masks.

    An unpadded step with a growing cache gets none, and launches nothing. With `static`, lengths stay on the device
    even where the host knows them, so that one compiled graph serves every step.
    """
    rule, batch, queries, slots, diagonal, real = seen[:6]
    if rule.sequences is not None and real is None and (texts := _split(rule.sequences)) is not None:
        return Visibility(*seen[:6], texts=texts)  # Dynamo 2.11 cannot carry `_replace`'s result over a graph break.
    end = diagonal + queries if rule.causal else slots
    runs, unbroken, aligned = None, real is None, real is None
    if real is not None and is_readable(real):
        rows = real.cpu().numpy()[:, : int(end)]  # One copy costs the host less than a few launches.
        if rows.all():
            real, unbroken, aligned = None, True, True
        else:
            runs, unbroken = _runs(rows)
            aligned = bool((runs[1] == rows.shape[1]).all())
    spans, simple = None, rule.sequences is None and rule.pairs is None
    if simple and queries <= DECODED_TOKENS and unbroken and (aligned or not rule.has_diagonal):
        if runs is not None:
            spans = Spans(*torch.from_numpy(runs).to(device))
        elif isinstance(end, Tensor):
            spans = Spans(None, end.repeat(batch))
        elif static:
            spans = Spans(None, torch.full((batch,), end, device=device))
    seen = Visibility(rule, batch, queries, slots, diagonal, real, spans)
    if spans is not None or (simple and real is None and not isinstance(end, Tensor)):
        return seen
    bounds = torch.from_numpy(runs).to(device) if runs is not None and unbroken else None
    return Visibility(*seen[:6], masks=masks_for(seen, device, bounds))


def masks_for(seen: Visibility, device: torch.device | str, bounds: Tensor | None = None) -> Masks:
    """`bounds (2, B)` says where each row's tokens start and end, if no row has a hole. It never waits."""
    rule, aligned = seen.rule, is_aligned(seen)
    runs: list[Run] = [] if bounds is None else [(bounds[0, :, None], bounds[1, :, None])]
    if rule.sequences is not None or not aligned:
        own = torch.arange(seen.queries, device=device)[None] + seen.diagonal
        if rule.sequences is not None:
            runs.append(runs_of(rule.sequences, own))
        if not aligned:
            runs.append((own - (seen.slots if rule.reach is None else rule.reach), own + 1))
    mask = rule.pairs
    if runs:
        starts, ends = (side[:, None].expand(-1, 1, seen.queries) for side in functools.reduce(overlap, runs))
        ranges = BlockMask.from_ranges(starts, ends, seen.slots)
        mask = ranges if mask is None else mask & ranges
    return Masks(mask, None if seen.real is None or bounds is not None else seen.real[:, None, None])


def used_keys(seen: Visibility, device: torch.device) -> Tensor:
    """Bool `(B, slots)`: False for padding, and for the slots after a causal pass's last query."""
    end = seen.diagonal + seen.queries if seen.rule.causal else seen.slots
    keys = (torch.arange(seen.slots, device=device) < end).expand(seen.batch, -1)
    return keys if seen.real is None else keys & seen.real


def without_padding(seen: Visibility, device: torch.device) -> tuple[Side, Side]:
    """The queries and keys of a causal pass as packed sequences, whose blocks count from their first real token."""
    keys = used_keys(seen, device)
    return _compact(keys.index_select(1, torch.arange(seen.queries, device=device) + seen.diagonal)), _compact(keys)


def _runs(rows: np.ndarray) -> tuple[np.ndarray, bool]:
    """`(2, B)`: where each row's tokens start, and where they end if it has no hole. Then whether none has one."""
    starts, width = rows.argmax(1), rows.shape[1]
    if np.count_nonzero(rows) + starts.sum() == rows.size:  # All the padding is on the left, as in `generate`.
        return np.stack((starts, np.full_like(starts, width))), True
    counts = np.count_nonzero(rows, axis=1)
    starts = np.where(counts > 0, starts, width)
    ends = starts + counts
    return np.stack((starts, ends)), not (rows & (np.arange(width) >= ends[:, None])).any()


def _split(sequences: Tensor) -> Side | None:
    """Waits for the device, because the number of sequences sizes the launch. transformers has just waited too."""
    readable = is_readable(sequences)
    if not readable and not torch.compiler.is_compiling():
        return None
    first = F.pad(sequences[:, 1:] != sequences[:, :-1], (1, 0), value=True)
    cu_seqlens = F.pad(first.flatten().nonzero()[:, 0], (0, 1), value=sequences.numel()).int()
    return Side(cu_seqlens, int(cu_seqlens.diff().max()) if readable else sequences.shape[1])


def _compact(real: Tensor) -> Side:
    flat = real.flatten()
    tokens, ranks = torch.arange(flat.shape[0], device=real.device), flat.cumsum(0)
    places = torch.where(flat, ranks - 1, ranks[-1] + tokens - ranks)
    cu_seqlens = F.pad(real.sum(1).cumsum(0), (1, 0)).int()
    return Side(cu_seqlens, real.shape[1], torch.empty_like(places).scatter(0, places, tokens), places)


def is_aligned(seen: Visibility) -> bool:
    """Whether the kernels' `causal` and `window` fit all the slots: they put the last query on the last one."""
    return not seen.rule.causal or (
        not isinstance(seen.diagonal, Tensor) and seen.diagonal + seen.queries == seen.slots
    )


def kept_pairs(seen: Visibility, device: torch.device) -> Tensor | None:
    """A bool tensor that broadcasts to `(B, 1, queries, slots)`, or None for all pairs."""
    rule = seen.rule
    parts = [] if seen.real is None else [seen.real[:, None, None]]
    if rule.sequences is not None:
        parts.append(rule.sequences[:, None, :, None] == rule.sequences[:, None, None])
    if rule.pairs is not None:
        parts.append(rule.pairs.to_tokens(seen.queries, seen.slots))
    if rule.has_diagonal:
        own = torch.arange(seen.queries, device=device)[:, None] + seen.diagonal
        slots = torch.arange(seen.slots, device=device)
        parts.append(slots <= own + (0 if rule.causal or rule.reach is None else rule.reach))
        if rule.reach is not None:
            parts.append(slots >= own - rule.reach)
    return functools.reduce(torch.logical_and, parts) if parts else None
