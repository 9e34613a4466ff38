"""Which back end takes a call on an H100, and how the Hopper kernels pack its rows. No kernel runs."""

import pytest
import torch

import sparsetile
from sparsetile import BlockMask
from tests.ops.attention.cache.caches import Scene, in_tiles

pytestmark = pytest.mark.usefixtures("launches", "unchecked")


def traced(scene, **options):
    with sparsetile.trace() as calls:
        scene.run(**options)
    return calls[0]


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"page_size": 16, "queries": 3},
        {"scales": (1.0, 1.0), "queries": 3},
        {"queries": [17, 1]},
        {"capacity": 8193, "queries": 3},
    ],
    ids=["a short step", "paged", "fp8", "a chunk", "a large capacity"],
)
def test_what_hopper_takes(given):
    call = traced(Scene("cpu", [3, 5], **{"capacity": 32} | given))
    assert (call.backend, call.reason) == ("hopper", None)


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({}, "those of up to 8192 tokens"),
        ({"page_size": 16, "starts": [1, 0]}, "cache_starts in a paged cache"),
        ({"page_size": 16, "dtype": torch.float32}, "torch.float32"),
        ({"scales": (1.0, 1.0), "dims": (24, 24)}, "multiples of 16 bytes"),
    ],
)
def test_what_it_passes_on_and_why(given, reason):
    call = traced(Scene("cpu", [3, 5], 32, 3, **given))
    assert call.backend == "portable" and reason in call.reason


@pytest.mark.parametrize(
    ("heads", "queries", "planes", "packing"),
    [
        ((8, 2), 1, 0, (4, 1)),
        ((7, 1), 300, 0, (7, 18)),
        ((160, 1), 2, 0, (80, 1)),
        ((8, 2), 1, 2, (4, 1)),
        ((8, 2), 300, 8, (1, 128)),
        ((8, 2), 300, 2, (4, 32)),
        ((5, 1), 300, 1, (1, 128)),
    ],
)
def test_a_tile_packs_the_heads_that_see_the_same_keys(launches, heads, queries, planes, packing):
    keep = torch.ones(1, planes, -(-queries // 128), 4, dtype=torch.bool)
    scene = Scene("cpu", [3], 512, queries, new=0, heads=heads, page_size=16)
    with in_tiles():
        scene.run(block_mask=BlockMask(keep, (128, 128)) if planes else None)
    assert (launches[0].arguments["pack"], launches[0].arguments["tile_tokens"]) == packing


@pytest.mark.parametrize(("options", "kernels"), [({}, 3), ({"window": (4095, 0)}, 1)])
def test_a_window_makes_a_step_short_whatever_the_capacity(launches, options, kernels):
    Scene("cpu", [3], 32768, new=0, dims=(128, 128), page_size=16).run(**options)
    assert len(launches) == kernels


def test_a_growing_cache_gives_both_kernels_its_own_sizes(launches):
    for tokens in (300, 301):
        Scene("cpu", [3, 5], tokens).run()
    append, step = (launch.arguments for launch in launches[2:])
    assert (step["max_seqlen_k"], step["k_page_stride"], ~append["cache"].sizes[0] >> 1) == (301, 301 * 16, 301)


def test_a_short_step_without_a_cache_takes_one_launch(launches):
    q = torch.empty(1, 1, 8, 128, dtype=torch.float16)
    for keys, count in ((4096, 1), (8192, 2)):
        launches.clear()
        sparsetile.attention(q, *[q.new_empty(1, keys, 2, 128)] * 2)
        assert len(launches) == count
