"""Attention in Triton, for sm80 and later. This module imports without Triton; the kernels load at their first use."""

import functools
import importlib
from typing import Any

from sparsetile.ops.attention import torch as torch_backend
from sparsetile.ops.attention.call import Call
from sparsetile.ops.attention.portable.tiling import unsupported_tiles, unsupported_width
from sparsetile.runtime.plan import Plan
from sparsetile.runtime.triton_support import unsupported_tensor


@functools.cache
def _plans() -> Any:
    return importlib.import_module("sparsetile.ops.attention.portable.plans")


def unsupported(spec: Call) -> str | None:
    longest = spec.longest_q if spec.cached else max(spec.longest_q, spec.longest_k)
    refusal = unsupported_tensor(spec.q, spec.backend) or unsupported_width(spec)
    return refusal or unsupported_tiles(spec.batch * spec.q.shape[-2], longest)


def forward(spec: Call) -> Plan | str:
    if feature := unsupported(spec):
        return feature
    # Even without pairs, a kernel has to look for bad values, and to append to a cache.
    if spec.cached or spec.has_pairs or (spec.packed and spec.batch and spec.q.numel()):
        return _plans().forward(spec)
    return torch_backend.forward(spec)


def backward(spec: Call) -> Plan | str:
    return unsupported(spec) or (_plans() if spec.has_pairs else torch_backend).backward(spec)
