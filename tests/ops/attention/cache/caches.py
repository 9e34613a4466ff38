"""Builds caches whose unused slots hold NaN, and checks the functions that use them against their oracles."""

import math
from contextlib import contextmanager
from itertools import accumulate

import pytest
import torch

from sparsetile import attention_with_cache, write_cache
from sparsetile.ops.attention.hopper import cache_step
from tests.ops.attention.oracle import check_forward
from tests.planning import planning_with
from tests.poison import poison_free_memory

FP8 = torch.float8_e4m3fn
NOT_ON_HOPPER = pytest.mark.parametrize("backend", ["torch", "portable"], indirect=True)
"""For calls that it refuses. test_routes.py has those."""


@contextmanager
def in_tiles(wanted=True):
    """Gives short steps to the Hopper kernels that take any batch."""
    if not wanted:
        yield
        return
    with planning_with(cache_step, "takes", lambda spec: False):
        yield


def same(a, b):
    return torch.equal(a.double().nan_to_num(12345.0), b.double().nan_to_num(12345.0))


def _column(scale, device):
    return torch.as_tensor(1.0 if scale is None else scale, dtype=torch.float32, device=device).reshape(-1, 1)


def stored(values, scale):
    """What an fp8 cache holds for `(..., heads, dim)` values, in fp32."""
    return (values.float() / _column(scale, values.device)).clamp(-448, 448).to(FP8).float()


def check_writing(caches, k, v, slots, k_scale=None, v_scale=None, function=write_cache):
    """The slots that exist hold their tokens afterwards, and every other is as it was."""
    expected, exists = [], (slots >= 0) & (slots < caches[0].shape[:2].numel())
    for cache, new, scale in zip(caches, (k, v), (k_scale, v_scale), strict=True):
        expected.append(cache.to(torch.float64, copy=True).flatten(0, 1))
        expected[-1][slots[exists].long()] = (stored(new, scale) if cache.dtype == FP8 else new)[exists].double()
    assert function(*caches, k, v, slots, k_scale=k_scale, v_scale=v_scale) is None
    assert all(same(cache.flatten(0, 1), values) for cache, values in zip(caches, expected, strict=True))


class Scene:
    """Sequences with `lengths` cached tokens each. `queries` is one count for all, or a list for packed queries.

    `new` is the count of appended tokens; None appends one for each query. `scales` makes the caches fp8. It holds
    those of k and v, each a number, a list with one for each head, or None.
    """

    def __init__(
        self, device, lengths, capacity, queries=1, new=None, *, heads=(4, 1), dims=(16, 16), dtype=torch.float16,
        page_size=0, rows=None, starts=None, scales=None,
    ):  # fmt: skip
        batch, packed = len(lengths), isinstance(queries, list)
        self.device, self.capacity, self.page_size = device, capacity, page_size
        self.lengths, self.starts = lengths, starts or [0] * batch
        self.queries = queries if packed else [queries] * batch
        self.new = self.queries if new is None else [new] * batch
        self.keywords = {}
        if page_size:
            self.table = torch.randperm(batch * capacity // page_size + 1)[1:].view(batch, -1)
            shape = (self.table.numel() + 1, page_size)
            unused = torch.arange(0, capacity, page_size) >= (torch.tensor(lengths) + torch.tensor(self.new))[:, None]
            self.keywords["block_table"] = self.table.masked_fill(unused, -1).int().to(device)
        else:
            self.table = torch.tensor(rows or range(batch))[:, None]
            shape = (int(self.table.max()) + 1, capacity)
        for name, values in (("cache_rows", rows), ("cache_starts", starts)):
            if values:
                self.keywords[name] = torch.tensor(values, device=device)
        if packed:
            self.keywords |= {"cu_seqlens_q": self.bounds(queries), "max_seqlen_q": max(queries)}

        def randn(*size):
            return torch.randn(size, dtype=dtype, device=device)

        query_shape = (sum(queries) + 2,) if packed else (batch, queries)
        self.q = randn(*query_shape, heads[0], dims[0])
        self.caches = [torch.full((*shape, heads[1], dim), math.nan, dtype=dtype, device=device) for dim in dims]
        for name, cache, dim in zip("kv", self.caches, dims, strict=True):
            for b, (start, length) in enumerate(zip(self.starts, lengths, strict=True)):
                cache[self.slots(b, start, length)] = randn(length - start, heads[1], dim)
            if new != 0:
                self.keywords[name] = randn(*(query_shape if new is None else (batch, new)), heads[1], dim)
        if scales:
            given = [torch.tensor(scale, device=device) if isinstance(scale, list) else scale for scale in scales]
            self.keywords |= {"k_scale": given[0], "v_scale": given[1]}
            self.caches = [stored(cache, scale).to(FP8) for cache, scale in zip(self.caches, given, strict=True)]
        self.cache_seqlens = torch.tensor(lengths, dtype=torch.int32, device=device)

    def bounds(self, counts):
        return torch.tensor([0, *accumulate(counts)], dtype=torch.int32, device=self.device)

    def slots(self, b, start, end):
        positions, size = torch.arange(start, end), self.page_size or self.capacity
        return self.table[b, positions // size], positions % size

    def run(self, function=attention_with_cache, **options):
        return function(self.q, *self.caches, self.cache_seqlens, return_lse=True, **(self.keywords | options))

    def appended_caches(self):
        """What the caches must hold after the call. The values of fp8 caches come in fp32."""
        fp8 = self.caches[0].dtype == FP8
        caches = [cache.float() if fp8 else cache.clone() for cache in self.caches]
        for name, cache in zip("kv", caches, strict=True):
            if name in self.keywords:
                tokens = self.keywords[name].flatten(0, -3)[: sum(self.new)]
                tokens = (stored(tokens, self.keywords[f"{name}_scale"]) if fp8 else tokens).split(self.new)
                for b, (length, end) in enumerate(zip(self.lengths, self.ends(), strict=True)):
                    cache[self.slots(b, length, end)] = tokens[b]
        return caches

    def ends(self):
        return [length + new for length, new in zip(self.lengths, self.new, strict=True)]

    def packed_keys(self):
        """The arguments after q with which `attention_varlen` does what the call should."""
        spans, caches = list(zip(self.starts, self.ends(), strict=True)), self.appended_caches()
        k, v = (torch.cat([cache[self.slots(b, *span)] for b, span in enumerate(spans)]) for cache in caches)
        if self.caches[0].dtype == FP8:
            k, v = (x * _column(self.keywords[name], x.device) for x, name in ((k, "k_scale"), (v, "v_scale")))
        packing = self.bounds(self.queries), self.bounds([end - start for start, end in spans])
        return k, v, *packing, max(self.queries), self.capacity

    def check(self, function=attention_with_cache, **options):
        expected, keys = self.appended_caches(), self.packed_keys()
        poison_free_memory(self.device)
        out, lse = self.run(function, **options)
        assert all(map(same, self.caches, expected))
        assert out.shape == (*self.q.shape[:-1], self.caches[1].shape[-1]) and out.dtype == self.q.dtype
        assert lse.shape == self.q[..., 0].mT.shape
        flat = out.flatten(0, -3), lse.movedim(-2, 0).flatten(1), self.q.flatten(0, -3)
        check_forward(*flat, *keys, **options)
        return out, lse
