"""The batches, their tensors as vLLM lays them out, and the check of a result."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sparsetile.bench.limits import Work, dtype_name
from sparsetile.bench.results import Record
from sparsetile.bench.runner import CheckFailedError
from sparsetile.ops.attention.cache_format import FP8
from sparsetile.ops.attention.summaries.call import CLASSES, SPAN

PAGE, BLOCK, SHARE = 16, 128, 0.1
_CPU_DIVISOR = 32
_SAMPLED_REQUESTS = 3

Requests = Sequence[tuple[int, int]]
"""Each request's queries, and its keys with those of the queries."""

_SHORT = torch.randint(256, 4096, (127,), generator=torch.Generator().manual_seed(0), device="cpu").tolist()
_DECODING: dict[str, Requests] = {
    "8x1024": [(1, 1024)] * 8,
    "64x4096": [(1, 4096)] * 64,
    "1x131072": [(1, 131072)],
    "uneven": [(1, keys) for keys in (131072, *_SHORT)],
    "speculative": [(4, 8192)] * 32,
}
SUITES: dict[str, dict[str, Requests]] = {
    "paged": _DECODING | {"chunk": [(2048, 34816)], "mixed": [(2048, 10240)] + [(1, 4096)] * 128},
    "fp8": _DECODING,
    "sparse": {"8x131072": [(1, 131072)] * 8},
}
TITLES = {
    "paged": "An engine's batches",
    "fp8": "An engine's batches with an fp8 cache",
    "sparse": "Sparse decoding",
}


@dataclass(frozen=True)
class Case:
    suite: str
    name: str
    requests: Requests
    heads: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype

    @property
    def cache_dtype(self) -> torch.dtype:
        return FP8 if self.suite == "fp8" else self.dtype

    @property
    def most_queries(self) -> int:
        return max(queries for queries, _ in self.requests)

    @property
    def most_keys(self) -> int:
        return max(keys for _, keys in self.requests)

    def parameters(self) -> Record:
        queries, keys = map(sum, zip(*self.requests, strict=True))
        record: Record = {"case": self.name, "batch": len(self.requests), "queries": queries, "keys": keys}
        record |= {"heads": self.heads, "kv_heads": self.kv_heads, "head_dim": self.head_dim}
        record |= {"dtype": dtype_name(self.dtype), "cache": dtype_name(self.cache_dtype), "page": PAGE}
        return record | ({"block": BLOCK, "share": SHARE} if self.suite == "sparse" else {})

    def work(self) -> Work:
        """A sparse step reads its share of the cache, and a summary for every span of keys."""
        summaries = (self.head_dim + CLASSES) / (2 * self.head_dim * SPAN)
        share = SHARE + summaries if self.suite == "sparse" else 1
        pairs = sum(queries * (keys - (queries - 1) / 2) for queries, keys in self.requests) * share
        queries, keys = map(sum, zip(*self.requests, strict=True))
        moved = queries * self.heads * self.dtype.itemsize + share * keys * self.kv_heads * self.cache_dtype.itemsize
        return Work(4 * self.head_dim * self.heads * pairs, 2 * self.head_dim * moved, self.dtype)


def build_cases(
    suite: str,
    device: torch.device,
    names: Sequence[str] = (),
    *,
    heads: int | None = None,
    kv_heads: int | None = None,
    head_dims: Sequence[int] = (),
    dtype: torch.dtype | None = None,
) -> list[Case]:
    """A CPU gets fewer heads, a few of the requests, and a fraction of their tokens."""
    on_gpu = device.type == "cuda"
    heads, kv_heads = heads or (32 if on_gpu else 8), kv_heads or (8 if on_gpu else 2)
    if heads % kv_heads:
        raise ValueError(f"--heads ({heads}) must be a multiple of --kv-heads ({kv_heads})")
    cases = []
    for head_dim, name in itertools.product(head_dims or (128 if on_gpu else 64,), names or SUITES[suite]):
        requests = SUITES[suite][name]
        if not on_gpu:
            requests = [(max(min(new, 4), new // _CPU_DIVISOR), keys // _CPU_DIVISOR) for new, keys in requests[:4]]
        cases.append(Case(suite, name, requests, heads, kv_heads, head_dim, dtype or torch.bfloat16))
    return cases


class Batch(NamedTuple):
    case: Case
    q: Tensor  # packed
    k: Tensor  # K and V are the halves of each row of one cache.
    v: Tensor
    starts: Tensor
    lengths: Tensor
    table: Tensor  # of shuffled pages

    def slots(self, positions: Tensor) -> Tensor:
        """Of one position in each request."""
        pages = self.table.gather(1, positions[:, None].long() // PAGE)[:, 0]
        return pages.long() * PAGE + positions % PAGE


def make_batch(case: Case, device: torch.device) -> Batch:
    """q, k and v are unit normal."""
    generator = torch.Generator(device).manual_seed(0)
    pages = [-(-keys // PAGE) for _, keys in case.requests]
    order = torch.randperm(sum(pages), dtype=torch.int32, device=device, generator=generator)
    table = torch.nn.utils.rnn.pad_sequence(list(order.split(pages)), batch_first=True)
    bounds = [0, *itertools.accumulate(queries for queries, _ in case.requests)]
    shapes = (bounds[-1], case.heads, case.head_dim), (sum(pages), PAGE, case.kv_heads, 2 * case.head_dim)
    q, cache = (torch.randn(shape, dtype=case.dtype, device=device, generator=generator) for shape in shapes)
    k, v = cache.to(case.cache_dtype).chunk(2, 3)
    starts, lengths = (
        torch.tensor(values, dtype=torch.int32, device=device) for values in (bounds, [n for _, n in case.requests])
    )
    return Batch(case, q, k, v, starts, lengths, table)


def _rows(cache: Tensor, pages: Tensor, keys: int) -> Tensor:
    """fp32 `(keys, Hkv, D)`. PyTorch cannot index fp8 on every device."""
    bits = cache.view(torch.uint8) if cache.dtype == FP8 else cache
    return bits[pages.long()].view(cache.dtype).flatten(0, 1)[:keys].float()


def check(batch: Batch, out: Tensor, tolerance: float, keep: Tensor | None = None) -> float:
    """The largest error of a sampled row, as a share of its norm, against the plain formula in fp32.

    The sample has all heads of the first, the middle and the last query of the first, the last and some other requests.
    `keep` is bool `(B, Hkv, blocks)`.
    """
    case, starts, errors = batch.case, batch.starts.tolist(), []
    count = len(case.requests)
    for b in {0, count - 1, *random.Random(0).choices(range(count), k=_SAMPLED_REQUESTS)}:
        queries, keys = case.requests[b]
        k, v = (_rows(cache, batch.table[b, : -(-keys // PAGE)], keys) for cache in (batch.k, batch.v))
        for row in {0, queries // 2, queries - 1}:
            q, seen = batch.q[starts[b] + row].float().unflatten(0, (case.kv_heads, -1)), keys - queries + row + 1
            scores = torch.einsum("hgd,jhd->hgj", q, k[:seen]) * case.head_dim**-0.5
            if keep is not None:
                scores.masked_fill_(~keep[b].repeat_interleave(BLOCK, 1)[:, None, :seen], -torch.inf)
            want = torch.einsum("hgj,jhd->hgd", scores.softmax(2), v[:seen]).flatten(0, 1)
            errors.append((out[starts[b] + row].float() - want).norm(dim=1) / want.norm(dim=1))
    error = float(torch.cat(errors).max())
    if not error <= tolerance:
        raise CheckFailedError(f"a row is off by {error:.2g} of its norm; {tolerance:g} is allowed")
    return error
