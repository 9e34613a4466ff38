"""Every tiling of both kernels: compiled anywhere, and run where there is a GPU."""

import re

import pytest
import torch

from sparsetile import SparseLinear, compress_2_4, sparse_linear
from sparsetile.ops.sparse24 import hopper, portable
from sparsetile.ops.sparse24.call import Call
from sparsetile.ops.sparse24.cuda import launch
from sparsetile.ops.sparse24.cuda.launch import Store, Variant, shape_of
from sparsetile.ops.sparse24.cuda.tiling import Shape, Tiling
from sparsetile.ops.sparse24.operation import spec_of
from sparsetile.ops.sparse24.torch import quantize_rows
from sparsetile.runtime import compiler, driver
from tests.machine_code import instructions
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
H100 = driver.Gpu((9, 0), 132)
HOPPER = sorted({tiling for tokens in (16, 32, 64, 512) for tiling in hopper.tilings(Shape(1, tokens, 64, 2), H100)})
MN_MAJOR = hopper.tilings(Shape(1, 512, 8, 2, mn_major=True), H100)
LONG_FP8 = Shape(1, 512, 32, 1, fp8=True)
FOLDING = hopper.tilings(LONG_FP8, H100)
# The variants take turns, so that each tiling is compiled once.
BUILDS = [(VARIANTS[at % len(VARIANTS)], tiling, hopper.Fold()) for at, tiling in enumerate(HOPPER)]
BUILDS += [(VARIANTS[0]._replace(mn_major=True), tiling, hopper.Fold()) for tiling in MN_MAJOR]
BUILDS += [(Variant(FP8, BF16, x_scale=True), tiling, hopper.fold_of(LONG_FP8, tiling)) for tiling in FOLDING]
BUILDS += [
    (VARIANTS[1], tiling, hopper.fold_of(shape, tiling))
    for shape in (LONG_FP8._replace(steps=8), LONG_FP8._replace(fast_accum=False))
    for tiling in hopper.tilings(shape, H100)[1:2]
]


def name(value):
    return str(value.dtype if isinstance(value, Variant) else value)


def compiled(kernel, architecture):
    binary, log = compiler.compile_program(kernel.program, architecture)
    assert not re.search(r"warning|Potential Performance Loss|C75\d\d", log), log
    if kernel.threads > 288:  # Claiming registers waits forever unless the block starts with all that it can have.
        assert f"Used {65536 // kernel.threads // 8 * 8} registers" in log
    return binary, int(re.search(r"(\d+) bytes spill stores", log)[1])


@pytest.mark.parametrize(("variant", "tiling", "fold"), BUILDS, ids=name)
def test_hopper_compiles_to_a_clean_loop(variant, tiling, fold):
    lines = Store.ROW_LINES if variant.mn_major else Store.TOKEN_LINES
    store = lines if tiling.tokens > 64 else Store.DIRECT
    binary, spilled = compiled(hopper.kernel(variant, tiling, store, fold), "sm_90a")
    loop = main_loop(binary)
    assert not overwritten_operands(loop) and not any(re.search(r"\b(STL|LDL)", line) for line in loop)
    assert spilled <= (320 if tiling.bands * tiling.tokens == 384 else 64)  # once for each tile, in the epilogue


WIDEST = Tiling(2, 1, 256)
HOLDING = [
    (Variant(FP8, F16), Store.TOKEN_LINES, 32),
    (Variant(FP8, BF16, "silu", True), Store.TOKEN_LINES, 8),
    (Variant(FP8, BF16, c_dtype=BF16), Store.ROW_LINES, 32),
]


@pytest.mark.parametrize(("variant", "store", "steps"), HOLDING, ids=name)
def test_held_results_leave_the_running_mmas_registers_alone(variant, store, steps):
    fold = hopper.fold_of(LONG_FP8._replace(steps=steps), WIDEST)
    binary, spilled = compiled(hopper.kernel(variant, WIDEST, store, fold, holds=True), "sm_90a")
    loop = main_loop(binary)
    assert any("UTMASTG" in line for line in loop) and not overwritten_operands(loop)
    assert spilled <= 128  # once for each tile, in the epilogue


def test_the_search_for_overwritten_operands_finds_one():
    mma, wait = (
        "HGMMA.SP.64x16x32.F32 R24, R8, gdesc[UR4], R24, R12, 0x0, gsb0 ;",
        "WARPGROUP.DEPBAR.LE gsb0, 0x{} ;",
    )
    assert overwritten_operands(["LDS R12, [R2] ;", mma, wait.format(1)]) == ["LDS R12, [R2] ;"]
    assert not overwritten_operands(["LDS R12, [R2] ;", mma, wait.format(0)])


@pytest.mark.parametrize("capability", [(8, 0), (8, 9), (9, 0), (10, 0), (12, 0)], ids=str)
def test_portable_compiles_and_fits(capability):
    gpu = driver.Gpu(capability, 100)
    for variant, tokens in ((VARIANTS[0], 512), (VARIANTS[1], 512), (VARIANTS[4], 16)):
        fp8 = variant.dtype == FP8
        if fp8 and capability < (8, 9):
            continue
        tilings = portable.tilings(Shape(1, tokens, 8, variant.dtype.itemsize, fp8=fp8), gpu)
        for tiling in (tilings[0], tilings[-1]) if portable.widens(fp8, gpu) else tilings:
            store = Store.TOKEN_LINES if tiling.tokens > 64 else Store.DIRECT
            kernel = portable.kernel(variant, tiling, store, gpu)
            binary, spilled = compiled(kernel, gpu.architecture)
            assert spilled == 0 and kernel.shared_bytes <= portable.shared_limit(gpu), tiling
        if fp8:  # The compiler's emulation of the instruction passes every operand between the threads.
            assert sum("SHFL" in line for line in instructions(binary)) < 4


def test_portable_compiles_for_a_row_major_operand():
    gpu = driver.Gpu((8, 0), 100)
    tiling = portable.tilings(Shape(1, 512, 8, 2, mn_major=True), gpu)[0]
    assert (
        compiled(portable.kernel(VARIANTS[2]._replace(mn_major=True), tiling, Store.ROW_LINES, gpu), gpu.architecture)[
            1
        ]
        == 0
    )


def gemm(dtype, rows, tokens, columns, device, mn_major=False, offset=0):
    """A call that writes to `out`, and its right result."""
    weight, x = (
        draw_2_4(rows, columns, dtype, device, offset),
        draw(tokens, columns, dtype=dtype, offset=offset).to(device),
    )
    expected = oracle.linear(x, weight)
    x, expected = (x.T.contiguous(), expected.T) if mn_major else (x, expected)
    out = torch.empty(expected.shape, dtype={INT8: torch.int32, FP8: torch.float32}.get(dtype, F16), device=device)
    tensors = x, compress_2_4(weight)._packed, None, None, None, None, out
    return Call(*tensors, rows, columns, dtype, transposed=mn_major), expected


def run(module, tiling, call):
    call.out.view(torch.uint8).fill_(0xFF)
    return module.plan(spec_of(call), tiling)(call)[0]


def check_tiling(module, tiling, call, expected):
    """Right, and the same bits in each of many calls."""
    first = run(module, tiling, call).clone()
    assert_matches(first, expected, summing_error(call.dtype))
    assert not torch.stack([(run(module, tiling, call) != first).any() for _ in range(100)]).any()


RUNS = [((F16, INT8, BF16)[at % 3], tiling, False) for at, tiling in enumerate(HOPPER)]
RUNS += [(FP8, tiling, False) for tiling in FOLDING]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper"], indirect=True)
@pytest.mark.parametrize(("dtype", "tiling", "mn_major"), RUNS + [(F16, tiling, True) for tiling in MN_MAJOR], ids=name)
def test_every_hopper_tiling(backend, dtype, tiling, mn_major, device):
    """Large tiles get more tiles than the GPU has blocks. Every edge is ragged, and the pipeline wraps."""
    rows, tokens, columns = (2376, 3000, 1040) if tiling.tokens > 64 else (328, 72, 5008)
    check_tiling(hopper, tiling, *gemm(dtype, rows, tokens, columns, device, mn_major))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["portable"], indirect=True)
@pytest.mark.parametrize(("dtype", "mn_major"), [(F16, False), (F16, True), (INT8, False), (FP8, False)])
@pytest.mark.parametrize(("rows", "tokens"), [(329, 8), (200, 24), (329, 300), (328, 296)])
def test_every_portable_tiling(backend, dtype, mn_major, rows, tokens, device):
    call, expected = gemm(dtype, rows, tokens, 2512, device, mn_major)
    for tiling in portable.tilings(shape_of(spec_of(call)), driver.gpu(device.index)):
        check_tiling(portable, tiling, call, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["portable"], indirect=True)
@pytest.mark.parametrize(("dtype", "mn_major"), [(F16, False), (F16, True), (FP8, False)], ids=str)
@pytest.mark.parametrize("tokens", [16, 152])
def test_the_portable_loop_ends_at_every_stage(backend, tokens, dtype, mn_major, device):
    """The longest pipeline holds 24 steps of 64 columns."""
    for columns in range(8, 26 * 64, 56):
        call, expected = gemm(dtype, 72, tokens, columns, device, mn_major)
        for tiling in portable.tilings(shape_of(spec_of(call)), driver.gpu(device.index)):
            assert_matches(run(portable, tiling, call), expected, summing_error(dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["portable"], indirect=True)
def test_the_portable_kernel_passes_on_every_fp8_value(backend, device):
    """Each result is a single product, so it is exact. x is read in place, with gaps."""
    values = torch.arange(256, dtype=torch.uint8).view(FP8).float().nan_to_num()
    weight, x = values.diag(), torch.zeros(512, 288)
    x[:, 16:272] = torch.cat([torch.eye(256), values.diag().flip(1)])
    x, packed = x.to(FP8).to(device)[:, 16:272], compress_2_4(weight.to(FP8).to(device))
    assert torch.equal(sparse_linear(x, packed, out_dtype=torch.float32).cpu(), x.float().cpu() @ weight.T)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper"], indirect=True)
@pytest.mark.parametrize("tiling", FOLDING, ids=name)
def test_every_hopper_tiling_folds_sums_that_only_grow(backend, tiling, device):
    """The loop ends at each place where it can, and the last length is the longest for packed totals."""
    for columns in (768, 1024, 3072, 3328, 3584, 3840, 14336, 65536):
        call, expected = gemm(FP8, 136, 264, columns, device, offset=2)
        assert (run(hopper, tiling, call) - expected).norm() < 0.004 * expected.norm(), columns


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper"], indirect=True)
@pytest.mark.parametrize(("variant", "store", "steps"), HOLDING, ids=name)
def test_held_results_are_those_that_one_wave_stores_at_once(backend, variant, store, steps, device):
    """Blocks get two or three tiles, every edge is ragged, and `out` has a margin that must stay as it is."""
    rows, tokens, transposed = 2344, 3848, store == Store.ROW_LINES
    bias, x_scale = draw(rows, dtype=variant.out_dtype).to(device), torch.rand(tokens, device=device)
    options = {"transposed": transposed, "activation": variant.activation, "beta": 0.5 if variant.c_dtype else 0.0}
    for columns in (128 * steps - 496, 128 * steps, 128 * steps + 16):
        packed = compress_2_4(draw_2_4(rows, columns, FP8, device))._packed
        x = draw(tokens, columns, dtype=FP8).to(device)
        shape = (rows + 8, tokens + 8) if transposed else (tokens + 8, rows + 8)
        before = torch.randn(shape, device=device).to(variant.out_dtype)

        def multiply(parts, columns=columns, packed=packed, x=x, before=before):
            whole = before.clone()
            by_token = whole[:rows, :tokens].T if transposed else whole[:tokens, :rows]
            for part in parts:
                operand, out = (x[part].T, by_token[part].T) if transposed else (x[part], by_token[part])
                scale = x_scale[part] if variant.x_scale else None
                tensors = operand, packed, bias, out if variant.c_dtype else None, scale, None, out
                call = Call(*tensors, rows, columns, FP8, **options)
                hopper.plan(spec_of(call), WIDEST)(call)
            return whole

        expected = multiply([slice(first, first + 1024) for first in range(0, tokens, 1024)])
        assert not torch.equal(expected, before)
        assert all(torch.equal(multiply([slice(None)]), expected) for _ in range(20)), columns


@pytest.mark.parametrize(("source", "target", "gpu"), [(F16, INT8, "sm_80"), (torch.float32, FP8, "sm_89")])
def test_the_quantizer_compiles(source, target, gpu):
    assert compiled(launch.quantizer(source, target), gpu)[1] == 0


def test_the_kernels_that_widen_fp8_compile():
    for kernel in (launch.WIDENER, launch.quantizer(BF16, FP8, widened=True)):
        assert compiled(kernel, "sm_100")[1] == 0


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper", "portable"], indirect=True)
@pytest.mark.parametrize(("source", "target"), [(F16, INT8), (BF16, FP8), (torch.float32, INT8)])
def test_the_quantizer_matches_pytorch(backend, source, target, device):
    """A weight that picks every other column shows the quantised values."""
    x = torch.randn(70, 4104, device=device).to(source)[:, 8:]
    x[1], x[2, 77] = 0, torch.nan
    layer, weight = SparseLinear(4096, 2048, False, device, target), compress_2_4(torch.eye(4096)[::2].to(target))
    layer.packed = weight._packed.to(device)
    q, scales = quantize_rows(x.cpu(), target)
    expected, got = (q.float() * scales[:, None])[:, ::2].to(source), layer(x).cpu()
    assert (
        got[2].isnan().all() and torch.isclose(got, expected, rtol=1e-3, atol=0, equal_nan=True).float().mean() > 0.999
    )
