"""The calls that build a mask, and their checks."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsetile.ops.attention.arguments import MAX_TOKENS
from sparsetile.ops.attention.mask_parts import RANGE_GROUP, prefers_lists
from sparsetile.runtime.faults import Fault
from sparsetile.runtime.scalars import check_count, check_int
from sparsetile.runtime.tensors import INDICES, check_tensor

BLOCK = 128
"""Of the head patterns."""

BAD_NUMBERS = Fault("BlockMask.from_dense", "keep", "with values other than 0 and 1")
BAD_INDICES = Fault("BlockMask.from_indices", "indices", "below -1 or past the last key block")
BAD_COUNTS = Fault("BlockMask.from_indices", "counts", "below 0 or above the number of indices in a row")
BAD_PLANE = Fault("block_sparse_attn_func", "head_mask_type", "that names a plane which base_blockmask does not have")
BAD_STREAMING = Fault("block_sparse_attn_func", "streaming_info", "that is None or negative for a streaming head")
BAD_BASE = Fault("block_sparse_attn_func", "base_blockmask", "with values other than 0 and 1")


def check_rows(name: str, tensor: Tensor, last: str) -> None:
    check_tensor(name, tensor)
    if not 2 <= tensor.dim() <= 4:
        raise ValueError(
            f"{name} must be (rows, {last}), (H, rows, {last}) or (B, H, rows, {last}), got shape {tuple(tensor.shape)}"
        )


def _check_integers(name: str, tensor: Tensor) -> None:
    check_tensor(name, tensor)
    if tensor.dtype.is_floating_point or tensor.dtype.is_complex or tensor.dtype == torch.bool:
        raise TypeError(f"{name} must be an integer tensor, got {tensor.dtype}")


def check_range_sides(starts: Tensor | int, ends: Tensor | int) -> tuple[Tensor, Tensor]:
    """The arguments of `from_ranges` as `Ranges` takes them."""
    like = starts if isinstance(starts, Tensor) else ends
    check_tensor("starts or ends", like)
    assert isinstance(like, Tensor)
    sides = []
    for name, side in (("starts", starts), ("ends", ends)):
        if not isinstance(side, Tensor):
            side = like.new_full(like.shape, min(max(check_int(name, side), 0), MAX_TOKENS), dtype=torch.int32)
        _check_integers(name, side)
        sides.append(side)
    a, b = sides
    broadcasts = all(x == y or x == 1 or y == 1 for x, y in zip(a.shape[::-1], b.shape[::-1], strict=False))
    if not broadcasts or not 1 <= max(a.dim(), b.dim()) <= 3 or a.device != b.device:
        raise ValueError(
            "starts and ends must be on one device, and broadcast to (Sq,), (H, Sq) or (B, H, Sq); "
            f"got {tuple(a.shape)} on {a.device} and {tuple(b.shape)} on {b.device}"
        )
    a, b = (a, b) if a.shape == b.shape else torch.broadcast_tensors(a, b)
    shape = (1, 1, *a.shape[:-1], 1, a.shape[-1])[-4:]
    return a.view(shape), b.view(shape)


def _check_zeros_and_ones(name: str, numbers: Tensor) -> None:
    if ((numbers != 0) & (numbers != 1)).any():
        raise ValueError(f"{name} must be bool or hold only 0 and 1; for an additive mask, pass `mask == 0`")


class Numbers(NamedTuple):
    keep: Tensor  # (B, H, rows, cols)
    backend: str

    def check_values(self) -> None:
        _check_zeros_and_ones("keep", self.keep)


class Indices(NamedTuple):
    indices: Tensor  # (..., rows, n)
    counts: Tensor | None
    key_blocks: int
    backend: str

    @property
    def listed(self) -> bool:
        return prefers_lists(self.indices.shape[-1], self.key_blocks)

    @property
    def mask_shape(self) -> tuple[int, ...]:
        return (1, 1, *self.indices.shape[:-1], max(self.indices.shape[-1], 1) if self.listed else self.key_blocks)[-4:]

    def check(self) -> "Indices":
        indices, counts = self.indices, self.counts
        check_rows("indices", indices, "n")
        for name, tensor in (("indices", indices), ("counts", indices if counts is None else counts)):
            _check_integers(name, tensor)
        if counts is not None and (counts.shape != indices.shape[:-1] or counts.device != indices.device):
            raise ValueError(
                f"counts must have shape {tuple(indices.shape[:-1])} on {indices.device}, "
                f"got {tuple(counts.shape)} on {counts.device}"
            )
        return Indices(indices, counts, check_count("key_blocks", self.key_blocks, MAX_TOKENS // 16), self.backend)

    def columns(self) -> Tensor:
        """The indices as int64, with -1 past each row's count."""
        if self.counts is None:
            return self.indices.long()
        places = torch.arange(self.indices.shape[-1], device=self.indices.device)
        return self.indices.long().masked_fill(places >= self.counts[..., None], -1)

    def check_values(self) -> None:
        columns, counts, width = self.columns(), self.counts, self.indices.shape[-1]
        if counts is not None and ((counts < 0) | (counts.long() > width)).any():
            raise ValueError(f"counts must be from 0 to {width}, got {counts.min()} to {counts.max()}")
        if ((columns < -1) | (columns >= self.key_blocks)).any():
            raise ValueError(
                f"indices must be -1 or from 0 to {self.key_blocks - 1}, got {columns.min()} to {columns.max()}"
            )


class Ranges(NamedTuple):
    """Gives `MaskParts.ranges` and `range_bounds`. No value is bad: a range holds those of its keys that exist."""

    starts: Tensor  # integers (B, H, R, Sq)
    ends: Tensor
    keys: int
    backend: str

    @property
    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        *lines, queries = self.starts.shape
        groups = (queries + RANGE_GROUP - 1) // RANGE_GROUP
        return (*lines, groups * RANGE_GROUP, 2), (*lines, groups, 4)

    def check(self) -> "Ranges":
        if self.starts.dim() != 4 or self.starts.shape != self.ends.shape or self.starts.device != self.ends.device:
            raise ValueError("starts and ends must be 4-D, with one shape and device")
        return self


class Patterns(NamedTuple):
    """Block-Sparse-Attention's heads. They give `keep (B, H, rows, cols)`, and `lefts` and `sinks`, both `(H,)`.

    A bad head has bad rows in `keep`. Where there is no `keep`, it has a negative entry in `sinks`, which attention
    also turns into NaN.
    """

    types: Tensor  # (H,): 0 dense, negative streaming, 1 the next plane of `base`, m >= 2 its plane m - 1
    streaming: Tensor | None  # (2H,): each head's sink and local sizes
    base: Tensor | None  # (B or 1, planes, rows, cols)
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    heads: int
    rows: int
    cols: int
    causal: bool
    in_tokens: bool  # the streaming sizes count tokens, and so give windows, not blocks
    backend: str

    @property
    def planes(self) -> int:
        return 0 if self.base is None else self.base.shape[1]

    @property
    def has_blocks(self) -> bool:
        return self.planes > 0 or (self.streaming is not None and not self.in_tokens)

    @property
    def has_windows(self) -> bool:
        return (self.streaming is not None and self.in_tokens) or not self.has_blocks

    @property
    def results(self) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """Their shapes and dtypes. Those that the call does not have are empty."""
        keep = (self.cu_seqlens_q.shape[0] - 1, self.heads, self.rows, self.cols) if self.has_blocks else (0,)
        window = (self.heads if self.has_windows else 0,)
        return [(keep, torch.uint8), (window, torch.int32), (window, torch.int32)]

    def plane_numbers(self) -> Tensor:
        """Each block-sparse head's plane of `base`."""
        return torch.where(self.types == 1, (self.types == 1).cumsum(0), self.types.long()) - 1

    def check(self) -> "Patterns":
        if self.in_tokens and not self.causal:
            raise ValueError("exact_streaming needs is_causal=True")
        device, starts = self.types.device, self.cu_seqlens_q
        check_tensor("cu_seqlens_q", starts, INDICES, device)
        if starts.dim() != 1 or starts.shape[0] == 0:
            raise ValueError(f"cu_seqlens_q must have shape (batch + 1,), got {tuple(starts.shape)}")
        vectors = [
            ("cu_seqlens_k", self.cu_seqlens_k, starts.shape[0], "like cu_seqlens_q"),
            ("head_mask_type", self.types, self.heads, "one entry for each query head"),
        ]
        if self.streaming is not None:
            vectors.append(("streaming_info", self.streaming, 2 * self.heads, "a sink and a local size for each head"))
        for name, vector, size, meaning in vectors:
            check_tensor(name, vector, INDICES, device)
            if vector.shape != (size,):
                raise ValueError(f"{name} must have shape ({size},), {meaning}; got {tuple(vector.shape)}")
        if self.base is not None:
            check_tensor("base_blockmask", self.base, device=device)
            batch, shape = starts.shape[0] - 1, self.base.shape
            if len(shape) != 4 or (shape[0] != batch and shape[0] != 1) or shape[2:] != (self.rows, self.cols):
                raise ValueError(
                    f"base_blockmask must have shape ({batch}, block-sparse heads, {self.rows}, {self.cols}): the "
                    f"batch, and the maximum lengths in blocks of {BLOCK}; got {tuple(shape)}"
                )
        return self

    def check_values(self) -> None:
        types = self.types.cpu()
        for head, (kind, plane) in enumerate(zip(types.tolist(), self.plane_numbers().tolist(), strict=True)):
            if kind > 0 and plane >= self.planes:
                found = f"has only {self.planes}" if self.planes else "is None or empty"
                raise ValueError(f"head_mask_type gives head {head} plane {plane}, but base_blockmask {found}")
        if self.streaming is None and (types < 0).any():
            raise ValueError(f"head_mask_type {types.tolist()} marks streaming heads, but streaming_info is None")
        if self.streaming is not None and (self.streaming.cpu().reshape(-1, 2)[types < 0] < 0).any():
            raise ValueError(f"streaming_info must be at least 0 for streaming heads, got {self.streaming.tolist()}")
        if self.base is not None and self.base.dtype != torch.bool:
            _check_zeros_and_ones("base_blockmask", self.base)
