"""Which Hopper kernels a call launches, and what it allocates. Nothing runs, so no GPU is needed."""

import pytest
import torch

import sparsetile
from sparsetile import BlockMask
from sparsetile.runtime import compiler

pytestmark = pytest.mark.skipif(bool(compiler.unavailable()), reason=str(compiler.unavailable()))

SEPARATE = ["forward", "query_gradients", "key_gradients"]
FUSED = ["clear_dq", "key_gradients", "round_dq"]
EITHER = ["forward", "choose_backward", *SEPARATE[1:], *FUSED]


def launched(launches, tokens=4096, dim=128, dim_v=128, **options):
    q, k, v = (torch.empty(1, tokens, 2, d, dtype=torch.bfloat16, requires_grad=True) for d in (dim, dim, dim_v))
    launches.clear()
    out = sparsetile.attention(q, k, v, **options)
    out.backward(torch.empty_like(out))
    return [launch.kernel.name.removeprefix("sparsetile_attention_") for launch in launches]


@pytest.mark.parametrize(("dim", "dim_v", "compiled"), [(160, 160, (256, 256)), (64, 256, (256, 256))])
def test_wide_heads_take_the_first_pair_of_head_dims_that_holds_them(launches, dim, dim_v, compiled):
    assert launched(launches, dim=dim, dim_v=dim_v) == ["forward", "query_gradients", "wide_key_gradients"]
    macros = dict(launches[0].kernel.program.defines)
    assert (macros["QK_DIM"], macros["V_DIM"]) == compiled


@pytest.mark.parametrize(("options", "last"), [({}, "key_gradients"), ({"softcap": 9.0}, "wide_key_gradients")])
def test_one_warpgroup_sums_dk_and_dv_at_192_and_128_unless_an_option_needs_the_registers(launches, options, last):
    assert launched(launches, dim=136, dim_v=64, **options) == ["forward", "query_gradients", last]
    assert dict(launches[0].kernel.program.defines)["QK_DIM"] == 192


@pytest.mark.parametrize(
    ("tokens", "local", "expected"),
    [(4096, 3, SEPARATE), (4096, 12, EITHER), (2**17, 3, SEPARATE), (2**17, 12, ["forward", *FUSED])],
)
def test_a_mask_that_is_known_to_be_very_sparse_needs_no_sums_of_dq(launches, tokens, local, expected):
    mask = BlockMask.streaming(tokens, tokens, sink_blocks=1, local_blocks=local)
    assert launched(launches, tokens, block_mask=mask, causal=True) == expected
    assert torch.is_tensor(launches[-1].arguments["dq_sums"]) == (expected != SEPARATE)


@pytest.mark.parametrize(("tokens", "searches"), [(4096, True), (2**17, False)])
def test_a_tile_of_keys_searches_only_short_ranges_for_its_queries(launches, tokens, searches):
    mask = BlockMask.from_ranges(0, torch.arange(tokens), tokens)
    assert launched(launches, tokens, block_mask=mask) == EITHER
    assert torch.is_tensor(launches[-1].arguments["spans"]) != searches


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [
        ((1, 1, 1, 4096), torch.bool, ["survey_bias", "forward", "survey_bias", *FUSED]),
        ((1, 1, 1, 4096), torch.float16, ["survey_bias", "forward", "survey_bias", *SEPARATE[1:]]),
        ((1, 2, 4096, 4096), torch.bfloat16, SEPARATE),
    ],
)
def test_a_bias_is_surveyed_where_that_is_cheap(launches, shape, dtype, expected):
    bias = torch.empty(shape, dtype=dtype, requires_grad=dtype != torch.bool)
    assert launched(launches, bias=bias) == expected


@pytest.mark.parametrize("longest", [(0, 8), (8, 0)])
def test_a_bias_without_entries_is_not_read(launches, longest):
    q = torch.empty(8, 2, 64, dtype=torch.bfloat16)
    starts = [torch.tensor([0, length], dtype=torch.int32) for length in longest]
    sparsetile.attention_varlen(q, q, q, *starts, *longest, bias=torch.ones(1, 2, *longest, dtype=torch.bool))
    assert not any("survey" in launch.kernel.name for launch in launches) and launches


def test_a_mask_that_is_a_view_at_any_address_is_aligned(launches):
    parts = BlockMask.from_ranges(0, torch.arange(256), 256).parts
    shifted = torch.cat((parts.ranges.new_zeros(1), parts.ranges.flatten()))[1:].view_as(parts.ranges)
    launched(launches, 256, block_mask=BlockMask.of(parts._replace(ranges=shifted)))
    assert all(launch.arguments["ranges"].data_ptr() % 16 == 0 for launch in launches)


@pytest.mark.parametrize(("dtype", "field"), [(torch.uint8, "keep"), (torch.int32, "lists")])
def test_a_mask_that_stores_no_rows_is_still_a_mask(launches, dtype, field):
    nothing = torch.empty(1, 1, 0, 2, dtype=dtype)
    mask = BlockMask(nothing, 128, row_starts=torch.zeros(2, dtype=torch.int32), mask_q=256, mask_k=256)
    launched(launches, 256, block_mask=mask)
    assert all(launch.arguments[field].data_ptr() for launch in launches)
