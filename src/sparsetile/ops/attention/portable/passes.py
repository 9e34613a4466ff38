"""The host's side of the forward and backward passes."""

import math
from typing import Any

import torch
from torch import Tensor

from sparsetile.ops.attention.call import Call, Gradients
from sparsetile.ops.attention.dropout import threshold
from sparsetile.ops.attention.portable.backward_kernels import Upstream, bias_gradient, key_gradients, query_gradients
from sparsetile.ops.attention.portable.block_lists import list_blocks
from sparsetile.ops.attention.portable.forward_kernel import attend
from sparsetile.ops.attention.portable.launch import Spec, alignment, broadcast_strides, make_spec, view
from sparsetile.ops.attention.portable.philox import Dropout
from sparsetile.ops.attention.portable.problem import Problem, Side
from sparsetile.ops.attention.portable.rules import make_rules
from sparsetile.ops.attention.portable.tiling import Tiling, choose_tiling
from sparsetile.runtime.triton_launch import conceal, launch
from sparsetile.runtime.triton_support import card_of

_BIAS_PROGRAMS_PER_PROCESSOR = 4


def _longest(call: Call) -> tuple[int, int]:
    return min(call.max_seqlen_q, call.q.shape[-3]), min(call.max_seqlen_k, call.k.shape[-3])


def _problem(call: Call, align: int) -> Problem:
    heads = call.q.shape[-2]
    longest_q, longest_k = _longest(call)
    dropout = None
    if call.seed_offset is not None:
        dropout = Dropout(call.seed_offset, conceal(threshold(call.dropout)), 1 / (1 - call.dropout))
    return Problem(
        view(call.q, align),
        view(call.k, align),
        view(call.v, align),
        Side(call.cu_seqlens_q, conceal(longest_q, call.q.shape[-3])),
        Side(call.cu_seqlens_k, conceal(longest_k, call.k.shape[-3])),
        conceal(heads, heads // call.k.shape[-2]),
        make_rules(call, call.bias),
        dropout,
    )


def _configure(call: Call, kernel: str, align: int) -> tuple[Tiling, Spec]:
    dims = call.q.shape[-1], call.v.shape[-1]
    blocks = (call.block_k, call.block_q) if kernel == "keys" else (call.block_q, call.block_k)
    wide = call.q.dtype == torch.float32 or call.precision in ("ieee", "tf32")
    biased = call.bias is not None
    capability = card_of(call.q.device).sm
    tiling = choose_tiling(kernel, capability, dims, wide, call.precision == "tf32", biased or call.dropout > 0, blocks)
    return tiling, make_spec(dims, tiling, blocks, align, call.precision, biased)


def _run(call: Call, kernel: Any, name: str, align: int, *arguments: Any) -> None:
    """Start one program for each tile of keys if `name` is `"keys"`, else for each tile of queries."""
    tiling, spec = _configure(call, name, align)
    side = int(name == "keys")
    programs = call.batch * (call.q, call.k)[side].shape[-2] * math.ceil(_longest(call)[side] / tiling.own)
    launch(kernel, call.q.device, programs, *arguments, spec, warps=tiling.warps, stages=tiling.stages)


def _allocate(call: Call, shape: tuple[int, ...], dtype: torch.dtype, outside: float = 0.0) -> Tensor:
    """No program owns the packed tokens that are outside every sequence, so those are filled here."""
    return call.q.new_full(shape, outside, dtype=dtype) if call.packed else call.q.new_empty(shape, dtype=dtype)


def forward(call: Call) -> tuple[Tensor, Tensor]:
    out = _allocate(call, call.out_shape, call.q.dtype)
    lse = _allocate(call, call.lse_shape, torch.float32, -math.inf)
    align = alignment(call.q, call.k, call.v)
    problem, lists = _problem(call, align), list_blocks(call.keep)
    _run(call, attend, "forward", align, problem, lists, call.sink_logits, view(out, align), lse)
    return out, lse


def backward(
    call: Call, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None, bias_grad: bool
) -> Gradients:
    if grad_out.stride(-1) != 1:
        grad_out = grad_out.contiguous()  # It is read once for each tile of keys, so wide loads repay the copy.
    grads = [_allocate(call, x.shape, x.dtype) for x in (call.q, call.k, call.v)]
    delta = _allocate(call, call.lse_shape, torch.float32)
    align = alignment(call.q, call.k, call.v, grad_out)
    problem, upstream = _problem(call, align), Upstream(view(grad_out, align), lse, delta)
    grad_q, grad_k, grad_v = (view(grad, align) for grad in grads)
    _run(
        call,
        query_gradients,
        "queries",
        align,
        problem,
        list_blocks(call.keep),
        upstream,
        view(out, align),
        grad_lse,
        grad_q,
    )
    _run(call, key_gradients, "keys", align, problem, list_blocks(call.keep, transposed=True), upstream, grad_k, grad_v)
    grad_bias = (
        _bias_gradient(call, call.bias, problem, upstream, align) if bias_grad and call.bias is not None else None
    )
    return Gradients(grads[0], grads[1], grads[2], delta, grad_bias)


def _bias_gradient(call: Call, bias: Tensor, problem: Problem, upstream: Upstream, align: int) -> Tensor:
    """A small bias has too few tiles to fill the card, so its repeats are dealt to shards that are summed after."""
    tiling, spec = _configure(call, "queries", align)
    longest_q, longest_k = _longest(call)
    tiles = (call.batch, call.q.shape[-2], math.ceil(longest_q / tiling.own), math.ceil(longest_k / tiling.step))
    owned = [1 if size == 1 else count for size, count in zip(bias.shape, tiles, strict=True)]
    repeats = [count // own for count, own in zip(tiles, owned, strict=True)]
    wanted = _BIAS_PROGRAMS_PER_PROCESSOR * card_of(bias.device).multiprocessors
    shards = max(1, min(wanted // math.prod(owned), math.prod(repeats)))
    partial = bias.new_empty((shards, *owned[:2], owned[2] * tiling.own, owned[3] * tiling.step), dtype=torch.float32)
    keep = None if call.keep is None else (call.keep, conceal(*broadcast_strides(call.keep)[:3]))
    sizes = conceal(*owned), conceal(*repeats), conceal(shards)
    programs = shards * math.prod(owned)
    launch(bias_gradient, bias.device, programs, problem, keep, upstream, partial, sizes, spec, warps=tiling.warps)

    axes = [axis for axis in (3, 4) if bias.shape[axis - 1] == 1] + [0] * (shards > 1)
    total = (partial.sum(axes, keepdim=True) if axes else partial)[0, :, :, :longest_q, :longest_k]
    grad = bias.new_empty(bias.shape) if total.shape == bias.shape else bias.new_zeros(bias.shape)
    grad[:, :, :longest_q, :longest_k] = total
    return grad
