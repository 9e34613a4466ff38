"""A problem's mask as a `BlockMask`, from the constructor that a user would call."""

import torch
from torch.utils._pytree import tree_leaves

from sparsetile import BlockMask
from sparsetile.bench.attention.cases import Problem


def _from_indices(problem: Problem) -> BlockMask:
    """As one sequence, the batch's masks lie along the diagonal."""
    case, keep = problem.case, problem.keep
    assert keep is not None and case.row_blocks
    blocks = keep.shape[3]
    kept, indices = keep.to(torch.int8).topk(min(case.row_blocks, blocks))
    if case.entry == "one sequence":
        firsts = torch.arange(case.batch, device=problem.device).view(-1, 1, 1, 1) * blocks
        kept, indices = (x.transpose(0, 1).flatten(1, 2) for x in (kept, indices + firsts))
        blocks *= case.batch
    return BlockMask.from_indices(indices.masked_fill(kept == 0, -1).int(), key_blocks=blocks, block_size=case.block)


def block_mask(problem: Problem) -> BlockMask | None:
    case, pairs = problem.case, problem.pairs
    if pairs and pairs.ranges:
        return BlockMask.from_ranges(*pairs.ranges, case.length)
    if pairs:
        return BlockMask.from_function(pairs.rule, case.length, case.length, device=problem.device)
    if case.row_blocks:
        return _from_indices(problem)
    return None if problem.keep is None else BlockMask.from_dense(problem.for_every_head(problem.keep), case.block)


def mask_bytes(problem: Problem) -> int:
    return sum(tensor.untyped_storage().nbytes() for tensor in tree_leaves(block_mask(problem)))
