"""What the scales and means must not let through: other sequences, padding, unkept blocks, and bad values."""

import math

import pytest
import torch

import sparsetile
from sparsetile import BlockMask
from tests.faults import noting
from tests.ops.attention.int8.rounding import EVERYWHERE, UNINTERPRETED, assert_identical, attend
from tests.ops.attention.int8.test_options import as_bias
from tests.ops.attention.suite.problems import assert_alike, on
from tests.ops.attention.suite.test_bad_values import BAD_OFFSETS

GARBAGE = pytest.mark.parametrize("garbage", [math.nan, math.inf, 3e4])


@on(*UNINTERPRETED)
@GARBAGE
def test_one_sequence_of_a_batch_changes_no_bit_of_another(make, garbage):
    inputs = make.qkv(150, 200, batch=3)
    expected = attend(*inputs)
    for x in inputs:
        x[::2] = garbage
    assert_identical([x[1] for x in attend(*inputs)], [x[1] for x in expected])


@on(*UNINTERPRETED)
@GARBAGE
@pytest.mark.parametrize("block", [None, 64])
def test_packed_neighbours_and_spare_tokens_change_no_bit(make, block, garbage):
    inputs = make.packed([70, 150, 30], spare=9)
    options = {"block_mask": block and make.mask(150, block=block, planes=(3, 4))}
    expected, expected_lse = attend(*inputs, **options)
    for x in inputs[:3]:
        x[:70] = x[220:] = garbage
    out, lse = attend(*inputs, **options)
    assert_identical((out[70:220], lse[:, 70:220]), (expected[70:220], expected_lse[:, 70:220]))
    assert not out[250:].any() and lse[:, 250:].isneginf().all()


@on(*UNINTERPRETED)
@pytest.mark.parametrize("before", [1, 64, 200])
def test_a_packed_sequence_is_rounded_alike_wherever_it_starts(make, before):
    own, others = (make.packed([tokens])[:3] for tokens in (300, 200))

    def placed_after(count):
        tensors = [torch.cat((other[:count], x, other[count:])) for x, other in zip(own, others, strict=True)]
        starts = make.ints([0, count, count + 300, 500])
        out, lse = attend(*tensors, starts, starts, 300, 300, causal=True)
        return out[count : count + 300], lse[:, count : count + 300]

    assert_identical(placed_after(before), placed_after(0))


@on(*EVERYWHERE)
@pytest.mark.parametrize(("dtype", "garbage"), [(torch.bool, math.nan), (torch.float32, math.nan), (torch.bool, 3e4)])
def test_padded_keys_change_no_bit(make, dtype, garbage):
    q, k, v = make.qkv(30, 300, batch=2)
    keys = torch.arange(300, device=make.device)
    valid = torch.stack((keys < 100, (keys >= 140) & make.flags(300, share=0.8)))
    bias = as_bias(valid[:, None, None], dtype)
    expected = attend(q, k, v, bias=bias)
    k[~valid] = v[~valid] = garbage
    assert_identical(attend(q, k, v, bias=bias), expected)


@on(*EVERYWHERE)
@pytest.mark.parametrize(("dtype", "causal"), [(torch.float32, False), (torch.bfloat16, True)], ids=["full", "causal"])
def test_keys_padded_by_a_large_number_change_no_bit(make, dtype, causal):
    q, k, v = make.qkv(20, 150, batch=2, heads=1, key_heads=1)
    keys = torch.arange(150, device=make.device)
    valid = torch.stack((keys < 100, keys < 140 if causal else keys >= 30))
    hidden = torch.tensor([[-1e4], [torch.finfo(dtype).min]], device=make.device)
    bias = torch.where(valid, 0, hidden).to(dtype)[:, None, None]
    expected = attend(q, k, v, bias=as_bias(valid[:, None, None], torch.float32), causal=causal)
    k[~valid], v[~valid] = 100, math.nan
    assert_identical(attend(q, k, v, bias=bias, causal=causal), expected)


@on(*UNINTERPRETED)
@GARBAGE
@pytest.mark.parametrize("block", [64, 128, 192, (128, 64)], ids=str)
def test_blocks_that_no_query_keeps_change_no_bit(make, block, garbage):
    size = block if isinstance(block, int) else block[1]
    q, k, v = make.qkv(200, 5 * size - 9)
    keep = make.mask(200, 5 * size, block=block, share=0.8).to_dense().clone()
    keep[..., ::2] = False
    mask, unkept = BlockMask.from_dense(keep, block), torch.arange(k.shape[1], device=make.device) // size % 2 == 0
    expected = attend(q, k, v, block_mask=mask)
    k[:, unkept] = v[:, unkept] = garbage
    assert_identical(attend(q, k, v, block_mask=mask), expected)


@on(*UNINTERPRETED)
def test_later_tokens_reach_back_only_to_the_start_of_their_group(make):
    inputs = make.qkv(400)
    expected, expected_lse = attend(*inputs, causal=True)
    for x in inputs:
        x[:, 300:] *= 50
    out, lse = attend(*inputs, causal=True)
    assert_identical((out[:, :256], lse[..., :256]), (expected[:, :256], expected_lse[..., :256]))


@on(*UNINTERPRETED)
def test_with_fewer_queries_than_keys_they_reach_back_to_the_first_tile_that_sees_their_group(make):
    """Query 128 sits on key 178, and its tile is the first to see the group that starts at key 256."""
    q, k, v = make.qkv(350, 400)
    expected, expected_lse = attend(q, k, v, causal=True)
    k[:, 256:] = v[:, 256:] = math.nan
    out, lse = attend(q, k, v, causal=True)
    assert_identical((out[:, :128], lse[..., :128]), (expected[:, :128], expected_lse[..., :128]))


@on(*EVERYWHERE)
@pytest.mark.parametrize("name", list("qkv"))
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter
def test_nan_in_a_token_that_counts_is_not_rounded_away(make, name):
    inputs = dict(zip("qkv", make.qkv(20, 150, batch=1, heads=2, key_heads=2), strict=True))
    expected, _ = attend(*inputs.values())
    inputs[name][0, 7, 1, 3] = math.nan
    out, _ = attend(*inputs.values())
    rows = (
        torch.arange(20, device=make.device) == 7 if name == "q" else torch.ones_like(out[0, :, 0, 0], dtype=torch.bool)
    )
    assert out[0, rows, 1, 3].isnan().all()
    assert_identical((out[0, ~rows], out[:, :, 0]), (expected[0, ~rows], expected[:, :, 0]))


def assert_spoiled(results, clean, tokens):
    """Packed results are NaN at these tokens, and as they were at all others."""
    spoiled = torch.zeros(len(clean[0]), dtype=torch.bool, device=clean[0].device)
    spoiled[tokens] = True
    for actual, expected in ((results[0], clean[0]), (results[1].mT, clean[1].mT)):
        assert actual[spoiled].isnan().all()
        assert_alike(actual[~spoiled], expected[~spoiled])


@on(*UNINTERPRETED)
@pytest.mark.parametrize("side", ["q", "k"])
@pytest.mark.parametrize("kind", BAD_OFFSETS)
def test_bad_offsets(make, unchecked, side, kind):
    inputs, (entry, value, spoiled) = make.packed([10, 30, 70, 5, 65, 10], spare=4), BAD_OFFSETS[kind]
    clean = attend(*inputs, causal=True)
    inputs[3 if side == "q" else 4][entry] = value
    with noting(f"cu_seqlens_{side}"):
        results = attend(*inputs, causal=True)
    assert_spoiled(results, clean, spoiled)


@on(*UNINTERPRETED)
@pytest.mark.parametrize("side", ["q", "k"])
def test_a_sequence_above_its_maximum_length(make, unchecked, side):
    *inputs, _, _ = make.packed([20, 150, 100], [30, 140, 90])
    longest = (128, 140) if side == "q" else (150, 128)
    valid = make.flags(3, 1, 1, 140, share=0.9)
    clean = attend(*inputs, 150, 140, bias=valid)
    with noting(f"max_seqlen_{side}"):
        results = attend(*inputs, *longest, bias=valid[..., : longest[1]].contiguous())
    assert_spoiled(results, clean, slice(20, 170))


@on(*UNINTERPRETED)
def test_a_negative_number_of_sink_tokens(make, unchecked):
    inputs, sinks = make.qkv(70), make.ints([3] * make.heads)
    expected, _ = attend(*inputs, window=(9, 0), sink_tokens=sinks)
    sinks[1], expected[:, :, 1] = -1, math.nan
    with noting("sink_tokens"):
        out, _ = attend(*inputs, window=(9, 0), sink_tokens=sinks)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@on(*UNINTERPRETED)
@pytest.mark.parametrize("block", [64, 128])
@pytest.mark.parametrize("keys", [130, 2], ids=["seen", "hidden by causal"])
def test_a_bad_row_of_the_mask(make, unchecked, block, keys):
    inputs = make.qkv(block + 9, keys)
    keep = torch.ones(1, make.heads, 2, -(-keys // block), dtype=torch.uint8, device=make.device)
    expected, _ = attend(*inputs, block_mask=BlockMask(keep.bool(), block), causal=True)
    keep[0, 1, 0], expected[:, :block, 1] = 2, math.nan
    out, _ = attend(*inputs, block_mask=BlockMask(keep, block), causal=True)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@on("torch", "hopper-128")
def test_bad_offsets_raise_at_once_where_values_are_checked(make, monkeypatch):
    monkeypatch.setenv("SPARSETILE_CHECK", "1")
    q, k, v, good, *_ = make.packed([100, 200])
    with pytest.raises(ValueError, match="cu_seqlens_k"):
        sparsetile.attention_varlen(q, k, v, good, make.ints([0, 100, 10**6]), 200, 200, precision="int8")
