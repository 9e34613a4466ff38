import copy
import io
import pickle

import numpy as np
import pytest
import torch

import sparsetile
from sparsetile import BlockMask
from tests.ops.attention.masks import short_lists
from tests.ops.attention.oracle import check_forward

ONES = torch.ones(2, 3, dtype=torch.bool)
INDICES = torch.tensor([[0, 1], [2, -1]])


def drawn(mask):
    return " ".join("".join(".#"[kept] for kept in row) for row in mask.to_dense()[0, 0].tolist())


@pytest.mark.parametrize("planes", [(), (3,), (2, 3), (2, 1)])
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float16])
def test_from_dense_copies_any_rank_dtype_and_strides(device, planes, dtype):
    keep = (torch.rand(*planes, 5, 4, device=device) < 0.5).to(dtype).mT
    expected = keep.bool().clone().reshape(*(1, 1, *planes)[-2:], 4, 5)
    mask = BlockMask.from_dense(keep, (64, np.int64(32)))
    keep.zero_()
    mask.to_dense().zero_()
    assert torch.equal(mask.to_dense(), expected)
    assert mask.keep.stride()[2:] == (5, 1)
    assert (mask.shape, mask.device, mask.block_size) == (expected.shape, device, (64, 32))
    assert mask.density == expected.sum().item() / expected.numel()


def test_an_expanded_pattern_is_stored_once(device):
    mask = BlockMask.from_dense(torch.eye(4).expand(8, 16, 4, 4))
    for result in (mask, mask.to(device), mask & mask, mask | mask, pickle.loads(pickle.dumps(mask))):
        assert result.shape == (8, 16, 4, 4)
        assert result.keep.untyped_storage().nbytes() == 16
        assert result.density == 0.25


def test_from_indices_ignores_order_duplicates_padding_and_entries_past_counts(device):
    indices = torch.tensor([[3, 0, 3], [-1, 2, -1], [-1, -1, -1]], device=device)
    assert drawn(BlockMask.from_indices(indices, key_blocks=4)) == "#..# ..#. ...."
    indices[0, 2] = 99
    counts = torch.tensor([2, 1, 0], dtype=torch.int32, device=device)
    assert drawn(BlockMask.from_indices(indices.int(), counts, key_blocks=4)) == "#..# .... ...."
    assert drawn(BlockMask.from_indices(indices[:, :0], key_blocks=2)) == ".. .. .."


def test_from_indices_with_planes(device):
    scores = torch.rand(2, 3, 4, 7, device=device)
    best = scores.topk(3)
    mask = BlockMask.from_indices(best.indices, key_blocks=7, block_size=16)
    assert torch.equal(mask.to_dense(), scores >= best.values[..., -1:])


@pytest.mark.parametrize(
    ("lengths", "sinks", "local", "options", "expected"),
    [
        ((80, 80), 1, 2, {}, "#.... ##... ###.. #.##. #..##"),
        ((48, 48), 2, 0, {}, "#.. ##. ##."),
        ((20, 80), 1, 1, {}, "#...# #...#"),
        ((32, 80), 0, 2, {}, "..##. ...##"),
        ((64, 32), 1, 1, {}, ".. .. #. ##"),
        ((64, 64), 0, 3, {"causal": False}, "##.. ###. .### ..##"),
        ((64, 64), 0, 2, {"causal": False}, "#... ##.. .##. ..##"),
        ((48, 48), 2, 0, {"causal": False}, "##. ##. ##."),
        ((64, 64), 0, 2, {"block_size": (32, 16)}, "##.. ..##"),
        ((64, 64), 0, 1, {"block_size": (16, 32)}, "#. #. .# .#"),
        ((0, 64), 1, 1, {}, ""),
    ],
)
def test_streaming(device, lengths, sinks, local, options, expected):
    options = {"block_size": 16, "device": device} | options
    mask = BlockMask.streaming(*lengths, sink_blocks=sinks, local_blocks=local, **options)
    assert (drawn(mask), mask.device) == (expected, device)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("lengths", [(400, 400), (50, 410), (700, 390)], ids=str)
@pytest.mark.parametrize(("sinks", "local"), [(0, 0), (2, 0), (0, 4), (2, 3)])
def test_streaming_lists_the_same_blocks(causal, lengths, sinks, local):
    options = {"sink_blocks": sinks, "local_blocks": local, "causal": causal, "block_size": (32, 16)}
    with short_lists():
        mask = BlockMask.streaming(*lengths, **options)
    assert mask.parts.listed and repr(mask) == repr(BlockMask.streaming(*lengths, **options))


def test_and_and_or_broadcast_over_batch_and_heads(device):
    a, b = torch.rand(2, 1, 4, 5, device=device) < 0.5, torch.rand(3, 4, 5, device=device) < 0.5
    first, second = BlockMask.from_dense(a), BlockMask.from_dense(b)
    assert torch.equal((first & second).to_dense(), a & b)
    assert torch.equal((first | second).to_dense(), a | b)


CAUSAL_MASKS = {
    "streaming": lambda q, k, **options: BlockMask.streaming(
        q.shape[1], k.shape[1], sink_blocks=1, local_blocks=2, block_size=16, **options
    ),
    "selected": lambda q, k, **options: sparsetile.select_blocks(q, k, top_k=3, block_size=16, **options),
}


@pytest.mark.parametrize("build", CAUSAL_MASKS.values(), ids=CAUSAL_MASKS)
def test_a_causal_mask_never_shows_a_query_later_keys(build):
    q = torch.randn(1, 70, 2, 8)
    mask, scattered = build(q, q, causal=True), BlockMask.from_dense(torch.rand(5, 5) < 0.3, 16)
    for derived in (mask, mask.to("cpu"), scattered | mask, mask & scattered):
        with pytest.raises(ValueError, match="causal=True"):
            sparsetile.attention(q, q, q, block_mask=derived)
        out = sparsetile.attention(q, q, q, block_mask=derived, causal=True)
        check_forward(out, None, q, q, q, block_mask=derived, causal=True)


@pytest.mark.parametrize("build", CAUSAL_MASKS.values(), ids=CAUSAL_MASKS)
@pytest.mark.parametrize(("queries", "causal"), [(1, True), (70, False)])
def test_causal_is_not_demanded_where_no_key_is_meant_to_be_hidden(build, queries, causal):
    q, k = torch.randn(1, queries, 2, 8), torch.randn(1, 70, 2, 8)
    mask = build(q, k, causal=causal)
    check_forward(sparsetile.attention(q, k, k, block_mask=mask), None, q, k, k, block_mask=mask, causal=causal)


def test_repr_draws_the_pattern():
    assert repr(BlockMask.from_dense(torch.eye(2), 64)).splitlines() == [
        "BlockMask(shape=(1, 1, 2, 2), block_size=(64, 64), density=0.500)",
        "██··",
        "··██",
    ]
    large = repr(BlockMask.from_dense(torch.eye(1000))).splitlines()[1:]
    assert [row.index("░") for row in large] == list(range(0, 64, 2))
    assert repr(BlockMask.from_dense(torch.ones(1, 1000))).splitlines()[1:] == ["█" * 64]
    for undrawable in (torch.ones(0, 3), ONES.to("meta")):
        assert repr(BlockMask.from_dense(undrawable)).endswith("block_size=(128, 128))")


def through_torch_save(mask):
    file = io.BytesIO()
    torch.save(mask, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("trip", [copy.deepcopy, lambda mask: pickle.loads(pickle.dumps(mask)), through_torch_save])
def test_copying_pickling_and_saving(device, trip):
    mask = trip(BlockMask(torch.eye(2, dtype=torch.bool, device=device)[None, None], (16, 64), needs_causal=True))
    assert (drawn(mask), mask.block_size, mask.needs_causal, mask.device) == ("#. .#", (16, 64), True, device)


def test_a_released_pickle_of_bools_is_still_a_mask(device):
    old = object.__new__(BlockMask)
    vars(old).update(keep=torch.eye(2, device=device).bool()[None, None], block_size=(16, 16), needs_causal=False)
    mask, column = (
        through_torch_save(old),
        BlockMask.from_indices(INDICES.new_zeros(2, 1).to(device), key_blocks=2, block_size=16),
    )
    assert [drawn(each) for each in (mask & mask, mask & column, column | mask)] == ["#. .#", "#. ..", "#. ##"]
    ranges = BlockMask.from_ranges(14, torch.full((32,), 18, device=device), 32, block_size=16)
    assert [int(each.to_tokens(32, 32).sum()) for each in (mask, mask & ranges, mask | ranges)] == [512, 64, 576]
    q, compiled = (
        torch.randn(1, 32, 1, 8, device=device),
        torch.compile(sparsetile.attention, fullgraph=True, backend="eager"),
    )
    for attend in (sparsetile.attention, compiled):
        check_forward(attend(q, q, q, block_mask=mask), None, q, q, q, block_mask=mask)


def test_masks_are_built_and_returned_under_torch_compile():
    def function(q, indices, counts, keep):
        tokens = q.shape[1]
        mask = BlockMask.from_indices(indices, counts, key_blocks=keep.shape[-1], block_size=16)
        mask = mask & BlockMask.from_dense(keep, 16).to(q.device)
        mask = mask | BlockMask.streaming(tokens, tokens, sink_blocks=1, local_blocks=1, block_size=16)
        return sparsetile.attention(q, q, q, block_mask=mask, causal=True), mask

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, blocks, stance in ((70, 5, "default"), (100, 7, "fail_on_recompile")):
        q, keep = torch.randn(1, tokens, 2, 8), torch.randint(2, (2, blocks, blocks))
        inputs = q, torch.randint(blocks, (blocks, 4)), torch.randint(5, (blocks,)), keep
        with torch.compiler.set_stance(stance):
            out, mask = compiled(*inputs)
        assert torch.equal(mask.to_dense(), function(*inputs)[1].to_dense())
        check_forward(out, None, q, q, q, block_mask=mask, causal=True)


def test_compiled_constructors_refuse_bad_values_on_a_cpu():
    def build(keep, indices):
        return (BlockMask.from_dense(keep) | BlockMask.from_indices(indices, key_blocks=3)).to_dense()

    compiled = torch.compile(build, fullgraph=True, backend="aot_eager")
    assert compiled(torch.zeros(2, 3), INDICES).tolist() == [[[[True, True, False], [False, False, True]]]]
    with pytest.raises(ValueError, match="for an additive mask"):
        compiled(torch.eye(2, 3).log(), INDICES)
    with pytest.raises(ValueError, match="indices must be -1 or from 0 to 2"):
        compiled(torch.zeros(2, 3), INDICES + 1)


def from_indices(*arguments, key_blocks=3):
    return lambda: BlockMask.from_indices(*arguments, key_blocks=key_blocks)


def from_dense(*arguments):
    return lambda: BlockMask.from_dense(*arguments)


def from_ranges(starts, ends, keys=9):
    return lambda: BlockMask.from_ranges(starts, ends, keys)


def joined(other):
    return lambda: BlockMask.from_dense(ONES.expand(2, 2, 3)) & other()


ERRORS = [
    (from_dense([[1]]), TypeError, "keep must be a tensor, got list"),
    (from_dense(ONES[0]), ValueError, r"keep must be \(rows, cols\), .* got shape \(3,\)"),
    (from_dense(torch.tensor([[0, -torch.inf]])), ValueError, "only 0 and 1; for an additive mask"),
    *((from_dense(ONES, size), ValueError, "16, 32 or a multiple of 64, got") for size in (0, -64, 48, (64, 8))),
    (from_dense(ONES, 64.0), TypeError, "block_size must be an int, got float"),
    (from_dense(ONES, (64, 64, 64)), TypeError, r"an int or a \(query, key\) pair"),
    (lambda: BlockMask(ONES[None, None], (48, 48)), ValueError, "block_size must be 16, 32"),
    (from_indices(INDICES.float()), TypeError, "indices must be an integer tensor, got torch.float32"),
    (from_indices(INDICES, [1, 1]), TypeError, "counts must be a tensor, got list"),
    (from_indices(INDICES, torch.tensor([1])), ValueError, r"counts must have shape \(2,\) on cpu, got \(1,\)"),
    (from_indices(INDICES, torch.tensor([1, 3])), ValueError, "counts must be from 0 to 2, got 1 to 3"),
    (from_indices(INDICES, key_blocks=2), ValueError, "indices must be -1 or from 0 to 1, got -1 to 2"),
    (from_indices(INDICES - 1), ValueError, "got -2 to 1"),
    (from_indices(INDICES, key_blocks=-1), ValueError, "key_blocks must be at least 0, got -1"),
    (lambda: BlockMask.streaming(9, 9, sink_blocks=1, local_blocks=-1), ValueError, "local_blocks must be at least 0"),
    (joined(from_dense(ONES, 64)), ValueError, r"same block_size, got \(128, 128\) and \(64, 64\)"),
    (joined(from_dense(ONES.T)), ValueError, "same rows and columns"),
    (joined(from_dense(ONES.expand(3, 2, 3))), ValueError, "batch and heads that broadcast"),
    (joined(from_dense(ONES.to("meta"))), ValueError, "same device, got cpu and meta"),
    (from_ranges(0, 5), TypeError, "starts or ends must be a tensor, got int"),
    (from_ranges(0.5, INDICES), TypeError, "starts must be an int, got float"),
    (from_ranges(0, INDICES.float()), TypeError, "ends must be an integer tensor"),
    (from_ranges(INDICES, torch.arange(3)), ValueError, r"broadcast to \(Sq,\), .* got \(2, 2\) on cpu and \(3,\)"),
    (from_ranges(0, INDICES[None, None]), ValueError, r"got \(1, 1, 2, 2\)"),
    (from_ranges(INDICES, INDICES.to("meta")), ValueError, "must be on one device"),
    (from_ranges(0, INDICES, -1), ValueError, "seqlen_k must be at least 0"),
    (lambda: from_ranges(0, INDICES)() | from_ranges(0, INDICES, 8)(), ValueError, "same numbers of queries and keys"),
    (lambda: from_ranges(0, INDICES)().to_tokens(2, 10), ValueError, r"at most the \(2, 9\) that the mask covers"),
    (lambda: BlockMask.from_function(ONES, 2, 3), TypeError, "keep must be a function"),
    (lambda: BlockMask.from_function(lambda b, h, i, j: i - j, 2, 3), TypeError, "one bool, .* got torch.int64"),
    (lambda: BlockMask.from_function(lambda b, h, i, j: True, 2, 3), TypeError, "one bool, .* got bool"),
    (
        lambda: BlockMask.from_function(torch.eq, 2, 3, block_size=8192),
        ValueError,
        r"block_size of up to 2\*\*24 pairs",
    ),
    (joined(lambda: 1), TypeError, "unsupported operand"),
]


@pytest.mark.parametrize(("build", "error", "message"), ERRORS, ids=[row[2] for row in ERRORS])
def test_errors(build, error, message):
    with pytest.raises(error, match=message):
        build()
