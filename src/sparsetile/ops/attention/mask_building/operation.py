"""The operations that build a mask."""

import torch

from sparsetile.ops.attention.mask_building import portable
from sparsetile.ops.attention.mask_building import torch as in_torch
from sparsetile.ops.attention.mask_building.call import Indices, Numbers, Patterns, Ranges
from sparsetile.runtime.backends import forced_backend
from sparsetile.runtime.operation import Operation
from sparsetile.runtime.plan import eagerly


def mask_backend() -> str:
    """Only `torch` can be forced. No interpreter runs the CUDA kernels, and a mask must be built under any setting."""
    return "torch" if forced_backend() == "torch" else ""


FROM_NUMBERS = Operation(
    "mask_from_dense",
    Numbers,
    check=lambda call: call,
    backends={"portable": portable.plan_numbers, "torch": lambda spec: eagerly(in_torch.from_numbers, spec)},
    results=1,
    shapes=lambda call: [call.keep.new_empty(call.keep.shape, dtype=torch.uint8)],
    check_values=Numbers.check_values,
)

FROM_INDICES = Operation(
    "mask_from_indices",
    Indices,
    check=Indices.check,
    backends={"portable": portable.plan_indices, "torch": lambda spec: eagerly(in_torch.from_indices, spec)},
    results=1,
    shapes=lambda call: [call.indices.new_empty(call.mask_shape, dtype=torch.int32 if call.listed else torch.uint8)],
    check_values=Indices.check_values,
)

FROM_RANGES = Operation(
    "mask_from_ranges",
    Ranges,
    check=Ranges.check,
    backends={"portable": portable.plan_ranges, "torch": lambda spec: eagerly(in_torch.from_ranges, spec)},
    results=2,
    shapes=lambda call: [call.starts.new_empty(shape, dtype=torch.int32) for shape in call.shapes],
)

FROM_PATTERNS = Operation(
    "head_patterns",
    Patterns,
    check=Patterns.check,
    backends={"portable": portable.plan_patterns, "torch": lambda spec: eagerly(in_torch.from_patterns, spec)},
    results=3,
    shapes=lambda call: [call.types.new_empty(shape, dtype=dtype) for shape, dtype in call.results],
    check_values=Patterns.check_values,
)
