"""Attention in Triton, for sm80 and later. This module imports without Triton; the kernels load at their first use."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from sparsetile.ops.attention import torch as torch_backend
from sparsetile.ops.attention.call import Call
from sparsetile.ops.attention.portable.tiling import unsupported_tiles, unsupported_width
from sparsetile.runtime.form import Form
from sparsetile.runtime.plan import Plan, Steps
from sparsetile.runtime.triton_support import unsupported_tensor


@functools.cache
def _module(name: str) -> Any:
    return importlib.import_module(f"sparsetile.ops.attention.portable.{name}")


def unsupported(spec: Call) -> str | None:
    longest = spec.longest_q if spec.cached else max(spec.longest_q, spec.longest_k)
    refusal = unsupported_tensor(spec.q, spec.backend) or unsupported_width(spec)
    return refusal or unsupported_tiles(spec.batch * spec.q.shape[-2], longest)


def forward(spec: Call) -> Plan | str:
    if feature := unsupported(spec):
        return feature
    if spec.cached and spec.precision == "int8":
        return forward_gathered(spec, forward)
    # Even without pairs, a kernel has to look for bad values, and to append to a cache.
    if spec.cached or spec.has_pairs or (spec.packed and spec.batch and spec.q.numel()):
        return _module("plans").forward(spec)
    return torch_backend.forward(spec)


def append(steps: Steps, spec: Call, resizable: bool) -> Form | None:
    """For a back end that attends by itself. Returns `Cache.clashes`."""
    return _module("plans").append(steps, spec, resizable)


def forward_gathered(spec: Call, plan_packed: Callable[[Call], Plan | str]) -> Plan | str:
    """8 bits over a KV cache, with the kernels that `plan_packed` has for packed sequences."""
    return unsupported(spec) or _module("gathering").forward(spec, plan_packed)


def backward(spec: Call) -> Plan | str:
    return unsupported(spec) or (_module("plans") if spec.has_pairs else torch_backend).backward(spec)
