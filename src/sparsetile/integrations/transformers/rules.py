"""Recognises the mask functions that transformers composes, so that no mask of token pairs has to be built.

They are closures. Each is known by its code object, and holds its sizes and tensors in its cells.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from sparsetile.runtime.checks import is_plain, is_recording

MaskFunction = Callable[..., Any]


class Rule(NamedTuple):
    """Which keys a query sees, padding aside."""

    causal: bool = False
    reach: int | None = None  # the furthest key's distance from the query
    sequences: Tensor | None = None  # (B, S): the number of each token's sequence, in packed rows

    @property
    def has_diagonal(self) -> bool:
        """Whether it matters which key a query sits on."""
        return self.causal or self.reach is not None


def _code(factory: str, *arguments: Any) -> Any:
    """None where this version of transformers lacks the factory."""
    return getattr(masking_utils, factory)(*arguments).__code__ if hasattr(masking_utils, factory) else None


_AND = _code("and_masks")
_OR = _code("or_masks")
_BLOCKWISE = _code("blockwise_overlay", None)
_LOOK_BACK = _code("sliding_window_overlay", 1)
_LOOK_AROUND = _code("sliding_window_bidirectional_overlay", 1)
_PACKED = _code("packed_sequence_mask_function", None)
_BY_POSITION = _code("remap_positions_for_packed_sequence", None, None)

_COMPILER_READS_CELLS = torch.__version__ >= "2.14"


def _cell(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def is_readable(tensor: Tensor) -> bool:
    """Whether the host may wait for this tensor's values. Tracing and graph capture forbid it."""
    return is_plain(tensor) and not tensor.is_meta and not is_recording(tensor)


def recognise(function: MaskFunction, packed: bool = False) -> Rule | None:
    """None for any function but a causal or bidirectional one, perhaps with a window, perhaps packed."""
    if function is masking_utils.causal_mask_function:
        return Rule(causal=True)
    if function is masking_utils.bidirectional_mask_function:
        return Rule()
    if torch.compiler.is_compiling() and not _COMPILER_READS_CELLS:
        return None
    code = _code_of(function)
    if code is _BY_POSITION and packed:  # Within one sequence, positions are as far apart as indices.
        return recognise(_cell(function, "mask_function"), packed)
    if (code is not _AND and code is not _OR) or len(parts := _cell(function, "mask_functions")) != 2:
        return None
    first, second = parts
    if code is _OR:
        return recognise(first, packed) if _adds_nothing(second) else None
    if _code_of(second) is _PACKED:
        inner = recognise(first, packed=True)
        if inner is None or inner.sequences is not None:
            return None
        return Rule(inner.causal, inner.reach, _cell(second, "packed_sequence_mask"))
    return _windowed(first, second, packed) or _windowed(second, first, packed)


def _adds_nothing(overlay: MaskFunction) -> bool:
    """Multimodal models let the tokens of one image see each other, and add that overlay to plain text too."""
    if _code_of(overlay) is not _BLOCKWISE:
        return False
    blocks = _cell(overlay, "block_sequence_ids")
    return is_readable(blocks) and bool(blocks.max() < 0)


def _windowed(window: MaskFunction, function: MaskFunction, packed: bool) -> Rule | None:
    looks_back = _code_of(window) is _LOOK_BACK
    if not looks_back and _code_of(window) is not _LOOK_AROUND:
        return None
    inner, reach = recognise(function, packed), _cell(window, "sliding_window") - int(looks_back)
    if inner is None or inner.reach is not None or inner.causal != looks_back or reach < 0:
        return None
    return Rule(inner.causal, reach, inner.sequences)


def _code_of(function: MaskFunction) -> Any:
    return getattr(function, "__code__", function)
