"""Sequences of different lengths, packed end to end."""

import math
from itertools import pairwise

import pytest
import torch

import sparsetile
from tests.ops.attention.oracle import check_attention, evaluate, library_attention
from tests.ops.attention.suite.problems import HOPPER, assert_alike, on


@on()
@pytest.mark.parametrize("causal", [False, True])
def test_unequal_and_empty_sequences(make, causal):
    check_attention(*make.packed([70, 0, 1, 130, 9, 0], [33, 5, 140, 130, 0, 0]), causal=causal)


@on("torch", "torch-cuda", "portable-cuda", *HOPPER)
@pytest.mark.parametrize("block", [64, 128])
@pytest.mark.parametrize("limits", [{}, {"causal": True}, {"window": (150, 3), "sink_tokens": 66}], ids=str)
def test_blocks_count_from_each_sequence(make, block, limits):
    inputs = make.packed([301, 64, 517, 1, 128], [430, 64, 390, 259, 127])
    check_attention(*inputs, block_mask=make.mask(517, 430, block=block, planes=(5, make.heads)), **limits)


@on()
def test_same_as_separate_calls(make):
    lengths = [200, 130, 1] if make.interpreted else [2048, 256, 1]
    inputs = make.packed(lengths)
    out = sparsetile.attention_varlen(*inputs, block_mask=make.mask(lengths[0], planes=(), share=1))
    for begin, end in pairwise(inputs[3].tolist()):
        assert_alike(out[begin:end], sparsetile.attention(*(x[None, begin:end] for x in inputs[:3]))[0])


@on()
@pytest.mark.parametrize("causal", [False, True])
def test_neighbours_full_of_nan(make, causal):
    q, k, v, *packing = make.packed([30, 70, 50], [41, 37, 90], spare=3)
    poisoned, own_q, own_k = [], slice(30, 100), slice(41, 78)
    for x, own in ((q, own_q), (k, own_k), (v, own_k)):
        poisoned.append(torch.full_like(x, math.nan))
        poisoned[-1][own] = x[own]
    results = evaluate(library_attention, *poisoned, *packing, causal=causal)
    clean = check_attention(q, k, v, *packing, causal=causal)
    assert_alike(results["lse"][:, own_q], clean["lse"][:, own_q])
    for name, own in (("out", own_q), ("dq", own_q), ("dk", own_k), ("dv", own_k)):
        assert_alike(results[name][own], clean[name][own])


@on()
def test_nan_in_a_neighbours_output_gradient(make):
    q, k, v, *packing = make.packed([70, 50])
    leaves = [x.requires_grad_() for x in (q, k, v)]
    out, upstream = sparsetile.attention_varlen(*leaves, *packing), make.randn(*q.shape)
    clean = torch.autograd.grad(out, leaves, upstream, retain_graph=True)
    upstream[70:] = math.nan
    for actual, expected in zip(torch.autograd.grad(out, leaves, upstream), clean, strict=True):
        assert_alike(actual[:70], expected[:70])


@on()
def test_one_token_after_empty_sequences(make):
    inputs = make.packed([0, 0, 0, 1], heads=21, key_heads=7, dim=120)
    torch.testing.assert_close(sparsetile.attention_varlen(*inputs), inputs[2].repeat_interleave(3, 1))


@on()
@pytest.mark.parametrize("spare", [2, 300])
def test_tokens_past_the_last_sequence(make, spare):
    results = check_attention(*make.packed([3, 5], spare=spare), through_lse=True)
    assert (results["lse"][:, 8:] == -math.inf).all()
    assert not any(results[name][8:].any() for name in ("out", "dq", "dk", "dv"))


@on()
def test_tokens_past_the_last_sequence_with_score_options(make):
    check_attention(*make.packed([30, 50], spare=2), through_lse=True, **make.score_options())


@on()
@pytest.mark.parametrize("masked", [False, True])
def test_maximum_lengths_may_be_overestimates(make, masked):
    inputs = make.packed([70, 130], [140, 20])[:5]
    mask = make.mask(500, 900, planes=(2, make.heads), share=0.8) if masked else None
    check_attention(*inputs, 500, 900, block_mask=mask, causal=True)


@on("torch", *HOPPER)
def test_many_short_sequences_and_a_long_one(make):
    queries, keys = ([*torch.randint(0, 20, (60,), generator=make.generator).tolist(), 700] for _ in range(2))
    check_attention(*make.packed(queries, keys), causal=True)


@on()
def test_every_sequence_is_empty(make):
    q, k, v, *packing = make.packed([0, 0], spare=4)
    results = evaluate(library_attention, q, k, v, *packing)
    assert (results.pop("lse") == -math.inf).all()
    assert not any(x.any() for x in results.values())


@on()
def test_packed_slices_of_one_projection(make):
    projection, bounds = make.randn(150, 3, make.heads, make.dim), make.ints([0, 20, 150])
    inputs = (*projection.unbind(1), bounds, bounds, 130, 130)
    check_attention(*inputs, causal=True)
