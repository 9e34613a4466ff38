"""Sends a call that repeats an earlier one straight to the Hopper kernel, without checking and planning it again."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsetile.ops.attention import operators
from sparsetile.ops.attention.block_mask import BlockMask
from sparsetile.ops.attention.call import TENSOR_FIELDS, Call
from sparsetile.ops.attention.hopper.passes import SMALLEST_SCALE, Forward, plan_forward
from sparsetile.runtime import driver
from sparsetile.runtime.checks import checks_values
from sparsetile.runtime.repeats import repeat_key


class Shortcut(NamedTuple):
    device: int
    plan: Forward
    numbers: tuple[Any, ...]  # the fields of `Call` that follow its tensors

    def call(self, q: Tensor, k: Tensor, v: Tensor, *layout: Tensor | None) -> Call:
        """`layout` holds the fields from `cu_seqlens_q` to `sinks`."""
        return Call._make((q, k, v, None, None, None, *layout, None, *self.numbers))

    def forward(self, call: Call) -> tuple[Tensor, Tensor]:
        with driver.on_device(self.device):
            return self.plan.run(call)


def shortcut_key(tensors: tuple[Any, ...], scalars: tuple[Any, ...]) -> Hashable | None:
    return repeat_key(tensors, (*scalars, torch._C._get_deterministic_algorithms()))


def mask_parts(mask: Any) -> tuple[Any, tuple[Any, ...]]:
    """The tensor and the scalars of a `block_mask` argument. Anything but a mask or None gets no key."""
    return (mask.keep, (*mask.block_size, mask.needs_causal)) if type(mask) is BlockMask else (None, (mask,) * 3)


def find_shortcut(call: Call, *tensors: Tensor | None) -> Shortcut | None:
    """For a call that has run. There is none unless `Shortcut.call` rebuilds it from these very tensors."""
    if operators.backend_name(call) != "hopper" or checks_values(call.q):
        return None
    if not operators.has_pairs(call) or call.scale < SMALLEST_SCALE:
        return None
    shortcut = Shortcut(call.q.get_device(), plan_forward(call), call[TENSOR_FIELDS:])
    rebuilt: Any = shortcut.call(*tensors)  # type: ignore[arg-type]
    same = all(ours is theirs for ours, theirs in zip(rebuilt[:TENSOR_FIELDS], call, strict=False))
    return shortcut if same and operators.ready(call) is call else None
