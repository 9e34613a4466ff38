"""8 bits over a KV cache: the sequences are gathered into packed tensors, and a back end's packed kernels attend."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsetile.ops.attention.arguments import MAX_TOKENS
from sparsetile.ops.attention.call import INPUTS, Call, laid_out
from sparsetile.ops.attention.portable import gathering_kernels as kernels
from sparsetile.ops.attention.portable.fp8 import cache_alignment, describe_scales
from sparsetile.ops.attention.portable.plans import open_cache, page_size_of
from sparsetile.ops.attention.portable.problem import Side
from sparsetile.ops.attention.portable.tiles import configure, view
from sparsetile.ops.attention.values import CACHE_SCALES
from sparsetile.runtime.form import Form, contiguous_strides
from sparsetile.runtime.plan import Plan, Steps
from sparsetile.runtime.triton_launch import TritonKernel, unspecialized

_OF_CACHE: dict[str, Any] = dict.fromkeys(Call._fields[INPUTS : Call._fields.index("out")])
_GATHERED = ("k", "v", "cu_seqlens_k")


def forward(spec: Call, plan_packed: Callable[[Call], Plan | str]) -> Plan | str:
    if spec.batch * spec.longest_k > MAX_TOKENS:
        return f"8 bits over a batch whose capacities add up to more than {MAX_TOKENS} tokens"
    packed = _packed_spec(spec)
    attend = plan_packed(packed)
    if isinstance(attend, str):
        return attend
    gather, spoil = _plan_gathering(spec, packed), _plan_spoiling(spec)
    batch, queries, is_packed = spec.batch, spec.longest_q, spec.packed

    def run(fields: Any) -> tuple[Tensor, ...]:
        call = Call(*fields)
        *gathered, refused = gather(call)
        inner = call._replace(**dict(zip(_GATHERED, gathered, strict=True)))  # type: ignore[arg-type]
        if not is_packed:
            starts = torch.arange(0, (batch + 1) * queries, queries, dtype=torch.int32, device=call.q.device)
            inner = inner._replace(q=_flattened(call.q), cu_seqlens_q=starts)
        out, lse = attend(inner)
        if not is_packed:
            out, lse = (
                out.unflatten(0, (batch, queries)),
                lse.unflatten(1, (batch, queries)).transpose(0, 1).contiguous(),
            )
        spoil(call._replace(out=out, lse=lse, grad_lse=refused))
        return out if call.into is None else call.into.copy_(out), lse

    return run


def _flattened(q: Tensor) -> Tensor:
    return (
        q if q.is_contiguous() and not q.data_ptr() % 16 else q.clone(memory_format=torch.contiguous_format)
    ).flatten(0, 1)


def _field(spec: Call, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Form:
    return Form(Call._fields.index(name), shape, contiguous_strides(shape), dtype, spec.q.device)


def _packed_spec(spec: Call) -> Call:
    tokens, offsets = spec.batch * spec.longest_k, ((spec.batch + 1,), torch.int32)
    forms: dict[str, Any] = {name: ((tokens, *getattr(spec, name).shape[2:]), spec.q.dtype) for name in "kv"}
    forms["cu_seqlens_k"] = offsets
    if not spec.packed:
        forms |= {"q": ((math.prod(spec.q.shape[:2]), *spec.q.shape[2:]), spec.q.dtype), "cu_seqlens_q": offsets}
    fields: dict[str, Any] = {name: _field(spec, name, *form) for name, form in forms.items()}
    return spec._replace(**_OF_CACHE, **fields, k_scale=1.0, v_scale=1.0)


def _plan_gathering(spec: Call, packed: Call) -> Plan:
    """Appends, and returns the packed keys, their values, their offsets, and a byte for each refused sequence."""
    steps = Steps(spec)
    spec = laid_out(steps, spec)
    k, v, starts = (steps.empty(x.shape, x.dtype) for x in (getattr(packed, name) for name in _GATHERED))
    refused, align = (
        steps.empty((spec.batch,), torch.int8),
        cache_alignment(spec.k, spec.v, *(x for x in (spec.new_k, spec.new_v) if x is not None)),
    )
    problem, cache = open_cache(steps, spec, align)
    window = unspecialized(MAX_TOKENS if spec.left < 0 else spec.left, spec.sink_tokens)
    arguments: tuple[Any, ...] = problem, cache, starts, refused, window, page_size_of(spec)
    steps.launch(TritonKernel(kernels.sparsetile_attention_measure_cache), spec.batch, arguments)
    steps.do(lambda counts: counts.cumsum_(0), starts)
    compiled_for = configure((k.shape[2], v.shape[2]), kernels.TILING, (0, 0), align, "ieee")
    keys = Side(starts, unspecialized(spec.longest_k, k.shape[0]))
    arguments = problem, cache, view(k, align), view(v, align), keys, window, page_size_of(spec), compiled_for
    programs = spec.batch * k.shape[1] * -(-spec.longest_k // kernels.TILING.own)
    steps.launch(TritonKernel(kernels.sparsetile_attention_gather_cache), programs, arguments)
    return steps.returning(k, v, starts, refused)


def _plan_spoiling(spec: Call) -> Plan:
    """Its call has the results as `out` and `lse`, and the refused sequences as `grad_lse`."""
    steps, heads, dim = Steps(spec), spec.q.shape[-2], spec.v.shape[-1]
    out, lse = _field(spec, "out", spec.out_shape, spec.q.dtype), _field(spec, "lse", spec.lse_shape, torch.float32)
    queries = Side(steps.contiguous(spec.cu_seqlens_q), unspecialized(spec.longest_q, spec.q.shape[-3]))
    refused, compiled_for = (
        _field(spec, "grad_lse", (spec.batch,), torch.int8),
        configure((dim, dim), kernels.TILING, (0, 0), 1, "ieee"),
    )
    scales, sizes = describe_scales(spec, spec.k, CACHE_SCALES), unspecialized(heads, heads // spec.k.shape[2])
    arguments = queries, refused, *scales, view(out, 1), lse, sizes, compiled_for
    steps.launch(TritonKernel(kernels.sparsetile_attention_spoil_rows), spec.batch * heads, arguments)
    return steps.returning()
