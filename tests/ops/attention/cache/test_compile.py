"""The cache's kernels compile for each family of cards, and fit its shared memory."""

import pytest
import torch

from sparsetile.ops.attention.cache import triton_backend
from sparsetile.ops.attention.cache.call import CacheCall
from sparsetile.ops.attention.call import UNBOUNDED
from tests.offline_triton import CARDS, assert_fit, compile_in_subprocess

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="covered by the run without a GPU")


def launch_kernels(dim, queries, page_size=0, extras=False, batch=2, capacity=8192):
    """`extras` turns on every option."""
    q, new = (torch.empty(batch, queries, heads, dim, dtype=torch.bfloat16) for heads in (8, 2))
    cache = new.new_empty(batch, page_size or capacity, 2, dim)
    lengths = torch.zeros(batch, dtype=torch.int32)
    table = lengths.new_zeros(batch, capacity // page_size) if page_size else None
    call = CacheCall(
        q, cache, cache, lengths, new, new, table, *[None] * 8, queries, 0, 0, UNBOUNDED, 0, 0, 0.1, 0.0, "bf16", ""
    )
    if extras:
        floats, integers, keep = (
            torch.zeros(8),
            lengths.new_zeros(8),
            torch.ones(1, 1, 1, capacity // 128, dtype=torch.bool),
        )
        call = call._replace(
            q=q.flatten(0, 1), k=new.flatten(0, 1), v=new.flatten(0, 1), cu_seqlens_q=lengths.new_zeros(batch + 1)
        )
        call = call._replace(cache_starts=lengths.long(), keep=keep, block_q=128, block_k=128, softcap=9.0)
        call = call._replace(sink_logits=floats, alibi_slopes=floats[None], lefts=integers, sinks=integers)
    triton_backend.run(call)


# The calls that come closest to each card's limit.
CALLS = {80: (128, 100), 89: (256, 8, 16), 90: (128, 1, 16, True), 100: (128, 1), 120: (128, 8, 64)}


@pytest.mark.parametrize("capability", CARDS)
def test_kernels_fit_the_card(capability):
    kernels = compile_in_subprocess(launch_kernels, capability, *CALLS[capability])
    assert {"append", "attend_cache", "combine"} <= {kernel["name"] for kernel in kernels}
    assert_fit(kernels, capability)


def many_sizes():
    for batch, capacity in [(1, 512), (3, 1000), (16, 4096), (2, 2049)]:
        launch_kernels(16, 1, batch=batch, capacity=capacity)


def test_new_capacities_and_batches_compile_nothing():
    kernels = compile_in_subprocess(many_sizes, 80)
    assert len(kernels) == 4 * 3
    assert len({kernel["hash"] for kernel in kernels}) == 3
