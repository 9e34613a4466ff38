"""Results and cache contents match the oracle's. Every unused slot holds NaN."""

import random

import pytest
import torch

import sparsetile
from sparsetile import BlockMask, attention_with_cache
from tests.ops.attention.cache.caches import NOT_ON_HOPPER, Scene, same
from tests.ops.attention.portable.test_random_calls import random_options

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("page_size", [0, 16, 48, 64])
def test_decoding_one_token(device, page_size):
    Scene(device, [0, 63, 64, 191], 192, page_size=page_size).check()


@pytest.mark.parametrize("new", [0, 20])
def test_any_count_of_new_tokens(device, new):
    Scene(device, [0, 1, 90], 128, queries=3, new=new).check(causal=True)


def test_split_keys_count_the_sink_logit_once(device):
    Scene(device, [1000, 0, 3], 1024, new=0).check(sink_logits=torch.randn(4, device=device) + 5)


def test_split_keys_leave_packed_padding_and_empty_rows_zero(device):
    Scene(device, [700, 0], 1024, queries=[2, 1], new=0).check(causal=True)


def test_chunked_prefill_beside_decoding(device):
    scene = Scene(device, [130, 200, 5], 320, queries=[150, 1, 0], heads=(4, 2), page_size=32)
    scene.check(causal=True)


@pytest.mark.parametrize("heads", [(21, 3), (40, 1)])
@NOT_ON_HOPPER
def test_groups_that_do_not_fill_a_tile(device, heads):
    Scene(device, [70], 80, heads=heads, dims=(24, 5)).check()


def test_rows_and_left_padding(device):
    Scene(device, [90, 7, 40], 100, queries=2, rows=[4, 0, 2], starts=[70, 7, 0]).check(
        causal=True, window=(9, 0), sink_tokens=2
    )


def test_streaming_and_full_heads_share_a_tile(device):
    lefts, sinks = (torch.tensor(values, device=device) for values in ([-1, 10, 0, 140], [0, 4, 70, 0]))
    Scene(device, [250], 300, queries=40).check(causal=True, window=(lefts, None), sink_tokens=sinks)


@pytest.mark.parametrize("planes", [1, 4])
def test_masked_blocks_are_not_read(device, planes):
    scene = Scene(device, [300, 200], 320, page_size=64)
    keep = torch.rand(2, planes, 1, 5, device=device) < 0.7
    keep[..., 1] = False
    mask = BlockMask.from_dense(keep, 64)
    expected = scene.check(block_mask=mask)
    for cache in scene.caches:
        cache[scene.table[:, 1]] = torch.nan
    assert all(map(torch.equal, scene.run(block_mask=mask), expected))


@NOT_ON_HOPPER
def test_strided_caches_and_indices(device):
    scene = Scene(device, [20, 33], 48, queries=2, heads=(4, 2), page_size=16)
    scene.caches = [scene.caches[0].transpose(1, 2).contiguous().transpose(1, 2), scene.caches[1].mT.contiguous().mT]
    scene.cache_seqlens = scene.cache_seqlens.long().repeat_interleave(2)[::2]
    scene.keywords["block_table"] = scene.keywords["block_table"].mT.contiguous().mT
    scene.check(causal=True)


@NOT_ON_HOPPER
def test_token_by_token_equals_causal_attention(device):
    q, k, v = torch.randn(3, 2, 5, 2, 16, device=device)
    caches = torch.full((2, 2, 8, 2, 16), torch.nan, device=device)
    steps = [
        attention_with_cache(
            q[:, t, None], *caches, torch.full((2,), t, device=device), k=k[:, t, None], v=v[:, t, None]
        )
        for t in range(5)
    ]
    with sparsetile.use_backend("torch"):
        torch.testing.assert_close(torch.cat(steps, 1), sparsetile.attention(q, k, v, causal=True))


@pytest.mark.parametrize(("batch", "queries", "capacity"), [(0, 1, 16), (2, 0, 16), (2, 1, 0)])
def test_empty_sizes(device, batch, queries, capacity):
    q, cache = (torch.ones(batch, n, 4, 16, dtype=torch.float16, device=device) for n in (queries, capacity))
    lengths = torch.zeros(batch, dtype=torch.int32, device=device)
    out, lse = attention_with_cache(q, cache, cache, lengths, return_lse=True)
    assert torch.equal(out, torch.zeros_like(q))
    assert lse.shape == (batch, 4, queries) and lse.isneginf().all()


def check_random_scene(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    batch, capacity, longest = rng.choice([1, 2]), rng.choice([192, 576]), rng.choice([1, 5, 20, 70])
    lengths = [rng.randint(0, capacity - 70) for _ in range(batch)]
    queries = rng.choice([longest, [longest, rng.randint(0, longest)][:batch]])
    heads = rng.choice([(2, 2), (3, 1), (4, 1)])
    scene = Scene(
        device, lengths, capacity, queries, rng.choice([None, 0, 3]), heads=heads, dims=rng.choice([(16, 16), (40, 7)]),
        dtype=rng.choice([torch.float16, torch.float16, torch.float32]), page_size=rng.choice([0, 16, 192]),
        starts=rng.choice([None, [rng.randint(0, length) for length in lengths]]),
    )  # fmt: skip
    scene.check(**random_options(rng, batch, heads[0], longest, capacity, device))


@pytest.mark.parametrize("seed", range(5))
@NOT_ON_HOPPER
def test_random_scene(device, seed):
    check_random_scene(seed, device)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["portable", "hopper", "tiles"], indirect=True)
@pytest.mark.parametrize(
    ("lengths", "capacity", "queries", "page_size"),
    [
        ([32767], 32768, 1, 0),
        ([*range(0, 1000, 16)], 1024, 1, 0),
        ([4000, 17], 4096, 1, 16),
        ([1500, 0], 2048, 300, 256),
    ],
)
def test_serving_sizes(backend, device, lengths, capacity, queries, page_size):
    shape = {"heads": (32, 8), "dims": (128, 128), "dtype": torch.bfloat16, "page_size": page_size}
    Scene(device, lengths, capacity, queries, **shape).check(causal=True)


@pytest.mark.large
@pytest.mark.parametrize("backend", ["portable", "hopper", "tiles"], indirect=True)
def test_a_cache_beyond_32_bit_offsets(backend, device):
    scene = Scene(device, [100], 1024, heads=(32, 8), dims=(128, 128), dtype=torch.bfloat16, rows=[0])
    caches = [cache.new_empty(4200, *cache.shape[1:]) for cache in scene.caches]
    for large, cache in zip(caches, scene.caches, strict=True):
        large[-1] = cache[0]
    expected, small = scene.check(), scene.caches
    scene.caches = caches
    assert all(map(torch.equal, scene.run(cache_rows=torch.tensor([4199], device=device)), expected))
    assert all(same(large[-1], cache[0]) for large, cache in zip(caches, small, strict=True))


@pytest.mark.parametrize("heads_first", [False, True])
def test_a_growing_cache_reuses_its_plan_with_its_own_sizes(device, heads_first):
    for tokens in (300, 301, 512, 290):
        scene = Scene(device, [tokens - 1, 7], tokens, heads=(2, 2))
        if heads_first:
            scene.caches = [cache.transpose(1, 2).contiguous().transpose(1, 2) for cache in scene.caches]
        out = scene.check()[0]
        alone = sparsetile.attention(scene.q[:1], *(cache[:1] for cache in scene.caches))
        torch.testing.assert_close(alone, out[:1], rtol=0, atol=2e-3)
    scene.cache_seqlens[0] = 290
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ValueError, match="capacity of 290"):
        patch.setenv("SPARSETILE_CHECK", "1")
        scene.run()
    with pytest.raises(ValueError, match=r"k_cache's sizes \(2, 290, 2\), got \(2, 290, 1, 16\)"):
        attention_with_cache(scene.q, scene.caches[0], scene.caches[1][:, :, :1], scene.cache_seqlens)
