"""The kernels compile for each family of GPUs, without spills on Hopper."""

import itertools
import re

import pytest
import torch

from sparsetile import QuantizedExperts, use_backend
from sparsetile.ops.moe import portable
from sparsetile.ops.moe.hopper import layer
from sparsetile.ops.moe.hopper.smoothquant import (
    MAX_HIDDEN,
    Variant,
    chunk_size,
    goes_by_token,
    kernel_by_expert,
    kernel_by_group,
    kernel_by_token,
)
from sparsetile.runtime import compiler
from sparsetile.runtime.numerics import ACTIVATION_CODES
from tests.offline_triton import GPUS, SHARED_BYTES, assert_fit, compile_in_subprocess
from tests.ops.moe.oracle import FP8, INT8

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="covered by the run without a GPU")

DTYPES = torch.float16, torch.bfloat16, torch.float32


needs_nvrtc = pytest.mark.skipif(bool(compiler.unavailable()), reason=str(compiler.unavailable()))


def assert_clean(kernel):
    _, log = compiler.compile_program(kernel.program, "sm_90a")
    assert not re.search(r"warning|C75\d\d", log), log  # The second is the remark that MMAs were serialised.
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", log)) == {"0"}, log
    assert kernel.shared_bytes + sum(map(int, re.findall(r"(\d+) bytes smem", log))) <= SHARED_BYTES[90]
    return log


@needs_nvrtc
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("hidden", [1, 8, 1536, 4095, 4096, 7168, 17049, MAX_HIDDEN - 1, MAX_HIDDEN])
def test_the_hopper_kernel_fits_registers_and_shared_memory(hidden, fp8):
    dtype = DTYPES[2 * fp8 if hidden % 2 else 1 + fp8 if hidden > 4096 else fp8]
    assert_clean(kernel_by_expert(Variant(hidden, dtype, fp8, wide_ids=fp8, aligned=hidden % 8 == 0)))


@needs_nvrtc
@pytest.mark.parametrize(
    ("hidden", "experts"), [(1, 1), (4096, 32), (4095, 56), (8191, 56), (1536, 40), (8192, 9), (2056, 50)]
)
def test_the_kernel_with_a_table_fits_too(hidden, experts):
    variant = Variant(
        hidden, DTYPES[hidden % 3], experts > 32, experts > 32, hidden % 8 == 0, 2 + experts % 15, experts % 8 == 0
    )
    assert goes_by_token(5000, variant.topk, experts, hidden)
    assert_clean(kernel_by_token(variant, experts))


@needs_nvrtc
@pytest.mark.parametrize(
    ("hidden", "dtype", "topk"), [(16, DTYPES[0], 1), (1536, DTYPES[1], 8), (MAX_HIDDEN, DTYPES[2], 11)], ids=str
)
def test_the_layers_small_kernels_fit(hidden, dtype, topk):
    variant = Variant(hidden, dtype, fp8=topk > 1, wide_ids=topk > 8, aligned=True, topk=topk, sorted=True)
    assert_clean(layer.sort_kernel(variant.wide_ids, 8 if topk > 1 else 1))
    assert_clean(kernel_by_expert(variant))
    assert_clean(kernel_by_group(variant))
    assert_clean(layer.sum_kernel(hidden, topk, dtype, DTYPES[topk % 3]))


QUICK_GEMMS = [(4096, True, "silu", torch.bfloat16), (768, False, None, torch.float16)]
GEMMS = [
    pytest.param(*gemm, marks=() if gemm in QUICK_GEMMS else pytest.mark.exhaustive)
    for gemm in [
        *itertools.product((768, 4096), (False, True), ACTIVATION_CODES, DTYPES),
        *itertools.product((128, 256, 384, 512, 640, 896), (False, True), (None, "silu"), [torch.bfloat16]),
    ]
]


@needs_nvrtc
@pytest.mark.parametrize(("inputs", "fp8", "activation", "dtype"), GEMMS, ids=str)
def test_the_grouped_gemm_fits_and_is_not_serialised(inputs, fp8, activation, dtype):
    log = assert_clean(layer.gemm_kernel(inputs, fp8, activation, dtype))
    assert "Used 168 registers" in log  # Claiming registers waits forever unless the block starts with all of them.


def test_a_table_that_does_not_fit_or_pay_is_not_used():
    assert not any(
        goes_by_token(*sizes) for sizes in [(5000, 4, 57, 512), (5000, 4, 8, 8193), (5000, 17, 40, 8), (9, 4, 8, 8)]
    )


def test_chunks_fit_the_hopper_kernels_list():
    capacity = dict(kernel_by_expert(Variant(8, torch.float16, False, False, True)).program.defines)["MAX_CHUNK"]
    cases = itertools.product((1, 9999, 2**30), (1, 256, 10**5), [132], (16, 2**16))
    sizes = [chunk_size(*case) for case in cases]
    assert min(sizes) == 1 and max(sizes) == capacity


def launch_layer(fp8, lengths):
    portable.unsupported_tensor = lambda x, forced: None  # This is a process of its own.
    module = QuantizedExperts(4, 2048, 256, dtype=FP8 if fp8 else INT8)
    for tokens in lengths:
        x, ids = torch.empty(tokens, 2048, dtype=torch.bfloat16), torch.zeros(tokens, 2, dtype=torch.int64)
        with use_backend("portable"):
            module(x, ids, ids.float())


@pytest.mark.parametrize("capability", GPUS)
def test_the_triton_kernels_fit_the_gpu_and_new_lengths_compile_nothing(capability):
    fp8 = capability in (89, 90)
    kernels = compile_in_subprocess(launch_layer, capability, fp8, [1, 16, 37, 1000, 1024])
    assert_fit(kernels, capability)
    few_rows, many_rows = ({kernel["hash"] for kernel in part} for part in (kernels[: 3 * 6], kernels[3 * 6 :]))
    assert len(kernels) == 5 * 6 and len(few_rows) == len(many_rows) == 6
