"""Registers `attention_with_cache` with PyTorch, and hands each call to a back end."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from sparsetile.ops.attention.arguments import sum_dtype
from sparsetile.ops.attention.cache import torch_backend
from sparsetile.ops.attention.cache.arguments import check_values
from sparsetile.ops.attention.cache.call import CacheCall
from sparsetile.ops.attention.portable.tiling import unsupported_tiles
from sparsetile.runtime.backends import choose_name as choose
from sparsetile.runtime.checks import checks_values, needs_gradient, refuse_tangents, skips_dispatcher
from sparsetile.runtime.registration import register
from sparsetile.runtime.triton_support import unsupported_tensor

_NO_BACKWARD = "attention_with_cache has no backward pass; call it under torch.no_grad(), or train with attention"


def _portable_refusal(call: CacheCall) -> str | None:
    return unsupported_tensor(call.q, call.backend) or unsupported_tiles(call.batch * call.q.shape[-2], call.longest_q)


_REFUSALS = {"portable": _portable_refusal, "torch": lambda call: None}


class _WithoutBackward(torch.autograd.Function):
    """Lets inference run with gradients enabled, while training fails where it would lose them."""

    @staticmethod
    def forward(ctx: Any, *fields: Any) -> tuple[Tensor, Tensor]:
        return _OPERATOR(*fields)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise RuntimeError(_NO_BACKWARD)


def attend(call: CacheCall) -> tuple[Tensor, Tensor]:
    """`(out, lse)`."""
    floats = call.q, call.k_cache, call.v_cache, call.k, call.v, call.sink_logits
    refuse_tangents("attention_with_cache", *floats)
    if needs_gradient(*floats):
        if torch.compiler.is_compiling():  # The compiler would trace the backward pass ahead of time.
            raise ValueError(_NO_BACKWARD)
        return _WithoutBackward.apply(*call)
    return _run(call) if skips_dispatcher(*floats) else _OPERATOR(*call)


def backend_name(call: CacheCall) -> str:
    return choose("attention_with_cache", _REFUSALS, call, call.backend)


def _run(call: CacheCall) -> tuple[Tensor, Tensor]:
    name = backend_name(call)
    if checks_values(call.q):
        check_values(call)
    if name == "torch":
        return torch_backend.run(call)
    from sparsetile.ops.attention.cache import triton_backend

    return triton_backend.run(call)


def _shapes(*fields: Any) -> tuple[Tensor, Tensor]:
    call = CacheCall(*fields)
    return call.q.new_empty(call.out_shape), call.q.new_empty(call.lse_shape, dtype=sum_dtype(call.q))


_OPERATOR = register(
    "attention_with_cache(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor cache_seqlens, Tensor? k, "
    "Tensor? v, Tensor? block_table, Tensor? cache_rows, Tensor? cache_starts, Tensor? cu_seqlens_q, "
    "Tensor? sink_logits, Tensor? alibi_slopes, Tensor? keep, Tensor? lefts, Tensor? sinks, SymInt max_seqlen_q, "
    "int block_q, int block_k, SymInt left, SymInt right, SymInt sink_tokens, float scale, float softcap, "
    "str precision, str backend) -> (Tensor out, Tensor lse)",
    lambda *fields: _run(CacheCall(*fields)),
    _shapes,
)
