"""The intersection and the union of two masks. Both join the stored parts where those can express the result, and
otherwise ask both masks about the pairs of the blocks in doubt, which waits for the device."""

from collections.abc import Callable

import torch
from torch import Tensor

from sparsetile.ops.attention.mask_building import pairs
from sparsetile.ops.attention.mask_building.lists import in_order
from sparsetile.ops.attention.mask_building.operation import FROM_RANGES, mask_backend
from sparsetile.ops.attention.mask_parts import (
    BAD_ROW,
    LIST_END,
    WHOLE,
    MaskParts,
    as_bytes,
    joint_size,
    keep_as_bytes,
    sees,
    with_heads,
    with_own_rows,
)

Join = Callable[[Tensor, Tensor], Tensor]


def distinct_planes(planes: Tensor) -> Tensor:
    """Undoes `expand` over batch and heads, so that a shared pattern is stored once."""
    for dim in (0, 1):
        if planes.stride(dim) == 0 and planes.shape[dim] > 1:
            planes = planes.narrow(dim, 0, 1)
    return planes


def _aligned(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Two parts with the same batch and heads, which are as few as can be."""
    a, b = distinct_planes(a), distinct_planes(b)
    batch, heads = joint_size(a.shape[0], b.shape[0]), joint_size(a.shape[1], b.shape[1])
    a, b = (with_heads(x, heads).expand(batch, heads, *x.shape[2:]) for x in (a, b))
    return a, b


def _joined(join: Join, a: Tensor, b: Tensor) -> Tensor:
    joined = join(*_aligned(a, b)).contiguous()
    sizes = [joint_size(a.shape[dim], b.shape[dim]) if joined.shape[dim] == 1 else -1 for dim in (0, 1)]
    return joined.expand(*sizes, *joined.shape[2:])


def _check(a: MaskParts, b: MaskParts) -> None:
    if (a.block_q, a.block_k) != (b.block_q, b.block_k):
        raise ValueError(f"masks must have the same block_size, got {a.block_q, a.block_k} and {b.block_q, b.block_k}")
    if a.device != b.device:
        raise ValueError(f"masks must be on the same device, got {a.device} and {b.device}")
    (batch, heads, *blocks), (other_batch, other_heads, *other_blocks) = a.shape, b.shape
    broadcasts = batch == other_batch or batch == 1 or other_batch == 1
    fewer, more = (heads, other_heads) if heads < other_heads else (other_heads, heads)
    groups = heads == other_heads or heads == 1 or other_heads == 1 or (fewer > 0 and more % fewer == 0)
    if blocks != other_blocks or not broadcasts or not groups:
        raise ValueError(
            "masks must have the same rows and columns, and batch and heads that broadcast; "
            f"got shapes {a.shape} and {b.shape}"
        )
    if a.exact and b.exact and a.lengths != b.lengths:
        raise ValueError(
            f"masks must be built for the same numbers of queries and keys, got {a.lengths} and {b.lengths}"
        )


def _blank(a: MaskParts, b: MaskParts) -> MaskParts:
    """The scalars of a result."""
    sized = a if a.exact or (a.mask_q >= 0 and not b.exact) else b
    blank = MaskParts(block_q=a.block_q, block_k=a.block_k, mask_q=sized.mask_q, mask_k=sized.mask_k)
    return _noting_both(blank, a, b)


def _noting_both(mask: MaskParts, a: MaskParts, b: MaskParts) -> MaskParts:
    return mask._replace(
        needs_causal=a.needs_causal or b.needs_causal, by_pairs=a.exact or b.exact, packed=a.packed or b.packed
    )


def _with_ranges(mask: MaskParts, ranges: Tensor) -> MaskParts:
    ranges = ranges[..., : mask.mask_q, :]
    stored, bounds = FROM_RANGES((ranges[..., 0], ranges[..., 1], mask.mask_k, mask_backend()))
    return mask._replace(ranges=stored, range_bounds=bounds)


def _both_bytes(a: Tensor, b: Tensor) -> Tensor:
    """At most one of them has WHOLE blocks."""
    return torch.where((a == BAD_ROW) | (b == BAD_ROW), BAD_ROW, a * b)


def _either_bytes(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a == BAD_ROW) | (b == BAD_ROW), BAD_ROW, torch.maximum(a, b))


def _listed_and_kept(lists: Tensor, other: Tensor) -> Tensor:
    if other.dtype == torch.int32:
        at = torch.searchsorted(other.contiguous(), lists.contiguous()).clamp(max=other.shape[3] - 1)
        kept, bad = other.gather(3, at) == lists, other[..., :1] < 0
    else:
        kept, bad = other.gather(3, lists.clamp(0, other.shape[3] - 1).long()) != 0, other[..., :1] == BAD_ROW
    return in_order(lists.masked_fill(~kept, LIST_END), bad | (lists[..., :1] < 0))


def _either_list(a: Tensor, b: Tensor) -> Tensor:
    return in_order(torch.cat((a, b), 3), (a[..., :1] < 0) | (b[..., :1] < 0))


def _overlaps(a: Tensor, b: Tensor) -> Tensor:
    a, b = a[:, :, :, None], b[:, :, None]
    return torch.stack((torch.maximum(a[..., 0], b[..., 0]), torch.minimum(a[..., 1], b[..., 1])), -1).flatten(2, 3)


def _side_by_side(a: Tensor, b: Tensor) -> Tensor:
    return torch.cat((a, b), 2)


def intersection(a: MaskParts, b: MaskParts) -> MaskParts:
    _check(a, b)
    a, b = with_own_rows(a), with_own_rows(b)
    both_cut = a.cuts_blocks and b.cuts_blocks
    if both_cut and (a.form != "&" or b.form != "&" or (a.cuts is not None and b.cuts is not None)):
        return _by_pairs(a, b, _both_bytes, torch.logical_and)
    form = "&" if a.form == b.form == "&" else ""
    if a.keep is None or b.keep is None:
        keep = b.keep if a.keep is None else a.keep
    elif (a.listed or b.listed) and form and a.shape[3] > 0:
        keep = _joined(_listed_and_kept, *((a.keep, b.keep) if a.listed else (b.keep, a.keep)))
    else:
        keep = _joined(_both_bytes, keep_as_bytes(a), keep_as_bytes(b))
    with_bits, with_ranges = a if b.cuts is None else b, a if b.ranges is None else b
    width = min(a.mask_width or b.mask_width, b.mask_width or a.mask_width)
    mask = _blank(a, b)._replace(keep=keep, cuts=with_bits.cuts, bits=with_bits.bits, mask_width=width, form=form)
    if a.ranges is not None and b.ranges is not None:
        return _with_ranges(mask, _joined(_overlaps, a.ranges, b.ranges))
    return mask._replace(ranges=with_ranges.ranges, range_bounds=with_ranges.range_bounds)


def union(a: MaskParts, b: MaskParts) -> MaskParts:
    _check(a, b)
    a, b = with_own_rows(a), with_own_rows(b)
    if a.exact or b.exact:
        lengths = (a if a.exact else b).lengths
        a, b = _without_later_keys(a, lengths), _without_later_keys(b, lengths)
    if a.cuts_blocks or b.cuts_blocks:
        return _unite_cut(a, b)
    assert a.keep is not None and b.keep is not None
    lists = a.listed and b.listed
    keep = (
        _joined(_either_list, a.keep, b.keep) if lists else _joined(_either_bytes, keep_as_bytes(a), keep_as_bytes(b))
    )
    return _blank(a, b)._replace(keep=keep, mask_width=a.mask_width and b.mask_width and a.mask_width + b.mask_width)


def _is_union(mask: MaskParts) -> bool:
    return mask.ranges is not None and (mask.form == "|" or mask.keep is None)


def _whole_blocks(mask: MaskParts) -> Tensor:
    """Of a union, as plain bytes."""
    keep = keep_as_bytes(mask)
    return torch.where(keep == BAD_ROW, keep, keep // WHOLE)


def _unite_cut(a: MaskParts, b: MaskParts) -> MaskParts:
    if not a.cuts_blocks or not b.cuts_blocks:
        blocks, cut = (b, a) if a.cuts_blocks else (a, b)
        return _with_whole_blocks(_noting_both(cut, a, b), keep_as_bytes(blocks))
    if not _is_union(a) or not _is_union(b):
        return _by_pairs(a, b, _either_bytes, torch.logical_or)
    assert a.ranges is not None and b.ranges is not None
    mask = _with_ranges(_blank(a, b), _joined(_side_by_side, a.ranges, b.ranges))
    if a.keep is None and b.keep is None:
        return mask
    return _with_whole_blocks(mask, _joined(_either_bytes, _whole_blocks(a), _whole_blocks(b)))


def _with_whole_blocks(mask: MaskParts, blocks: Tensor) -> MaskParts:
    """The union of a mask that cuts through blocks with plain bytes."""
    form = "&" if mask.ranges is None else "|" if _is_union(mask) else ""
    added = blocks if mask.ranges is None else torch.where(blocks == 1, WHOLE, blocks)
    cuts = None if mask.cuts is None else _joined(lambda x, whole: x.masked_fill(whole == 1, -1), mask.cuts, blocks)
    return mask._replace(keep=_joined(_either_bytes, as_bytes(mask), added), cuts=cuts, mask_width=0, form=form)


def _without_later_keys(mask: MaskParts, lengths: tuple[int, int]) -> MaskParts:
    """A mask that needs `causal` as one that hides those keys itself, so that the other side of a union may see them.

    Each of a packed batch's sequences has its own diagonal, which a mask does not know. Such a one stays as it is.
    """
    if not mask.needs_causal or mask.packed:
        return mask
    (queries, keys), block_q, block_k = lengths, mask.block_q, mask.block_k
    blank = MaskParts(block_q=block_q, block_k=block_k, mask_q=queries, mask_k=keys)
    i = torch.arange(queries, device=mask.device)
    ends = i + (keys - queries + 1)
    if mask.cuts_blocks or keys == 0:
        earlier = _with_ranges(blank, torch.stack((torch.zeros_like(ends), ends), 1)[None, None, None])
        return intersection(mask._replace(needs_causal=False), earlier)
    # The few blocks of a row that the diagonal may cross become a range each. Those before them stay whole.
    keep, row = distinct_planes(keep_as_bytes(mask)), i // block_q
    first = (torch.arange(keep.shape[2], device=i.device) * block_q + (keys - queries)).clamp(min=0) // block_k
    aligned = (keys - queries) % block_k == 0 and (block_q % block_k == 0 or block_k % block_q == 0)
    columns = first[row] + torch.arange((block_q - 1) // block_k + (1 if aligned else 2), device=i.device)[:, None]
    kept = keep[:, :, row, columns.clamp(max=keep.shape[3] - 1)] == 1
    ends = torch.minimum(ends, (columns + 1) * block_k) * kept
    crossed = _with_ranges(blank, torch.stack((columns.expand_as(ends) * block_k, ends), -1))
    before = torch.arange(keep.shape[3], device=i.device) < first[:, None]
    return _with_whole_blocks(crossed, keep * (before | (keep == BAD_ROW)))


def _by_pairs(a: MaskParts, b: MaskParts, join_bytes: Join, join_pairs: Join) -> MaskParts:
    batch, heads = (joint_size(a.shape[dim], b.shape[dim]) for dim in (0, 1))
    bytes_a, bytes_b = as_bytes(a), as_bytes(b)
    plain = [torch.where(x == WHOLE, 1, x) for x in (bytes_a, bytes_b)]
    keep = with_heads(_joined(join_bytes, *plain), heads).expand(batch, heads, -1, -1)

    def seen(*indices: Tensor) -> Tensor:
        return join_pairs(sees(a, bytes_a, heads, *indices), sees(b, bytes_b, heads, *indices))

    mask = pairs.evaluate(seen, keep, keep == 1, (a.block_q, a.block_k), a.lengths)
    return _noting_both(mask, a, b)
