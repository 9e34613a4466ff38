"""`&` and `|` keep exactly the pairs that they should, however their operands are stored."""

import operator
import random
from unittest import mock

import pytest
import torch

import sparsetile
from sparsetile import BlockMask
from sparsetile.ops.attention.mask_building import pairs
from tests.ops.attention.masks import CUTTING, Known, Masks, short_lists
from tests.ops.attention.oracle import check_forward

BATCH, HEADS, KEY_HEADS = 2, 4, 2


def earlier(masks):
    return masks.j <= masks.i[:, None] + masks.keys - masks.queries


def streaming(masks):
    mask = BlockMask.streaming(masks.queries, masks.keys, sink_blocks=1, local_blocks=1, block_size=masks.block)
    return Known(mask, masks.blocks(keep=mask.to_dense()).pairs & earlier(masks))


LEAVES = [
    Masks.blocks,
    Masks.lists,
    Masks.band,
    Masks.scattered,
    Masks.bits,
    streaming,
    lambda masks: masks.indices(2),
    lambda masks: masks.table(masks.blocks().pairs),
    lambda masks: masks.over(BATCH, masks.planes[1]).blocks(listed=masks.keys > 260, lengths=[masks.queries, 1]),
]


def draw_tree(rng, masks, depth):
    if depth == 0:
        return rng.choice(LEAVES)(masks.over(rng.choice([1, BATCH]), rng.choice([1, KEY_HEADS, HEADS])))
    operands = [draw_tree(rng, masks, below) for below in (rng.randrange(depth), depth - 1)]
    mask = rng.choice([operator.and_, operator.or_])(*rng.sample(operands, 2))
    return Known(mask, mask.pairs & earlier(masks)) if mask.needs_causal else mask


@pytest.mark.parametrize("seed", range(120))
def test_random_expressions(seed):
    rng = random.Random(seed)
    lengths = rng.choice([(128, 128), (70, 270), (150, 130), (1, 300)])
    masks = Masks(*lengths, rng.choice([16, (64, 32), (32, 64), (128, 16)]))
    with short_lists():
        mask = draw_tree(rng, masks, rng.randint(1, 3))
    assert torch.equal(mask.to_tokens(*lengths), mask.pairs)
    blocks = mask.to_dense()
    assert not (mask.pairs & ~masks.blocks(keep=blocks).pairs).any()
    assert mask.density == pytest.approx(blocks.double().mean().item())
    assert blocks.sum(3).max() <= (mask.parts.mask_width or masks.columns)
    q, k = torch.randn(BATCH, lengths[0], HEADS, 4), torch.randn(BATCH, lengths[1], KEY_HEADS, 4)
    out = sparsetile.attention(q, k, k, block_mask=mask, causal=mask.needs_causal)
    check_forward(out, None, q, k, k, block_mask=mask)


@pytest.mark.parametrize("prefix", [32, 40], ids=["whole blocks", "cut"])
@pytest.mark.parametrize("source", ["ranges", "function"])
def test_a_prefix_stays_visible_beside_a_causal_mask(prefix, source):
    masks = Masks(100, 100, 16)
    first = masks.ranges(0, prefix)
    mask = streaming(masks) | (first if source == "ranges" else masks.table(first.pairs))
    assert not mask.needs_causal and torch.equal(mask.to_tokens(100, 100), mask.pairs)


@pytest.mark.parametrize("kind", ["band", "documents", "bits", "blocks | ranges", "ranges with gaps"])
def test_to_dense_gives_only_the_blocks_that_hold_a_pair(kind):
    mask = CUTTING[kind](Masks(96, 160, 16, (2, 3)))
    assert torch.equal(mask.to_dense(), mask.pairs.view(2, 3, 6, 16, 10, 16).any((3, 5)))


@pytest.mark.parametrize(
    ("first", "second", "waiting"),
    [
        *(("blocks", kind, "") for kind in ("band", "bits", "every part")),
        ("causal", "band", ""),
        ("causal", "bits", "|"),
        ("band", "ranges with gaps", ""),
        ("band", "bits", "|"),
        ("bits", "bits", "&|"),
        ("blocks & ranges", "band", "|"),
        ("blocks | ranges", "band", "&"),
        ("blocks | ranges", "bits", "&|"),
    ],
)
def test_which_operations_wait(first, second, waiting):
    operands = [
        (CUTTING | {"blocks": Masks.blocks, "causal": streaming})[name](Masks(70, 70, 16)) for name in (first, second)
    ]
    for symbol, join in (("&", operator.and_), ("|", operator.or_)):
        with mock.patch.object(pairs, "evaluate", wraps=pairs.evaluate) as evaluate:
            join(*operands), join(*reversed(operands))
        assert evaluate.call_count == 2 * (symbol in waiting), symbol


def test_only_the_cut_blocks_have_bits():
    assert len(BlockMask.from_function(lambda b, h, i, j: j <= i, 1000, 1000).parts.bits) == 8


@pytest.mark.parametrize("sizes", [(0, 40, 1, 1), (40, 0, 1, 1), (0, 0, 1, 1), (40, 40, 0, 1), (40, 40, 1, 0)], ids=str)
def test_sizes_of_zero(sizes):
    queries, keys, batch, heads = sizes
    masks, q, k = Masks(queries, keys, 16, (batch, heads)), *(torch.ones(batch, n, heads, 4) for n in (queries, keys))
    leaves = [build(masks) for build in LEAVES[:-1]]
    for mask in (join(a, b) for a in leaves for b in leaves for join in (operator.and_, operator.or_)):
        assert mask.to_tokens(queries, keys).shape == mask.pairs.shape
        assert mask.to_dense().shape == mask.shape and repr(mask).startswith("BlockMask")
        assert not sparsetile.attention(q, k, k, block_mask=mask, causal=True).any()
