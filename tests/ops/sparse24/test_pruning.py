import itertools

import pytest
import torch

from sparsetile import compress_2_4, is_2_4, prune_2_4
from sparsetile.ops.sparse24 import groups
from tests.ops.sparse24.oracle import DTYPES, draw, draw_2_4, same

SHAPES = [(1, 1), (3, 2), (5, 7), (64, 128), (131, 261), (0, 8), (8, 0)]


@pytest.fixture(autouse=True)
def _small_slabs(monkeypatch):
    monkeypatch.setattr(groups, "_SLAB_ELEMENTS", {"cpu": 8192, "cuda": 8192})


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float32])
@pytest.mark.parametrize("shape", SHAPES)
def test_strips_keep_the_two_largest(shape, dtype, device):
    weight = draw(*shape, dtype=dtype, device=device)
    expected = weight.double().tolist()
    for row, first in itertools.product(expected, range(0, shape[1], 4)):
        for column in sorted(range(first, min(first + 4, shape[1])), key=lambda at: -abs(row[at]))[2:]:
            row[column] = 0
    pruned = prune_2_4(weight)
    assert pruned.dtype == dtype and pruned.double().tolist() == expected and is_2_4(pruned)


def test_ties_keep_the_lower_index_and_nan_is_kept():
    weight = torch.tensor([[1, -1, 1, 1, 0, 2, 3, -2, 1, 2, torch.nan, 3]])
    assert prune_2_4(weight).nan_to_num(9).tolist() == [[1, -1, 0, 0, 0, 2, 3, 0, 0, 0, 9, 3]]
    assert prune_2_4(torch.tensor([[1, 2, -128, 3]], dtype=torch.int8)).tolist() == [[0, 0, -128, 3]]


@pytest.mark.parametrize("dtype", DTYPES)
def test_tiles_are_the_best_of_all_patterns(dtype, device):
    masks = (torch.arange(2**16)[:, None] >> torch.arange(16) & 1).view(-1, 4, 4)
    masks = masks[(masks.sum(1) == 2).all(1) & (masks.sum(2) == 2).all(1)].double()
    weight = draw(70, 38, dtype=dtype, device=device)
    pruned = prune_2_4(weight, method="tile")

    def tiles(matrix):
        return torch.nn.functional.pad(matrix.cpu().double().abs(), (0, 2, 0, 2)).view(18, 4, 10, 4).transpose(1, 2)

    assert len(masks) == 90 and is_2_4(pruned) and is_2_4(pruned.T)
    assert torch.equal(tiles(pruned).sum((2, 3)), torch.einsum("abij,mij->abm", tiles(weight), masks).amax(2))
    assert ((pruned.double() == weight.double()) | (pruned.double() == 0)).all()


@pytest.mark.parametrize("method", ["strip", "tile"])
def test_only_inplace_changes_the_input(method, device):
    weight = torch.nn.Parameter(draw(24, 10, device=device).T)
    before, pruned = weight.detach().clone(), prune_2_4(weight, method=method)
    assert same(weight, before) and not is_2_4(weight)
    assert prune_2_4(weight, method=method, inplace=True) is weight and same(weight, pruned)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_compression_loses_nothing(shape, dtype, device):
    weight = draw_2_4(*shape, dtype, device)
    for view in (weight, weight.T.contiguous().T):
        sparse = compress_2_4(view)
        assert (sparse.shape, sparse.dtype, sparse.device) == (weight.shape, dtype, weight.device)
        assert same(sparse.to_dense(), weight) and same(sparse.to("cpu").to_dense(), weight.cpu())


@pytest.mark.parametrize("row", [5, 190])
def test_a_crowded_group_is_named(row, device):
    weight = torch.zeros(200, 128, dtype=torch.float16, device=device)
    weight[row, 8:11] = weight[row, 40:44] = weight[199, :4] = 1
    assert not is_2_4(weight)
    with pytest.raises(ValueError, match=rf"row {row}, columns 8 to 11 hold \[1.0, 1.0, 1.0, 0.0\]"):
        compress_2_4(weight)


def test_it_holds_nine_sixteenths_and_no_dense_copy(device):
    sparse = compress_2_4(torch.tensor([1, 0, 0, 2], dtype=torch.float16, device=device).repeat(4096, 1024))
    held = sum(value.untyped_storage().nbytes() for value in vars(sparse).values() if torch.is_tensor(value))
    assert held == sparse.nbytes == 2 * 4096 * 4096 * 9 // 16


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: prune_2_4(torch.ones(4)), ValueError, r"matrix.*\(4,\)"),
        (lambda: prune_2_4(torch.ones(4, 4), method="best"), ValueError, "'strip' or 'tile', got 'best'"),
        (lambda: prune_2_4(torch.ones(4).expand(4, 4), inplace=True), ValueError, "share memory"),
        (lambda: is_2_4([[1.0]]), TypeError, "tensor, got list"),
        (lambda: is_2_4(torch.ones(4, 4).long()), TypeError, "int64"),
        (lambda: compress_2_4(torch.zeros(4, 4)), TypeError, "float16, bfloat16.*float32"),
        (lambda: compress_2_4(torch.zeros(4, 4).half()).to(torch.bfloat16), TypeError, "must be a device"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
