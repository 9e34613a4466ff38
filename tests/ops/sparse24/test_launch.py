"""What the host hands to the kernels, with a stand-in for the driver."""

from types import SimpleNamespace

import pytest
import torch

from sparsetile import compress_2_4, sparse_linear, sparse_matmul, use_backend
from sparsetile.ops.sparse24 import shortcut
from sparsetile.ops.sparse24.cuda import hopper, launch, portable, tuned
from sparsetile.ops.sparse24.cuda.launch import Store
from sparsetile.ops.sparse24.cuda.tiling import Shape, Tiling
from sparsetile.runtime import driver
from sparsetile.runtime.parameters import layout_of
from sparsetile.runtime.tensor_map import TensorMapLayout
from tests.ops.sparse24.oracle import INT8, draw, draw_2_4

H100 = driver.Card((9, 0), 132)


@pytest.fixture
def last(launches, tmp_path, monkeypatch):
    """Gives the last launch's macros, parameters, blocks and map of x."""

    def describe():
        kernel, blocks, values = launches[-1]
        layout = layout_of(kernel.program.path)
        assert set(layout.names) == set(values) and len(layout.pack(values | {"x_map": b""})) % 64 == 0
        return SimpleNamespace(**values, **dict(kernel.program.defines), blocks=blocks, file=kernel.program.path.name)

    monkeypatch.setenv("SPARSETILE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(launch, "unusable", lambda call: None)
    monkeypatch.setattr(TensorMapLayout, "at", lambda layout, address: layout._shape)
    monkeypatch.setattr(shortcut, "shortcuts", {})
    yield describe
    hopper.chosen_tiling.cache_clear()
    portable.chosen_tiling.cache_clear()


def test_aligned_operands_are_read_where_they_lie(last):
    weight, x, b = compress_2_4(draw_2_4(512, 96)), draw(1000, 128)[:, 16:112], draw(96, 1000)
    out, seen = sparse_linear(x, weight), last()
    assert (seen.x, seen.out, seen.STORE, seen.X_DOWN) == (x.data_ptr(), out.data_ptr(), Store.TOKEN_LINES, 0)
    assert seen.x_map == ((96, 1000), (256,), (64, seen.TILE_TOKENS))
    assert (seen.out_row_stride, seen.out_token_stride) == (1, 512)
    sparse_matmul(weight, b)
    seen = last()
    assert (seen.x, seen.STORE, seen.X_DOWN) == (b.data_ptr(), Store.ROW_LINES, 1)
    assert seen.x_map == ((1000, 96), (2000,), (64, 64))
    assert (seen.out_row_stride, seen.out_token_stride) == (1000, 1)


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
    copy = launch.in_token_lines(x)
    assert torch.equal(copy[:, :21], x) and not copy[:, 21:].any()


def test_the_portable_kernel_gets_a_block_for_each_tile(last):
    with use_backend("portable"):
        sparse_matmul(compress_2_4(draw_2_4(130, 96)), draw(96, 8))
    seen = last()
    assert (seen.file, seen.blocks, seen.x_stride, seen.steps) == ("portable.cu", 3, 16, 2)


def test_a_tuned_tiling_is_the_one_launched(last):
    tuned.remember("hopper", Shape(64, 3, 64, 2), H100, Tiling(2, 1, 16, splits=2))
    sparse_linear(draw(3, 4096), compress_2_4(draw_2_4(64, 4096)))
    seen = last()
    assert (seen.GROUPS, seen.SPLITS, seen.blocks) == (2, 2, 2)
