"""Sends an inference call that repeats an earlier one straight to its two kernels: the mask's, and attention's."""

import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor

from sparsetile.compat._attend import Packing
from sparsetile.ops.attention import operators
from sparsetile.ops.attention.api import make_call
from sparsetile.ops.attention.call import TENSOR_FIELDS, Call
from sparsetile.ops.attention.head_patterns import Builder, Patterns, as_kernel_reads, runs_in_kernel
from sparsetile.ops.attention.hopper.passes import SMALLEST_SCALE, Forward, plan_forward
from sparsetile.runtime import driver, environment
from sparsetile.runtime.repeats import repeat_key


class Shortcut(NamedTuple):
    device: int
    builder: Builder
    forward: Forward
    numbers: tuple[Any, ...]  # the fields of `Call` that follow its tensors

    def run(self, q: Tensor, k: Tensor, v: Tensor, *patterns: Any) -> Tensor:
        """`patterns` are `Patterns.tensors`."""
        device, (cu_seqlens_q, cu_seqlens_k) = self.device, patterns[-2:]
        with driver.on_device(device):
            keep, lefts, sinks = self.builder.run(device, *patterns)
            call = Call(q, k, v, None, None, None, cu_seqlens_q, cu_seqlens_k, keep, lefts, sinks, None, *self.numbers)
            return self.forward.run(call, device)[0]


def shortcut_key(tensors: tuple[Any, ...], scalars: tuple[Any, ...]) -> Hashable | None:
    return repeat_key(tensors, (*scalars, environment.SPARSETILE_ATTENTION_PRECISION))


def find_shortcut(
    tensors: tuple[Any, ...], patterns: Patterns, packing: Packing, options: dict[str, Any]
) -> Shortcut | None:
    """For a call that has just succeeded on `tensors`, which are those of `Shortcut.run`."""
    q, k, v, *given = tensors
    if options["dropout"] or not runs_in_kernel(patterns):
        return None
    if not all(map(operator.is_, as_kernel_reads(patterns).tensors, given)):
        return None
    call = make_call(q, k, v, packing, **options)
    if operators.backend_name(call) != "hopper" or not operators.has_pairs(call) or call.scale < SMALLEST_SCALE:
        return None
    return Shortcut(q.get_device(), Builder(patterns), plan_forward(call), call[TENSOR_FIELDS:])
