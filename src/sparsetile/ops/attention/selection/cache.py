"""A KV cache that blocks are chosen from. Attention's own checks decide what is valid there."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsetile.ops.attention import values
from sparsetile.ops.attention.arguments import MAX_TOKENS
from sparsetile.ops.attention.call import Call as Attention
from sparsetile.runtime.faults import Fault


class CacheFaults(NamedTuple):
    lengths: Fault
    starts: Fault
    pages: Fault


def cache_faults(operation: str) -> CacheFaults:
    return CacheFaults(
        Fault(operation, "cache_seqlens", "below 0, or above the cache's capacity"),
        Fault(operation, "cache_starts", "below 0 or above cache_seqlens"),
        Fault(operation, "a block_table or cache_rows", "with a page or row in use that the cache does not have"),
    )


def capacity_of(k_cache: Tensor, block_table: Tensor | None) -> int:
    """The keys that a mask for this cache covers."""
    return k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])


def attention_over(q: Tensor, k_cache: Tensor, **fields: Any) -> Attention:
    """The call of `attention_with_cache` that reads these keys."""
    return Attention(q, k_cache, k_cache, max_seqlen_k=MAX_TOKENS, softcap=0.0, precision="ieee", **fields)


def survey(call: Attention, faults: CacheFaults, queries: Tensor | None = None) -> list[range | None]:
    """The positions of each sequence's keys, or None where they are bad, which is noted. It waits for the GPU.

    `queries` holds each sequence's number of them, if they are packed. A sequence with none has no keys either.
    """
    use = values.survey_cache(call, queries)
    faults.lengths.note_if(use.bad_length)
    faults.starts.note_if(use.bad_start)
    each = zip(
        use.starts.tolist(),
        (use.lengths * (use.queries > 0)).tolist(),
        (use.bad_length | use.bad_start).tolist(),
        strict=True,
    )
    return [None if bad else range(start, end) for start, end, bad in each]


def find_slots(call: Attention, sequence: int, positions: Tensor, faults: CacheFaults) -> tuple[Tensor, Tensor, Tensor]:
    """The page and the slot of each position, and whether that page is missing, which is noted. All are on the CPU."""
    pages, slots = values.find_slots(call, torch.tensor(sequence, device="cpu"), positions)
    missing = (pages < 0) | (pages >= len(call.k))
    faults.pages.note_if(missing)
    return pages, slots, missing
