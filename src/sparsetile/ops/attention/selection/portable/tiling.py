"""Tiles and bands, as pure functions of shape and GPU.

A block's mass needs the softmax denominator of each of its query groups, which is known only at the end of the row. So
the score kernel leaves one value for each query group and key block in a workspace, and the next kernel reads whole
rows of it. The mask is made one band of rows after another, so that the workspace is not quadratic.

One program could instead walk a whole row of tiles and normalise at its end. But a tile's queries take 512 KB at head
dim 128, those of all resident programs outgrow the L2 cache, and every step would fetch them from memory again.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from sparsetile.ops.attention.portable.tiling import Tiling, family, padded
from sparsetile.ops.attention.selection.call import Call
from sparsetile.runtime.plan import Steps

_WORKSPACE_VALUES = {"antidiagonal": 2**23, "pooled": 2**22}

_TILES_THAT_SHARE_KEYS = 4
"""A band takes fewer planes rather than be lower than this, where reading keys from memory would bound it."""

# Query groups by key groups, and the channels that one step multiplies.
_TILINGS = {
    "hopper": (Tiling(128, 256, 8, 4), 64),
    "large": (Tiling(128, 128, 8, 3), 64),
    "small": (Tiling(128, 128, 8, 4), 32),
    "modest": (Tiling(64, 64, 4, 2), 16),
}


class Geometry(NamedTuple):
    """What the kernels are compiled for, beyond attention's `Configuration`. Nothing in it depends on a length."""

    pooled: bool
    causal: bool
    lag: int  # `Call.lag`
    block_q: int
    block_k: int
    group_q: int  # tokens that share a score
    group_k: int
    cell: int  # key groups that share a value in the workspace: a block, or a part of one that divides the tile
    channels: int
    share_heads: bool
    page_size: int = 0  # of a paged KV cache


class Band(NamedTuple):
    """Rows of the mask, in planes that are numbered `sequence * H + head`."""

    first_plane: int
    planes: int
    first_row: int
    rows: int
    key_tiles: int  # enough for the keys that its last row sees


class Window(NamedTuple):
    """The same tiles of each plane of a band."""

    first_query_tile: int
    query_tiles: int
    first_key_tile: int
    key_tiles: int


class Layout(NamedTuple):
    tiling: Tiling
    geometry: Geometry

    def groups(self, band: Band) -> int:
        return band.rows * self.geometry.block_q // self.geometry.group_q

    def window(self, band: Band) -> Window:
        """All of the band's tiles."""
        return Window(0, math.ceil(self.groups(band) / self.tiling.own), 0, band.key_tiles)

    def values(self, band: Band) -> int:
        """The size of the band's workspace, which is `(planes, query groups, cells)`."""
        return band.planes * self.groups(band) * band.key_tiles * self.tiling.step // self.geometry.cell


Scorer = Callable[[Steps, Call, Layout, Band, Window, Tensor, float], None]
"""Launches another back end's kernel on a window from `split_off_edges`, given the workspace and a scale in base 2."""


def is_streamed(q: Tensor, k: Tensor) -> bool:
    """Whether the operands have 16 bits and rows of aligned 16-byte pieces, which large tiles need."""
    eights = all(size % 8 == 0 for x in (q, k) for size in (x.shape[-1], *x.stride()[:-1]))
    return eights and q.element_size() == 2 and all(x.stride(-1) == 1 and x.data_ptr() % 16 == 0 for x in (q, k))


def choose_layout(call: Call, capability: int, streamed: bool) -> Layout:
    tiling, channels = _TILINGS[family(capability) if streamed else "modest"]
    group_q, group_k = call.groups
    cell, channels = math.gcd(call.block_k // group_k, tiling.step), min(channels, padded(call.q.shape[-1]))
    sizes = call.block_q, call.block_k, group_q, group_k, cell, channels
    return Layout(tiling, Geometry(call.method == "pooled", call.causal, call.lag, *sizes, call.share_heads))


def _key_tiles(call: Call, layout: Layout, end_row: int) -> int:
    keys = call.longest_k
    if call.causal and call.cu_seqlens_q is None:  # Only the device knows where packed diagonals lie.
        keys -= max(call.longest_q - end_row * call.block_q, 0)
    return max(1, math.ceil(keys / (layout.geometry.group_k * layout.tiling.step)))


def workspace_values(call: Call) -> int:
    """Exceeded only where a single row of tiles of the heads that choose together needs more.

    A long call may take a quarter of the bytes of a 16-bit q. The attention that follows needs more for its result.
    """
    return max(_WORKSPACE_VALUES[call.method], call.q.numel() // 8 if call.method == "antidiagonal" else 0)


def bands(call: Call, layout: Layout) -> Iterator[Band]:
    """Few and large, because each ends in a wave of tiles that leaves part of the GPU idle."""
    room, all_planes = workspace_values(call), call.batch * call.q.shape[-2]
    all_rows = math.ceil(call.longest_q / call.block_q)
    step = min(all_rows, max(1, layout.tiling.own * layout.geometry.group_q // call.block_q))
    lowest = Band(0, 1, 0, min(all_rows, _TILES_THAT_SHARE_KEYS * step), _key_tiles(call, layout, all_rows))
    planes = max(1, room // layout.values(lowest) // call.sharing) * call.sharing  # Heads that choose together meet.

    def band(first_plane: int, first_row: int, rows: int) -> Band:
        rows = min(rows, all_rows - first_row)
        key_tiles = _key_tiles(call, layout, first_row + rows)
        return Band(first_plane, min(planes, all_planes - first_plane), first_row, rows, key_tiles)

    for first_plane in range(0, all_planes, planes):
        row = 0
        while row < all_rows:
            fitting = band(first_plane, row, step)
            while row + fitting.rows < all_rows:
                taller = band(first_plane, row, fitting.rows + step)
                if layout.values(taller) > room:
                    break
                fitting = taller
            yield fitting
            row += fitting.rows


def may_have_short_groups(call: Call, layout: Layout, band: Band) -> bool:
    """Then the band takes the slower of the antidiagonal estimator's two score kernels."""
    if call.cu_seqlens_q is not None or call.cache_seqlens is not None:
        return True
    if call.longest_k % call.stride and band.key_tiles * layout.tiling.step * call.stride > call.longest_k:
        return True
    if not call.lookahead:
        return band.first_row == 0
    return call.longest_q % call.stride != 0 and (band.first_row + band.rows) * call.block_q > call.longest_q


def split_off_edges(call: Call, layout: Layout, band: Band) -> tuple[Window, list[Window]]:
    """For sequences of one length: a window that starts at the first tile, and the edges that hold the short groups.

    Without lookahead the first tile of queries is in both, so the edges must be scored last.
    """
    _, all_rows, _, all_columns = layout.window(band)
    rows, columns = all_rows, all_columns
    if call.longest_q % call.stride:
        whole_groups = (call.longest_q - band.first_row * call.block_q) // call.stride
        rows = rows if whole_groups >= layout.groups(band) else whole_groups // layout.tiling.own
    if call.longest_k % call.stride:
        columns = min(columns, call.longest_k // call.stride // layout.tiling.step)
    top = Window(0, min(rows, int(call.lag > 0 and band.first_row == 0)), 0, columns)
    right, bottom = Window(0, rows, columns, all_columns - columns), Window(rows, all_rows - rows, 0, all_columns)
    return Window(0, rows, 0, columns), [top, right, bottom]
