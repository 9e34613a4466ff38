"""The kernels compile for each family of GPUs, and fit its shared memory."""

import pytest
import torch

from sparsetile.ops.attention.call import Call
from sparsetile.ops.attention.operation import BACKWARD, FORWARD
from tests.offline_triton import GPUS, assert_fit, assert_one_swizzle, compile_in_subprocess

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="covered by the run without a GPU")


def both_passes(dtype, precision, dim, extras="", batch=2, length=256):
    """`extras` names options: `mask`, `packed`, `bias`, `padding`, `narrow`, `dropout`, and `scores` for the rest."""
    heads, blocks = 4, -(-length // 128)
    shape = (batch * length,) if "packed" in extras else (batch, length)
    q, k = (torch.empty(*shape, count, dim, dtype=getattr(torch, dtype)) for count in (heads, 2))
    floats, integers = torch.zeros(heads), torch.zeros(heads, dtype=torch.int32)
    starts = torch.zeros(batch + 1, dtype=torch.int32)
    groups = {
        "mask": {"keep": torch.rand(batch, heads, blocks, blocks) < 0.5, "block_q": 128, "block_k": 128},
        "packed": {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "max_seqlen_q": length, "max_seqlen_k": length},
        "bias": {"bias": torch.empty(1, heads, length, length)},
        "padding": {"bias": torch.ones(batch, 1, 1, length, dtype=torch.bool)},
        "narrow": {
            "keep": torch.ones(1, 1, 8 * blocks, 8 * blocks, dtype=torch.bool),
            "block_q": 16,
            "block_k": 16,
            "bias": torch.ones(1, 1, length, length, dtype=torch.bool),
        },
        "dropout": {"dropout": 0.1, "seed_offset": torch.zeros(2, dtype=torch.int64)},
        "scores": {
            "sink_logits": floats,
            "alibi_slopes": floats[None],
            "lefts": integers,
            "sinks": integers,
            "softcap": 9.0,
        },
    }
    call = Call(q, k, k, right=0, precision=precision, backend="portable")
    for name in extras.split():
        call = call._replace(**groups[name])
    out, lse = FORWARD(call)
    if precision == "int8":  # It has no backward pass.
        return
    grad_lse = lse if "scores" in extras else None
    BACKWARD(call._replace(out=out, lse=lse, grad_out=out, grad_lse=grad_lse, bias_grad="bias" in extras))


EVERYTHING = "mask packed bias dropout scores"

# The calls that come closest to each GPU's limit, and between them every option and operand type.
CALLS = {
    80: [("bfloat16", "bf16", 128, "mask")],
    89: [("float16", "fp16", 256, ""), ("float32", "ieee", 128, "")],
    90: [("bfloat16", "bf16", 256, "mask"), ("float16", "fp16", 64, EVERYTHING), ("float32", "tf32", 16, "")],
    100: [("float16", "fp16", 128, "mask")],
    120: [("bfloat16", "bf16", 128, "bias"), ("float32", "tf32", 256, "")],
}


def gpu_calls(capability):
    for arguments in CALLS[capability]:
        both_passes(*arguments)


@pytest.mark.parametrize("capability", GPUS)
def test_kernels_fit_the_gpu(capability):
    kernels = compile_in_subprocess(gpu_calls, capability, capability)
    assert {"forward", "query_gradients", "key_gradients"} <= {
        k["name"].removeprefix("sparsetile_attention_") for k in kernels
    }
    assert_fit(kernels, capability)
    if capability == 90:
        assert_one_swizzle(kernels)


def int8_calls(thorough):
    both_passes("bfloat16", "int8", 128, "mask")
    if thorough:
        both_passes("float16", "int8", 64, "mask packed padding scores")
        for dim in (5, 32, 72, 256):
            both_passes("float16", "int8", dim, "padding")
        for dim in (64, 128):
            both_passes("bfloat16", "int8", dim, length=1)


@pytest.mark.parametrize("thorough", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("capability", GPUS)
def test_int8_kernels_fit_the_gpu(capability, thorough):
    kernels = compile_in_subprocess(int8_calls, capability, thorough)
    assert {"sparsetile_attention_quantize_keys", "sparsetile_attention_forward"} <= {k["name"] for k in kernels}
    assert_fit(kernels, capability)
    if capability == 90:
        assert_one_swizzle(kernels)


def widest_heads(capability):
    both_passes("float16", "fp16", 512, "bias")
    if capability not in (89, 120):
        both_passes("float32", "tf32", 512)
        both_passes("float32", "ieee", 512)


@pytest.mark.exhaustive
@pytest.mark.parametrize("capability", [80, 89, 90, 100, 120])
def test_head_dim_512_fits(capability):
    assert_fit(compile_in_subprocess(widest_heads, capability, capability), capability)


def test_products_of_16_terms_survive_a_bool_bias_with_dropout():
    kernels = compile_in_subprocess(both_passes, 90, "float16", "fp16", 16, "narrow dropout")
    assert sum(bool(kernel["operands"]) for kernel in kernels) == 3
    assert_fit(kernels, 90)


def many_lengths():
    for batch, length in [(1, 1), (2, 16), (3, 127), (16, 128), (1, 2048), (5, 2049)]:
        both_passes("float16", "fp16", 5, "mask", batch, length)


def test_new_lengths_batches_and_masks_compile_nothing():
    kernels = compile_in_subprocess(many_lengths, 80)
    assert len(kernels) == 6 * 6
    assert len({kernel["hash"] for kernel in kernels}) == 4
