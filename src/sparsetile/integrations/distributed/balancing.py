"""Deals heads out to processes so that the busiest has little more work than the rest."""

import functools
from collections.abc import Iterator, Sequence
from itertools import pairwise

Hands = tuple[tuple[int, ...], ...]
"""For each process, its query heads in rising order."""

_TOLERANCE = 1.03  # of the best load found; within it, the deal that sends the fewest key heads wins
_MOST_SHARES = 2  # a process holds at most this many times an even share of the heads, which bounds its memory


@functools.lru_cache(maxsize=1024)
def deal(work: tuple[float, ...], group_size: int, ranks: int) -> Hands:
    """`work` has a number for each query head, and `group_size` neighbouring query heads share a key head.

    A key head travels to every process that holds one of its query heads, so groups are split only where it pays.
    """

    def load(hands: Hands) -> float:
        return max(sum(work[head] for head in hand) for hand in hands)

    def key_heads_sent(hands: Hands) -> int:
        return sum(len({head // group_size for head in hand}) for hand in hands)

    most_heads = _MOST_SHARES * -(-len(work) // ranks)
    deals = [hands for hands in _candidates(work, group_size, ranks, most_heads) if max(map(len, hands)) <= most_heads]
    allowed = _TOLERANCE * min(map(load, deals))
    return min((hands for hands in deals if load(hands) <= allowed), key=lambda h: (key_heads_sent(h), load(h)))


def _candidates(work: Sequence[float], group_size: int, ranks: int, most_heads: int) -> Iterator[Hands]:
    """For each way to cut the groups into equal bundles: the bundles in order, and the bundles balanced."""
    for size in (size for size in range(group_size, 0, -1) if group_size % size == 0 and size <= max(most_heads, 1)):
        bundles = [sum(work[first : first + size]) for first in range(0, len(work), size)]
        bounds = [-(-len(bundles) * rank // ranks) for rank in range(ranks + 1)]
        in_order = [list(range(*span)) for span in pairwise(bounds)]
        for hands in (in_order, _balance(bundles, ranks, most_heads // size)):
            yield tuple(tuple(b * size + member for b in sorted(hand) for member in range(size)) for hand in hands)


def _balance(work: Sequence[float], ranks: int, most: int) -> list[list[int]]:
    """Heaviest first, each to the idlest process with room. Then the busiest trades for as long as that helps it."""
    hands: list[list[int]] = [[] for _ in range(ranks)]

    def load(hand: list[int]) -> float:
        return sum(work[item] for item in hand)

    for item in sorted(range(len(work)), key=lambda item: -work[item]):
        min(hands, key=lambda hand: (len(hand) >= most, load(hand), len(hand))).append(item)
    for _ in work:
        busiest = max(hands, key=load)
        peak, best = load(busiest), None
        for other in hands:
            gap = load(busiest) - load(other)
            for given in busiest:
                for taken in other:
                    moved = work[given] - work[taken]
                    after = load(busiest) - min(moved, gap - moved) if 0 < moved < gap else peak
                    if after < peak:
                        peak, best = after, (other, given, taken)
        if best is None:
            break
        other, given, taken = best
        busiest[busiest.index(given)], other[other.index(taken)] = taken, given
    return hands
