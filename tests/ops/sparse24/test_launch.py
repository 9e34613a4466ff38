"""What the host hands to the kernels, with a stand-in for the driver."""

from types import SimpleNamespace

import pytest
import torch

from sparsetile import SparseLinear, compress_2_4, sparse_linear, sparse_matmul, trace, use_backend
from sparsetile.ops.sparse24.cuda import launch
from sparsetile.ops.sparse24.cuda.launch import Store
from sparsetile.ops.sparse24.cuda.tiling import Shape, Tiling, remember
from sparsetile.runtime import driver
from tests.ops.sparse24.oracle import FP8, INT8, draw, draw_2_4

H100 = driver.Gpu((9, 0), 132)


@pytest.fixture
def last(launches, tmp_path, monkeypatch):
    """Gives the last launch's macros, parameters, blocks and map of x."""

    def describe():
        kernel, blocks, values = launches[-1]
        values = values | {"x_map": values["x_map"] and values["x_map"][1]._shape}
        return SimpleNamespace(**values, **dict(kernel.program.defines), blocks=blocks, file=kernel.program.path.name)

    monkeypatch.setenv("SPARSETILE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(launch, "unusable", lambda call: None)
    return describe


def test_aligned_operands_are_read_where_they_lie(last):
    weight, x, b = compress_2_4(draw_2_4(512, 96)), draw(1000, 128)[:, 16:112], draw(96, 1000)
    out, seen = sparse_linear(x, weight), last()
    assert seen.x is x and seen.out is out and (seen.STORE, seen.X_MN_MAJOR) == (Store.TOKEN_LINES, 0)
    assert seen.x_map == ((96, 1000), (256,), (64, seen.TILE_TOKENS))
    assert (seen.out_row_stride, seen.out_token_stride) == (1, 512)
    sparse_matmul(weight, b)
    seen = last()
    assert seen.x is b and (seen.STORE, seen.X_MN_MAJOR) == (Store.ROW_LINES, 1)
    assert seen.x_map == ((1000, 96), (2000,), (64, 64))
    assert (seen.out_row_stride, seen.out_token_stride) == (1000, 1)


def test_fp8_results_are_held_where_blocks_have_several_tiles(last):
    weight, x = compress_2_4(draw_2_4(1024, 768, FP8)), draw(8192, 768, dtype=FP8)
    out, seen = sparse_linear(x, weight), last()
    assert seen.HOLDS and seen.blocks == 128 and seen.out_map[0] is out
    assert seen.out_map[1]._shape == ((1024, 8192), (2048,), (64, 64))
    sparse_matmul(weight, x.T)
    assert last().out_map[1]._shape == ((8192, 1024), (16384,), (64, 64))
    for tokens, dtype in ((4096, torch.float16), (8192, torch.float32)):
        sparse_linear(x[:tokens], weight, out_dtype=dtype)
        assert last().TILE_TOKENS == 256 and not last().HOLDS and not last().out_map


def test_32_bit_results_are_stored_in_lines_too(last):
    weight = compress_2_4(draw_2_4(4132, 256, INT8))
    for tokens, store in ((1004, Store.ROW_LINES), (1002, Store.DIRECT)):
        sparse_matmul(weight, draw(tokens, 256, dtype=INT8).T)
        assert store == last().STORE


def test_ragged_lines_are_padded_going_in_and_stored_singly(last):
    x = draw(1000, 21, dtype=INT8)
    sparse_linear(x, compress_2_4(draw_2_4(513, 21, INT8)), out_dtype=torch.float16)
    seen = last()
    assert (seen.x_stride, seen.x_chunks, seen.x_map[0], seen.STORE) == (32, 2, (16, 1000), Store.DIRECT)
    assert torch.equal(seen.x[:, :21], x) and not seen.x[:, 21:].any()


def test_the_portable_kernel_gets_a_block_for_each_tile(last):
    with use_backend("portable"):
        sparse_matmul(compress_2_4(draw_2_4(130, 96)), draw(96, 8))
    seen = last()
    assert (seen.file, seen.blocks, seen.x_stride, seen.steps) == ("portable.cu", 3, 16, 2)


def test_a_tuned_tiling_is_the_one_launched(last):
    x, weight = draw(3, 4096), compress_2_4(draw_2_4(64, 4096))
    sparse_linear(x, weight)
    assert last().SPLITS == 8
    remember("hopper", Shape(64, 3, 64, 2), H100, Tiling(2, 1, 16, splits=2))
    sparse_linear(x, weight)
    seen = last()
    assert (seen.GROUPS, seen.SPLITS, seen.blocks) == (2, 2, 2)


def test_leading_dimensions_are_copied_only_if_they_do_not_merge(last):
    weight, wide = compress_2_4(draw_2_4(128, 96)), draw(2, 1, 100, 128)
    for x, tokens, stride in (
        (wide[..., :96], 200, 256),
        (wide[:, :, :1, :96], 2, 25600),
        (wide[0, 0, 0, :96], 1, 192),
    ):
        assert sparse_linear(x, weight).shape == (*x.shape[:-1], 128)
        assert last().x is x and (last().tokens, last().x_stride) == (tokens, stride)
    for x in (wide[:, :, :50, :96], wide[..., 1:97], wide[:1, :, :1, :96].expand(3, 1, 1, 96)):
        sparse_linear(x, weight)
        assert torch.equal(last().x, x.reshape(-1, 96)) and last().x_stride == 192 and last().x.data_ptr() % 16 == 0


def test_scales_reach_the_kernel_as_fp32_with_one_stride(last):
    weight, x, single, column = (
        compress_2_4(draw_2_4(128, 96)),
        draw(2, 3, 96),
        torch.rand(()),
        torch.rand(128, 4)[:, :1],
    )
    sparse_linear(x, weight, x_scale=single, weight_scale=column)
    seen = last()
    assert seen.x_scale is single and seen.weight_scale is column
    assert (seen.x_scale_stride, seen.weight_scale_stride) == (0, 4)
    turned, half = torch.rand(3, 2).T, draw(1)
    sparse_linear(x, weight, x_scale=turned, weight_scale=half)
    seen = last()
    assert (
        seen.x_scale.is_contiguous() and torch.equal(seen.x_scale, turned) and seen.weight_scale.dtype == torch.float32
    )
    assert (seen.x_scale_stride, seen.weight_scale_stride) == (1, 0)


def test_out_is_written_directly_unless_it_overlaps_an_input(last):
    a, b, c = compress_2_4(draw_2_4(96, 96)), draw(96, 96), draw(96, 96)
    for out, direct in ((draw(96, 96), True), (c, True), (b, False), (c.T, False)):
        version = out._version
        assert sparse_matmul(a, b, c=c, beta=2, out=out) is out and out._version > version
        assert (last().out is out) == direct and last().c is c and (last().c_row_stride, last().beta) == (96, 2)
    sparse_matmul(a, b, c=c)
    assert not last().ADD_C


@pytest.mark.parametrize(("columns", "width"), [(96, 96), (104, 112)])
def test_an_8_bit_layer_is_two_launches(last, launches, columns, width):
    layer, x = SparseLinear(columns, 128, dtype=INT8), draw(2, 100, 128)[..., :columns]
    with trace() as calls:
        assert layer(x).shape == (2, 100, 128)
    (quantizer, blocks, first), _ = launches
    assert (quantizer.name, blocks, 8 * first["octets"]) == ("sparsetile_quantize_rows", 200, width)
    assert (first["x"] is x) == (columns == width) and [call.backend for call in calls] == ["hopper"]
    assert last().x is first["q"] and last().x_scale is first["scales"] and last().weight_scale is layer.weight_scale
    assert (last().x_stride, last().x_scale_stride) == (width, 1)


@pytest.mark.parametrize(
    ("capability", "widened"), [((8, 9), 0), ((9, 0), 1), ((10, 0), 1), ((11, 0), 1), ((12, 0), 0)]
)
def test_fp8_is_widened_where_its_instruction_is_emulated(last, launches, monkeypatch, capability, widened):
    monkeypatch.setattr(driver, "gpu", lambda device: driver.Gpu(capability, 132))
    layer, x = SparseLinear(112, 64, dtype=FP8), draw(3, 112, dtype=FP8)
    width = 256 if widened else 112  # in bytes. A widened token is whole runs of 32 columns.
    with use_backend("portable"):
        sparse_linear(x, layer.weight)
        assert (last().WIDENED, last().x_stride, 16 * last().x_chunks) == (widened, width, width)
        assert len(launches) == 1 + widened and last().x is (launches[0].arguments["widened"] if widened else x)
        launches.clear()
        layer(x.half())
    (quantizer, _, first), _ = launches
    assert dict(quantizer.program.defines)["WIDENED"] == widened and last().x is first["q"] and last().x_stride == width


def test_fp8_is_folded_by_default_in_every_public_function(last):
    layer, x = SparseLinear(1024, 64, dtype=FP8), draw(3, 1024, dtype=FP8)
    for run in (
        lambda: layer(x.half()),
        lambda: sparse_linear(x, layer.weight),
        lambda: sparse_matmul(layer.weight, x.T),
    ):
        run()
        assert last().FOLD_STEPS == 4
    sparse_linear(x, layer.weight, fast_accum=False)
    assert last().FOLD_STEPS == 2
