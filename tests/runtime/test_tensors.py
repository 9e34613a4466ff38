import itertools
import random

import torch

from sparsetile.runtime.tensors import may_overlap_itself


def test_no_overlap_is_missed():
    draw, memory, overlapping = random.Random(0), torch.arange(200), 0
    for _ in range(2000):
        dims = range(draw.randint(1, 4))
        view = memory.as_strided([draw.randint(0, 4) for _ in dims], [draw.randint(0, 12) for _ in dims])
        if view.unique().numel() < view.numel():
            overlapping += 1
            assert may_overlap_itself(view), (view.shape, view.stride())
    assert overlapping > 100


def test_slices_and_permutations_do_not_overlap():
    cuts = slice(None), slice(1, None), slice(None, None, 2), slice(1), slice(0)
    for cut, order in itertools.product(itertools.product(cuts, repeat=3), itertools.permutations(range(3))):
        assert not may_overlap_itself(torch.empty(3, 4, 5)[cut].permute(order))
