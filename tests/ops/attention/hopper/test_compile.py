"""Every Hopper kernel compiles, keeps its accumulators in registers, and leaves its GEMMs asynchronous.

`make test-old-nvrtc` also runs this file with NVRTC 12, whose ptxas serialises GEMMs more readily.
"""

import itertools
import re

import pytest
import torch

from sparsetile.ops.attention.hopper.kernels import (
    Configuration,
    dq_sums_kernel,
    forward_int8_kernel,
    forward_kernel,
    key_gradients_kernel,
    quantize_kernel,
    query_gradients_kernel,
)
from sparsetile.runtime import compiler
from tests.ops.attention.hopper.machine_code import disassemble, held_operands, step_loop

pytestmark = pytest.mark.skipif(bool(compiler.unavailable()), reason=str(compiler.unavailable()))

DTYPES = (torch.float16, torch.bfloat16)
OPTIONS = list(itertools.product((False, True), repeat=3))
# The dtype changes instruction names alone, so with options the two take turns.
VARIANTS = [
    Configuration(DTYPES[bf16], head_dim, head_dim, tile, *options)
    for head_dim, tile, options, bf16 in itertools.product((64, 128), (64, 128), OPTIONS, (False, True))
    if not any(options) or bf16 == sum(options) % 2
] + [Configuration(DTYPES[bf16], 64, 64, 192) for bf16 in (False, True)]
VARIANTS.append(Configuration(torch.bfloat16, 192, 128, 128))


def kernels(variant):
    yield forward_kernel(variant)
    if variant.tile_rows == 192 or variant.qk_dim == 192:  # These have no backward pass.
        return
    yield from (query_gradients_kernel(variant), key_gradients_kernel(variant, False))
    if variant.can_fuse:
        yield key_gradients_kernel(variant, True)
        yield dq_sums_kernel(variant, "clear_dq")


def case(variant):
    """Each shape is always compiled in bf16 with no option and with all, and the 128 x 128 one in fp16 too."""
    options = {variant.softcap, variant.alibi, variant.dropout}
    always = len(options) == 1 and (variant.dtype == torch.bfloat16 or variant.qk_dim == variant.tile_rows == 128)
    name = "-".join(str(value) for value in variant)
    return pytest.param(variant, id=name, marks=() if always else pytest.mark.exhaustive)


@pytest.mark.parametrize("variant", [case(variant) for variant in VARIANTS])
def test_compiles_without_spills_or_remarks(variant):
    for kernel in kernels(variant):
        binary, log = compiler.compile_program(kernel.program, "sm_90a")
        assert kernel.name.encode() in binary
        assert not re.search(r"warning|Potential Performance Loss|C75\d\d", log), log
        if kernel.name.endswith(("forward", "query_gradients")) and variant.tile_rows != 192:
            loops = list(held_operands(disassemble(binary)))
            assert loops and not any(held & written for held, written in loops), kernel.program
        # With options, backward's accumulators leave too few registers for a handful of temporaries.
        tight = "gradients" in kernel.name and (variant.softcap or variant.alibi or variant.dropout)
        spilled = max(map(int, re.findall(r"(\d+) bytes spill stores", log)))
        assert spilled <= (128 if tight else 0), f"{kernel.program}\n{log}"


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
    spills = [line for line in step_loop(lines) if re.search(r"\b(LDL|STL)", line)]
    assert len(spills) <= (24 if variant.softcap or variant.alibi or key_bias else 0), spills


def test_a_configuration_that_does_not_fit_is_refused_with_the_cause():
    with pytest.raises(compiler.CompileError, match="a consumer holds a tile's last V with the next tile's Q and K"):
        compiler.compile_program(forward_kernel(Configuration(torch.bfloat16, 256, 256, 128)).program, "sm_90a")
