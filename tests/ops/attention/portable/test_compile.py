"""The kernels compile for each family of GPUs, and fit its shared memory."""

import pytest
import torch

from sparsetile import BlockMask, attention, use_backend
from sparsetile.ops.attention.call import Call
from sparsetile.ops.attention.operation import BACKWARD, FORWARD
from tests.offline_triton import GPUS, assert_fit, assert_one_swizzle, compile_in_subprocess

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="covered by the run without a GPU")


def both_passes(dtype, precision, dim, extras="", batch=2, length=256):
    """`extras` names options: `mask`, `ranges`, `packed`, `bias`, `padding`, `narrow`, `dropout`, and `scores` for
    the rest."""
    heads, blocks = 4, -(-length // 128)
    shape = (batch * length,) if "packed" in extras else (batch, length)
    q, k = (torch.empty(*shape, count, dim, dtype=getattr(torch, dtype)) for count in (heads, 2))
    floats, integers = torch.zeros(heads), torch.zeros(heads, dtype=torch.int32)
    starts = torch.zeros(batch + 1, dtype=torch.int32)
    groups = {
        "mask": {"keep": torch.rand(batch, heads, blocks, blocks) < 0.5, "block_q": 128, "block_k": 128},
        "ranges": {
            "ranges": torch.zeros(1, 1, 1, -(-length // 64) * 64, 2, dtype=torch.int32),
            "range_bounds": torch.zeros(1, 1, 1, -(-length // 64), 4, dtype=torch.int32),
            "block_q": 128,
            "block_k": 128,
            "mask_q": length,
            "mask_k": length,
        },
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
    80: [("bfloat16", "bf16", 128, "mask"), ("bfloat16", "bf16", 128, "ranges")],
    89: [("float16", "fp16", 256, ""), ("float32", "ieee", 128, ""), ("float16", "fp16", 256, "ranges")],
    90: [
        ("bfloat16", "bf16", 256, "mask"),
        ("float16", "fp16", 64, EVERYTHING),
        ("float16", "fp16", 64, f"{EVERYTHING} ranges"),
        ("float32", "tf32", 16, ""),
    ],
    100: [("float16", "fp16", 128, "mask"), ("float16", "fp16", 128, "ranges")],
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
        both_passes("bfloat16", "int8", 128, "ranges padding")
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


@pytest.mark.parametrize("extras", ["narrow dropout", "ranges narrow dropout"])
def test_products_of_16_terms_survive_loads_of_bytes_with_dropout(extras):
    kernels = compile_in_subprocess(both_passes, 90, "float16", "fp16", 16, extras)
    assert sum(bool(kernel["operands"]) for kernel in kernels) == 3
    assert_fit(kernels, 90)


def many_lengths():
    for batch, length in [(1, 1), (2, 16), (3, 127), (16, 128), (1, 2048), (5, 2049)]:
        both_passes("float16", "fp16", 5, "mask", batch, length)


def test_new_lengths_batches_and_masks_compile_nothing():
    kernels = compile_in_subprocess(many_lengths, 80)
    assert len(kernels) == 6 * 6
    assert len({kernel["hash"] for kernel in kernels}) == 4


def many_masks(cut):
    q, k = torch.zeros(2, 256, 4, 5, dtype=torch.float16, requires_grad=True), torch.zeros(2, 256, 2, 5).half()
    lists, sizes = torch.zeros(2, 2, 2, 1, dtype=torch.int32), {"mask_q": 256, "mask_k": 256}
    with use_backend("torch"):
        masks = [
            BlockMask.from_dense(torch.ones(4, 2, 2, dtype=torch.bool)),
            BlockMask(lists, 128, **sizes),
            BlockMask(lists[:1], 128, row_starts=torch.arange(3, dtype=torch.int32), **sizes),
        ]
        if cut:
            band = BlockMask.from_ranges(torch.arange(256) - 9, torch.arange(256), 256)
            bits = BlockMask.from_function(lambda b, h, i, j: (i + j) % 2 == 0, 256, 256)
            masks = [band, band | band, band | masks[0], band & masks[1], bits, bits & band]
    with use_backend("portable"), torch.enable_grad():
        for mask in masks:
            attention(q, k, k, block_mask=mask).sum().backward()


@pytest.mark.parametrize("cut", [False, True])
def test_masks_differ_to_the_compiler_only_in_whether_they_cut_through_blocks(cut):
    kernels = compile_in_subprocess(many_masks, 80, cut)
    assert len(kernels) > 3 * (6 if cut else 3)
    assert len({kernel["hash"] for kernel in kernels}) == 4
