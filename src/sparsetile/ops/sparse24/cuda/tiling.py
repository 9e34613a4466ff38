"""How a product is cut into tiles. Each choice is a pure function of the shape and the card."""

from typing import NamedTuple

from sparsetile.ops.sparse24.groups import ceil_div
from sparsetile.ops.sparse24.layout import BAND_ROWS, STEP_BYTES, fragment_bytes
from sparsetile.runtime.driver import Card

FEW_TOKENS = 64
"""Up to here a product is bound by reading the weight, and the aim is to have every multiprocessor reading."""


class Shape(NamedTuple):
    """All that the choice depends on, besides the card."""

    rows: int
    tokens: int
    steps: int
    item_bytes: int
    x_down: bool = False  # The tokens are the columns of a row-major matrix.
    precise: bool = False  # fp8 with fp32 sums
    fp8: bool = False


class Tiling(NamedTuple):
    """hopper.cu and portable.cu say what the fields mean to each."""

    groups: int
    bands: int
    tokens: int
    splits: int = 1

    @property
    def rows(self) -> int:
        return self.groups * self.bands * BAND_ROWS

    def tiles(self, shape: Shape) -> int:
        return ceil_div(shape.rows, self.rows) * ceil_div(shape.tokens, self.tokens)

    def waves(self, shape: Shape, card: Card) -> int:
        return ceil_div(self.tiles(shape) * self.splits, card.multiprocessors)

    def step_bytes(self, item_bytes: int) -> int:
        return self.groups * self.bands * fragment_bytes(item_bytes) + self.tokens * STEP_BYTES

    def __str__(self) -> str:
        return f"{self.rows}x{self.tokens}" + (f" split in {self.splits}" if self.splits > 1 else "")


def _token_class(tokens: int) -> int:
    return 16 if tokens <= 16 else 32 if tokens <= 32 else FEW_TOKENS


# What a result costs in each tile, as measured on an H100. The smaller ones are there for products that would leave the
# largest with a last wave that is partly empty.
_LARGE_TILES = {
    Tiling(2, 1, 256): 1.0,
    Tiling(2, 2, 192): 1.06,
    Tiling(3, 1, 192): 1.06,
    Tiling(2, 2, 144): 1.1,
    Tiling(2, 2, 128): 1.13,
    Tiling(2, 1, 192): 1.15,
    Tiling(2, 1, 128): 1.3,
}
_SMALL_TILE_COST = 1.6
_RESULTS_A_MICROSECOND = 70_000  # for one step, on one multiprocessor, at a cost of 1
_TILE_MICROSECONDS, _SPLIT_MICROSECONDS = 3, 2


def hopper_tilings(shape: Shape) -> list[Tiling]:
    """Every tiling that suits the shape."""
    tokens = FEW_TOKENS if shape.x_down else _token_class(shape.tokens)
    splits = [count for count in (1, 2, 4, 8) if count == 1 or 8 * count <= shape.steps]
    small = [Tiling(groups, 1, tokens, splits=count) for groups in (2, 1) for count in splits]
    if shape.tokens <= FEW_TOKENS:
        return small
    large = list(_LARGE_TILES)
    if shape.x_down:
        large = [tiling for tiling in large if tiling.tokens % 64 == 0]
    if shape.precise:  # It needs two sets of sums.
        large = [tiling for tiling in large if (tiling.rows, tiling.tokens) == (128, 128)]
    return large + small[: len(splits) if shape.tokens <= 8 * FEW_TOKENS else 0]


def _microseconds(tiling: Tiling, shape: Shape, card: Card) -> float:
    """A rough model. Only the order that it puts tilings in matters."""
    step = tiling.rows * tiling.tokens * _LARGE_TILES.get(tiling, _SMALL_TILE_COST) / _RESULTS_A_MICROSECOND
    ending = _TILE_MICROSECONDS + _SPLIT_MICROSECONDS * (tiling.splits > 1)
    return tiling.waves(shape, card) * (step * shape.steps / tiling.splits + ending)


def _fills(blocks: int, card: Card) -> bool:
    return 4 * blocks >= 3 * card.multiprocessors


def hopper_tiling(shape: Shape, card: Card) -> Tiling:
    """Few tokens get the fewest splits that keep the card reading, since each split costs time of its own."""
    tilings = hopper_tilings(shape)
    if shape.tokens > FEW_TOKENS:
        return min(tilings, key=lambda tiling: _microseconds(tiling, shape, card))
    tilings.sort(key=lambda tiling: tiling.splits)
    return next((tiling for tiling in tilings if _fills(tiling.tiles(shape) * tiling.splits, card)), tilings[-1])


def shared_limit(card: Card) -> int:
    """The bytes of shared memory that one block may have."""
    kib = {(8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227}
    return 1024 * kib.get(card.capability, 99)


def portable_stage_bytes(tiling: Tiling, item_bytes: int, x_down: bool) -> int:
    """`STAGE_BYTES` in portable_feed.cuh, which pads the 64 lines of a row-major x to an odd multiple of 32 bytes."""
    padding = 64 * 32 if x_down and tiling.tokens % 32 == 0 else 0
    return tiling.splits * (tiling.step_bytes(item_bytes) + padding)


def portable_tilings(shape: Shape, card: Card) -> list[Tiling]:
    """Every tiling that suits the shape and leaves room for three stages, the largest first."""
    tilings = [Tiling(1, bands, _token_class(shape.tokens), splits=2) for bands in (2, 1)]
    # These cards have fp8 only in their own instructions. ptxas widens it for this one, which takes many registers.
    if shape.fp8 and card.capability[0] in (9, 10):
        return [Tiling(1, 1, min(32, _token_class(shape.tokens)), splits=2)]
    if shape.tokens > FEW_TOKENS:
        tilings = [Tiling(1, 4, 144), Tiling(1, 4, 128)] * (not shape.precise) + [Tiling(1, 2, 128), *tilings]
    return [t for t in tilings if 3 * portable_stage_bytes(t, shape.item_bytes, shape.x_down) <= shared_limit(card)]


def portable_tiling(shape: Shape, card: Card) -> Tiling:
    """Of the tallest tiles that keep the card busy, the one that leaves least of its last wave empty."""
    tilings = portable_tilings(shape, card)
    filling = [tiling for tiling in tilings if _fills(tiling.tiles(shape), card)] or tilings[-1:]
    tallest = [tiling for tiling in filling if (tiling.rows, tiling.splits) == (filling[0].rows, filling[0].splits)]
    return min(tallest, key=lambda tiling: tiling.waves(shape, card) * tiling.tokens)
