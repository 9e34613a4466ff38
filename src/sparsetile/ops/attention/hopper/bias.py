"""How a bias reaches the Hopper kernels, and how its gradient comes back."""

import math
from typing import Any

import torch

from sparsetile.ops.attention.call import Call
from sparsetile.ops.attention.hopper.kernels import survey_bias_kernel
from sparsetile.ops.attention.hopper.parameters import Parameters
from sparsetile.ops.attention.int8 import with_padding_hidden
from sparsetile.runtime.form import ALIGNMENT, Form, broadcast_strides
from sparsetile.runtime.plan import Steps

_GROUP = 64  # as in masks.cuh
_SURVEYED_FROM = 4
"""A float bias is searched for hidden groups if attention would read each of its entries at least this many times."""


def kernel_dtype(spec: Call) -> torch.dtype | None:
    """In which the attention kernels read the bias. In 8 bits it is one for each key, and travels with the keys."""
    if spec.bias is None or spec.precision == "int8":
        return None
    return spec.bias.dtype if spec.bias.dtype in (torch.bool, spec.q.dtype) else torch.float32


def unsupported(spec: Call) -> str | None:
    if spec.bias is None:
        return None
    if max(broadcast_strides(spec.bias)[2:]) >= 2**31:
        return "a bias with strides of 2**31 or more within a head"
    if not spec.bias_grad:
        return None
    if spec.softcap and max(spec.q.shape[-1], spec.v.shape[-1]) > 128:
        return "the gradient of a bias under softcap at head dims above 128"
    scores = spec.batch, spec.q.shape[-2], spec.longest_q, spec.longest_k
    if spec.deterministic and any(own < size for own, size in zip(spec.bias.shape, scores, strict=True)):
        return "summing the gradient of a broadcast bias in a fixed order"
    return None


def _in_fp32(steps: Steps, bias: Any) -> Form:
    """What `expand` repeats is converted once."""
    shape = [size if stride else min(size, 1) for size, stride in zip(bias.shape, broadcast_strides(bias), strict=True)]
    distinct = tuple(slice(size) for size in shape)
    return steps.make(shape, torch.float32, lambda x: x[distinct].float().contiguous(), bias)


def describe(steps: Steps, spec: Call, parameters: Parameters) -> None:
    if spec.bias is None:
        return
    int8, values = spec.precision == "int8", parameters.values
    bias: Any = with_padding_hidden(steps, spec).bias if int8 else spec.bias
    if bias.dtype not in (torch.bool, torch.float32, kernel_dtype(spec)):
        bias = _in_fp32(steps, bias)
    strides = broadcast_strides(bias)
    values.update(bias_strides=parameters.strides(bias))
    values.update(bias_query_stride=strides[2], bias_key_stride=strides[3])
    if int8:
        values["key_mask" if bias.dtype == torch.bool else "key_bias"] = bias
        return
    aligned = math.gcd(bias.data_ptr(), *[stride * bias.element_size() for stride in strides[:3]]) % ALIGNMENT == 0
    values.update(bias=bias, bias_aligned=int(aligned and strides[3] == 1))
    _survey(steps, spec, parameters, bias)


def _survey(steps: Steps, spec: Call, parameters: Parameters, bias: Any) -> None:
    """Along a dimension that the bias broadcasts over, one group stands for all."""
    scores = spec.batch, spec.q.shape[-2], -(-spec.longest_q // _GROUP), -(-spec.longest_k // _GROUP)
    shape = tuple(size if stride else 1 for size, stride in zip(scores, broadcast_strides(bias), strict=True))
    groups, is_bool = math.prod(shape), bias.dtype == torch.bool
    if 0 in scores or (not is_bool and _SURVEYED_FROM * groups > math.prod(scores)):
        return
    states = steps.empty(shape, torch.uint8)
    _, _, row_stride, column_stride = broadcast_strides(states)
    parameters.values.update(
        bias_states=states,
        bias_bits=steps.empty((groups, _GROUP, _GROUP // 32), torch.int32) if is_bool else None,
        survey_strides=parameters.strides(states),
        survey_row_stride=row_stride,
        survey_column_stride=column_stride,
        survey_groups=groups,
    )
    parameters.launch(survey_bias_kernel(bias.dtype), -(-groups // 4))


def gradient_sums(steps: Steps, spec: Call, parameters: Parameters) -> Form | None:
    """The zeros in fp32 that the dK and dV kernel adds the bias's gradient to, if it is wanted."""
    if spec.bias is None or not spec.bias_grad:
        return None
    sums = steps.full(spec.bias.shape, 0, torch.float32)
    _, _, query_stride, key_stride = broadcast_strides(sums)
    parameters.values.update(
        grad_bias=sums,
        grad_bias_strides=parameters.strides(sums),
        grad_bias_query_stride=query_stride,
        grad_bias_key_stride=key_stride,
    )
    return sums


def gradient(steps: Steps, spec: Call, sums: Form | None) -> list[Form]:
    """The last result of a backward pass, if it has one for the bias."""
    if spec.bias is None or sums is None:
        return []
    dtype = spec.bias.dtype
    return [steps.make(sums.shape, dtype, lambda x: x.to(dtype), sums)]
