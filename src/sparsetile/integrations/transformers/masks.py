"""What a model passes to its layers in place of a mask of token pairs. It is made once for each forward pass."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils
from transformers.utils.import_utils import is_cuda_stream_capturing, is_tracing

from sparsetile.integrations.transformers.rules import MaskFunction, Rule, recognise

DECODED_TOKENS = 16
"""Up to this many queries go to the decoding kernels, which share the keys among more programs."""

_OWN_CODE = 'this model computes attention with its own code; load it with attn_implementation="eager"'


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


@dataclass(frozen=True)
class SparsetileMask:
    """It takes memory for each token, not each pair. A model that computes with its mask cannot use it."""

    rule: Rule
    slots: int  # the keys that a layer receives, a static cache's unused ones included
    diagonal: int | Tensor  # the slot that query 0 sits on; a static cache knows it on the device only
    real: Tensor | None  # (B, slots): False for padding
    # The same, as the kernels take it. Without either, a layer cuts off the unused slots or else builds a bias.
    spans: Spans | None = None
    sides: tuple[Side, Side] | None = None

    ndim = 4  # `generate` hands a finished mask back to the model, which leaves it alone unless this is 2.

    def __radd__(self, scores: Tensor) -> NoReturn:
        raise TypeError(_OWN_CODE)

    def contiguous(self) -> "SparsetileMask":
        return self

    def to(self, device: torch.device | str | int | torch.dtype, non_blocking: bool = False) -> "SparsetileMask":
        """For models that are spread over devices. A cast must not reach the lengths and indices."""
        if isinstance(device, torch.dtype):
            if not device.is_floating_point:
                raise TypeError(_OWN_CODE)
            return self
        fields = tuple(vars(self).values())
        return SparsetileMask(*tree_map_only(Tensor, lambda x: x.to(device, non_blocking=non_blocking), fields))


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | SparsetileMask | None = None,
    device: torch.device | str = "cpu",
    **options: Any,
) -> SparsetileMask | Tensor | None:
    """The entry in `AttentionMaskInterface`. Patterns that no rule describes get eager attention's mask."""
    if isinstance(attention_mask, SparsetileMask):
        return attention_mask
    rule = recognise(mask_function)
    diagonal = q_offset - kv_offset  # A new tensor, if it is one: the cache is about to advance its own.
    if (
        rule is None
        or not _fits(rule, q_length, kv_length, diagonal)
        or _wants_tensor(rule, q_length, diagonal, options)
    ):
        sizes: tuple[int, int, int, Any, int] = batch_size, q_length, kv_length, q_offset, kv_offset
        return masking_utils.eager_mask(*sizes, mask_function, attention_mask, device=device, **options)
    if rule.reach is not None and rule.reach >= kv_length - 1:
        rule = Rule(rule.causal, None, rule.sequences)
    real = None
    if attention_mask is not None:
        real = F.pad(attention_mask[:, kv_offset:], (0, kv_length + kv_offset - attention_mask.shape[1]))
        real = real.expand(batch_size, -1)
    if rule.sequences is not None:
        return SparsetileMask(
            rule, kv_length, diagonal, real, sides=None if real is not None else _split(rule.sequences)
        )
    mask = _arrange(rule, (batch_size, q_length, kv_length), diagonal, real, device)
    return None if mask.real is None and not _has_diagonal(rule) else mask


def _has_diagonal(rule: Rule) -> bool:
    """Whether it matters which key a query sits on."""
    return rule.causal or rule.reach is not None


def _fits(rule: Rule, queries: int, slots: int, diagonal: int | Tensor) -> bool:
    """The kernels put the last query on the last key. Only a causal rule allows cutting off the keys after it."""
    if rule.sequences is not None or (rule.reach is not None and not rule.causal):
        return not isinstance(diagonal, Tensor) and diagonal == 0 and queries == slots
    return not rule.causal or isinstance(diagonal, Tensor) or 0 <= diagonal <= slots - queries


def _wants_tensor(rule: Rule, queries: int, diagonal: int | Tensor, options: dict[str, Any]) -> bool:
    """A model that computes with its mask forbids skipping it. So do packing and static caches, which need none."""
    may_skip = options.get("allow_is_causal_skip" if rule.causal else "allow_is_bidirectional_skip", True)
    static = queries == 1 and (isinstance(diagonal, Tensor) or rule.reach is not None)
    return not may_skip and not static and rule.sequences is None


def _split(sequences: Tensor) -> tuple[Side, Side] | None:
    """Waits for the device, because the number of sequences sizes the launch. transformers has just waited too."""
    if not torch.compiler.is_compiling() and is_cuda_stream_capturing():
        return None
    first = F.pad(sequences[:, 1:] != sequences[:, :-1], (1, 0), value=True)
    cu_seqlens = F.pad(first.flatten().nonzero()[:, 0], (0, 1), value=sequences.numel()).int()
    side = Side(cu_seqlens, sequences.shape[1] if is_tracing(sequences) else int(cu_seqlens.diff().max()))
    return side, side


def _arrange(
    rule: Rule, shape: tuple[int, int, int], diagonal: int | Tensor, real: Tensor | None, device: torch.device | str
) -> SparsetileMask:
    """The cheapest form that is exact. Only padding has to be read for it, which tracing and capturing forbid."""
    batch, queries, slots = shape
    end = diagonal + queries if rule.causal else slots
    starts, ends, unbroken, aligned = None, None, True, True
    if real is not None:
        real = real & (torch.arange(slots, device=device) < end)
        unbroken = aligned = False
    if real is not None and not is_tracing(real):
        starts, ends, (unbroken, aligned, padded) = _runs(real, end)
        if not padded:
            real = starts = ends = None
    if queries <= DECODED_TOKENS and unbroken and (aligned or not _has_diagonal(rule)):
        if ends is None:
            ends = torch.zeros(batch, dtype=torch.int32, device=device) + end
        return SparsetileMask(rule, slots, diagonal, real, spans=Spans(starts, ends))
    # A window counts the padding inside it, so it would reach further once that was removed.
    if (real is None and not isinstance(end, Tensor)) or (rule.reach is not None and not unbroken):
        return SparsetileMask(rule, slots, diagonal, real)
    keys = (torch.arange(slots, device=device) < end).expand(batch, -1) if real is None else real
    if _has_diagonal(rule):
        query_side = _compact(keys.index_select(1, torch.arange(queries, device=device) + diagonal))
    else:  # Perhaps cross-attention, where the padding says nothing of the queries.
        query_side = Side(torch.arange(batch + 1, dtype=torch.int32, device=device) * queries, queries)
    return SparsetileMask(rule, slots, diagonal, real, sides=(query_side, _compact(keys)))


def _runs(real: Tensor, end: int | Tensor) -> tuple[Tensor, Tensor, list[bool]]:
    """Each row's bounds. Then, with one wait: whether no row has a hole, all reach `end`, and any has padding."""
    counts, before = real.sum(1), real.cumsum(1) == 0
    starts = before.sum(1).clamp(max=end)
    ends = starts + counts
    holes = real & (torch.arange(real.shape[1], device=real.device) >= ends[:, None])
    return starts, ends, torch.stack((~holes.any(), (ends == end).all(), (counts != end).any())).tolist()


def _compact(real: Tensor) -> Side:
    flat = real.flatten()
    tokens, ranks = torch.arange(flat.shape[0], device=real.device), flat.cumsum(0)
    places = torch.where(flat, ranks - 1, ranks[-1] + tokens - ranks)
    cu_seqlens = F.pad(real.sum(1).cumsum(0), (1, 0)).int()
    return Side(cu_seqlens, real.shape[1], torch.empty_like(places).scatter(0, places, tokens), places)


def as_bias(mask: SparsetileMask, queries: int, device: torch.device) -> tuple[Tensor | None, bool]:
    """A bool bias for all the slots, and whether `causal` and `window` are left to the kernels.

    They are whenever the last query sits on the last slot. Padding alone then needs no more than `(B, 1, 1, slots)`.
    """
    rule = mask.rule
    parts = [] if mask.real is None else [mask.real[:, None, None]]
    if rule.sequences is not None:
        parts.append(rule.sequences[:, None, :, None] == rule.sequences[:, None, None])
    aligned = not rule.causal or (not isinstance(mask.diagonal, Tensor) and mask.diagonal + queries == mask.slots)
    if not aligned:
        own, slots = (
            torch.arange(queries, device=device)[:, None] + mask.diagonal,
            torch.arange(mask.slots, device=device),
        )
        parts.append(slots <= own if rule.reach is None else (slots <= own) & (slots >= own - rule.reach))
    return functools.reduce(torch.logical_and, parts) if parts else None, aligned
