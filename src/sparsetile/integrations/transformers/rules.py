"""Recognises the mask functions that transformers composes, so that no mask of token pairs has to be built.

They are closures. Each is known by its code object, and holds its sizes and tensors in its cells.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

MaskFunction = Callable[..., Any]


class Rule(NamedTuple):
    """Which keys a query sees, padding aside."""

    causal: bool = False
    reach: int | None = None  # the furthest key's distance from the query
    sequences: Tensor | None = None  # (B, S): the number of each token's sequence, in packed rows


def _code(factory: str, *arguments: Any) -> Any:
    """None where this version of transformers lacks the factory."""
    return getattr(masking_utils, factory)(*arguments).__code__ if hasattr(masking_utils, factory) else None


_AND = _code("and_masks")
_LOOK_BACK = _code("sliding_window_overlay", 1)
_LOOK_AROUND = _code("sliding_window_bidirectional_overlay", 1)
_PACKED = _code("packed_sequence_mask_function", None)
_BY_POSITION = _code("remap_positions_for_packed_sequence", None, None)

_COMPILER_READS_CELLS = torch.__version__ >= "2.14"


def _cell(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def recognise(function: MaskFunction) -> Rule | None:
    """None for any function but a causal or bidirectional one, perhaps with a window, perhaps packed."""
    if function is masking_utils.causal_mask_function:
        return Rule(causal=True)
    if function is masking_utils.bidirectional_mask_function:
        return Rule()
    if torch.compiler.is_compiling() and not _COMPILER_READS_CELLS:
        return None
    if _code_of(function) is not _AND or len(parts := _cell(function, "mask_functions")) != 2:
        return None
    first, second = parts
    if _code_of(second) is _PACKED:
        # Within one sequence, positions are as far apart as indices.
        inner = recognise(_cell(first, "mask_function") if _code_of(first) is _BY_POSITION else first)
        if inner is None or inner.sequences is not None:
            return None
        return Rule(inner.causal, inner.reach, _cell(second, "packed_sequence_mask"))
    if _code_of(first) is _LOOK_BACK and second is masking_utils.causal_mask_function:
        size = _cell(first, "sliding_window")
        return Rule(True, size - 1) if size > 0 else None
    if _code_of(first) is _LOOK_AROUND and second is masking_utils.bidirectional_mask_function:
        size = _cell(first, "sliding_window")
        return Rule(False, size) if size >= 0 else None
    return None


def _code_of(function: MaskFunction) -> Any:
    return getattr(function, "__code__", function)
