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
    sharers: int = 1
    splits: int = 1

    @property
    def rows(self) -> int:
        return self.groups * self.bands * BAND_ROWS

    def tiles(self, shape: Shape) -> int:
        """Blocks that share x count as one."""
        return ceil_div(shape.rows, self.rows * self.sharers) * ceil_div(shape.tokens, self.tokens)

    def step_bytes(self, item_bytes: int) -> int:
        return self.groups * self.bands * fragment_bytes(item_bytes) + self.tokens * STEP_BYTES

    def __str__(self) -> str:
        shared = f" shared by {self.sharers}" if self.sharers > 1 else ""
        return f"{self.rows}x{self.tokens}{shared}" + (f" split in {self.splits}" if self.splits > 1 else "")


def _token_class(tokens: int) -> int:
    return 16 if tokens <= 16 else 32 if tokens <= 32 else FEW_TOKENS


# (groups, bands, tokens). 144 tokens are there to fill the last wave where the powers of two leave it half empty.
_LARGE_TILES = ((2, 2, 192), (2, 2, 144), (3, 1, 192), (2, 2, 128), (2, 1, 256), (2, 1, 192), (2, 1, 128))


def hopper_tilings(shape: Shape) -> list[Tiling]:
    """Every tiling that suits the shape."""
    tokens = FEW_TOKENS if shape.x_down else _token_class(shape.tokens)
    splits = [count for count in (1, 2, 4, 8) if count == 1 or 8 * count <= shape.steps]
    small = [Tiling(groups, 1, tokens, splits=count) for groups in (2, 1) for count in splits]
    if shape.tokens <= FEW_TOKENS:
        return small
    large = [Tiling(*tile, sharers) for tile in _LARGE_TILES for sharers in (2, 1)]
    if shape.x_down:
        large = [tiling for tiling in large if tiling.tokens % 64 == 0]
    if shape.precise:  # It needs two sets of sums.
        large = [tiling for tiling in large if (tiling.rows, tiling.tokens) == (128, 128)]
    return large + small[: len(splits) if shape.tokens <= 8 * FEW_TOKENS else 0]


# A rough model, in cycles of one multiprocessor. Only the order that it puts tilings in matters.
_SHARED_BYTES_A_CYCLE = 128
_L2_BYTES_A_CYCLE = 40  # for each multiprocessor, when all of them read
_LONE_BYTES_A_CYCLE = 40
_RESULTS_A_CYCLE = 16
_CYCLES_A_SPLIT = 300


def _hopper_cycles(tiling: Tiling, shape: Shape, card: Card) -> float:
    bands, x_bytes = tiling.groups * tiling.bands, tiling.tokens * STEP_BYTES
    weight_bytes = bands * fragment_bytes(shape.item_bytes)
    blocks = tiling.tiles(shape) * tiling.sharers * tiling.splits
    waves = ceil_div(blocks, card.multiprocessors)
    # A sparse instruction reads x at all the speed that shared memory has, so loading the weight adds to its time.
    arithmetic = waves * (bands * x_bytes + weight_bytes) / _SHARED_BYTES_A_CYCLE
    traffic = blocks * (weight_bytes + x_bytes / tiling.sharers) / (_L2_BYTES_A_CYCLE * card.multiprocessors)
    intake = waves * (weight_bytes + x_bytes) / _LONE_BYTES_A_CYCLE if tiling.tokens <= FEW_TOKENS else 0
    step = max(arithmetic, traffic, intake) + traffic / 4  # Traffic also costs power, which lowers the clock.
    ending = tiling.rows * tiling.tokens / _RESULTS_A_CYCLE + _CYCLES_A_SPLIT * (tiling.splits - 1)
    return step * shape.steps / tiling.splits + waves * ending


def hopper_tiling(shape: Shape, card: Card) -> Tiling:
    return min(hopper_tilings(shape), key=lambda tiling: _hopper_cycles(tiling, shape, card))


def shared_limit(card: Card) -> int:
    """The bytes of shared memory that one block may have."""
    kib = {(8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227}
    return 1024 * kib.get(card.capability, 99)


def portable_tilings(shape: Shape, card: Card) -> list[Tiling]:
    """Every tiling that suits the shape and leaves room for three stages, the largest first."""
    tilings = [Tiling(1, bands, _token_class(shape.tokens), splits=2) for bands in (2, 1)]
    # These cards have fp8 only in their own instructions. ptxas widens it for this one, which takes many registers.
    if shape.fp8 and card.capability[0] in (9, 10):
        return [Tiling(1, 1, min(32, _token_class(shape.tokens)), splits=2)]
    if shape.tokens > FEW_TOKENS:
        tilings = [Tiling(1, bands, 128) for bands in ((2,) if shape.precise else (4, 2))] + tilings
    return [t for t in tilings if 3 * t.splits * t.step_bytes(shape.item_bytes) <= shared_limit(card)]


def portable_tiling(shape: Shape, card: Card) -> Tiling:
    """The largest tile that keeps three quarters of the card busy."""
    tilings = portable_tilings(shape, card)
    return next((tiling for tiling in tilings if 4 * tiling.tiles(shape) >= 3 * card.multiprocessors), tilings[-1])
