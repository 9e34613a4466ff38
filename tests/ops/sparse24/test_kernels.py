"""Every tiling of both kernels: compiled anywhere, and run where there is a card."""

import re

import pytest
import torch

from sparsetile import compress_2_4
from sparsetile.ops.sparse24.call import Call
from sparsetile.ops.sparse24.cuda import hopper, portable, quantizer
from sparsetile.ops.sparse24.cuda.launch import Store, Variant, shape_of
from sparsetile.ops.sparse24.cuda.tiling import Shape, hopper_tilings, portable_tilings, shared_limit
from sparsetile.ops.sparse24.quantize import quantize_rows
from sparsetile.runtime import compiler, driver
from tests.ops.sparse24 import oracle
from tests.ops.sparse24.machine_code import main_loop, overwritten_operands
from tests.ops.sparse24.oracle import BF16, F16, FP8, INT8, assert_matches, draw, draw_2_4, summing_error

pytestmark = pytest.mark.skipif(bool(compiler.unavailable()), reason=str(compiler.unavailable()))

VARIANTS = [
    Variant(F16, F16),
    Variant(FP8, F16),
    Variant(BF16, BF16, c_dtype=BF16),
    Variant(INT8, torch.int32),
    Variant(INT8, BF16, "silu", True),
]
HOPPER = sorted({tiling for tokens in (16, 32, 64, 512) for tiling in hopper_tilings(Shape(1, tokens, 64, 2))})
DOWN = hopper_tilings(Shape(1, 512, 8, 2, x_down=True))
PRECISE = hopper_tilings(Shape(1, 512, 16, 1, precise=True))
# The variants take turns, so that each tiling is compiled once.
BUILDS = [(VARIANTS[at % len(VARIANTS)], tiling, False, False) for at, tiling in enumerate(HOPPER)]
BUILDS += [(VARIANTS[0], tiling, True, False) for tiling in DOWN]
BUILDS += [(VARIANTS[1], tiling, False, True) for tiling in PRECISE]


def name(value):
    return str(value.dtype if isinstance(value, Variant) else value)


def compiled(kernel, architecture):
    binary, log = compiler.compile_program(kernel.program, architecture)
    assert not re.search(r"warning|Potential Performance Loss|C75\d\d", log), log
    if kernel.threads > 288:  # Claiming registers waits forever unless the block starts with all that it can have.
        assert f"Used {65536 // kernel.threads // 8 * 8} registers" in log
    return binary, int(re.search(r"(\d+) bytes spill stores", log)[1])


@pytest.mark.parametrize(("variant", "tiling", "x_down", "precise"), BUILDS, ids=name)
def test_hopper_compiles_to_a_clean_loop(variant, tiling, x_down, precise):
    lines = Store.ROW_LINES if x_down else Store.TOKEN_LINES
    store = lines if tiling.tokens > 64 else Store.DIRECT
    binary, spilled = compiled(hopper.kernel(variant, tiling, store, x_down, precise), "sm_90a")
    loop = main_loop(binary)
    assert not overwritten_operands(loop) and not any(re.search(r"\b(STL|LDL)", line) for line in loop)
    assert spilled <= (320 if tiling.bands * tiling.tokens == 384 else 64)  # once for each tile, in the epilogue


def test_the_search_for_overwritten_operands_finds_one():
    product, wait = (
        "HGMMA.SP.64x16x32.F32 R24, R8, gdesc[UR4], R24, R12, 0x0, gsb0 ;",
        "WARPGROUP.DEPBAR.LE gsb0, 0x{} ;",
    )
    assert overwritten_operands(["LDS R12, [R2] ;", product, wait.format(1)]) == ["LDS R12, [R2] ;"]
    assert not overwritten_operands(["LDS R12, [R2] ;", product, wait.format(0)])


@pytest.mark.parametrize("capability", [(8, 0), (8, 9), (9, 0), (10, 0), (12, 0)], ids=str)
def test_portable_compiles_and_fits(capability):
    card = driver.Card(capability, 100)
    for variant, tokens in ((VARIANTS[0], 512), (VARIANTS[1], 512), (VARIANTS[4], 16)):
        fp8 = variant.dtype == FP8
        if fp8 and capability < (8, 9):
            continue
        for tiling in portable_tilings(Shape(1, tokens, 8, variant.dtype.itemsize, fp8=fp8), card):
            store = Store.TOKEN_LINES if tiling.tokens > 64 else Store.DIRECT
            kernel = portable.kernel(variant, tiling, store, False, False, card)
            assert compiled(kernel, card.architecture)[1] == 0 and kernel.shared_bytes <= shared_limit(card), tiling


def test_portable_compiles_for_a_row_major_operand():
    card = driver.Card((8, 0), 100)
    tiling = portable_tilings(Shape(1, 512, 8, 2, x_down=True), card)[0]
    assert compiled(portable.kernel(VARIANTS[2], tiling, Store.ROW_LINES, True, False, card), card.architecture)[1] == 0


def test_portable_compiles_with_exact_fp8_sums():
    card = driver.Card((8, 9), 100)
    tiling = portable_tilings(Shape(1, 512, 8, 1, precise=True, fp8=True), card)[0]
    assert (
        compiled(portable.kernel(VARIANTS[1], tiling, Store.TOKEN_LINES, False, True, card), card.architecture)[1] == 0
    )


def product(dtype, rows, tokens, columns, device, x_down=False):
    weight, x = draw_2_4(rows, columns, dtype, device), draw(tokens, columns, dtype=dtype, device=device)
    x, out_dtype = x.T.contiguous().T if x_down else x, torch.int32 if dtype == INT8 else F16
    call = Call(x, None, None, compress_2_4(weight)._packed, None, None, rows, dtype, out_dtype, transposed=x_down)
    expected = oracle.linear(x, weight)
    return call, expected.T if x_down else expected


def check_tiling(module, tiling, call, expected):
    """Right, and the same bits in each of many calls."""
    first, again = call.new_out(), call.new_out()
    first.view(torch.uint8).fill_(0xFF)
    module.multiply(call, first, tiling)
    assert_matches(first, expected, summing_error(call.dtype))
    differences = torch.zeros((), dtype=torch.int64, device=first.device)
    for _ in range(100):
        module.multiply(call, again.zero_(), tiling)
        differences += (again != first).sum()
    assert differences == 0


RUNS = [((F16, INT8, FP8, BF16)[at % 4], tiling, False) for at, tiling in enumerate(HOPPER)]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper"], indirect=True)
@pytest.mark.parametrize(("dtype", "tiling", "x_down"), RUNS + [(F16, tiling, True) for tiling in DOWN], ids=name)
def test_every_hopper_tiling(backend, dtype, tiling, x_down, device):
    """Large tiles get more tiles than the card has blocks. Every edge is ragged, and the ring wraps."""
    rows, tokens, columns = (2376, 3000, 1040) if tiling.tokens > 64 else (328, 72, 5008)
    check_tiling(hopper, tiling, *product(dtype, rows, tokens, columns, device, x_down))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["portable"], indirect=True)
@pytest.mark.parametrize(("dtype", "x_down"), [(F16, False), (F16, True), (INT8, False), (FP8, False)])
@pytest.mark.parametrize(("rows", "tokens"), [(329, 8), (200, 24), (329, 300), (328, 296)])
def test_every_portable_tiling(backend, dtype, x_down, rows, tokens, device):
    call, expected = product(dtype, rows, tokens, 2512, device, x_down)
    for tiling in portable.tilings(shape_of(call), driver.card(device.index)):
        check_tiling(portable, tiling, call, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["portable"], indirect=True)
@pytest.mark.parametrize("x_down", [False, True])
@pytest.mark.parametrize("tokens", [16, 152])
def test_the_portable_loop_ends_at_every_stage(backend, tokens, x_down, device):
    """The longest ring holds 24 steps of 64 columns."""
    for columns in range(8, 26 * 64, 56):
        call, expected = product(F16, 72, tokens, columns, device, x_down)
        for tiling in portable.tilings(shape_of(call), driver.card(device.index)):
            out = call.new_out().fill_(torch.nan)
            portable.multiply(call, out, tiling)
            assert_matches(out, expected, summing_error(F16))


@pytest.mark.parametrize(("source", "target", "card"), [(F16, INT8, "sm_80"), (torch.float32, FP8, "sm_89")])
def test_the_quantizer_compiles(source, target, card):
    assert compiled(quantizer.kernel(source, target), card)[1] == 0


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper"], indirect=True)
@pytest.mark.parametrize(("source", "target"), [(F16, INT8), (BF16, FP8), (torch.float32, INT8)])
def test_the_quantizer_matches_pytorch(backend, source, target, device):
    x = torch.randn(70, 9008, device=device).to(source)[:, 8:]
    x[1], x[2, 77] = 0, torch.nan
    assert quantizer.can_read(x)
    q, scales = quantizer.prepare(x, target).run(x)
    expected, expected_scales = quantize_rows(x.cpu(), target)
    torch.testing.assert_close(scales.cpu(), expected_scales, rtol=1e-6, atol=0, equal_nan=True)
    rows = expected_scales.isfinite()
    assert (q.cpu().float()[rows] == expected.float()[rows]).float().mean() > 0.9999
