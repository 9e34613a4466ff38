"""Which keys a query sees: causal, windows, sink tokens and block masks, forward and backward."""

import math

import pytest
import torch

import sparsetile
from sparsetile import BlockMask
from tests.ops.attention.oracle import check_attention, check_results, evaluate, library_attention
from tests.ops.attention.suite.problems import HOPPER, on

BLOCKS = [64, 128, (128, 64), (64, 128)]


@on()
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 203), (113, 203), (203, 113), (128, 128)])
def test_dense(make, queries, keys, causal):
    check_attention(*make.qkv(queries, keys), causal=causal)


@on("torch", *HOPPER)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys"), [(63, 65), (64, 64), (65, 63), (127, 129), (129, 127), (257, 1), (3, 900), (1024, 1023)]
)
def test_lengths_around_the_tile_sizes(make, queries, keys, causal):
    check_attention(*make.qkv(queries, keys), causal=causal)


@on()
def test_causal_length_1025(make):
    check_attention(*make.qkv(1025, batch=1, heads=1 if make.interpreted else 2), causal=True)


@on()
@pytest.mark.parametrize(
    ("window", "sink_tokens", "causal"), [((40, 0), 0, False), ((17, 70), 5, False), ((3, None), 70, True)]
)
def test_window(make, window, sink_tokens, causal):
    check_attention(*make.qkv(150, 203), window=window, sink_tokens=sink_tokens, causal=causal)


@on("torch", *HOPPER)
@pytest.mark.parametrize(("queries", "keys"), [(640, 640), (300, 777), (777, 300)])
@pytest.mark.parametrize(
    ("window", "sink_tokens"),
    [
        ((0, 1), 0),
        ((127, 0), 0),
        ((128, 128), 128),
        ((129, 63), 129),
        ((300, 0), 4),
        ((None, 200), 0),
        ((64, -1), 1),
        ((5, 5), 10_000),
        ((2**40, 2**40), 0),
    ],
    ids=str,
)
def test_windows_across_many_tiles(make, queries, keys, window, sink_tokens):
    check_attention(*make.qkv(queries, keys, batch=1), window=window, sink_tokens=sink_tokens)


@on()
@pytest.mark.parametrize("causal", [False, True])
def test_streaming_and_full_heads_share_a_call(make, causal):
    lefts, sinks = make.ints([20, -1, 0, 130][: make.heads]), make.ints([3, 0, 140, 0][: make.heads])
    inputs = make.qkv(*((140, 200) if make.interpreted else (520, 600)))
    check_attention(*inputs, window=(lefts, 9), sink_tokens=sinks, causal=causal)


@on("torch", *HOPPER)
def test_only_one_of_left_and_sink_tokens_is_per_head(make):
    values = make.ints([0, 7, 128, 200])
    check_attention(*make.qkv(400), window=(values, 0), sink_tokens=9)
    check_attention(*make.qkv(400), window=(30, 0), sink_tokens=values)


@on()
@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_block_mask_for_each_sequence_and_head(make, block):
    queries, keys = (140, 200) if make.interpreted else (700, 900)
    check_attention(*make.qkv(queries, keys), block_mask=make.mask(queries, keys, block=block))


@on("torch", *HOPPER)
@pytest.mark.parametrize("block", [*BLOCKS, 256, 192, (64, 256), (192, 128)], ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(768, 768), (450, 833), (833, 450)])
@pytest.mark.parametrize(
    "limits", [{"causal": True}, {"window": (200, 70), "sink_tokens": 70}], ids=["causal", "window"]
)
def test_block_mask_is_intersected_with_the_rest(make, block, queries, keys, limits):
    check_attention(*make.qkv(queries, keys), block_mask=make.mask(queries, keys, block=block), **limits)


@on("torch", "portable")
@pytest.mark.parametrize("block", [16, (32, 16), (16, 64)], ids=str)
def test_small_blocks(make, block):
    check_attention(*make.qkv(50, 70), block_mask=make.mask(50, 70, block=block), causal=True)


@on()
@pytest.mark.parametrize("planes", [(), (2,), (2, 1)], ids=str)
def test_block_mask_broadcasts(make, planes):
    check_attention(*make.qkv(130, batch=2, heads=2), block_mask=make.mask(130, planes=planes))


@on()
@pytest.mark.parametrize("block", [64, (128, 64), (64, 128)], ids=str)
def test_rows_with_very_different_numbers_of_blocks(make, block):
    block_q, block_k = (block, block) if isinstance(block, int) else block
    ranks = make.randn(8, 8, dtype=torch.float32).argsort(1)
    mask = BlockMask.from_dense(ranks < make.ints([1, 7, 0, 8, 2, 5, 3, 1])[:, None], block_size=block)
    check_attention(*make.qkv(8 * block_q, 8 * block_k, heads=1 if make.interpreted else 2), block_mask=mask)


@on()
def test_causal_queries_before_the_first_key_are_empty(make):
    results = check_attention(*make.qkv(5, 2), causal=True)
    assert (results["lse"][..., :3] == -math.inf).all()
    assert not results["out"][:, :3].any() and not results["dq"][:, :3].any()


@on()
def test_empty_middle_row_and_unused_column(make):
    mask = make.mask_of([[1, 0, 1], [0, 0, 0], [1, 0, 0]], 64)
    results = check_attention(*make.qkv(190), block_mask=mask, through_lse=True)
    assert (results["lse"][..., 64:128] == -math.inf).all()
    assert not any(results[name][:, 64:128].any() for name in ("out", "dq", "dk", "dv"))


@on()
def test_mask_that_keeps_nothing(make):
    results = evaluate(library_attention, *make.qkv(200), block_mask=make.mask(200, share=0))
    assert (results.pop("lse") == -math.inf).all()
    assert not any(x.any() for x in results.values())


@on()
def test_padding_of_the_last_block_takes_no_weight(make):
    q, k, v = make.qkv(128, 130)
    out = sparsetile.attention(q.zero_(), k, v.fill_(1), block_mask=make.mask_of([[0, 1]]))
    assert (out == 1).all()


@on()
@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_nan_in_blocks_that_no_query_keeps(make, block):
    block_q, block_k = (block, block) if isinstance(block, int) else block
    clean = q, k, v = make.qkv(2 * block_q - 9, 5 * block_k - 9)
    mask = make.mask_of([[0, 1, 1, 0, 0], [0, 0, 1, 0, 0]], block)
    unused = make.ints([1, 0, 0, 1, 1]).bool().repeat_interleave(block_k)[: k.shape[1], None, None]
    k, v = k.masked_fill(unused, math.nan), v.masked_fill(unused, math.nan)
    check_results(evaluate(library_attention, q, k, v, block_mask=mask), *clean, block_mask=mask)


@on()
def test_mask_of_the_wrong_shape_states_the_right_one(make):
    with pytest.raises(ValueError, match=r"4\D{1,3}4"):
        sparsetile.attention(*make.qkv(512), block_mask=make.mask_of([[1] * 8] * 8))
