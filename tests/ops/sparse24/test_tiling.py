import itertools

import pytest

from sparsetile.ops.sparse24 import hopper, portable
from sparsetile.ops.sparse24.cuda.tiling import Shape, Tiling, recall, remember
from sparsetile.runtime.driver import Gpu

H100 = Gpu((9, 0), 132)
SHAPES = [
    Shape(rows, tokens, steps, *kind)
    for rows, tokens, steps in itertools.product((1, 4096, 14336), (1, 17, 64, 65, 600, 10**6), (2, 8, 64, 416, 600))
    for kind in ((2,), (2, True), (1,), (1, False, True), (1, False, True, False))
]


def test_every_tiling_meets_its_kernels_conditions():
    for shape in SHAPES:
        assert hopper.default_tiling(shape, H100) in hopper.tilings(shape, H100)
        assert len(set(map(str, hopper.tilings(shape, H100)))) == len(hopper.tilings(shape, H100))
        for tiling in hopper.tilings(shape, H100):
            assert tiling.tokens % (64 if shape.mn_major else 16) == 0 and 2 * tiling.splits <= shape.steps
            assert tiling.splits == 1 or (tiling.bands == 1 and tiling.tokens <= 64)
        for gpu in (H100, Gpu((8, 0), 108), Gpu((8, 9), 128)):
            assert portable.default_tiling(shape, gpu) in portable.tilings(shape, gpu)


@pytest.mark.parametrize("shape", [Shape(4096, 16, 224, 2), Shape(14336, 1, 32, 1), Shape(3072, 3072, 160, 2, True)])
def test_the_choice_fills_the_gpu(shape):
    tiling = hopper.default_tiling(shape, H100)
    blocks = tiling.tiles(shape) * tiling.splits
    assert blocks / (-(-blocks // 132) * 132) > 0.8


@pytest.mark.parametrize(
    ("size", "fastest"),
    [
        ((3072, 3072, 160), "192x192"),
        ((8192, 8192, 128), "128x256"),
        ((14336, 2048, 32), "128x256"),
        ((14336, 256, 64), "128x256"),
        ((14336, 16, 64), "128x16"),
        ((4096, 16, 224), "64x16 split in 2"),
    ],
)
def test_the_choice_is_what_a_search_on_an_h100_finds(size, fastest):
    assert str(hopper.default_tiling(Shape(*size, 2), H100)) == fastest


@pytest.mark.parametrize(
    ("tiles", "sm_count", "blocks"), [(130, 132, 130), (896, 132, 128), (897, 132, 132), (224, 114, 112), (30, 7, 7)]
)
def test_a_wave_is_whole_columns_of_a_stripe_unless_that_adds_a_wave(tiles, sm_count, blocks):
    assert hopper.block_count(Tiling(2, 1, 256), Shape(128 * tiles, 256, 64, 2), Gpu((9, 0), sm_count)) == blocks


def test_no_fp8_accumulator_runs_for_more_than_1024_columns_or_512_in_a_short_sum():
    for shape in SHAPES:
        for tiling in hopper.tilings(shape, H100):
            fold, longest = hopper.fold_of(shape, tiling), 8 if shape.steps // tiling.splits >= 24 else 4
            assert (fold.steps or shape.steps) <= (longest if shape.fast_accum else 2) if shape.fp8 else not fold.steps
            assert not fold.packed or (shape.fast_accum and shape.steps <= 64 * fold.steps)


def test_a_winner_is_kept_for_its_shape_and_gpu_alone(monkeypatch, tmp_path):
    monkeypatch.setenv("SPARSETILE_CACHE_DIR", str(tmp_path))
    shape = Shape(4096, 512, 64, 2)
    allowed = hopper.tilings(shape, H100)
    remember("hopper", shape, H100, allowed[3])
    assert recall("hopper", shape, H100, allowed) == allowed[3]
    assert recall("hopper", shape, H100, allowed[:3]) is None
    assert recall("hopper", shape._replace(tokens=513), H100, allowed) is None
    assert recall("hopper", shape, Gpu((9, 0), 114), allowed) is None
    assert recall("portable", shape, H100, allowed) is None
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert recall("hopper", shape, H100, allowed) is None
