"""Which keys each query of a forward pass sees, in the form that the cheapest exact call takes."""

import functools
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetile.integrations.transformers.rules import Rule, is_readable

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


class Visibility(NamedTuple):
    """It takes memory for each token, not for each pair."""

    rule: Rule
    batch: int
    queries: int
    slots: int  # the keys that a layer receives, a static cache's unused ones included
    diagonal: int | Tensor  # the slot that query 0 sits on; a static cache knows it on the device only
    real: Tensor | None = None  # (B, slots): False for padding
    # The same, as the kernels take it. Without either, a layer cuts off the unused slots or else builds a bias.
    spans: Spans | None = None
    sides: tuple[Side, Side] | None = None
    # The padding after each row's last token, which sees that row's tokens. Diffusion models use its hidden states.
    trailing: Side | None = None


def arrange(seen: Visibility, static: bool, device: torch.device | str) -> Visibility:
    """Drops a padding mask that hides nothing, and adds spans or sides where they are exact.

    An unpadded step with a growing cache gets neither, and launches nothing. With `static`, lengths stay on the device
    even where the host knows them, so that one compiled graph serves every step.
    """
    rule, batch, queries, slots, diagonal, real = seen[:6]
    if rule.sequences is not None:
        return seen if real is not None else seen._replace(sides=_split(rule.sequences))
    end = diagonal + queries if rule.causal else slots
    runs, unbroken, aligned = None, real is None, real is None
    if real is not None and is_readable(real):
        rows = real.cpu().numpy()[:, : int(end)]  # One copy costs the host less than a few launches.
        if rows.all():
            real, unbroken, aligned = None, True, True
        else:
            runs, unbroken = _runs(rows)
            aligned = bool((runs[1] == rows.shape[1]).all())
    spans = sides = trailing = None
    plain = real is None and not isinstance(end, Tensor)
    if queries <= DECODED_TOKENS and unbroken and (aligned or not rule.has_diagonal):
        if runs is not None:
            spans = Spans(*torch.from_numpy(runs).to(device))
        elif isinstance(end, Tensor):
            spans = Spans(None, end.repeat(batch))
        elif static:
            spans = Spans(None, torch.full((batch,), end, device=device))
    # A window counts the padding inside it, so it would reach further once that was removed.
    elif not plain and (rule.reach is None or unbroken):
        keys = (torch.arange(slots, device=device) < end).expand(batch, -1)
        keys = keys if real is None else keys & real
        if rule.has_diagonal:
            own = torch.arange(queries, device=device) + diagonal
            query_side = _compact(keys.index_select(1, own))
            if rule.reach is None and not aligned:
                trailing = _compact((keys.flip(1).cumsum(1) == 0).flip(1).index_select(1, own))
            elif rule.reach and runs is not None and not aligned:
                width = min(rule.reach, rows.shape[1] - int(runs[1].min()))
                trailing = _following(torch.from_numpy(runs[1]).to(device) - diagonal, width, queries)
        else:  # Perhaps cross-attention, where the padding says nothing of the queries.
            query_side = Side(torch.arange(batch + 1, dtype=torch.int32, device=device) * queries, queries)
        sides = query_side, _compact(keys)
    return Visibility(rule, batch, queries, slots, diagonal, real, spans, sides, trailing)


def _runs(rows: np.ndarray) -> tuple[np.ndarray, bool]:
    """`(2, B)`: where each row's tokens start, and where they end if it has no hole. Then whether none has one."""
    starts, width = rows.argmax(1), rows.shape[1]
    if np.count_nonzero(rows) + starts.sum() == rows.size:  # All the padding is on the left, as in `generate`.
        return np.stack((starts, np.full_like(starts, width))), True
    counts = np.count_nonzero(rows, axis=1)
    starts = np.where(counts > 0, starts, width)
    ends = starts + counts
    return np.stack((starts, ends)), not (rows & (np.arange(width) >= ends[:, None])).any()


def _split(sequences: Tensor) -> tuple[Side, Side] | None:
    """Waits for the device, because the number of sequences sizes the launch. transformers has just waited too."""
    readable = is_readable(sequences)
    if not readable and not torch.compiler.is_compiling():
        return None
    first = F.pad(sequences[:, 1:] != sequences[:, :-1], (1, 0), value=True)
    cu_seqlens = F.pad(first.flatten().nonzero()[:, 0], (0, 1), value=sequences.numel()).int()
    side = Side(cu_seqlens, int(cu_seqlens.diff().max()) if readable else sequences.shape[1])
    return side, side


def _compact(real: Tensor) -> Side:
    flat = real.flatten()
    tokens, ranks = torch.arange(flat.shape[0], device=real.device), flat.cumsum(0)
    places = torch.where(flat, ranks - 1, ranks[-1] + tokens - ranks)
    cu_seqlens = F.pad(real.sum(1).cumsum(0), (1, 0)).int()
    return Side(cu_seqlens, real.shape[1], torch.empty_like(places).scatter(0, places, tokens), places)


def _following(firsts: Tensor, width: int, queries: int) -> Side:
    """For each row, the `width` queries from `firsts` on, so that one window fits all rows. Some may not exist.

    All other queries read a last token that is outside every sequence, and so get zeros.
    """
    rows, steps = (torch.arange(count, device=firsts.device) for count in (len(firsts) + 1, max(width, queries)))
    order = rows[:-1, None] * queries + (firsts[:, None] + steps[:width]).clamp(0, queries - 1)
    past = steps[:queries] - firsts[:, None]
    places = torch.where((past >= 0) & (past < width), rows[:-1, None] * width + past, len(firsts) * width)
    return Side((rows * width).int(), width, F.pad(order.flatten(), (0, 1)), places.flatten())


def is_aligned(seen: Visibility) -> bool:
    """Whether the kernels' `causal` and `window` fit all the slots: they put the last query on the last one."""
    return not seen.rule.causal or (
        not isinstance(seen.diagonal, Tensor) and seen.diagonal + seen.queries == seen.slots
    )


def kept_pairs(seen: Visibility, with_rule: bool, device: torch.device) -> Tensor | None:
    """A bool tensor that broadcasts to `(B, 1, queries, slots)`, or None for all pairs.

    Unless `with_rule`, causality and the window are left out. Padding alone then takes `(B, 1, 1, slots)`.
    """
    rule = seen.rule
    parts = [] if seen.real is None else [seen.real[:, None, None]]
    if rule.sequences is not None:
        parts.append(rule.sequences[:, None, :, None] == rule.sequences[:, None, None])
    if with_rule and rule.has_diagonal:
        own = torch.arange(seen.queries, device=device)[:, None] + seen.diagonal
        slots = torch.arange(seen.slots, device=device)
        parts.append(slots <= own + (0 if rule.causal or rule.reach is None else rule.reach))
        if rule.reach is not None:
            parts.append(slots >= own - rule.reach)
    return functools.reduce(torch.logical_and, parts) if parts else None
