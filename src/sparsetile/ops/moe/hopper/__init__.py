"""The back end for the H100 and H200, in CUDA C++."""

from torch import Tensor

from sparsetile.ops.moe import portable
from sparsetile.ops.moe.call import ExpertsCall, QuantCall
from sparsetile.ops.moe.hopper import layer, smoothquant
from sparsetile.ops.moe.hopper.smoothquant import MAX_CHUNK, MAX_HIDDEN
from sparsetile.runtime import compiler, driver
from sparsetile.runtime.plan import Plan

_MAX_BLOCKS = 2**31 - 1


def _unsupported(x: Tensor, width: int, slots: int, experts: int) -> str | None:
    if place := driver.off_hopper(x):
        return place
    if width > MAX_HIDDEN:
        return f"hidden sizes above {MAX_HIDDEN}"
    if (slots // MAX_CHUNK + 1) * experts > _MAX_BLOCKS:
        return "2**31 or more blocks (experts x slots / 4096)"
    problem = compiler.unavailable()
    return problem and f"this installation: {problem}"


def plan_smoothquant(spec: QuantCall) -> Plan | str:
    refusal = _unsupported(spec.x, spec.x.shape[1], spec.ids.numel(), spec.experts())
    return refusal or portable.plan_around(smoothquant.launch, spec)


def plan_experts(spec: ExpertsCall) -> Plan | str:
    """Layers that `layer` cannot take run on the portable kernels, apart from smooth-quant."""
    experts, hidden, intermediate = spec.down_weight.shape
    if refusal := _unsupported(spec.x, max(hidden, intermediate), spec.ids.numel(), experts):
        return refusal
    return layer.plan(spec) if layer.takes(spec) else portable.plan_experts(spec, smoothquant.launch)
