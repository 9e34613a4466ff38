"""Sends a call that repeats an earlier one straight to its two kernels: the mask's, and attention's."""

import operator
from typing import Any, NamedTuple

from torch import Tensor

from sparsetile.compat._attend import Packing
from sparsetile.ops.attention import operators
from sparsetile.ops.attention.api import make_call
from sparsetile.ops.attention.head_patterns.call import Patterns
from sparsetile.ops.attention.head_patterns.cuda import Builder, as_kernel_reads, runs_in_kernel
from sparsetile.ops.attention.shortcut import Shortcut, find_shortcut
from sparsetile.runtime import driver


class PatternedShortcut(NamedTuple):
    builder: Builder
    attention: Shortcut

    def run(self, q: Tensor, k: Tensor, v: Tensor, *patterns: Any) -> Tensor:
        """`patterns` are `Patterns.tensors`."""
        builder, attention = self
        with driver.on_device(attention.device):
            call = attention.call(q, k, v, *patterns[-2:], *builder.run(attention.device, *patterns))
            return operators.attend(call, attention.plan.run)[0]


def find_patterned_shortcut(
    tensors: tuple[Any, ...], patterns: Patterns, packing: Packing, options: dict[str, Any]
) -> PatternedShortcut | None:
    """For a call that has run on `tensors`, which are those of `PatternedShortcut.run`."""
    q, k, v, *given = tensors
    if options["dropout"] or not runs_in_kernel(patterns):
        return None
    if not all(map(operator.is_, as_kernel_reads(patterns).tensors, given)):
        return None
    call = make_call(q, k, v, packing, **options)
    attention = find_shortcut(call, q, k, v, *given[-2:], call.keep, call.lefts, call.sinks)
    return attention and PatternedShortcut(Builder(patterns), attention)
