"""Attention in PyTorch operations, for the CPU and for devices that the kernels do not serve.

It works tile by tile and skips the tiles that a mask or window hides, so its temporaries have a fixed size. It reads
lengths and masks on the host to plan that work: on an accelerator it waits for the device and cannot be captured in
a graph.
"""

from sparsetile.ops.attention.call import Call
from sparsetile.ops.attention.torch import cache, int8, passes
from sparsetile.runtime.plan import Plan, eagerly


def forward(spec: Call) -> Plan:
    if spec.precision == "int8" and not spec.cached:
        return eagerly(lambda call: passes.forward(call, int8.Forward), spec)
    return eagerly(cache.attend if spec.cached else passes.forward, spec)


def backward(spec: Call) -> Plan:
    return eagerly(passes.backward, spec)
