"""The antidiagonal estimator's GEMM in CUDA C++, and its border with the tiles that Triton scores."""

import itertools
import re

import pytest
import torch

import sparsetile
from sparsetile.ops.attention.selection import hopper
from sparsetile.ops.attention.selection.call import Call
from sparsetile.ops.attention.selection.portable import tiling
from sparsetile.runtime import compiler
from tests.ops.attention.selection.scenes import check, draw
from tests.planning import planning_with

on_hopper = pytest.mark.parametrize("backend", [pytest.param("hopper", marks=pytest.mark.gpu)], indirect=True)
offline = pytest.mark.skipif(
    torch.cuda.is_available() or bool(compiler.unavailable()), reason="needs NVRTC, and is covered without a GPU"
)


@pytest.fixture
def backend(request):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    with sparsetile.use_backend(request.param), sparsetile.trace() as calls:
        yield request.param
    assert calls[0].backend == "hopper"


@on_hopper
@pytest.mark.parametrize(("causal", "lookahead"), [(True, True), (True, False), (False, True), (False, False)])
@pytest.mark.parametrize(("queries", "keys"), [(4608, 4608), (4099, 8411), (6000, 4112), (16, 16)])
def test_masses(backend, device, queries, keys, causal, lookahead):
    q, k = draw(device, queries, keys, heads=(2, 1), dim=128, dtype=torch.bfloat16)
    check(q, k, causal=causal, lookahead=lookahead, return_scores=True)


@on_hopper
@pytest.mark.parametrize(("stride", "block", "dim"), [(16, 64, 72), (8, 128, 64), (8, (192, 256), 136)])
def test_each_width_of_a_cell(backend, device, stride, block, dim):
    q, k = draw(device, 2560, 4360, batch=2, dim=dim)
    check(q, k, causal=True, stride=stride, block_size=block, scale=-0.05, return_scores=True)


@on_hopper
@pytest.mark.parametrize("heads", [(12, 4), (5, 5)])
@pytest.mark.parametrize("lookahead", [True, False])
def test_many_tiles_in_many_bands(backend, device, heads, lookahead):
    q, k = (torch.randn(2, count, 30_003, 128, dtype=torch.bfloat16, device=device).transpose(1, 2) for count in heads)
    options = {"causal": True, "lookahead": lookahead, "scale": 0.5, "return_scores": True}
    with planning_with(tiling, "workspace_values", lambda call: 2**20):
        found = sparsetile.select_blocks(q, k, **options)[1]
        with sparsetile.use_backend("portable"):
            expected = sparsetile.select_blocks(q, k, **options)[1]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)


@on_hopper
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_only_the_rows_that_see_a_bad_key_keep_all(backend, device, value):
    q, k = draw(device, 4608, 4608, dim=128, dtype=torch.bfloat16)
    clean = sparsetile.select_blocks(q, k, causal=True, top_k=3).to_dense()[0, 0]
    k[0, 20 * 128 + 127] = value
    keep = sparsetile.select_blocks(q, k, causal=True, top_k=3).to_dense()[0, 0]
    assert torch.equal(keep[:20], clean[:20]) and torch.equal(keep[20:], torch.ones_like(keep).tril()[20:])


@pytest.mark.parametrize("options", [{"method": "pooled"}, {"block_size": 16}])
def test_forcing_hopper_leaves_other_calls_as_they_are(device, options):
    q, k = draw(device, 64, 64)
    with sparsetile.trace() as calls:
        usual = sparsetile.select_blocks(q, k, **options)
        with sparsetile.use_backend("hopper"):
            forced = sparsetile.select_blocks(q, k, **options)
    assert torch.equal(forced.keep, usual.keep) and calls[0] == calls[1] and calls[0].reason is None


@offline
@pytest.mark.parametrize(
    ("tokens", "batch_stride", "expected"),
    [(8192, 0, "hopper"), (8192, 3, "portable"), (2048, 0, "portable"), (8195, 0, "portable"), (32771, 0, "hopper")],
)
def test_long_calls_with_aligned_rows_take_the_kernel(launches, tokens, batch_stride, expected):
    q = torch.empty_strided((1, tokens, 32, 8), (batch_stride, 256, 8, 1), dtype=torch.float16)
    with sparsetile.trace() as calls:
        sparsetile.select_blocks(q, q, causal=True)
    assert calls[0].backend == expected
    assert ("sparsetile_score_whole_groups" in {launch.kernel.name for launch in launches}) == (expected == "hopper")


@pytest.mark.parametrize("lookahead", [True, False])
def test_the_edges_hold_every_short_group_and_leave_no_tile_out(lookahead):
    for queries, keys, block in itertools.product((17, 2049, 4096, 50_001), (4095, 4097, 65536), (128, 192)):
        q, k = (torch.empty(1, n, 32, 128, dtype=torch.bfloat16, device="meta") for n in (queries, keys))
        options = 1, 1.0, "antidiagonal", False, lookahead, False, False, block, block, 16, 1.0, 1.0, "bf16", ""
        call = Call(q, k, *[None] * 7, queries, keys, *options)
        layout = tiling.choose_layout(call, 90, streamed=True)
        for band in tiling.bands(call, layout):
            inner, edges = tiling.split_off_edges(call, layout, band)
            by_triton = torch.full(layout.window(band)[1::2], -1)
            for value, (row, rows, column, columns) in [(0, inner), *((1, edge) for edge in edges)]:
                by_triton.narrow(0, row, rows).narrow(1, column, columns).fill_(value)
            assert (by_triton >= 0).all()
            firsts = band.first_row * block + 16 * torch.arange(layout.groups(band)) - call.lag
            lasts = (firsts + 15).clamp(max=queries - 1)
            short = (lasts >= 0) & (firsts < queries) & ((firsts < 0) | (lasts >= queries // 16 * 16))
            assert by_triton[short.nonzero()[:, 0] // 128].all()
            assert not keys % 16 or by_triton[:, keys // 4096].all()


@offline
@pytest.mark.parametrize("variant", [(torch.bfloat16, 2, 16, 8), (torch.float16, 1, 8, 4), (torch.float16, 3, 8, 32)])
def test_the_kernel_neither_spills_nor_waits_for_each_mma(variant):
    _, log = compiler.compile_program(hopper.kernel(*variant).program, "sm_90a")
    assert not re.search(r"warning|C75\d\d", log), log
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", log)) == {"0"}, log
