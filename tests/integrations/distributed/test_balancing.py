import itertools
import random

import pytest
import torch

from sparsetile import BlockMask
from sparsetile.integrations.distributed.balancing import deal
from sparsetile.integrations.distributed.work import head_work, heads_differ
from sparsetile.ops.attention.api import describe
from sparsetile.ops.attention.operation import FORWARD
from tests.integrations.distributed.problems import problem
from tests.ops.attention.oracle import visible


def peak(work, hands):
    return max(sum(work[head] for head in hand) for hand in hands)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 8])
@pytest.mark.parametrize(("heads", "group_size"), [(0, 1), (1, 1), (9, 3), (8, 8), (32, 4), (40, 1), (28, 7)])
def test_every_head_is_dealt_once_and_no_hand_is_huge(heads, group_size, ranks):
    draw = random.Random(heads)
    work = tuple(draw.choice([0, 1, 2, 100]) for _ in range(heads))
    hands = deal(work, group_size, ranks)
    assert len(hands) == ranks
    assert sorted(itertools.chain(*hands)) == list(range(heads))
    assert all(list(hand) == sorted(hand) and len(hand) <= 2 * -(-heads // ranks) for hand in hands)


@pytest.mark.parametrize("seed", range(10))
def test_comes_close_to_the_best_deal(seed):
    draw = random.Random(seed)
    work = tuple(draw.randint(1, 100) for _ in range(8))
    best = min(
        max(sum(load for load, owner in zip(work, owners, strict=True) if owner == rank) for rank in range(3))
        for owners in itertools.product(range(3), repeat=8)
    )
    assert peak(work, deal(work, 2, 3)) <= 1.08 * best


def test_equal_heads_stay_in_order():
    assert deal((5,) * 8, 2, 2) == ((0, 1, 2, 3), (4, 5, 6, 7))
    assert deal((5,) * 8, 4, 4) == ((0, 1), (2, 3), (4, 5), (6, 7))


def test_groups_are_split_only_where_it_pays():
    assert set(deal((9, 9, 9, 9, 1, 1, 1, 1), 2, 2)) == {(0, 1, 4, 5), (2, 3, 6, 7)}
    work = (9, 9, 9, 9, 1, 1, 1, 1)
    assert peak(work, deal(work, 4, 2)) == 20


def test_one_heavy_head_gets_a_process_to_itself():
    assert (3,) in deal((1, 1, 1, 20, 1, 1, 1, 1), 1, 2)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("planes", [(2, 4), (1, 4), (2, 1), None])
@pytest.mark.parametrize(("queries", "keys"), [(300, 300), (130, 400), (400, 130)])
def test_work_counts_the_blocks_with_a_visible_pair(queries, keys, planes, causal):
    block_q, block_k = (32, 16) if planes else (128, 128)
    rows, columns = -(-queries // block_q), -(-keys // block_k)
    mask = planes and BlockMask.from_dense(torch.rand(*planes, rows, columns) < 0.6, (block_q, block_k))
    options = {"block_mask": mask, "causal": causal, "window": (torch.tensor([-1, 0, 40, 100]), 70)}
    options["sink_tokens"] = torch.tensor([0, 0, 17, 3])
    pairs = torch.stack([visible(b, queries, keys, "cpu", **options) for b in range(2)])
    blocks = torch.nn.functional.max_pool2d(pairs.float(), (block_q, block_k), ceil_mode=True)
    q, k = torch.empty(2, queries, 4, 8), torch.empty(2, keys, 2, 8)
    assert (
        head_work(FORWARD.checked(describe(q, k, k, **options))).tolist() == (blocks.sum((0, 2, 3)) + 2 * rows).tolist()
    )


@pytest.mark.parametrize("name", ["ranges", "bits and ranges", "lists for key heads", "rows of their own"])
def test_work_counts_the_blocks_of_every_kind_of_mask(name):
    qkv, options = problem(name)
    blocks = options["block_mask"].to_dense()
    plain = BlockMask.from_dense(blocks.repeat_interleave(qkv[0].shape[2] // blocks.shape[1], 1), 16)
    found, expected = (FORWARD.checked(describe(*qkv, **{**options, **new})) for new in ({}, {"block_mask": plain}))
    assert heads_differ(found)
    assert torch.equal(head_work(found), head_work(expected))
