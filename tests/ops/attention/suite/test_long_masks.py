"""Masks that list their blocks, or that store only each sequence's own rows, forward and backward."""

import math

import pytest
import torch

import sparsetile
from sparsetile import BlockMask
from tests.faults import noting
from tests.ops.attention.cache.caches import Scene
from tests.ops.attention.int8.rounding import check_int8, check_visibility
from tests.ops.attention.masks import short_lists
from tests.ops.attention.oracle import check_attention, check_results, evaluate, library_attention
from tests.ops.attention.suite.problems import HOPPER, KERNELS, assert_spoiled, compiling_nothing, on

either_storage = pytest.mark.parametrize("listed", [False, True], ids=["bytes", "lists"])


@on()
@pytest.mark.parametrize("block", [64, 128, 256, (128, 64)], ids=str)
def test_lists(make, block):
    sizes = (140, 300) if make.interpreted else (700, 1100)
    check_attention(*make.qkv(*sizes), block_mask=make.masks(*sizes, block=block).lists())


@on()
@pytest.mark.parametrize(
    "limits", [{"causal": True}, {"window": (200, 70), "sink_tokens": 70}], ids=["causal", "window"]
)
def test_lists_are_intersected_with_the_rest(make, limits):
    for sizes in [(140, 400)] if make.interpreted else [(768, 768), (450, 833), (833, 450)]:
        check_attention(*make.qkv(*sizes), block_mask=make.masks(*sizes).lists(0.7), **limits)


@on("torch", "portable-cuda", *HOPPER)
def test_the_constructors_lists(make):
    with short_lists():
        chosen = make.masks(1000, 1500).indices(3)
        streaming = BlockMask.streaming(1000, 1500, sink_blocks=1, local_blocks=2, device=make.device)
    for mask in (chosen, streaming):
        assert mask.parts.listed
        check_attention(*make.qkv(1000, 1500), block_mask=mask, causal=True)


@on("torch", "portable-cuda", *HOPPER)
@pytest.mark.parametrize("block", [64, 128])
@pytest.mark.parametrize("count", [32, 33, 128, 129, 300])
def test_wide_lists(make, block, count):
    masks = make.masks(2 * block + 9, 310 * block - 5, block=block)
    keep = torch.rand(3, 310, generator=make.generator).argsort(1) < torch.tensor([[count], [1], [count - 1]])
    check_attention(*make.qkv(masks.queries, masks.keys, batch=1, heads=2), block_mask=masks.lists(keep=keep))


@on("torch", "portable-cuda", *HOPPER)
@pytest.mark.parametrize("block", [64, 128])
@pytest.mark.parametrize("deterministic", [False, True], ids=["ordinary", "deterministic"])
def test_a_column_that_hundreds_of_rows_keep(make, always_fused, block, deterministic):
    masks = make.masks(300 * block - 5, 4 * block - 9, block=block)
    keep = torch.rand(300, 4, generator=make.generator) < torch.tensor([1, 0.5, 0, 0.02])
    inputs = make.qkv(masks.queries, masks.keys, batch=1, heads=2)
    check_attention(*inputs, block_mask=masks.lists(keep=keep), deterministic=deterministic)


@on(*HOPPER)
@pytest.mark.parametrize("deterministic", [False, True], ids=["fused", "separate"])
def test_many_more_tiles_than_sms(make, always_fused, deterministic):
    mask = make.masks(520, 700, planes=(6, 16)).lists(0.3)
    check_attention(*make.qkv(520, 700, batch=6, heads=16, key_heads=4), block_mask=mask, deterministic=deterministic)


@on()
def test_empty_rows_and_nan_in_unlisted_blocks(make):
    clean = q, k, v = make.qkv(260, 630)
    mask = make.masks(260, 630).lists(keep=torch.tensor([[0, 1, 1, 0, 0], [0] * 5, [0, 0, 1, 0, 0]]))
    unused = make.ints([1, 0, 0, 1, 1]).bool().repeat_interleave(128)[:630, None, None]
    k, v = k.masked_fill(unused, math.nan), v.masked_fill(unused, math.nan)
    check_results(evaluate(library_attention, q, k, v, block_mask=mask), *clean, block_mask=mask)


@on()
@pytest.mark.parametrize("keys", [130, 2], ids=["seen", "hidden by causal"])
def test_a_bad_row_of_a_list(make, keys):
    inputs, mask = make.qkv(137, keys), make.masks(137, keys).lists(1)
    expected = sparsetile.attention(*inputs, block_mask=mask, causal=True)
    mask.keep[:, 1, 0], expected[:, :128, 1] = -1, math.nan
    out = sparsetile.attention(*inputs, block_mask=mask, causal=True)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@on()
def test_a_bad_row_of_a_list_leaves_the_other_heads_gradients_alone(make):
    inputs, mask = make.qkv(137, 130, heads=2, key_heads=2), make.masks(137, 130, planes=(1, 2)).lists(1)
    clean = evaluate(library_attention, *inputs, block_mask=mask)
    mask.keep[:, 1, 0] = -1
    results = evaluate(library_attention, *inputs, block_mask=mask)
    assert results["out"][:, :128, 1].isnan().all()
    assert all(torch.equal(results[name][:, :, 0], clean[name][:, :, 0]) for name in ("out", "dk", "dv"))


@on()
@either_storage
def test_one_plane_for_each_key_head(make, listed):
    sizes = (40, 300) if make.interpreted else (450, 700)
    mask = make.masks(*sizes, planes=(make.batch, 2)).blocks(listed=listed)
    check_attention(*make.qkv(*sizes, heads=6, key_heads=2), block_mask=mask)


def sequences(make):
    return ([130, 0, 9], [70, 5, 140]) if make.interpreted else ([301, 0, 517, 1, 128], [430, 64, 390, 259, 0])


@on()
def test_packed_lists(make):
    queries, keys = sequences(make)
    mask = make.masks(max(queries), max(keys), planes=(len(keys), make.heads)).lists(0.7)
    check_attention(*make.packed(queries, keys, spare=3), block_mask=mask, causal=True)


@on()
@either_storage
@pytest.mark.parametrize(("block", "causal"), [(64, False), (128, True)])
def test_each_sequence_stores_its_own_rows(make, listed, block, causal):
    queries, keys = sequences(make)
    masks = make.masks(max(queries), max(keys), block=block, planes=(len(keys), make.heads))
    mask = masks.blocks(0.7, listed=listed, lengths=queries)
    check_attention(*make.packed(queries, keys, spare=3), block_mask=mask, causal=causal)


@on()
@either_storage
def test_rows_that_a_sequence_does_not_own_keep_nothing(make, listed):
    mask = make.masks(140, 130, planes=(3, 1)).blocks(1, listed=listed, lengths=[128, 0, 1])
    results = check_attention(*make.packed([140, 9, 130], [130, 20, 9]), block_mask=mask)
    assert not results["out"][128:149].any() and not results["out"][277:].any()


@on()
@either_storage
def test_own_rows_in_a_call_that_is_not_packed(make, listed):
    mask = make.masks(140, 200, planes=(2, 1)).blocks(0.8, listed=listed, lengths=[100, 140])
    check_attention(*make.qkv(140, 200, batch=2), block_mask=mask)


@on()
@either_storage
def test_a_packed_mask_need_cover_only_the_sequences(make, listed):
    mask = make.masks(130, 140, planes=(2, 1)).blocks(0.8, listed=listed)
    check_attention(*make.packed([70, 130], [140, 20])[:5], 500, 900, block_mask=mask)


@on()
@either_storage
@pytest.mark.parametrize("side", ["q", "k"])
def test_a_sequence_longer_than_its_mask(make, unchecked, listed, side):
    inputs = make.packed([20, 150, 100], [30, 140, 90])
    clean = evaluate(library_attention, *inputs)
    mask = make.masks(*((128, 140) if side == "q" else (150, 128)), planes=(3, 1)).blocks(1, listed=listed)
    with noting(f"max_seqlen_{side}"):
        results = evaluate(library_attention, *inputs, block_mask=mask)
    assert_spoiled(results, clean, slice(20, 170), slice(30, 170))


@on("torch", "portable", "hopper-64")
@pytest.mark.parametrize("own_rows", [False, True])
@pytest.mark.parametrize(("queries", "heads", "page_size"), [(1, 2, 64), (3, 4, 0), ([70, 1], 1, 64)], ids=str)
def test_with_a_cache(make, own_rows, queries, heads, page_size):
    scene = Scene(make.device, [240, 130], 320, queries, heads=(4, 2), page_size=page_size)
    masks = make.masks(max(scene.queries), 320, block=64, planes=(2, heads))
    scene.check(block_mask=masks.lists(0.7, lengths=scene.queries if own_rows else None), causal=True)


@on()
@pytest.mark.parametrize("storage", ["lists", "own bytes", "own lists"])
def test_in_8_bits(make, storage):
    queries, keys = sequences(make)
    masks = make.masks(max(queries), max(keys), planes=(len(keys), make.heads // 2))
    mask = masks.blocks(0.7, listed="lists" in storage, lengths=queries if "own" in storage else None)
    q, k, v, *packing = make.packed(queries, keys)
    inputs = *(x.half() if make.interpreted else x for x in (q, k, v)), *packing
    check_visibility(*inputs, block_mask=mask)
    check_int8(make.backend, *inputs, block_mask=mask, causal=True)


@on(*KERNELS)
def test_new_lists_compile_nothing(make):
    inputs, masks = make.qkv(650, 2000), make.masks(650, 2000)
    evaluate(library_attention, *inputs, block_mask=masks.lists(0.3), deterministic=True)
    with compiling_nothing():
        for share in (0, 0.1, 0.5, 1):
            evaluate(library_attention, *inputs, block_mask=masks.lists(share), deterministic=True)
