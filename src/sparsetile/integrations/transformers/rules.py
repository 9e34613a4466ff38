"""Recognises the mask functions that `causal`, `window` and packing express, which need no mask at all."""

from typing import NamedTuple

from torch import Tensor
from transformers import masking_utils

from sparsetile import BlockMask
from sparsetile.integrations.transformers import closures
from sparsetile.integrations.transformers.closures import MaskFunction, cell, code_of, is_readable


class Rule(NamedTuple):
    """Which keys a query sees, padding aside."""

    causal: bool = False
    reach: int | None = None  # the furthest key's distance from the query
    sequences: Tensor | None = None  # (B, S): the number of each token's sequence, in packed rows
    pairs: BlockMask | None = None  # any other pattern; the fields above then have their defaults

    @property
    def has_diagonal(self) -> bool:
        """Whether it matters which key a query sits on."""
        return self.causal or self.reach is not None


def recognise(function: MaskFunction, packed: bool = False) -> Rule | None:
    """None for any function but a causal or bidirectional one, perhaps with a window, perhaps packed."""
    if function is masking_utils.causal_mask_function:
        return Rule(causal=True)
    if function is masking_utils.bidirectional_mask_function:
        return Rule()
    code = code_of(function)
    if code is closures.BY_POSITION and packed:  # Within one sequence, positions are as far apart as indices.
        return recognise(cell(function, "mask_function"), packed)
    if (code is not closures.AND and code is not closures.OR) or len(parts := cell(function, "mask_functions")) != 2:
        return None
    first, second = parts
    if code is closures.OR:
        return recognise(first, packed) if _adds_nothing(second) else None
    if code_of(second) is closures.PACKED:
        inner = recognise(first, packed=True)
        if inner is None or inner.sequences is not None:
            return None
        return Rule(inner.causal, inner.reach, cell(second, "packed_sequence_mask"))
    return _windowed(first, second, packed) or _windowed(second, first, packed)


def _adds_nothing(overlay: MaskFunction) -> bool:
    """Multimodal models let the tokens of one image see each other, and add that overlay to plain text too."""
    if code_of(overlay) is not closures.BLOCKWISE:
        return False
    blocks = cell(overlay, "block_sequence_ids")
    return is_readable(blocks) and bool(blocks.max() < 0)


def _windowed(window: MaskFunction, function: MaskFunction, packed: bool) -> Rule | None:
    looks_back = code_of(window) is closures.LOOK_BACK
    if not looks_back and code_of(window) is not closures.LOOK_AROUND:
        return None
    inner, reach = recognise(function, packed), cell(window, "sliding_window") - int(looks_back)
    if inner is None or inner.reach is not None or inner.causal != looks_back or reach < 0:
        return None
    return Rule(inner.causal, reach, inner.sequences)
