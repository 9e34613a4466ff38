"""Biases, float and bool, with every broadcast and layout, and their gradients."""

import math
from itertools import product

import pytest
import torch

import sparsetile
from tests.ops.attention.oracle import check_attention, check_results, evaluate, library_attention
from tests.ops.attention.suite.problems import HOPPER, assert_alike, assert_same, on
from tests.ops.attention.suite.test_tensors import every_other, offset_by_one

KINDS = ["own dtype", "fp32", "bool"]


def draw(make, kind, *shape):
    if kind == "bool":
        return make.flags(*shape, share=0.7)
    return make.randn(*shape, dtype=torch.float32 if kind == "fp32" else None)


@on()
@pytest.mark.parametrize("shape", [(2, 2, 40, 70), (2, 1, 1, 70), (40, 70)], ids=str)
def test_bias_and_its_gradient(make, shape):
    check_attention(*make.qkv(40, 70, batch=2, heads=2), bias=make.randn(*shape), causal=True)


@on("torch", "torch-cuda")
@pytest.mark.parametrize("shape", [(2, 4, 150, 270), (4, 1, 270), (2, 1, 150, 270), (270,)], ids=str)
def test_bias_over_many_tiles(make, shape):
    check_attention(*make.qkv(150, 270), bias=make.randn(*shape), block_mask=make.mask(150, 270, block=32))


@on()
def test_bias_that_is_constant_along_the_keys(make):
    check_attention(*make.qkv(40, 70), bias=make.randn(40, 1), through_lse=True)


@on()
def test_bias_row_of_minus_infinity(make):
    bias = make.randn(70, 40).T
    bias[7], bias[9, :66] = -math.inf, -math.inf
    results = check_attention(*make.qkv(40, 70), bias=bias)
    assert not results["out"][:, 7].any() and not results["dbias"][7].any()


@on()
def test_bool_bias(make):
    bias = make.flags(make.heads, 40, 70)
    bias[:, 7] = False
    check_attention(*make.qkv(40, 70), bias=bias, causal=True)


@on("torch", "portable")
def test_bool_bias_with_dropout_in_the_smallest_tiles(make):
    """Triton 3.6 miscompiles these, unless `score` hides the bias's load from it."""
    options = {"block_mask": make.mask(40, 70, block=16), "dropout": 0.5, "seed_offset": torch.tensor([3, 5])}
    check_attention(*make.qkv(40, 70), bias=make.flags(make.heads, 40, 70), **options)


@on()
def test_packed_bias_with_every_option(make):
    bias = make.randn(2, make.heads, 50, 70, dtype=torch.float32)
    check_attention(*make.packed([50, 20], [33, 70]), bias=bias, through_lse=True, **make.score_options())


@on("torch", *HOPPER)
@pytest.mark.parametrize("kind", ["own dtype", "bool"])
@pytest.mark.parametrize("full", list(product((0, 1), repeat=4)), ids=lambda full: "".join(map(str, full)))
def test_every_broadcast(make, kind, full):
    shape = [size if own else 1 for size, own in zip((2, 4, 264, 392), full, strict=True)]
    check_attention(*make.qkv(264, 392), bias=draw(make, kind, *shape), through_lse=True)


@on("torch", *HOPPER)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("lengths", [(1, 1), (129, 127), (63, 517), (301, 203), (256, 512)], ids=str)
def test_lengths_around_the_tile_sizes(make, kind, causal, lengths):
    check_attention(*make.qkv(*lengths), bias=draw(make, kind, 2, 4, *lengths), causal=causal)


LAYOUTS = {
    "transposed": lambda x: x.mT.contiguous().mT,
    "odd rows": lambda x: torch.nn.functional.pad(x, (0, 3), value=math.nan)[..., : x.shape[3]],
    "between NaN": lambda x: torch.nn.functional.pad(x, (0, 120, 0, 70), value=math.nan)[..., :200, : x.shape[3]],
    "heads last": lambda x: x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2),
    "expanded": lambda x: x[:1, :, :1].expand(x.shape),
    "every other": every_other,
    "offset by one": offset_by_one,
}


@on("torch", "hopper-128")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(make, kind, layout):
    check_attention(*make.qkv(200, 264), bias=LAYOUTS[layout](draw(make, kind, 2, 4, 200, 264)))


@on("torch", "hopper-128")
@pytest.mark.parametrize("kind", ["own dtype", "bool"])
@pytest.mark.parametrize("block", [64, 128])
def test_with_a_block_mask_and_a_window(make, kind, block):
    options = {"block_mask": make.mask(450, 530, block=block), "window": (200, 70), "sink_tokens": 3}
    check_attention(*make.qkv(450, 530), bias=draw(make, kind, 2, 4, 450, 530), **options)


@on("torch", "hopper-128")
def test_with_a_mask_that_cuts_through_blocks(make):
    check_attention(*make.qkv(450, 530), bias=make.randn(4, 450, 530), block_mask=make.masks(450, 530).band())


@on("torch", *HOPPER)
@pytest.mark.parametrize("kind", ["own dtype", "bool"])
def test_packed(make, kind):
    inputs = make.packed([301, 0, 64, 130], [140, 9, 333, 1], spare=3)
    check_attention(*inputs, bias=draw(make, kind, 4, 4, 301, 333), causal=True)


@on(*HOPPER)
@pytest.mark.parametrize("shape", [(2, 4, 520, 700), (1, 4, 520, 700), (2, 1, 1, 700)], ids=str)
def test_in_the_fused_backward_pass(make, always_fused, shape):
    check_attention(*make.qkv(520, 700), bias=make.randn(*shape), causal=True)


def key_padding(make, kind):
    """Of 900 keys, with whole blocks hidden at the start, in the middle and at the end."""
    j = torch.arange(900, device=make.device)
    valid = torch.stack(((j >= 300) & (j != 555), (j < 100) | ((j >= 600) & (j < 700)), j < 0))[:, None, None]
    return valid if kind == "bool" else draw(make, kind, 3, 1, 1, 900).masked_fill(~valid, -math.inf)


@on("torch", *HOPPER)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("causal", [False, True])
def test_key_padding(make, kind, causal):
    results = check_attention(*make.qkv(700, 900, batch=3), bias=key_padding(make, kind), causal=causal)
    assert not any(results[name][0, :300].any() or results[name][2].any() for name in ("dk", "dv"))


@on(*HOPPER)
@pytest.mark.parametrize("kind", ["own dtype", "bool"])
def test_blocks_that_key_padding_hides_are_not_read(make, kind):
    clean, bias = make.qkv(700, 900, batch=3), key_padding(make, kind)
    k, v = (x.clone() for x in clean[1:])
    for x in (k, v):
        x[0, :256] = x[1, 256:512] = x[1, 768:] = x[2] = math.nan
    check_results(evaluate(library_attention, clean[0], k, v, bias=bias), *clean, bias=bias)


@on("torch", *HOPPER)
@pytest.mark.parametrize("hidden", ["lowest", "-1e9"])
@pytest.mark.parametrize("rows", [1, 300], ids=["padding", "all pairs"])
def test_huge_finite_values_hide_keys_but_not_whole_rows(make, hidden, rows):
    """As in PyTorch, a row that is hidden throughout in this way takes the mean of the values."""
    q, k, v = make.qkv(300, 520)
    dtype, value = (make.dtype, torch.finfo(make.dtype).min) if hidden == "lowest" else (torch.float32, -1e9)
    bias = torch.zeros(2, 1, rows, 520, dtype=dtype, device=make.device)
    bias[0, ..., 200:], bias[1], q[1] = value, value, 0
    results = evaluate(library_attention, q, k, v, bias=bias)
    expected = evaluate(
        library_attention, q, k, v, bias=bias.masked_fill(bias < 0, -math.inf).index_fill(0, make.ints([1]).long(), 0)
    )
    for name in ("out", "dq", "dk", "dv", "dbias"):
        assert_alike(results[name].to(make.dtype), expected[name].to(make.dtype))


@on(*HOPPER)
def test_a_broadcast_bias_is_deterministic_only_without_its_gradient(make):
    (q, k, v), bias = make.qkv(300), make.randn(4, 300, 300)

    def attend(q, k, v, **_):
        return library_attention(q, k, v, bias=bias, deterministic=True)

    assert_same(evaluate(attend, q, k, v), evaluate(attend, q, k, v))
    with pytest.raises(ValueError, match="hopper back end was forced"):
        sparsetile.attention(q, k, v, bias=bias.requires_grad_(), deterministic=True).sum().backward()
