"""Head dims above 128, and values narrower than keys. Each pair of dims is a compilation, so most tests share two."""

import pytest

from tests.ops.attention.masks import CUTTING
from tests.ops.attention.oracle import check_attention
from tests.ops.attention.suite.problems import on
from tests.ops.attention.suite.test_tensors import between_nan

pytestmark = on("torch", "hopper-128")
main_dims = pytest.mark.parametrize("dims", [{"dim": 192, "dim_v": 128}, {"dim": 256}], ids=["192-128", "256"])


@pytest.mark.parametrize(
    ("dim", "dim_v"), [(136, 136), (160, 160), (192, 192), (192, 128), (256, 256), (256, 128), (248, 200), (128, 256)]
)
def test_head_dims(make, dim, dim_v):
    inputs = make.qkv(300, 333, dim=dim, dim_v=dim_v)
    check_attention(*map(between_nan, inputs), block_mask=make.mask(300, 333), causal=True)


@main_dims
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("lengths", [(1, 1), (63, 65), (129, 127), (257, 1), (3, 900), (81, 161), (640, 641)], ids=str)
def test_lengths_around_the_tile_sizes(make, dims, causal, lengths):
    check_attention(*make.qkv(*lengths, **dims), causal=causal)


@main_dims
@pytest.mark.parametrize(("heads", "key_heads"), [(3, 3), (6, 2), (8, 1)])
def test_grouped_heads_and_a_window(make, dims, heads, key_heads):
    check_attention(*make.qkv(300, 520, heads=heads, key_heads=key_heads, **dims), window=(129, 63), sink_tokens=5)


@main_dims
@pytest.mark.parametrize("block", [64, 128])
@pytest.mark.parametrize("packed", [False, True], ids=["batched", "packed"])
def test_block_masks(make, dims, block, packed):
    inputs = make.packed([450, 0, 33], [70, 9, 530], spare=3, **dims) if packed else make.qkv(450, 530, batch=3, **dims)
    check_attention(*inputs, block_mask=make.mask(450, 530, block=block, planes=(3, 4)), causal=packed)


@main_dims
@pytest.mark.parametrize("kind", ["band", "bits", "lists & ranges", "every part"])
def test_masks_that_cut_through_blocks(make, dims, kind):
    check_attention(*make.qkv(450, 530, **dims), block_mask=CUTTING[kind](make.masks(450, 530)))


@main_dims
def test_every_option(make, dims):
    check_attention(*make.qkv(300, 333, **dims), causal=True, through_lse=True, **make.score_options())


@main_dims
def test_a_bias_and_its_gradient(make, dims):
    check_attention(*make.qkv(300, 333, **dims), bias=make.randn(4, 300, 333), causal=True)


@main_dims
@pytest.mark.parametrize("deterministic", [False, True], ids=["ordinary", "deterministic"])
def test_many_more_tiles_than_sms(make, always_fused, dims, deterministic):
    batch = 6 if make.device.type == "cuda" else 1
    inputs = make.qkv(520, 700, batch=batch, heads=16, key_heads=4, **dims)
    check_attention(*inputs, causal=True, deterministic=deterministic)
