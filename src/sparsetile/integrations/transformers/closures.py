"""The parts from which transformers composes a mask function.

They are closures. Each is known by its code object, and holds its sizes and tensors in its cells.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import masking_utils

from sparsetile.integrations.transformers import dynamo
from sparsetile.runtime.checks import is_plain, is_recording

MaskFunction = Callable[..., Any]


def _code(factory: str, *arguments: Any) -> Any:
    """None where this version of transformers lacks the factory."""
    return getattr(masking_utils, factory)(*arguments).__code__ if hasattr(masking_utils, factory) else None


AND = _code("and_masks")
OR = _code("or_masks")
BLOCKWISE = _code("blockwise_overlay", None)
CHUNKED = _code("chunked_overlay", 1, None)
LOOK_BACK = _code("sliding_window_overlay", 1)
LOOK_AROUND = _code("sliding_window_bidirectional_overlay", 1)
PACKED = _code("packed_sequence_mask_function", None)
BY_POSITION = _code("remap_positions_for_packed_sequence", None, None)


def code_of(function: MaskFunction) -> Any:
    return getattr(function, "__code__", function)


def cell(function: Any, name: str) -> Any:
    if dynamo.IS_OLD and (found := dynamo.traced_cell(function, name)) is not None:
        return found
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def is_readable(tensor: Tensor) -> bool:
    """Whether the host may wait for this tensor's values. Tracing and graph capture forbid it."""
    return is_plain(tensor) and not tensor.is_meta and not is_recording(tensor)
