"""Every Hopper kernel compiles, keeps its accumulators in registers, and leaves its GEMMs asynchronous.

`make test-old-nvrtc` also runs this file with NVRTC 12, whose ptxas serialises GEMMs more readily.
"""

import itertools
import re

import pytest
import torch

from sparsetile.ops.attention.hopper.kernels import (
    HEAD_DIMS,
    Configuration,
    cache_kernels,
    cache_step_kernel,
    dq_sums_kernel,
    forward_int8_kernel,
    forward_kernel,
    key_gradients_kernel,
    quantize_kernel,
    query_gradients_kernel,
    survey_bias_kernel,
)
from sparsetile.runtime import compiler
from tests.ops.attention.hopper.machine_code import disassemble, held_operands, step_loop

pytestmark = pytest.mark.skipif(bool(compiler.unavailable()), reason=str(compiler.unavailable()))

DTYPES = (torch.float16, torch.bfloat16)
OPTIONS = list(itertools.product((False, True), repeat=3))
SHAPES = [(*dims, tile) for dims in HEAD_DIMS for tile in (64, 128)]
EVERY_OPTION = {"softcap": True, "alibi": True, "dropout": True, "cuts": True}
# The dtype changes instruction names alone, so with options the two take turns.
VARIANTS = [
    *(Configuration(dtype, *shape) for shape in (*SHAPES, (64, 64, 192)) for dtype in DTYPES),
    *(Configuration(DTYPES[sum(options) % 2], *shape, *options) for shape in SHAPES[:4] for options in OPTIONS[1:]),
    *(
        Configuration(DTYPES[at % 2], *shape, **options)
        for shape in SHAPES
        for at, options in enumerate(
            (EVERY_OPTION, {"cuts": True}, {"bias": 4}, {"bias": 2}, EVERY_OPTION | {"bias": 2})
        )
    ),
]


def kernels(variant):
    yield forward_kernel(variant)
    if variant.tile_rows == 192:  # It has no backward pass.
        return
    yield from (query_gradients_kernel(variant), key_gradients_kernel(variant, False))
    if variant.bias and not (variant.wide and variant.softcap):
        yield key_gradients_kernel(variant, False, True)
    if variant.can_fuse:
        yield key_gradients_kernel(variant, True)
        yield dq_sums_kernel(variant, "clear_dq")


def case(variant):
    """Each shape is always compiled in bf16 with no option, and the 128 x 128 one in fp16 and with some options."""
    options = [name for name in (*EVERY_OPTION, "bias") if getattr(variant, name)]
    if variant.qk_dim == variant.tile_rows == 128:
        always = len(options) in (0, 5) or options == ["cuts"]
    else:
        always = not options and variant.dtype == torch.bfloat16
    name = "-".join(str(value) for value in variant)
    return pytest.param(variant, id=name, marks=() if always else pytest.mark.exhaustive)


def spills(lines):
    return [line for line in lines if re.search(r"\b(LDL|STL)", line)]


@pytest.mark.parametrize("variant", [case(variant) for variant in VARIANTS])
def test_compiles_without_remarks_and_keeps_its_steps_in_registers(variant):
    for kernel in kernels(variant):
        binary, log = compiler.compile_program(kernel.program, "sm_90a")
        assert kernel.name.encode() in binary
        assert not re.search(r"warning|Potential Performance Loss|C75\d\d", log), log
        if kernel.name.endswith("_dq"):
            assert " 0 bytes spill stores" in log
            continue
        lines = disassemble(binary)
        loops = list(held_operands(lines))
        assert not any(held & written for held, written in loops), kernel.program
        macros = dict(kernel.program.defines)
        assert loops or not (macros.get("HELD_Q_COLS") or macros.get("HELD_GRAD_COLS")), kernel.program
        # With options, the accumulators may leave too few registers for some temporaries.
        options = variant.softcap or variant.alibi or variant.dropout or variant.bias
        assert options or not spills(step_loop(lines)), kernel.program
        allowed = 128 if not options else 768 if variant.qk_dim == 256 else 512
        assert max(map(int, re.findall(r"(\d+) bytes spill stores", log))) <= allowed, kernel.program


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.float32], ids=str)
def test_the_survey_of_a_bias_compiles(dtype):
    _, log = compiler.compile_program(survey_bias_kernel(dtype).program, "sm_90a")
    assert "warning" not in log and " 0 bytes spill stores" in log, log


def int8_case(head_dim, tile, softcap, alibi, key_bias):
    always = not (softcap or alibi or key_bias) or (head_dim == tile == 128 and softcap and alibi and key_bias)
    variant = Configuration(DTYPES[softcap == alibi], head_dim, head_dim, tile, softcap, alibi)
    name = "-".join(str(value) for value in (*variant, key_bias))
    return pytest.param(variant, key_bias, id=name, marks=() if always else pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("variant", "key_bias"),
    [int8_case(head_dim, tile, *options) for head_dim in (64, 128) for tile in (64, 128) for options in OPTIONS],
)
def test_the_8_bit_kernels_keep_their_steps_in_registers(variant, key_bias):
    """A few addresses that only a tile's start and end use may be spilled."""
    _, log = compiler.compile_program(quantize_kernel(variant, key_bias).program, "sm_90a")
    assert "warning" not in log and " 0 bytes spill stores" in log, log
    binary, log = compiler.compile_program(forward_int8_kernel(variant, key_bias).program, "sm_90a")
    assert not re.search(r"warning|Potential Performance Loss|C75\d\d", log), log
    assert max(map(int, re.findall(r"(\d+) bytes spill stores", log))) <= (160 if key_bias else 128), log
    lines = disassemble(binary)
    loops = list(held_operands(lines))
    assert bool(loops) == (variant.qk_dim + variant.key_step < 256)
    assert not any(held & written for held, written in loops)
    assert len(spills(step_loop(lines))) <= (32 if variant.softcap or variant.alibi or key_bias else 0)


def cache_case(dims, key_step, fp8, options):
    variant = Configuration(DTYPES[fp8 or not options], *dims, 128, softcap=options, alibi=options, cuts=options)
    always = dims == (128, 128) and key_step == 128 and fp8 and not options
    name = "-".join(str(value) for value in (*variant, key_step, fp8))
    return pytest.param(variant, key_step, fp8, id=name, marks=() if always else pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("variant", "key_step", "fp8"),
    [
        cache_case(dims, key_step, *flags)
        for dims, key_step in itertools.product(HEAD_DIMS, (64, 128))
        for flags in itertools.product((False, True), repeat=2)
        if dims[0] < 256 or key_step == 64
    ],
)
def test_the_cache_kernels_keep_their_steps_in_registers(variant, key_step, fp8):
    """The scheduler spills a little of what describes a tile. So does a step whose mask may cut through blocks."""
    for kernel in cache_kernels(variant, key_step, fp8):
        binary, log = compiler.compile_program(kernel.program, "sm_90a")
        assert not re.search(r"warning|Potential Performance Loss|C75\d\d", log), log
        assert max(map(int, re.findall(r"(\d+) bytes spill stores", log))) <= 256, log
        if kernel.name.endswith("forward"):
            lines = disassemble(binary)
            assert not any(held & written for held, written in held_operands(lines))
            assert len(spills(step_loop(lines))) <= (20 if variant.cuts else 0)


@pytest.mark.parametrize(("dim", "fp8"), [(128, False), (128, True), (64, True)])
def test_the_kernel_for_short_steps_fits_two_blocks_on_an_sm(dim, fp8):
    kernel = cache_step_kernel(Configuration(torch.bfloat16, dim, dim, 128, softcap=fp8), fp8, 1)
    log = compiler.compile_program(kernel.program, "sm_90a")[1]
    assert "warning" not in log and int(re.search(r"(\d+) bytes spill stores", log)[1]) <= 64, log


def test_a_configuration_that_does_not_fit_is_refused_with_the_cause():
    with pytest.raises(compiler.CompileError, match="a consumer holds a tile's last V with the next tile's Q and K"):
        compiler.compile_program(forward_kernel(Configuration(torch.bfloat16, 384, 128, 128)).program, "sm_90a")
