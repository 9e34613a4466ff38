"""A request's result depends neither on the rest of its batch, nor on what stale slots hold."""

import pytest
import torch

from sparsetile import attention_with_cache
from tests.ops.attention.cache.caches import Scene

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.parametrize("scales", [None, ([0.02, 3.0], [0.7, 0.1])])]

LENGTHS, QUERIES = [590, 5, 0, 131], [1, 40, 3, 1]


def engine_batch(device, scales):
    return Scene(device, LENGTHS, 640, QUERIES, heads=(4, 2), page_size=16, scales=scales)


def test_alone_and_in_any_batch(device, scales):
    scene = engine_batch(device, scales)
    out, lse = scene.check(causal=True)
    rows = torch.arange(sum(QUERIES), device=device).split(QUERIES)
    given = {name: value for name, value in scene.keywords.items() if name.endswith("scale")}
    for members in ([0], [1], [2], [3, 0], [2, 1, 0, 2]):
        tokens, counts = torch.cat([rows[b] for b in members]), [QUERIES[b] for b in members]
        ends = torch.tensor(scene.ends(), dtype=torch.int32, device=device)[members]
        given |= {"cu_seqlens_q": scene.bounds(counts), "max_seqlen_q": max(counts), "causal": True}
        table = scene.keywords["block_table"][members]
        found = attention_with_cache(scene.q[tokens], *scene.caches, ends, block_table=table, return_lse=True, **given)
        torch.testing.assert_close(found, (out[tokens], lse[:, tokens]), rtol=1e-3, atol=1e-3)


def test_stale_slots_reach_no_result(device, scales):
    """The table names real pages past each sequence's end, as an engine's does."""
    scene = engine_batch(device, scales)
    scene.keywords["block_table"] = scene.table.int().to(device)
    out, lse = scene.check(causal=True)
    for cache in scene.caches:
        assert cache.float().isnan().flatten(1).all(1).any()
        cache.copy_(cache.float().nan_to_num(400.0))
    assert out.isfinite().all()
    torch.testing.assert_close(scene.run(causal=True), (out, lse), rtol=0, atol=0)
