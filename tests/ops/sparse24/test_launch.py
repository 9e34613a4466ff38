"""What the host hands to the kernels, with a stand-in for the driver."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from sparsetile import compress_2_4, sparse_linear, sparse_matmul, use_backend
from sparsetile.ops.sparse24 import shortcut
from sparsetile.ops.sparse24.cuda import hopper, launch, portable, tuned
from sparsetile.ops.sparse24.cuda.launch import Store
from sparsetile.ops.sparse24.cuda.tiling import Shape, Tiling
from sparsetile.runtime import driver
from sparsetile.runtime.kernel import Kernel
from sparsetile.runtime.parameters import layout_of
from sparsetile.runtime.tensor_map import TensorMapLayout
from tests.ops.sparse24.oracle import INT8, draw, draw_2_4

H100 = driver.Card((9, 0), 132)


@pytest.fixture
def seen(monkeypatch, tmp_path):
    """The last launch's macros, parameters, blocks and map of x."""
    found = SimpleNamespace()

    def enqueue(kernel, device, stream, blocks, values):
        layout = layout_of(kernel.program.path)
        assert set(layout.names) == set(values) and len(layout.pack(values)) % 64 == 0
        vars(found).update(values, **dict(kernel.program.defines), blocks=blocks, file=kernel.program.path.name)

    def at(layout, address):
        found.map = layout._shape
        return b""

    monkeypatch.setenv("SPARSETILE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(launch, "unusable", lambda call: None)
    monkeypatch.setattr(driver, "off_hopper", lambda tensor: None)
    monkeypatch.setattr(driver, "card", lambda device: H100)
    monkeypatch.setattr(driver, "on_device", contextlib.nullcontext)
    monkeypatch.setattr(driver, "current_stream", lambda device: 0)
    monkeypatch.setattr(Kernel, "enqueue", enqueue)
    monkeypatch.setattr(TensorMapLayout, "at", at)
    monkeypatch.setattr(shortcut, "shortcuts", {})
    yield found
    hopper.chosen_tiling.cache_clear()
    portable.chosen_tiling.cache_clear()


def test_aligned_operands_are_read_where_they_lie(seen):
    weight, x, b = compress_2_4(draw_2_4(512, 96)), draw(1000, 128)[:, 16:112], draw(96, 1000)
    out = sparse_linear(x, weight)
    assert (seen.x, seen.out, seen.STORE, seen.X_DOWN) == (x.data_ptr(), out.data_ptr(), Store.TOKEN_LINES, 0)
    assert seen.map == ((96, 1000), (256,), (64, seen.TILE_TOKENS))
    assert (seen.out_row_stride, seen.out_token_stride) == (1, 512)
    sparse_matmul(weight, b)
    assert (seen.x, seen.STORE, seen.X_DOWN) == (b.data_ptr(), Store.ROW_LINES, 1)
    assert seen.map == ((1000, 96), (2000,), (64, 64))
    assert (seen.out_row_stride, seen.out_token_stride) == (1000, 1)


def test_ragged_lines_are_padded_going_in_and_stored_singly(seen):
    x = draw(1000, 21, dtype=INT8)
    sparse_linear(x, compress_2_4(draw_2_4(513, 21, INT8)), out_dtype=torch.float16)
    assert (seen.x_stride, seen.x_chunks, seen.map[0], seen.STORE) == (32, 2, (16, 1000), Store.DIRECT)
    copy = launch.in_token_lines(x)
    assert torch.equal(copy[:, :21], x) and not copy[:, 21:].any()


def test_the_portable_kernel_gets_a_block_for_each_tile(seen):
    with use_backend("portable"):
        sparse_matmul(compress_2_4(draw_2_4(130, 96)), draw(96, 8))
    assert (seen.file, seen.blocks, seen.x_stride, seen.steps) == ("portable.cu", 3, 16, 2)


def test_a_tuned_tiling_is_the_one_launched(seen):
    tuned.remember("hopper", Shape(64, 3, 64, 2), H100, Tiling(2, 1, 16, splits=2))
    sparse_linear(draw(3, 4096), compress_2_4(draw_2_4(64, 4096)))
    assert (seen.GROUPS, seen.SPLITS, seen.blocks) == (2, 2, 2)
