"""A mask from `from_flex` gives what FlexAttention's `mask_mod` asks for."""

import operator

import pytest
import torch
from torch.nn.attention import flex_attention as flex

import sparsetile
from sparsetile import BlockMask

BLOCK = 32


def causal(b, h, i, j):
    return j <= i


def documents(*lengths):
    ends = torch.tensor(lengths).cumsum(0).tolist()

    def same_document(b, h, i, j):
        return sum(i >= end for end in ends) == sum(j >= end for end in ends)

    return same_document


def window_of_blocks(b, h, i, j):
    return (i // BLOCK - j // BLOCK).abs() <= h + b


def converted(mask_mod, queries, keys, device, planes=(None, None), block=BLOCK):
    return BlockMask.from_flex(flex.create_block_mask(mask_mod, *planes, queries, keys, device, BLOCK_SIZE=block))


CASES = {
    "everything": (flex.noop_mask, 100, 70, {}),
    "nothing": (lambda b, h, i, j: j < 0, 100, 70, {}),
    "causal": (causal, 128, 128, {}),
    "causal, ragged": (causal, 100, 100, {}),
    "causal, oblong blocks": (causal, 150, 150, {"block": (64, 16)}),
    "causal, bottom-right": (lambda b, h, i, j: j <= i + 45, 55, 100, {}),
    "causal by blocks": (lambda b, h, i, j: j // BLOCK <= i // BLOCK, 100, 100, {}),
    "documents": (documents(32, 64, 10), 106, 106, {}),
    "causal documents": (flex.and_masks(causal, documents(32, 64, 10)), 106, 106, {}),
    "window for each head": (window_of_blocks, 150, 150, {"planes": (None, 3)}),
    "window for each sequence": (window_of_blocks, 150, 150, {"planes": (2, None)}),
    "causal window": (flex.and_masks(causal, window_of_blocks), 150, 150, {"planes": (2, 3)}),
    "window of tokens": (lambda b, h, i, j: (j <= i) & (i - j < 40 + h), 128, 128, {"planes": (None, 2)}),
    "documents that end inside blocks": (documents(50, 78), 128, 128, {}),
    "top-left causal": (causal, 64, 128, {}),
    "causal with a visible prefix": (lambda b, h, i, j: (j <= i) | (j < 45), 128, 128, {}),
    "blocks that attention does not take": (flex.and_masks(causal, window_of_blocks), 150, 140, {"block": 48}),
}


@pytest.mark.parametrize(("mask_mod", "queries", "keys", "options"), CASES.values(), ids=CASES)
def test_the_same_pairs_are_visible(device, mask_mod, queries, keys, options):
    mask = converted(mask_mod, queries, keys, device, **options)
    assert (mask.needs_causal, mask.device) == (False, device)
    expected = flex.create_mask(mask_mod, *options.get("planes", (None, None)), queries, keys, device)
    assert torch.equal(mask.to_tokens(queries, keys), expected)


def test_lists_without_a_mask_mod_keep_whole_blocks():
    counts, indices = torch.tensor([[[1, 2]]]).int(), torch.tensor([[[[1, 0, 2], [2, 0, 1]]]]).int()
    mask = BlockMask.from_flex(flex.BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=BLOCK))
    assert mask.to_dense().int().tolist() == [[[[0, 1, 0], [1, 0, 1]]]]
    assert not mask.needs_causal


def test_the_mask_mod_applies_only_to_partial_blocks():
    def one(block):
        return torch.ones(1, 1, 1).int(), torch.tensor([[[[block, 0, 0]]]]).int()

    odd = flex.BlockMask.from_kv_blocks(*one(0), *one(2), BLOCK_SIZE=BLOCK, mask_mod=lambda b, h, i, j: j % 2 == 1)
    assert BlockMask.from_flex(odd).to_tokens(1, 96)[0, 0, 0].tolist() == [0, 1] * 16 + [0] * 32 + [1] * 32


def test_a_causal_mask_hides_later_keys_itself():
    mask, q = converted(causal, 70, 70, "cpu"), torch.randn(2, 70, 2, 8)
    for flag in (False, True):
        out = sparsetile.attention(q, q, q, block_mask=mask, causal=flag)
        torch.testing.assert_close(out, sparsetile.attention(q, q, q, causal=True))


@pytest.mark.parametrize("mask_mod", [causal, flex.noop_mask])
def test_it_must_cover_the_call(mask_mod):
    q = torch.randn(1, 71, 2, 8)
    with pytest.raises(ValueError, match="built for 70 queries and 70 keys, but got 71 and 71"):
        sparsetile.attention(q, q, q, block_mask=converted(mask_mod, 70, 70, "cpu"))


@pytest.mark.parametrize("join", ["and", "or"])
@pytest.mark.parametrize("other", [lambda b, h, i, j: j < 64, documents(50, 78)], ids=["prefix", "documents"])
def test_combinations_are_those_of_flex(join, other):
    mask = getattr(operator, f"{join}_")(converted(causal, 128, 128, "cpu"), converted(other, 128, 128, "cpu"))
    expected = flex.create_mask(getattr(flex, f"{join}_masks")(causal, other), None, None, 128, 128, "cpu")
    assert not mask.needs_causal and torch.equal(mask.to_tokens(128, 128), expected)


def test_other_objects_are_refused():
    with pytest.raises(TypeError, match="must be a FlexAttention BlockMask, got Tensor"):
        BlockMask.from_flex(torch.eye(2))
