"""Bad values that only the GPU sees give NaN in the rows that they affect, and an error from the next call."""

import math

import pytest
import torch

import sparsetile
from tests.faults import noting
from tests.ops.attention.oracle import check_attention, evaluate, library_attention
from tests.ops.attention.suite.problems import HOPPER, KERNELS, assert_spoiled, capture, on

pytestmark = pytest.mark.usefixtures("unchecked")

# The sequences start at 0, 10, 40, 110, 115, 180 and 190, and 4 tokens follow them.
BAD_OFFSETS = {
    "a decrease": (3, 20, slice(10, 115)),
    "past the end": (6, 195, slice(180, None)),
    "huge": (2, 2**31 - 1, slice(10, 115)),
    "negative": (0, -1, slice(0, 10)),
    "the last one falls": (6, 84, slice(115, None)),
}


@on()
@pytest.mark.parametrize("side", ["q", "k"])
@pytest.mark.parametrize("kind", BAD_OFFSETS)
def test_bad_offsets(make, side, kind):
    if make.interpreted and side == "k" and kind != "a decrease":
        pytest.skip("the interpreter is slow, and both sides share their code")
    inputs, (entry, value, spoiled) = make.packed([10, 30, 70, 5, 65, 10], spare=4, dim=16), BAD_OFFSETS[kind]
    clean = evaluate(library_attention, *inputs, causal=True)
    inputs[3 if side == "q" else 4][entry] = value
    with noting(f"cu_seqlens_{side}"):
        results = evaluate(library_attention, *inputs, causal=True)
    assert_spoiled(results, clean, spoiled, spoiled)


@on()
@pytest.mark.parametrize("offsets", [[0, 70, 14], [50, 60, 70, 0, 10, 20]], ids=["too few left", "runs that overlap"])
def test_offsets_that_leave_no_sequence_sound(make, offsets):
    q, k, v, *_ = make.packed([84])
    with noting("cu_seqlens_q"):
        out = sparsetile.attention_varlen(q, k, v, *[make.ints(offsets)] * 2, 84, 84)
    assert out.isnan().all()


@on(*HOPPER)
def test_bad_offsets_in_the_fused_backward_pass(make, always_fused):
    inputs = make.packed([130, 300, 70, 200, 150])
    clean = evaluate(library_attention, *inputs)
    inputs[3][3] = 400
    with noting("cu_seqlens_q"):
        results = evaluate(library_attention, *inputs)
    assert_spoiled(results, clean, slice(130, 700), slice(130, 700))


@on()
@pytest.mark.parametrize("side", ["q", "k"])
@pytest.mark.parametrize("masked", [False, True])
def test_a_sequence_above_its_maximum_length(make, side, masked):
    *inputs, _, _ = make.packed([20, 150, 100], [30, 140, 90], dim=16)
    longest = (128, 140) if side == "q" else (150, 128)
    options = {"block_mask": make.mask(*longest, planes=(), share=1)} if masked else {}
    clean = evaluate(library_attention, *inputs, 150, 140)
    with noting(f"max_seqlen_{side}"):
        results = evaluate(library_attention, *inputs, *longest, **options)
    assert_spoiled(results, clean, slice(20, 170), slice(30, 170))


@on()
def test_a_maximum_length_of_zero(make):
    with noting("max_seqlen_q"):
        out = sparsetile.attention_varlen(*make.packed([5], spare=2)[:5], 0, 0)
    assert out[:5].isnan().all() and not out[5:].any()


@on()
@pytest.mark.parametrize("window", [None, (9, 0)])
def test_a_negative_number_of_sink_tokens(make, window):
    inputs, sinks = make.qkv(70), make.ints([3] * make.heads)
    expected = sparsetile.attention(*inputs, window=window, sink_tokens=sinks)
    sinks[1], expected[:, :, 1] = -1, math.nan
    with noting("sink_tokens"):
        out = sparsetile.attention(*inputs, window=window, sink_tokens=sinks)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@on()
@pytest.mark.parametrize("block", [64, 128])
@pytest.mark.parametrize("keys", [130, 2], ids=["seen", "hidden by causal"])
def test_a_bad_row_of_the_mask(make, block, keys):
    inputs = make.qkv(block + 9, keys)
    keep = torch.ones(1, make.heads, 2, -(-keys // block), dtype=torch.uint8, device=make.device)
    expected = check_attention(*inputs, block_mask=sparsetile.BlockMask(keep.bool(), block), causal=True)["out"].clone()
    keep[0, 1, 0], expected[:, :block, 1] = 2, math.nan
    out = sparsetile.attention(*inputs, block_mask=sparsetile.BlockMask(keep, block), causal=True)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@on(*KERNELS)
def test_a_replayed_graph_notes_its_fault(make):
    inputs = make.packed([70, 50])
    graph, out = capture(lambda: sparsetile.attention_varlen(*inputs))
    expected = sparsetile.attention_varlen(*inputs)
    inputs[3][2] = 500
    with noting("cu_seqlens_q"):
        graph.replay()
    assert out[70:].isnan().all() and torch.equal(out[:70], expected[:70])
