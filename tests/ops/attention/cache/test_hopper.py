"""What is particular to the Hopper kernels: packed tiles, the two queues, pieces, and fp8 widened in shared memory."""

import random

import pytest
import torch

from sparsetile import BlockMask, attention_with_cache
from tests.ops.attention.cache.caches import Scene

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.usefixtures("backend"),
    pytest.mark.parametrize("backend", ["hopper"], indirect=True),
]

WIDE = {"dims": (128, 128), "dtype": torch.bfloat16}
FP8 = pytest.mark.parametrize("scales", [None, (0.02, 0.5)], ids=["16 bits", "fp8"])


@FP8
@pytest.mark.parametrize("heads", [(4, 4), (6, 2), (14, 2), (16, 2), (48, 1), (160, 1)])
def test_every_size_of_tile_in_one_batch(device, heads, scales):
    queries = [1, 300, 4, 0, 17, 1, 33, 1]
    lengths = [5000, 700, 1023, 9, 3000, 0, 128, 127]
    Scene(device, lengths, 5120, queries, heads=heads, page_size=16, scales=scales, **WIDE).check(causal=True)


@FP8
@pytest.mark.parametrize("dims", [(64, 64), (48, 32), (96, 96), (192, 128), (256, 256)])
def test_head_dims(device, dims, scales):
    shape = {"heads": (4, 2), "dims": dims, "dtype": torch.bfloat16, "page_size": 32, "scales": scales}
    Scene(device, [2000, 100, 700, 300], 2048, [1, 200, 2, 40], **shape).check(causal=True)


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_more_split_rows_than_the_merge_has_warps(device, dim):
    Scene(device, [6000], 6400, 300, heads=(8, 2), dims=(dim, dim), dtype=torch.bfloat16, page_size=64).check(
        causal=True
    )


def test_more_sequences_than_the_planner_has_threads(device):
    rng = random.Random(0)
    lengths, queries = [rng.randint(0, 90) for _ in range(700)], rng.choices([0, 1, 1, 1, 3, 35], k=700)
    Scene(device, lengths, 128, queries, page_size=16, **WIDE).check(causal=True)


@pytest.mark.parametrize("ratio", [0.5, 0.8, 1.3])
def test_lengths_in_a_geometric_series_fit_the_workspace(device, ratio):
    """They make the most pieces. The scene poisons free memory, and the stress tests put guards around workspaces."""
    lengths = [int(30000 * (ratio**i if ratio < 1 else ratio ** (i - 11))) for i in range(12)]
    Scene(device, lengths, 30720, [4] * 12, heads=(4, 1), page_size=256, **WIDE).check(causal=True)


@pytest.mark.parametrize("block", [(64, 64), (128, 64), (128, 128), (256, 256)])
@pytest.mark.parametrize("planes", [1, 2, 6])
@pytest.mark.parametrize("queries", [1, [300, 2]], ids=["steps", "chunk"])
def test_block_masks(device, block, planes, queries):
    scene = Scene(device, [3000, 1500], 4096, queries, heads=(6, 2), page_size=16, **WIDE)
    keep = torch.rand(2, planes, -(-max(scene.queries) // block[0]), 4096 // block[1], device=device) < 0.4
    scene.check(causal=True, block_mask=BlockMask.from_dense(keep, block))


@pytest.mark.parametrize("queries", [1, 200])
def test_ranges(device, queries):
    scene = Scene(device, [3000, 500], 4096, queries, heads=(4, 2), page_size=16, **WIDE)
    position = scene.cache_seqlens[:, None, None] + torch.arange(queries, device=device)
    scene.check(block_mask=BlockMask.from_ranges(position // 1000 * 1000, position + 1, 4096))


@FP8
def test_each_packed_head_has_its_own_slope_and_sink(device, scales):
    scene = Scene(device, [2500, 70, 900], 2560, [3, 90, 1], heads=(10, 2), page_size=16, scales=scales, **WIDE)
    slopes, sinks = torch.rand(3, 10, device=device) / 50, torch.randn(10, device=device) + 4
    scene.check(causal=True, window=(1500, 0), sink_tokens=5, softcap=8.0, alibi_slopes=slopes, sink_logits=sinks)


@pytest.mark.parametrize("heads", [(2, 1), (4, 1)], ids=["a step", "a tile"])
def test_bf16_queries_beside_an_fp8_cache_keep_their_range(device, heads):
    """They become f16 in the kernel. Each row is scaled by itself, so its neighbours' sizes do not matter."""
    scene = Scene(device, [1000], 1024, 4, heads=heads, scales=(1.0, 1.0), **WIDE)
    ordinary = scene.check()[0]
    q = scene.q.clone()
    for power in (-40, 40):
        scene.q = q * 2.0**power
        scene.q[:, 0, 1], scene.q[:, 2, 0] = torch.nan, 1e38
        out = scene.run(scale=128**-0.5 * 2.0**-power)[0]
        torch.testing.assert_close(out[:, 1::2], ordinary[:, 1::2], rtol=0, atol=1e-2)


@FP8
@pytest.mark.parametrize("dims", [(128, 128), (64, 64), (96, 48), (16, 32)])
@pytest.mark.parametrize(("heads", "queries"), [((8, 1), 1), ((14, 2), 1), ((6, 2), [2, 0, 1, 2]), ((40, 40), 8)])
def test_short_steps(device, heads, queries, dims, scales):
    """Their clusters have from one block to eight."""
    shape = {"heads": heads, "dims": dims, "dtype": torch.bfloat16, "scales": scales}
    scene = Scene(device, [1900, 33, 0, 700], 1920, queries, page_size=48, starts=[21, 0, 0, 700], **shape)
    scene.check(causal=True, sink_logits=torch.randn(heads[0], device=device))
    scene.check(window=(300, 1), softcap=5.0, scale=-0.1)


def test_a_long_sum_is_split_even_where_the_batch_fills_the_gpu(device):
    """Tensor cores truncate as they add, which would leave one sum of 2^20 positive values 0.7% low."""
    q, keys = torch.randn(300, 1, 2, 64, device=device).half(), torch.randn(64, 1024, 1, 64, device=device).half()
    table, lengths = torch.arange(1024, device=device).expand(300, -1) % 64, torch.full((300,), 2**20, device=device)
    out = attention_with_cache(q, keys, torch.ones_like(keys), lengths, block_table=table)
    assert (out - 1).abs().max() < 2e-3
