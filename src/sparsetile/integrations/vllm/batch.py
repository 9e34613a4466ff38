"""Cuts one step's requests into runs, each of which is one call of attention. Every layer shares the result."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from torch import Tensor

from sparsetile.integrations._local import local_runs, longest_local_run
from sparsetile.integrations.vllm.settings import Settings

LONG_CHUNK = 2048
"""The fewest tokens that run in 8 bits. Such a call quantises all of the request's keys, however few its queries."""


class Kind(Enum):
    ANY = auto()  # Without settings, all requests are treated alike.
    STEP = auto()
    CHUNK = auto()
    SPARSE_CHUNK = auto()


class Run(NamedTuple):
    """Neighbouring requests of one kind."""

    kind: Kind
    tokens: slice
    starts: Tensor  # of each request's queries, within `tokens`
    longest: int
    lengths: Tensor  # with the new tokens
    table: Tensor
    precision: str | None = None
    local_blocks: tuple[Tensor, Tensor, int] | None = None  # of a sparse chunk, as `editing.with_runs` takes them


@dataclass
class Batch:
    """vLLM's attention metadata. Some of its layers add attributes of their own."""

    runs: Sequence[Run]


def plan_batch(common: Any, settings: Settings, page_size: int, step: int = 1) -> Batch:
    """`common` has the fields of vLLM's `CommonAttentionMetadata`. A decoding step has up to `step` tokens.

    A batch of steps, and any batch without settings, is one run on vLLM's own buffers, so a CUDA graph can replay it.
    """
    if common.causal is not True:
        raise ValueError("SPARSETILE has only causal attention, and this model asks for a non-causal batch")
    starts, lengths, table = common.query_start_loc, common.seq_lens, common.block_table_tensor
    longest = int(common.max_query_len)
    if settings.exact or longest <= step:
        kind = Kind.ANY if settings.exact else Kind.STEP
        return Batch([Run(kind, slice(common.num_actual_tokens), starts, longest, lengths, table)])

    prefill, bounds = settings.sparse_prefill, common.query_start_loc_cpu.tolist()
    counts = [end - first for first, end in itertools.pairwise(bounds)]
    keys = (lengths if common.seq_lens_cpu_upper_bound is None else common.seq_lens_cpu_upper_bound).tolist()

    def kind_of(request: int) -> Kind:
        if counts[request] <= step:
            return Kind.STEP
        return Kind.SPARSE_CHUNK if prefill and keys[request] >= prefill.min_tokens else Kind.CHUNK

    def group_of(request: int) -> tuple[Kind, int | None]:
        """A chunk in 8 bits runs alone, because the workspace gives every request of a call the longest one's room."""
        kind = kind_of(request)
        return kind, request if settings.precision and kind is not Kind.STEP and counts[request] >= LONG_CHUNK else None

    runs = []
    for (kind, alone), members in itertools.groupby(range(len(counts)), group_of):
        first, *others = members
        end = first + 1 + len(others)
        if bounds[first] == bounds[end]:
            continue
        # The GPU may deal speculative tokens among the steps otherwise than the host's counts say.
        longest = step if kind is Kind.STEP else max(counts[first:end])
        pages = None if kind is Kind.STEP else _pages_for(max(keys[first:end]), page_size)
        own_starts = starts[first : end + 1] - bounds[first]
        tokens = slice(bounds[first], bounds[end])
        precision = None if alone is None else settings.precision
        run = Run(kind, tokens, own_starts, longest, lengths[first:end], table[first:end, :pages], precision)
        if kind is Kind.SPARSE_CHUNK and prefill and prefill.local_tokens > 1:
            run = run._replace(local_blocks=_local_blocks(run, prefill.block_size, prefill.local_tokens))
        runs.append(run)
    return Batch(runs)


def _local_blocks(run: Run, block: int, local: int) -> tuple[Tensor, Tensor, int]:
    queries, keys, size = run.starts.diff()[:, None], run.lengths[:, None], (block, block)
    return *local_runs(queries, keys, run.longest, size, local), longest_local_run(size, local)


def _pages_for(keys: int, page_size: int) -> int:
    """A mask and a workspace grow with the table's width. Powers of two keep the kinds of call few."""
    return 1 << ((keys - 1) // page_size).bit_length()
