"""What the Hopper kernels take, and the parameters of their launch."""

import torch
from torch import Tensor

from sparsetile.ops.softmax.call import Call, Rows, merge_rows, safe_inputs, unsupported_size
from sparsetile.ops.softmax.hopper.kernels import MAX_VECTORS, VECTOR_BYTES, Variant, kernel_for, team_for
from sparsetile.runtime import compiler, driver
from sparsetile.runtime.plan import Plan, Steps
from sparsetile.runtime.scalars import power_of_two

_MASK_DIMS = 3
_NO_MASK = Rows((1,), ((0,),))


def unsupported_arguments(spec: Call) -> str | None:
    x = spec.x
    if x.dtype == torch.float64:
        return "float64"
    if x.shape[-1] * x.element_size() > MAX_VECTORS * VECTOR_BYTES:
        return f"rows of more than {MAX_VECTORS * VECTOR_BYTES // x.element_size():,} columns in {x.dtype}"
    # Forced, the back end copies these. Otherwise the portable one reads them as they lie.
    if spec.backend != "hopper" and not (_is_packed(x) and (spec.probs is None or _is_packed(spec.probs))):
        return "tensors that are not contiguous and aligned to 16 bytes, without copying them"
    if (size := unsupported_size(x)) or spec.mask is None:
        return size
    if spec.mask.dtype not in (torch.bool, torch.float32, x.dtype):
        return f"a {spec.mask.dtype} mask for {x.dtype} inputs"
    if x.shape[-1] > 1 and spec.mask_strides[-1] != 1:
        return "a mask whose last dimension is broadcast or strided"
    if len(merge_rows(x.shape, spec.mask_strides).sizes) > _MASK_DIMS:
        return f"a mask whose leading dimensions do not merge into {_MASK_DIMS}"
    return None


def _is_packed(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % VECTOR_BYTES == 0


def _reciprocal(divisor: int) -> int:
    """What `divide` in row.cuh multiplies by."""
    return -(-(2**63) // divisor)


def _mask_parameters(rows: Rows) -> dict[str, int]:
    inner, middle, _ = (*rows.sizes, 1, 1)[:_MASK_DIMS]
    strides = (*rows.strides[0], 0, 0)[:_MASK_DIMS]
    return {
        "inner": inner,
        "middle": middle,
        "per_inner": _reciprocal(inner),
        "per_middle": _reciprocal(middle),
        **dict(zip(("inner_stride", "middle_stride", "outer_stride"), strides, strict=True)),
    }


def plan(spec: Call) -> Plan | str:
    if place := driver.off_hopper(spec.x):
        return place
    problem = compiler.unavailable()
    return unsupported_arguments(spec) or (f"this installation: {problem}" if problem else launch(spec))


def launch(spec: Call) -> Plan:
    steps = Steps(spec)
    results = [] if spec.inplace else [steps.empty(spec.x.shape, spec.x.dtype)]
    if not spec.x.numel():
        return steps.returning(*results)
    spec = safe_inputs(steps, spec)
    x, probs = (form if form is None or _is_packed(form) else steps.copy(form) for form in (spec.x, spec.probs))
    assert x is not None
    mask, width, vector = spec.mask, x.shape[-1], VECTOR_BYTES // x.element_size()
    rows = x.numel() // width
    mask_rows = _NO_MASK if mask is None else merge_rows(x.shape, spec.mask_strides)
    aligned = not any(size % vector for size in (width, *mask_rows.strides[0]))
    aligned = aligned and (mask is None or mask.data_ptr() % VECTOR_BYTES == 0)
    variant = Variant(probs is not None, x.dtype, 0 if mask is None else mask.element_size(), aligned)
    team = team_for(power_of_two(width // vector))
    values = {
        "out": results[0] if results else x,
        "x": x,
        "probs": probs,
        "mask": mask,
        "rows": rows,
        "width": width,
        "scale": spec.scale,
        "queries": spec.queries,
        "per_query": _reciprocal(spec.queries),
        "causal_offset": width if spec.causal_offset is None else spec.causal_offset,
        **_mask_parameters(mask_rows),
    }
    steps.launch(kernel_for(variant, team), team.blocks(rows), values)
    if spec.inplace and x is not spec.x:  # In place on a strided tensor: in place on its copy.
        steps.do(Tensor.copy_, spec.x, x)
    return steps.returning(*results)
