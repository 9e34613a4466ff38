"""The cache's kernels compile for each family of GPUs, and fit its shared memory."""

import pytest
import torch

from sparsetile import BlockMask, attention_with_cache, use_backend, write_cache
from tests.offline_triton import GPUS, assert_fit, compile_in_subprocess
from tests.ops.attention.cache.caches import FP8

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="covered by the run without a GPU")


def launch_kernels(dim, queries, page_size=0, extras=False, batch=2, capacity=8192, fp8=False, block=128):
    """`extras` turns on every option."""
    q, new = (torch.empty(batch, queries, heads, dim, dtype=torch.bfloat16) for heads in (8, 2))
    cache = new.new_empty(batch, page_size or capacity, 2, dim)
    lengths = torch.zeros(batch, dtype=torch.int32)
    options = {"k": new, "v": new, "causal": True}
    if page_size:
        cache = new.new_empty(batch * capacity // page_size, page_size, 2, dim)
        options["block_table"] = torch.arange(len(cache), dtype=torch.int32).view(batch, -1)
    if extras:
        floats, integers, keep = (
            torch.zeros(8),
            lengths.new_zeros(8),
            torch.ones(1, capacity // block, dtype=torch.bool),
        )
        q, new = q.flatten(0, 1), new.flatten(0, 1)
        options |= {"k": new, "v": new, "cu_seqlens_q": lengths.new_zeros(batch + 1), "max_seqlen_q": queries}
        options |= {
            "cache_starts": lengths.long(),
            "block_mask": BlockMask.from_dense(keep, (128, block)),
            "softcap": 9.0,
        }
        options |= {"sink_logits": floats, "alibi_slopes": floats, "window": (integers, 0), "sink_tokens": integers}
    scales = {"k_scale": torch.ones(2), "v_scale": 0.5} if fp8 else {}
    cache = cache.to(FP8) if fp8 else cache
    with use_backend("portable"):
        attention_with_cache(q, cache, cache, lengths, **options, **scales)
        write_cache(cache, cache, *[new.flatten(0, -3)] * 2, torch.arange(batch * queries), **scales)


# The calls that come closest to each GPU's limit.
CALLS = {80: (128, 100), 89: (256, 8, 16), 90: (128, 1, 16, True), 100: (128, 1), 120: (128, 8, 64)}


@pytest.mark.parametrize("capability", GPUS)
def test_kernels_fit_the_gpu(capability):
    kernels = compile_in_subprocess(launch_kernels, capability, *CALLS[capability])
    assert {"append", "forward", "combine"} <= {k["name"].removeprefix("sparsetile_attention_") for k in kernels}
    assert_fit(kernels, capability)


def fp8_kernels():
    """Decoding, a chunk of a prompt, and the shortest products."""
    launch_kernels(128, 1, 16, fp8=True)
    launch_kernels(128, 100, 16, fp8=True)
    launch_kernels(16, 100, extras=True, fp8=True, block=16)


@pytest.mark.parametrize("capability", GPUS)
def test_fp8_kernels_fit_the_gpu(capability):
    assert_fit(compile_in_subprocess(fp8_kernels, capability), capability)


def gathering_kernels():
    q, cache = torch.empty(2, 40, 4, 64, dtype=torch.bfloat16), torch.empty(4, 16, 2, 64).to(FP8)
    with use_backend("portable"):
        options = {"block_table": torch.arange(4).view(2, 2), "k_scale": torch.ones(2), "precision": "int8"}
        attention_with_cache(q, cache, cache, torch.tensor([30, 30]), **options)


def test_the_kernels_that_gather_a_cache_fit_the_gpu():
    kernels = compile_in_subprocess(gathering_kernels, 80)
    assert "sparsetile_attention_gather_cache" in {kernel["name"] for kernel in kernels}
    assert_fit(kernels, 80)


def many_sizes():
    for batch, capacity in [(1, 512), (3, 1000), (16, 4096), (2, 2049)]:
        launch_kernels(16, 1, batch=batch, capacity=capacity)


def test_new_capacities_and_batches_compile_nothing():
    kernels = compile_in_subprocess(many_sizes, 80)
    assert len(kernels) == 4 * 4
    assert len({kernel["hash"] for kernel in kernels}) == 4
