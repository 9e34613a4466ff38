"""Masks from values that the host has not checked: bad rows are marked, the others are right, and one error follows."""

import re

import pytest
import torch

import sparsetile
from sparsetile import BlockMask
from sparsetile.ops.attention.call import SINKS_ONLY
from sparsetile.ops.attention.mask_building import portable
from sparsetile.ops.attention.mask_building.call import Indices, Numbers, Patterns, Ranges
from sparsetile.ops.attention.mask_building.operation import FROM_PATTERNS, FROM_RANGES, mask_backend
from sparsetile.ops.attention.mask_parts import LIST_END
from sparsetile.runtime import compiler, faults
from tests.faults import noting

needs_nvrtc = pytest.mark.skipif(bool(compiler.unavailable()), reason="needs NVRTC")
GPU = pytest.mark.gpu


@pytest.fixture(
    params=[
        ("torch", "cpu"),
        pytest.param(("torch", "cuda"), marks=GPU),
        pytest.param(("portable", "cuda"), marks=GPU),
    ],
    ids="-".join,
)
def place(request, unchecked):
    """A device, with one of the back ends that it has."""
    with sparsetile.use_backend(request.param[0]):
        yield torch.device(request.param[1])


def picture(plane):
    return ["".join(".#!"[byte] for byte in row) for row in plane.tolist()]


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        *[(dtype, -torch.inf) for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)],
        (torch.float32, 0.5),
        (torch.float32, torch.nan),
        (torch.uint8, 2),
        (torch.int8, -128),
        (torch.int16, 257),
        (torch.int32, -1),
        (torch.int64, 2**32 + 1),
    ],
    ids=str,
)
def test_from_dense_marks_the_rows_that_hold_other_numbers(place, dtype, value):
    expected = torch.randint(2, (2, 3, 5, 300), dtype=torch.uint8)
    numbers = torch.where(expected == 1, 1, -0.0).to(dtype)
    assert torch.equal(BlockMask.from_dense(numbers.to(place)).keep.cpu(), expected)
    faults.raise_noted()
    numbers[1, 2, 4, 299] = numbers[0, 1, 0, 0] = value
    expected[1, 2, 4] = expected[0, 1, 0] = 2
    with noting("from_dense was given keep with values other than 0 and 1"):
        mask = BlockMask.from_dense(numbers.to(place).mT.contiguous().mT)
    assert torch.equal(mask.keep.cpu(), expected)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(
    ("row", "count", "argument"),
    [
        ([0, 3], 2, "indices"),
        ([-2, 0], 1, "indices"),
        ([0, 127], None, "indices"),
        ([0, 1], 3, "counts"),
        ([0, 1], -1, "counts"),
    ],
    ids=str,
)
def test_from_indices_marks_the_rows_with_a_bad_index_or_count(place, dtype, row, count, argument):
    indices = torch.tensor([[2, -1], row, [1, 99 if count else 1]], dtype=dtype, device=place)
    counts = count and torch.tensor([2, count, 1], dtype=dtype, device=place)
    with noting(f"call, BlockMask.from_indices was given {argument} [^;]*$"):
        mask = BlockMask.from_indices(indices, counts, key_blocks=3)
    assert picture(mask.keep[0, 0]) == ["..#", "!!!", ".#."]


def test_from_indices_reads_long_rows_and_all_64_bits(place):
    best = torch.rand(2, 3, 7, 200).topk(70)
    indices, expected = best.indices[..., :69], torch.zeros(2, 3, 7, 200).scatter(-1, best.indices[..., :69], 1)
    indices[1, 1, 1, 68], expected[1, 1, 1] = 2**32, 2
    with noting("indices"):
        mask = BlockMask.from_indices(indices.to(place), key_blocks=200)
    assert torch.equal(mask.keep.cpu(), expected.byte())


def test_a_long_mask_lists_its_blocks_and_marks_its_bad_rows(place):
    indices = torch.tensor([[900, 7, 900], [-1, 2**32 + 5, 0], [-1, 5, 9999], [3, 2, 1]], device=place)
    with noting("from_indices was given indices"):
        mask = BlockMask.from_indices(indices, torch.tensor([3, 3, 2, 0], device=place), key_blocks=1000)
    assert mask.keep[0, 0].tolist() == [[7, 900, LIST_END], [-1] * 3, [5, LIST_END, LIST_END], [LIST_END] * 3]
    everything = BlockMask.from_dense(torch.ones(4, 1000, dtype=torch.bool, device=place))
    assert all((joined.keep[0, 0, 1] == -1).all() for joined in (mask & everything, mask & mask, mask | mask))
    assert ((mask | everything).keep[0, 0, 1] == 2).all() and mask.density == 3 / 4000


def test_ranges_are_clipped_and_each_group_is_bounded(place):
    i = torch.arange(66, device=place)
    parts = BlockMask.from_ranges(i - 3, (i + 70).masked_fill(i == 65, 9), 130).parts
    assert parts.ranges[0, 0, 0, [0, 63, 64, 65, 127]].tolist() == [[0, 70], [60, 130], [61, 130], [0, 0], [0, 0]]
    assert parts.range_bounds[0, 0, 0].tolist() == [[0, 130, 60, 70], [61, 130, 61, 0]]


@GPU
@needs_nvrtc
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 3, 2, 64), (3, 1, 1, 1000), (1, 2, 1, 100_001)], ids=str)
@pytest.mark.parametrize(
    "dtypes", [(torch.int32, torch.int64), (torch.int64, torch.int32), (torch.int16, torch.uint8)], ids=str
)
def test_the_ranges_kernel_matches_torch(device, shape, dtypes):
    for least_width in (-50, 100):
        starts = torch.randint(-20, 100, shape, device=device)
        sides = torch.stack((starts, starts + least_width + torch.randint_like(starts, 100)), -1)
        sides[..., 70::500, 0], sides[..., 71::500, 1] = -(2**40), 2**40
        sides = [side.to(dtype) for side, dtype in zip(sides.unbind(-1), dtypes, strict=True)]
        ours, expected = (FROM_RANGES(Ranges(*sides, 250, backend)) for backend in ("portable", "torch"))
        assert all(map(torch.equal, ours, expected))


def test_a_bad_row_stays_bad_and_gives_nan(place):
    with noting("from_dense"):
        bad = BlockMask.from_dense(torch.tensor([[1, 0], [0, -torch.inf]], device=place), 64)
    other = BlockMask.from_dense(torch.tensor([[True, True], [True, False]], device=place), 64)
    assert [picture(mask.keep[0, 0]) for mask in (bad & other, other & bad, bad & bad, bad.to("cpu"))] == [
        ["#.", "!!"]
    ] * 4
    assert [picture(mask.keep[0, 0]) for mask in (bad | other, other | bad)] == [["##", "!!"]] * 2
    assert picture(bad.to_dense()[0, 0]) == ["#.", ".."] and bad.density == 0.25
    assert repr(bad).splitlines()[1:] == ["██··", "!!!!"]
    q = torch.ones(1, 128, 1, 64, dtype=torch.float16, device=place)
    out = sparsetile.attention(q, q, q, block_mask=bad | other)
    assert (out[:, :64] == 1).all() and out[:, 64:].isnan().all()


@GPU
@pytest.mark.parametrize("backend", ["torch", "portable"], indirect=True)
def test_building_never_waits_and_a_valid_mask_clears_no_note(backend, device):
    indices, numbers = torch.tensor([[0, 1], [2, -1]], device=device), torch.ones(2, 3, device=device)

    def build():
        return BlockMask.from_indices(indices, key_blocks=3) & BlockMask.from_dense(numbers)

    build()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # A wait would end the capture with an error.
        mask = build()
    with noting("from_indices was given indices"):
        indices[0, 0] = 3
        graph.replay()
        first = mask.keep.clone()
        indices[0, 0] = 1
        graph.replay()
    assert (picture(first[0, 0]), picture(mask.keep[0, 0])) == (["!!!", "..#"], [".#.", "..#"])


def patterns(device, types, streaming, base, lengths=(100, 300), rows=1, cols=3, causal=True, in_tokens=False):
    tensors = [types, streaming, base, [0, lengths[0]], [0, lengths[1]]]
    tensors = [None if x is None else torch.as_tensor(x, device=device) for x in tensors]
    return Patterns(*tensors, len(types), rows, cols, causal, in_tokens, mask_backend())


@pytest.mark.parametrize(
    ("lengths", "causal", "expected"),
    [
        ((384, 640), True, ["###..", "#.##.", "#..##"]),
        ((384, 385), True, ["##...", "###..", "#.##."]),
        ((384, 250), True, ["#....", "#....", "##..."]),
        ((384, 500), False, ["#.##.", "#.##.", "#.##."]),
    ],
)
def test_streaming_blocks(place, lengths, causal, expected):
    keep, _, _ = FROM_PATTERNS(patterns(place, [-1], [1, 2], None, lengths, 3, 5, causal))
    assert picture(keep[0, 0]) == expected


def test_planes_are_counted_and_windows_count_tokens(place):
    base, types = torch.eye(3, dtype=torch.bool).view(1, 3, 1, 3), [1, -1, 3, 1, 0, -5]
    keep, lefts, sinks = FROM_PATTERNS(patterns(place, types, [-9, 9, 4, 10, *[9] * 6, 2, 0], base, in_tokens=True))
    assert picture(keep[0, :, 0]) == ["#..", "###", "..#", ".#.", "###", "###"]
    assert lefts.tolist() == [-1, 9, -1, -1, -1, SINKS_ONLY]
    assert sinks.tolist() == [0, 4, 0, 0, 0, 2]


def drawn(device, heads=7, rows=5, cols=6, causal=True, in_tokens=False):
    """Three sequences, with plane numbers and sizes that are partly out of range."""
    starts = [torch.randint(128 * n + 1, (4,), device=device).cumsum(0).int() for n in (rows, cols)]
    types = torch.randint(-2, 5, (heads,), device=device, dtype=torch.int32)
    types[::2] = 1
    types[1], types[3] = -1, 0
    streaming = torch.randint(-1, 4, (2 * heads,), device=device, dtype=torch.int32)
    base = torch.rand(3, heads // 2, rows, cols, device=device) < 0.5
    return Patterns(types, streaming, base, *starts, heads, rows, cols, causal, in_tokens, "")


def test_operators_pass_opcheck(device):
    heads = drawn(device, in_tokens=True)
    calls = {
        "head_patterns": heads._replace(types=heads.types.clamp(max=0), streaming=heads.streaming.abs()),
        "mask_from_dense": Numbers(heads.base.float().mT, ""),
        "mask_from_indices": Indices(heads.base[0].long(), heads.base[0].sum(-1), 2, ""),
        "mask_from_ranges": Ranges(heads.base.int(), heads.base.long() * 5, 4, ""),
    }
    for name, call in calls.items():
        operator = getattr(torch.ops.sparsetile, name).default
        assert set(torch.library.opcheck(operator, tuple(call)).values()) == {"SUCCESS"}


@needs_nvrtc
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
def test_kernels_compile_without_local_memory(architecture):
    for kernel in portable.KERNELS:
        _, log = compiler.compile_program(kernel.program, architecture)
        assert re.search(r"\b0 bytes stack frame", log), log


@needs_nvrtc
def test_a_mask_from_numbers_indices_or_ranges_is_one_launch(launches):
    BlockMask.from_dense(torch.ones(9, 4))
    BlockMask.from_indices(torch.ones(9, 4).long(), torch.ones(9).int(), key_blocks=3)
    BlockMask.from_ranges(*torch.ones(2, 9 * 64).long(), 5)
    found = [(launch.kernel.name, launch.blocks) for launch in launches]
    assert found == [(f"sparsetile_mask_from_{source}", 2) for source in ("dense", "indices", "ranges")]


VARIANTS = {
    "as drawn": lambda p: p,
    "no base": lambda p: p._replace(base=None),
    "no streaming": lambda p: p._replace(streaming=None),
    "neither": lambda p: p._replace(base=p.base[:, :0], streaming=None),
    "one base for the batch": lambda p: p._replace(base=p.base[:1]),
    "expanded base": lambda p: p._replace(base=p.base[:1, :1].expand_as(p.base)),
    "transposed base": lambda p: p._replace(base=p.base.mT.contiguous().mT),
    "base of numbers": lambda p: p._replace(base=p.base.int() + (torch.rand_like(p.base.float()) < 0.01)),
    "misaligned base": lambda p: p._replace(base=p.base.flatten().repeat(2)[1 : p.base.numel() + 1].view_as(p.base)),
    "int64": lambda p: p._replace(types=p.types.long() * 2**33, cu_seqlens_k=p.cu_seqlens_k.long()),
    "huge sizes": lambda p: p._replace(streaming=torch.where(p.streaming > 1, 2**40, p.streaming.long())),
    "falling starts": lambda p: p._replace(cu_seqlens_q=p.cu_seqlens_q.flip(0)),
}


def results_and_error(call):
    results = [x.tolist() for x in FROM_PATTERNS(call)]
    try:
        faults.raise_noted()
    except ValueError as error:
        return results, str(error)
    return results, None


@GPU
@needs_nvrtc
@pytest.mark.parametrize(("heads", "rows", "cols"), [(7, 5, 6), (600, 3, 16), (4, 100, 208), (4, 67, 257)])
def test_the_patterns_kernel_matches_torch(device, unchecked, heads, rows, cols):
    for causal, in_tokens in ((False, False), (True, False), (True, True)):
        for name, vary in VARIANTS.items():
            call = vary(drawn(device, heads, rows, cols, causal, in_tokens))
            ours, expected = (results_and_error(call._replace(backend=each)) for each in ("portable", "torch"))
            assert bool(ours == expected), (name, causal, in_tokens, ours[1], expected[1])
