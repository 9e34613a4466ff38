"""Our calls on an engine's batches, as jobs for the runner."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

import sparsetile
from sparsetile.bench.runner import CheckFailedError, Job, Trial
from sparsetile.bench.serving import fa3
from sparsetile.bench.serving.batches import BLOCK, PAGE, SHARE, Batch, Case, check, make_batch
from sparsetile.bench.timing import Call

FAMILIES = ("fa3",)
DISTRIBUTIONS = ("vllm",)

_TOLERANCE = 0.02  # of a row's norm. bf16 rounds the weights and the result by up to 0.004 of their sizes.
_FP8_TOLERANCE = 0.25  # for a kernel that rounds q and the weights to fp8 too
_DENSE = "dense"


def _dense(batch: Batch) -> Callable[..., Tensor]:
    attend = partial(sparsetile.attention_with_cache, batch.q, batch.k, batch.v, batch.lengths, block_table=batch.table)
    return partial(attend, cu_seqlens_q=batch.starts, max_seqlen_q=batch.case.most_queries, causal=True)


def _plant_needles(batch: Batch) -> Tensor:
    """Gives each KV head one key in the middle of its sequence that its queries favour. Returns the keys' positions."""
    positions = batch.lengths // 2
    slots, groups = batch.slots(positions), batch.q.unflatten(1, (batch.case.kv_heads, -1))
    batch.k[slots // PAGE, slots % PAGE] = 4 * groups.sum(2).sign()
    return positions


def _sparse(batch: Batch, needles: Tensor, facts: dict[str, float]) -> Call:
    """A step brings the newest keys' summaries up to date, chooses, and attends."""
    summaries, newest, attend = sparsetile.summarize_keys(batch.k), batch.slots(batch.lengths - 1), _dense(batch)
    cache = (batch.q[:, None], batch.k, summaries, batch.lengths)
    choose = partial(
        sparsetile.select_decoding_blocks, *cache, top_k=1, share=SHARE, block_size=BLOCK, block_table=batch.table
    )

    def step() -> Tensor:
        sparsetile.update_summaries(summaries, batch.k, newest)
        return attend(block_mask=choose())

    keep = choose().to_dense()[:, :, 0]
    if (keep.sum(2) != (count := math.ceil(SHARE * keep.shape[2]))).any():
        raise CheckFailedError(f"a head does not keep {count} blocks")
    if not keep[torch.arange(len(keep), device=keep.device), :, needles.long() // BLOCK].all():
        raise CheckFailedError("a head does not keep the block of the key that its queries favour")
    facts["error"] = check(batch, step(), _TOLERANCE, keep)
    return step


def _trial(case: Case, device: torch.device, with_peer: bool) -> Trial:
    batch, facts = make_batch(case, device), dict[str, float]()

    def checked(key: str, build: Callable[[Batch], Callable[[], Tensor]], tolerance: float = _TOLERANCE) -> Call:
        call = build(batch)
        facts[key] = check(batch, call(), tolerance)
        return call

    peer = partial(checked, f"{fa3.NAME} error", fa3.build, _FP8_TOLERANCE if case.suite == "fp8" else _TOLERANCE)
    peers = {fa3.NAME: peer} if with_peer else {}
    if case.suite != "sparse":
        return Trial(case.work(), partial(checked, "error", _dense), peers, facts=facts)
    variants = {_DENSE: partial(checked, f"{_DENSE} error", _dense)}
    return Trial(case.work(), partial(_sparse, batch, _plant_needles(batch), facts), peers, variants, facts)


def make_jobs(cases: Sequence[Case], device: torch.device, families: Sequence[str]) -> tuple[list[Job], dict[str, str]]:
    """The jobs, and what is absent."""
    absent = {fa3.NAME: reason} if families and (reason := fa3.why_absent(device)) else {}
    with_peer = bool(families) and not absent
    return [Job(case.parameters(), [partial(_trial, case, device, with_peer)]) for case in cases], absent
