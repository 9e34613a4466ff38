"""A mask from `from_flex` gives what FlexAttention's `mask_mod` asks for, or is refused."""

import operator

import pytest
import torch
from torch.nn.attention import flex_attention as flex
from torch.utils._pytree import tree_map

import sparsetile
from sparsetile import BlockMask
from tests.ops.attention.oracle import visible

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
    "everything": (flex.noop_mask, 100, 70, {}, False),
    "nothing": (lambda b, h, i, j: j < 0, 100, 70, {}, False),
    "causal": (causal, 128, 128, {}, True),
    "causal, ragged": (causal, 100, 100, {}, True),
    "causal, oblong blocks": (causal, 150, 150, {"block": (64, 16)}, True),
    "causal, bottom-right": (lambda b, h, i, j: j <= i + 45, 55, 100, {}, True),
    "causal by blocks": (lambda b, h, i, j: j // BLOCK <= i // BLOCK, 100, 100, {}, False),
    "documents": (documents(32, 64, 10), 106, 106, {}, False),
    "causal documents": (flex.and_masks(causal, documents(32, 64, 10)), 106, 106, {}, True),
    "window for each head": (window_of_blocks, 150, 150, {"planes": (None, 3)}, False),
    "window for each sequence": (window_of_blocks, 150, 150, {"planes": (2, None)}, False),
    "causal window": (flex.and_masks(causal, window_of_blocks), 150, 150, {"planes": (2, 3)}, True),
}


@pytest.mark.parametrize(("mask_mod", "queries", "keys", "options", "needs_causal"), CASES.values(), ids=CASES)
def test_the_same_pairs_are_visible(device, mask_mod, queries, keys, options, needs_causal):
    mask = converted(mask_mod, queries, keys, device, **options)
    assert (mask.needs_causal, mask.device) == (needs_causal, device)
    expected = flex.create_mask(mask_mod, *options.get("planes", (None, None)), queries, keys, device)
    assert mask.shape[:2] == expected.shape[:2]
    for b, pairs in enumerate(expected):
        assert torch.equal(visible(b, queries, keys, device, block_mask=mask, causal=needs_causal), pairs)


REFUSED = {
    "window of tokens": (lambda b, h, i, j: (j <= i) & (i - j < 40), 128, 128),
    "documents that end inside blocks": (documents(50, 78), 128, 128),
    "top-left causal": (causal, 64, 128),
    "strictly causal": (lambda b, h, i, j: j < i, 128, 128),
    "causal with a visible prefix": (lambda b, h, i, j: (j <= i) | (j < 64), 128, 128),
}


@pytest.mark.parametrize("case", REFUSED.values(), ids=REFUSED)
def test_what_blocks_cannot_express_is_refused(device, case):
    with pytest.raises(ValueError, match="mask_mod hides parts of blocks"):
        converted(*case, device)


def test_lists_without_a_mask_mod_keep_whole_blocks():
    counts, indices = torch.tensor([[[1, 2]]]).int(), torch.tensor([[[[1, 0, 2], [2, 0, 1]]]]).int()
    mask = BlockMask.from_flex(flex.BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=BLOCK))
    assert mask.to_dense().int().tolist() == [[[[0, 1, 0], [1, 0, 1]]]]
    assert not mask.needs_causal


def test_a_causal_mask_needs_causal_even_when_moved_or_combined():
    mask, q = converted(causal, 70, 70, "cpu"), torch.randn(2, 70, 2, 8)
    torch.testing.assert_close(
        sparsetile.attention(q, q, q, block_mask=mask, causal=True), sparsetile.attention(q, q, q, causal=True)
    )
    other = BlockMask.from_dense(torch.eye(3), BLOCK)
    for derived in (mask, mask.to("cpu"), other & mask, other | mask):
        with pytest.raises(ValueError, match="causal=True"):
            sparsetile.attention(q, q, q, block_mask=derived)


def prefix(b, h, i, j):
    return j < 64


def test_a_union_whose_prefix_causal_would_cut_is_refused():
    lower, first = (converted(mask_mod, 128, 128, "cpu") for mask_mod in (causal, prefix))
    everything = BlockMask.from_dense(torch.ones(4, 4), BLOCK)
    moved = tree_map(torch.clone, first.to("cpu"))
    for a, b in ((lower, first), (first, lower), (lower & everything, moved), (lower, first | first)):
        with pytest.raises(ValueError, match=r"`\|` cannot join a causal FlexAttention mask and one that sees later"):
            a | b


def test_combinations_that_causal_expresses_are_exact():
    def earlier_blocks(b, h, i, j):
        return j // BLOCK < i // BLOCK

    own = flex.and_masks(causal, documents(64, 64))
    for a, join, b in ((own, "or", earlier_blocks), (own, "or", flex.and_masks(causal, prefix)), (own, "and", prefix)):
        mask = getattr(operator, f"{join}_")(converted(a, 128, 128, "cpu"), converted(b, 128, 128, "cpu"))
        expected = flex.create_mask(getattr(flex, f"{join}_masks")(a, b), None, None, 128, 128, "cpu")[0]
        assert mask.needs_causal and torch.equal(visible(0, 128, 128, "cpu", block_mask=mask, causal=True), expected)


def test_other_objects_and_block_sizes_are_refused():
    with pytest.raises(TypeError, match="must be a FlexAttention BlockMask, got Tensor"):
        BlockMask.from_flex(torch.eye(2))
    with pytest.raises(ValueError, match="block_size must be 16, 32 or a multiple of 64"):
        converted(causal, 96, 96, "cpu", block=48)
