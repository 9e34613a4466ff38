"""Masks that cut through blocks: ranges, bits, and their mixtures with blocks, forward and backward."""

import math

import pytest
import torch

import sparsetile
from tests.faults import noting
from tests.ops.attention.cache.caches import Scene
from tests.ops.attention.int8.rounding import check_int8, check_visibility
from tests.ops.attention.masks import CUTTING
from tests.ops.attention.oracle import check_attention, check_results, evaluate, library_attention
from tests.ops.attention.suite.problems import HOPPER, KERNELS, assert_spoiled, compiling_nothing, on

each_kind = pytest.mark.parametrize("kind", CUTTING)
main_kinds = pytest.mark.parametrize("kind", ["band", "bits", "every part"])


def lengths(make):
    return (140, 200) if make.interpreted else (650, 900)


@on()
@each_kind
def test_each_kind(make, kind):
    check_attention(*make.qkv(*lengths(make)), block_mask=CUTTING[kind](make.masks(*lengths(make))))


@on("torch", *HOPPER)
@each_kind
@pytest.mark.parametrize("block", [64, 256, (128, 64)], ids=str)
def test_other_block_sizes(make, kind, block):
    check_attention(*make.qkv(650, 900), block_mask=CUTTING[kind](make.masks(650, 900, block=block)))


@on("portable")
@pytest.mark.parametrize("block", [64, 256, (128, 64)], ids=str)
def test_other_block_sizes_on_portable(make, block):
    check_attention(*make.qkv(140, 300), block_mask=CUTTING["every part"](make.masks(140, 300, block=block)))


@on("torch", "portable")
def test_small_blocks(make):
    check_attention(*make.qkv(50, 70), block_mask=CUTTING["every part"](make.masks(50, 70, block=16)), causal=True)


@on("torch", "portable-cuda", *HOPPER)
@main_kinds
@pytest.mark.parametrize("sizes", [(1, 2), (1, 300), (63, 65), (129, 127), (257, 3), (512, 512)], ids=str)
def test_lengths_around_the_tile_sizes(make, kind, sizes):
    check_attention(*make.qkv(*sizes), block_mask=CUTTING[kind](make.masks(*sizes)))


@on(*HOPPER)
@each_kind
@pytest.mark.parametrize("deterministic", [False, True], ids=["fused", "separate"])
def test_many_more_tiles_than_sms(make, always_fused, kind, deterministic):
    mask = CUTTING[kind](make.masks(520, 700, planes=(6, 4)))
    check_attention(*make.qkv(520, 700, batch=6, heads=16, key_heads=4), block_mask=mask, deterministic=deterministic)


@on()
@pytest.mark.parametrize(
    "limits", [{"causal": True}, {"window": (100, 30), "sink_tokens": 9}], ids=["causal", "window"]
)
def test_it_is_intersected_with_the_rest(make, limits):
    for kind in ["every part"] if make.interpreted else CUTTING:
        check_attention(*make.qkv(*lengths(make)), block_mask=CUTTING[kind](make.masks(*lengths(make))), **limits)


@on("torch", "portable", "hopper-128")
def test_with_every_option(make):
    mask = CUTTING["every part"](make.masks(*lengths(make)))
    check_attention(*make.qkv(*lengths(make)), block_mask=mask, through_lse=True, **make.score_options())


@on("torch", "portable-cuda", *HOPPER)
@pytest.mark.parametrize("edge", [1, 31, 32, 33, 63, 64, 65, 127, 128, 129, 256, 383])
def test_edges_beside_those_of_the_tiles(make, edge):
    masks, inputs = make.masks(384), make.qkv(384, batch=1)
    prefix = masks.ranges(0, (masks.i + 1).clamp(min=edge))
    two_documents = masks.ranges(edge * (masks.i >= edge), torch.where(masks.i < edge, edge, 384))
    for mask in (prefix, two_documents, masks.table(two_documents.pairs)):
        check_attention(*inputs, block_mask=mask)


@on()
def test_ranges_that_are_empty_or_past_the_ends(make):
    masks = make.masks(150, 131)
    sides = torch.tensor([[-(2**40), 2**40], [5, 5], [90, 7], [131, 500], [-9, 0], [130, 2**31], [-1, 1]])
    mask = masks.ranges(*sides[masks.i % 7].T)
    results = check_attention(*make.qkv(150, 131), block_mask=mask, through_lse=True)
    assert (results["lse"][..., 1:5] == -math.inf).all()


@on()
def test_ranges_that_keep_nothing(make):
    results = evaluate(library_attention, *make.qkv(150, 131), block_mask=make.masks(150, 131).ranges(7, 7))
    assert (results.pop("lse") == -math.inf).all()
    assert not any(x.any() for x in results.values())


@on()
def test_a_range_that_keeps_everything_leaves_out_the_padding(make):
    q, k, v = make.qkv(70, 130)
    out = sparsetile.attention(q.zero_(), k, v.fill_(1), block_mask=make.masks(70, 130).ranges(0, 999))
    torch.testing.assert_close(out, torch.ones_like(out), rtol=0, atol=1e-6)


@on()
@pytest.mark.parametrize("heads", [(2, 2, 2), (4, 2, 1), (1, 4, 2), (2, 1, 4)], ids=str)
def test_parts_for_each_head_each_key_head_or_all(make, heads):
    queries, keys = (40, 140) if make.interpreted else (300, 520)
    masks, inputs = make.masks(queries, keys), make.qkv(queries, keys, heads=4, key_heads=2)
    blocks, bits, ranges = map(masks.over, (make.batch, 1, make.batch), heads)
    check_attention(*inputs, block_mask=(bits.bits() & ranges.band()) | blocks.blocks(0.2))
    if not make.interpreted:
        check_attention(*inputs, block_mask=blocks.blocks(0.8) & bits.bits() & ranges.band())


@on()
@main_kinds
@pytest.mark.parametrize("causal", [False, True])
def test_packed(make, kind, causal):
    if make.interpreted and kind != "every part":
        pytest.skip("the interpreter is slow")
    sides = ([130, 0, 9], [70, 5, 140]) if make.interpreted else ([301, 0, 517, 1, 128], [430, 64, 390, 259, 0])
    inputs = make.packed(*sides, spare=3)
    mask = CUTTING[kind](make.masks(*inputs[-2:], planes=(len(sides[0]), make.heads)))
    check_attention(*inputs, block_mask=mask, causal=causal)


@on()
@main_kinds
def test_a_packed_mask_need_cover_only_the_sequences(make, kind):
    inputs = make.packed([70, 130], [140, 20])[:5]
    check_attention(*inputs, 500, 900, block_mask=CUTTING[kind](make.masks(130, 140, planes=(2, 1))))


@on()
@pytest.mark.parametrize("side", ["q", "k"])
def test_a_sequence_longer_than_its_mask(make, unchecked, side):
    inputs = make.packed([20, 150, 100], [30, 140, 90])
    clean = evaluate(library_attention, *inputs, block_mask=make.masks(150, 140).ranges(3, 50))
    mask = make.masks(*((149, 140) if side == "q" else (150, 139))).ranges(3, 50)
    with noting(f"max_seqlen_{side}"):
        results = evaluate(library_attention, *inputs, block_mask=mask)
    assert_spoiled(results, clean, slice(20, 170), slice(30, 170))


@on()
@pytest.mark.parametrize("kind", ["one range", "two ranges", "ranges that alternate", "bits"])
def test_nan_in_blocks_that_no_query_keeps(make, kind):
    masks = make.masks(70 if make.interpreted else 250, 630)
    mask = masks.ranges(130 + masks.i % 50, 250)
    if kind == "ranges that alternate":  # The bounds of any two queries hold the block between their ranges.
        mask = masks.ranges(130 + 254 * (masks.i % 2), 250 + 262 * (masks.i % 2))
    elif kind != "one range":
        mask = mask | masks.ranges(384, 512 - masks.i % 9)
    mask = masks.table(mask.pairs) if kind == "bits" else mask
    clean = q, k, v = make.qkv(masks.queries, 630)
    unused = make.ints([1, 0, 1, kind == "one range", 1]).bool().repeat_interleave(128)[:630, None, None]
    k, v = k.masked_fill(unused, math.nan), v.masked_fill(unused, math.nan)
    check_results(evaluate(library_attention, q, k, v, block_mask=mask), *clean, block_mask=mask)


@on()
@pytest.mark.parametrize("join", ["__and__", "__or__"])
def test_a_bad_row_stays_bad_beside_ranges(make, join):
    inputs, ranges = make.qkv(137, 130), make.masks(137, 130).ranges(3, 50)
    keep = torch.ones(1, make.heads, 2, 2, dtype=torch.uint8, device=make.device)
    expected = sparsetile.attention(*inputs, block_mask=getattr(sparsetile.BlockMask(keep, 128), join)(ranges))
    keep[0, 1, 0], expected[:, :128, 1] = 2, math.nan
    out = sparsetile.attention(*inputs, block_mask=getattr(sparsetile.BlockMask(keep, 128), join)(ranges))
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@on("torch", "portable", "hopper-64")
@pytest.mark.parametrize("kind", ["band", "ranges with gaps", "lists & bits", "every part"])
@pytest.mark.parametrize(("queries", "heads", "page_size"), [(1, 2, 64), (3, 4, 0), ([70, 1], 1, 64)], ids=str)
def test_with_a_cache(make, kind, queries, heads, page_size):
    scene = Scene(make.device, [240, 130], 320, queries, heads=(4, 2), page_size=page_size)
    mask = CUTTING[kind](make.masks(max(scene.queries), 320, block=64, planes=(2, heads)))
    scene.check(block_mask=mask, causal=True)


@on("torch", "portable", *HOPPER)
@each_kind
def test_in_8_bits(make, kind):
    if make.interpreted and kind not in ("band", "every part"):
        pytest.skip("the interpreter is slow")
    inputs = [x.half() if make.interpreted else x for x in make.qkv(*lengths(make))]
    mask = CUTTING[kind](make.masks(*lengths(make)))
    check_visibility(*inputs, block_mask=mask)
    check_int8(make.backend, *inputs, block_mask=mask, causal=True)


@on(*KERNELS)
def test_a_new_mask_compiles_nothing(make):
    """One Hopper kernel serves every kind of mask. Triton's are compiled for the parts that a mask has."""
    inputs, masks = make.qkv(650, 900), make.masks(650, 900)
    firsts, others = ([build(masks) for build in CUTTING.values()] for _ in range(2))
    for mask in firsts[:1] if make.backend == "hopper" else firsts:
        evaluate(library_attention, *inputs, block_mask=mask)
    with compiling_nothing():
        for mask in others:
            if not mask.parts.listed:
                evaluate(library_attention, *inputs, block_mask=mask)
