"""Softmax in Triton, for sm80 and later. This module imports without Triton; the kernels load at their first use."""

from sparsetile.ops.softmax.call import Call, unsupported_size
from sparsetile.runtime.plan import Plan
from sparsetile.runtime.triton_support import unsupported_tensor


def plan(spec: Call) -> Plan | str:
    refusal = unsupported_tensor(spec.x, spec.backend) or unsupported_size(spec.x)
    if refusal := refusal or (None if spec.mask is None else unsupported_tensor(spec.mask, spec.backend)):
        return refusal
    from sparsetile.ops.softmax.portable import plans

    return plans.launch(spec)
