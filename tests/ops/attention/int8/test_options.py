"""8 bits combine with every mask, option, shape and layout."""

import math
from dataclasses import replace

import pytest
import torch

import sparsetile
from sparsetile import BlockMask
from tests.ops.attention.int8.rounding import (
    EVERYWHERE,
    UNINTERPRETED,
    assert_identical,
    attend,
    check_int8,
    check_visibility,
    exactly,
    relative_error,
)
from tests.ops.attention.oracle import check_forward, library_attention
from tests.ops.attention.suite.problems import HOPPER, on
from tests.ops.attention.suite.test_tensors import LAYOUTS, between_nan
from tests.ops.attention.test_operators import OTHER_VALUES


def check_both(make, *inputs, **options):
    check_visibility(*inputs, **options)
    check_int8(make.backend, *inputs, **options)


def score_options(make, heads=None):
    return {name: x for name, x in make.score_options(heads).items() if name not in ("dropout", "seed_offset")}


def as_bias(valid, dtype):
    return valid if dtype == torch.bool else torch.zeros_like(valid, dtype=dtype).masked_fill(~valid, -math.inf)


@on(*UNINTERPRETED)
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("lengths", [(1, 1), (1, 300), (129, 127), (256, 256), (300, 65), (200, 777)], ids=str)
def test_lengths(make, lengths, causal):
    check_both(make, *make.qkv(*lengths), causal=causal)


@on(*UNINTERPRETED)
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("block", [64, 128, 192, (64, 128), (128, 64), (256, 128)], ids=str)
def test_block_masks(make, block, causal):
    check_both(make, *make.qkv(330, 530), block_mask=make.mask(330, 530, block=block), causal=causal)


@on("torch", "portable")
@pytest.mark.parametrize("block", [16, (64, 32)], ids=str)
def test_small_blocks(make, block):
    check_both(make, *make.qkv(40, 90), block_mask=make.mask(40, 90, block=block), causal=True)


@on(*UNINTERPRETED)
@pytest.mark.parametrize("kind", ["shared", "empty", "streaming", "selected"])
def test_kinds_of_mask(make, kind):
    q, k, v = make.qkv(520)
    build = {
        "shared": lambda: make.mask(520, planes=()),
        "empty": lambda: make.mask(520, share=0),
        "streaming": lambda: BlockMask.streaming(520, 520, sink_blocks=1, local_blocks=2, device=make.device),
        "selected": lambda: sparsetile.select_blocks(q, k, top_k=2, causal=True),
    }
    with sparsetile.use_backend("torch"):
        mask = build[kind]()
    check_both(make, q, k, v, block_mask=mask, causal=True)


@on(*UNINTERPRETED)
@pytest.mark.parametrize("block", [None, 64])
@pytest.mark.parametrize(
    ("window", "sinks"),
    [((0, 0), 0), ((70, 0), 0), ((128, 37), 0), ((None, 5), 0), ((100, None), 4), ((30, 0), 130)],
    ids=str,
)
def test_windows_and_sink_tokens(make, window, sinks, block):
    mask = block and make.mask(300, 450, block=block, share=0.8)
    check_both(make, *make.qkv(300, 450), window=window, sink_tokens=sinks, block_mask=mask)


@on(*UNINTERPRETED)
def test_a_window_for_each_head(make):
    check_both(make, *make.qkv(400), window=(make.ints([-1, 200, 0, 64]), 0), sink_tokens=make.ints([0, 3, 129, 64]))


@on("torch", "portable-cuda", "hopper-128")
@pytest.mark.parametrize("name", ["softcap", "alibi_slopes", "sink_logits"])
def test_each_score_option(make, name):
    inputs, option = make.qkv(300, 200), {name: score_options(make)[name]}
    out, _ = check_int8(make.backend, *inputs, causal=True, **option)
    assert relative_error(out, exactly(*inputs, causal=True)[0]) > 0.1, "the option is too weak to be noticed"


@on("torch", "portable", "hopper-128")
@pytest.mark.parametrize("name", [name for name in OTHER_VALUES if name not in ("dropout", "precision")])
def test_no_back_end_ignores_a_scalar_option_in_8_bits(make, name):
    """The kernels make 8-bit scores in code of their own."""
    inputs = make.qkv(20, batch=1, heads=1, key_heads=1)
    usual = attend(*inputs)
    try:
        assert not all(map(torch.equal, attend(*inputs, **{name: OTHER_VALUES[name]}), usual))
    except ValueError as error:
        assert "was forced, but does not support" in str(error)


@on(*UNINTERPRETED)
@pytest.mark.parametrize("scale", [0.0, 0.02, -0.08])
def test_scales(make, scale):
    check_int8(make.backend, *make.qkv(150, 300), scale=scale, causal=True)


@on(*UNINTERPRETED)
@pytest.mark.parametrize(("heads", "key_heads"), [(1, 1), (3, 3), (6, 2), (5, 1)])
def test_grouped_heads(make, heads, key_heads):
    mask = make.mask(200, 300, planes=(heads,))
    check_both(make, *make.qkv(200, 300, heads=heads, key_heads=key_heads), block_mask=mask)


@on(*UNINTERPRETED)
@pytest.mark.parametrize("block", [None, 64, 128])
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_packed_sequences(make, block, causal):
    queries, keys = [130, 0, 1, 257, 64, 30], [300, 70, 129, 257, 0, 1]
    *inputs, _, _ = make.packed(queries, keys, spare=5)
    mask = block and make.mask(400, 333, block=block, planes=(6, 4))
    check_both(make, *inputs, 400, 333, block_mask=mask, causal=causal)


@on(*EVERYWHERE)
def test_every_option_at_once(make):
    inputs = make.packed([90, 0, 33], [140, 20, 70], spare=3)
    limits = {"block_mask": make.mask(90, 140, block=64, planes=(3, make.heads), share=0.8), "window": (60, 9)}
    limits |= {"sink_tokens": 3, "bias": make.flags(3, 1, 1, 140, share=0.8)}
    check_int8(make.backend, *inputs, **limits, **score_options(make))


@on(*HOPPER)
@pytest.mark.parametrize("block", [None, 64, 128])
def test_many_more_tiles_than_multiprocessors(make, block):
    queries, keys = [900, 0, 1, 515, 64, 1000, 129, 300], [1000, 70, 640, 515, 0, 333, 128, 1]
    mask = block and make.mask(1000, block=block, planes=(8, 16), share=0.3)
    check_both(make, *make.packed(queries, keys, heads=16, spare=5), block_mask=mask, causal=True)


@on(*HOPPER)
@pytest.mark.parametrize("block", [64, 128])
def test_lists_of_hundreds_of_blocks(make, block):
    mask = make.mask(200, 70_001, block=block, planes=(2,))
    check_int8(make.backend, *make.qkv(200, 70_001, batch=1, heads=2), block_mask=mask)


@on("torch", "hopper-128")
@pytest.mark.parametrize(
    "dims", [(8, 8), (40, 40), (64, 64), (72, 72), (96, 96), (120, 120), (128, 64), (32, 104)], ids=str
)
def test_head_dims(make, dims):
    check_int8(make.backend, *map(between_nan, make.qkv(150, 333, dim=dims[0], dim_v=dims[1])), causal=True)


@on("torch", "portable-cuda")
@pytest.mark.parametrize("dims", [(31, 59), (192, 128)], ids=str)
def test_head_dims_that_hopper_lacks(make, dims):
    check_int8(make.backend, *make.qkv(70, 150, dim=dims[0], dim_v=dims[1]), causal=True)


@on("torch")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_simulation_rounds_16_bit_inputs_as_it_does_their_fp32_copies(make, dtype):
    inputs = replace(make, dtype=dtype).qkv(150)
    out, lse = attend(*(x.float() for x in inputs))
    assert_identical(attend(*inputs), (out.to(dtype), lse))


@on(*UNINTERPRETED)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(make, layout):
    inputs = make.qkv(150, 200)
    results = check_int8(make.backend, *map(layout, inputs), causal=True)
    if make.backend != "portable":  # Triton may sum in another order for another alignment.
        assert_identical(results, attend(*inputs, causal=True))


@on(*UNINTERPRETED)
def test_keys_that_the_batch_shares(make):
    q, k, v = make.qkv(150, 200)
    k, v = (x[:1].expand_as(x) for x in (k, v))
    assert_identical(attend(q, k, v), attend(q, k.contiguous(), v.contiguous()))


@on(*EVERYWHERE)
@pytest.mark.parametrize(("queries", "keys", "batch"), [(0, 5, 1), (5, 0, 1), (5, 5, 0)])
def test_sizes_of_zero(make, queries, keys, batch):
    out, lse = attend(*make.qkv(queries, keys, batch=batch))
    assert out.shape == (batch, queries, make.heads, make.dim) and not out.any()
    assert lse.shape == (batch, make.heads, queries) and lse.isneginf().all()


@on(*UNINTERPRETED)
@pytest.mark.parametrize("sink", [False, True], ids=["plain", "sink logit"])
def test_the_log_sum_exp_is_that_of_the_callers_keys(make, sink):
    """An offset that all keys share moves it by tens, and changes no weight but the sink's."""
    q, k, v = make.qkv(150, 400)
    k = k + 30 * make.randn(make.dim)
    options = {"sink_logits": score_options(make)["sink_logits"]} if sink else {}
    assert check_int8(make.backend, q, k, v, **options)[1].max() > 30


@on(*UNINTERPRETED)
def test_parts_merge_by_their_log_sum_exps(make):
    q, k, v = make.qkv(150, 512)
    k = k + 10 * make.randn(make.dim)
    (first, first_lse), (second, second_lse) = (
        attend(q, k[:, part], v[:, part]) for part in (slice(200), slice(200, None))
    )
    merged = torch.lerp(second.float(), first.float(), (first_lse - second_lse).sigmoid().mT[..., None])
    assert relative_error(merged, exactly(q, k, v)[0]) < 0.045


@on(*UNINTERPRETED)
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("block", [None, 64])
def test_key_padding(make, dtype, block):
    """On the right, on the left past a whole group, scattered, and everywhere."""
    keys = torch.arange(400, device=make.device)
    valid = torch.stack((keys < 333, keys >= 150, make.flags(400), keys < 0))[:, None, None]
    mask = block and make.mask(200, 400, block=block, planes=(4, 4))
    check_both(make, *make.qkv(200, 400, batch=4), bias=as_bias(valid, dtype), block_mask=mask, causal=True)


@on(*UNINTERPRETED)
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32], ids=str)
def test_padding_of_whole_groups_leaves_the_log_sum_exp_right(make, dtype):
    """With offset keys it needs a group's mean, which padding lacks."""
    q, k, v = make.qkv(150, 512)
    k = k + 30 * make.randn(make.dim)
    valid = torch.arange(512, device=make.device) < 256
    lse = attend(q, k, v, bias=as_bias(valid, dtype))[1]
    torch.testing.assert_close(lse.double(), exactly(q, k, v, bias=valid)[1], rtol=0, atol=0.05)


@on(*UNINTERPRETED)
@pytest.mark.parametrize("hidden", [-1e4, -1e9, torch.finfo(torch.float32).min])
def test_key_padding_by_a_large_number(make, hidden):
    keys = torch.arange(400, device=make.device)
    valid = torch.stack((keys < 200, keys >= 150))[:, None, None]
    check_both(make, *make.qkv(150, 400), bias=torch.where(valid, 0.0, hidden))


@on("torch")
@pytest.mark.parametrize("limit", ["causal", "window", "block_mask", "packing", "none"])
def test_a_query_that_sees_only_keys_with_a_very_low_bias_attends_to_them(make, limit):
    keys = torch.arange(256, device=make.device)
    low = {"window": keys >= 128, "block_mask": keys >= 128, "none": keys >= 0}.get(limit, keys < 128)
    options = {
        "causal": {"causal": True},
        "window": {"window": (9, None)},
        "block_mask": {"block_mask": BlockMask.from_dense(torch.eye(2, dtype=torch.bool, device=make.device), 128)},
    }
    inputs = make.packed([100, 256]) if limit == "packing" else make.qkv(256)
    check_int8(make.backend, *inputs, bias=low * -1e4, **options.get(limit, {}))


@on(*UNINTERPRETED)
@pytest.mark.parametrize("form", ["keys alone", "each sequence", "expanded", "strided", "one number"])
def test_a_bias_for_each_key(make, form):
    values = make.randn(2, 1, 1, 600, dtype=torch.float32)
    bias = {
        "keys alone": values[0, 0, 0, :300],
        "each sequence": values[..., :300],
        "expanded": values[..., :300].expand(2, 4, 150, 300),
        "strided": values[..., 1::2],
        "one number": values[..., :1],
    }
    check_int8(make.backend, *make.qkv(150, 300), bias=bias[form])


@pytest.mark.parametrize("shape", [(40, 50), (2, 1, 50), (1, 2, 40, 50)], ids=str)
@pytest.mark.parametrize("kind", ["bool", "float"])
def test_any_other_bias_runs_in_16_bits_and_the_trace_says_so(device, shape, kind):
    inputs = [torch.randn(1, tokens, 2, 64).to(device, torch.float16) for tokens in (40, 50, 50)]
    bias = torch.randn(shape).to(inputs[0])
    bias = bias > -1 if kind == "bool" else bias
    with sparsetile.trace() as calls:
        results = library_attention(*inputs, bias=bias, precision="int8")
    assert [call.precision for call in calls] == ["fp16"]
    assert "int8 does not support a bias that differs between heads or queries" in calls[0].reason
    assert_identical(results, library_attention(*inputs, bias=bias))
    check_forward(*results, *inputs, bias=bias)


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "block"), [(128, 128), (128, 64), (128, 32), (192, 128)])
def test_a_kernel_takes_the_call_when_none_is_forced(device, dim, block):
    inputs = torch.randn(3, 1, 256, 2, dim, device=device, dtype=torch.bfloat16)
    mask = BlockMask.from_dense(torch.ones(256 // block, 256 // block, dtype=torch.bool, device=device), block)
    with sparsetile.trace() as calls:
        sparsetile.attention(*inputs, block_mask=mask, precision="int8")
    hopper = torch.cuda.get_device_capability() == (9, 0) and dim <= 128 and block >= 64
    assert [(call.backend, call.precision) for call in calls] == [("hopper" if hopper else "portable", "int8")]
